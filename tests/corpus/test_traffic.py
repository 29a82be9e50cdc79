"""Runs on request logs: what is learnt, what is measured, and what is found before any work."""

import json
import re

import pytest
import torch
from helpers import tiny
from helpers.run_folder import rows_of
from safetensors.torch import load_file
from transformers import LlamaModel

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.reader import Corpus
from draftsmith.engine.replay import ReplayEngine, TargetTrace
from draftsmith.engine.request import Request
from draftsmith.models.prefix_cache import PrefixCache
from draftsmith.train.dataset import CorpusDataset
from draftsmith.tuning.calibration import CalibrationSet

ONE_CALL_AT_A_TIME = (
    "{% for m in messages if (m.tool_calls or []) | length > 1 %}{{ raise_exception('one') }}{% endfor %}"
)


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(count=1):
    return message("assistant", "look", tool_calls=[{"function": {"name": "f", "arguments": "{}"}}] * count)


def agent_log(path, num_tasks, steps=3):
    rows = []
    for task in range(num_tasks):
        messages = [message("user", f"task{task}.")]
        for step in range(steps):
            rows.append({"path": "/v1/chat/completions", "request": {"model": "m", "messages": list(messages)}})
            messages += [calling(), message("tool", f"result{step}")]
    return tiny.write_rows(path, rows)


def prompts_of(run):
    return [tiny.tokenizer().decode(row["token_ids"][: row["reply_mask"].index(True)]) for row in rows_of(run)]


def test_each_turn_of_an_agent_is_written_afresh_from_the_logged_history(job, tmp_path):
    run = draftsmith.build_corpus(
        "distillspec", **job(prompts=agent_log(tmp_path / "log.jsonl", 1), corpus__temperature=0)
    )
    history = [message("user", "task0."), calling(), message("tool", "result0"), calling(), message("tool", "result1")]
    expected = [tiny.tokenizer().apply_chat_template(history[:end], add_generation_prompt=True) for end in (1, 3, 5)]
    prompts = [each["input_ids"] for each in expected]
    responses = [tiny.reference_greedy(tiny.model(), prompt, 12, tiny.END) for prompt in prompts]
    assert [row["token_ids"] for row in rows_of(run)] == [a + b for a, b in zip(prompts, responses, strict=True)]


def test_a_request_is_rendered_as_it_was_served(job, tmp_path):
    target = tiny.save(tmp_path / "target", tiny.CHATML + "{{ mood }}")
    two_messages = [message("user", "a"), message("user", "b")]
    rows = [
        {"model": "m", "messages": two_messages, "chat_template_kwargs": {"mood": "calm"}},
        {"url": "/v1/completions", "body": {"prompt": "<|start|>raw"}},
        {"url": "/v1/completions", "body": {"prompt": [37, 38]}},
    ]
    options = {"template__options": {"mood": "default"}, "prompts": tiny.write_rows(tmp_path / "log.jsonl", rows)}
    assert set(prompts_of(draftsmith.build_corpus("distillspec", **job(target=target, **options)))) == {
        "<|start|>user\na<|end|><|start|>user\nb<|end|><|start|>assistant\ncalm",
        "<|bos|><|start|>raw",
        "AB",
    }


def test_the_report_is_about_whole_conversations_that_training_never_saw(job, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    arguments = job(
        prompts=agent_log(tmp_path / "log.jsonl", 30), eval_prompts=None, draft=None, eval__policy="chain:2"
    )
    run = draftsmith.run("medusa", **arguments)
    measured = set(re.findall(r"task\d+", (run / "report/report.csv").read_text()))
    learnt = set(re.findall(r"task\d+", "".join(prompts_of(run))))
    assert (len(measured), len(learnt), measured & learnt) == (5, 25, set())
    report = json.loads((run / "report/report.json").read_text())
    assert (report["overall"]["replies"], report["lossless"]["identical"]) == (15, 15)
    assert "5 conversations held out from your prompts" in caplog.text and "with 75 turns" in caplog.text
    assert "on 5 conversations held out from the training prompts" in (run / "report/report.md").read_text()

    dataset = CorpusDataset(Corpus(run), batch_size=8, heldout_size=2, seed=0)
    trained = {example.prompt_key for step in range(dataset.steps_per_epoch) for example in dataset.examples(step)}
    assert trained.isdisjoint(example.prompt_key for example in dataset.heldout()) and len(trained) >= 23


def test_with_too_few_prompts_the_report_says_that_it_uses_the_built_in_ones(job, caplog):
    caplog.set_level("INFO", "draftsmith")
    run = draftsmith.run("distillspec", **job(eval_prompts=None, eval__rows=2, eval__timed_rows=0))
    assert "too few to hold any out" in caplog.text and len(rows_of(run)) == 20
    assert "on 2 built-in prompts" in (run / "report/report.md").read_text()


def test_a_finished_corpus_knows_the_earlier_requests_of_its_chats(job, tmp_path, caplog):
    prompts = tiny.write_rows(tmp_path / "chats.jsonl", [{"turns": ["e0", "more"]}, {"turns": ["other"]}])
    unrelated = tiny.write_rows(tmp_path / "unrelated.jsonl", [{"prompt": "x"}])
    corpus = draftsmith.build_corpus("distillspec", **job(prompts=prompts, eval_prompts=unrelated, out=tmp_path / "a"))
    draftsmith.run("distillspec", **job(corpus=corpus, prompts=None))
    assert "1 evaluation prompts are in the corpus" in caplog.text


def test_a_row_that_the_template_refuses_in_a_later_turn_is_found_first_or_skipped(job, tmp_path, monkeypatch):
    target = tiny.save(tmp_path / "target", ONE_CALL_AT_A_TIME + tiny.CHATML)
    odd = {"messages": [message("user", "both"), calling(2), message("tool", "1"), message("tool", "2")]}
    path = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "a"}, odd, {"prompt": "b"}])
    with monkeypatch.context() as patches, pytest.raises(DraftsmithError, match=r"p\.jsonl:2: .*one.*--skip-bad-rows"):
        tiny.forbid_loading(patches)
        draftsmith.run("distillspec", dry_run=True, **job(target=target, prompts=path))
    run = draftsmith.build_corpus("distillspec", **job(target=target, prompts={"path": path, "skip_bad_rows": True}))
    assert (len(rows_of(run)), Corpus(run).manifest.counts["refused"]) == (2, 1)


def test_a_dry_run_counts_the_prompts_that_are_too_long(job, caplog):
    caplog.set_level("INFO", "draftsmith")
    draftsmith.run("distillspec", dry_run=True, **job(corpus__max_prompt_tokens=21))
    # The template adds 18 tokens, so only q0, q1?, q7, q8? and q14 fit.
    assert re.search("5 prompts from .*, after 15 were dropped", caplog.text)
    with pytest.raises(DraftsmithError, match=r"Nothing to learn: all 20 prompts are over corpus\.max_prompt_tokens"):
        draftsmith.run("distillspec", dry_run=True, **job(corpus__max_prompt_tokens=100, template__system="s" * 100))


def test_a_template_that_drops_the_users_text_is_refused(job, tmp_path):
    target = tiny.save(tmp_path / "target", tiny.CHATML.replace("m.content", "m.text"))
    with pytest.raises(DraftsmithError, match="leaves out the user's text"):
        draftsmith.run("distillspec", dry_run=True, **job(target=target))
    model = draftsmith.load(target=target, device="cpu", threads=1)
    for _ in range(2):
        with pytest.raises(DraftsmithError, match="leaves out the user's text"):
            model.generate(["hello"])


def test_the_date_is_pinned_for_the_run(job, tmp_path):
    target = tiny.save(tmp_path / "target", "{{ strftime_now('%H:%M:%S.%f') }}" + tiny.CHATML)
    for part in ("0/2", "1/2"):
        run = draftsmith.build_corpus("distillspec", part=part, **job(target=target, corpus__shard_rows=10))
    assert len(rows_of(run)) == 20 and len({prompt.partition("<|start|>")[0] for prompt in prompts_of(run)}) == 1


def test_a_run_that_an_earlier_release_began_reads_its_log_as_it_did(job, tmp_path):
    """That release kept only the first request of an agent, and held nothing out."""
    arguments = job(prompts=agent_log(tmp_path / "log.jsonl", 30), eval_prompts=None)
    (tmp_path / "run/stages").mkdir(parents=True)
    (tmp_path / "run/recipe.yaml").touch()
    prompts = prompts_of(draftsmith.build_corpus("distillspec", **arguments))
    assert len(prompts) == 30 and "result" not in "".join(prompts)


@pytest.mark.parametrize("command", [draftsmith.plan, draftsmith.tune])
def test_plan_and_tune_measure_the_later_turns_too(models, tmp_path, monkeypatch, command):
    measured = []

    def stop(calibration):
        measured.extend(tiny.tokenizer().decode(output.request.prompt) for output in calibration.outputs)
        raise KeyboardInterrupt

    monkeypatch.setattr(CalibrationSet, "costs", property(stop))
    with pytest.raises(KeyboardInterrupt):
        command(models["target"], prompts=agent_log(tmp_path / "log.jsonl", 8, steps=2), max_new_tokens=4, device="cpu")
    assert sum("result0" in prompt for prompt in measured) == len(measured) / 2 > 0


def test_an_agents_history_is_run_once_for_all_turns_and_trains_the_same_drafter(job, tmp_path, monkeypatch):
    monkeypatch.setattr("draftsmith.models.prefix_cache.BLOCK_SIZE", 4)
    num_tokens = []
    forward = LlamaModel.forward
    spy = lambda model, input_ids, **rest: num_tokens.append(input_ids.numel()) or forward(model, input_ids, **rest)  # noqa: E731
    arguments = job(
        target=tiny.save(tmp_path / "target", max_position_embeddings=1024),
        prompts=agent_log(tmp_path / "log.jsonl", 3, steps=16),
        draft=None,
        corpus__keep_states_gb=0,
        corpus__max_new_tokens=4,
        train__heldout_rows=0,
        train__max_steps=12,
        train__batch_rows=4,
        eval__policy="chain:2",
    )
    corpus = Corpus(draftsmith.build_corpus("medusa", **arguments))
    monkeypatch.setattr(LlamaModel, "forward", spy)

    def train(name):
        num_tokens.clear()
        run = draftsmith.train_drafter("medusa", **arguments | {"corpus": corpus.folder, "out": tmp_path / name})
        return load_file(run / "drafter/model.safetensors"), sum(num_tokens) / corpus.manifest.counts["tokens"]

    cached, share_cached = train("cached")
    monkeypatch.setattr(PrefixCache, "if_fast", lambda *_: None)
    whole, share_whole = train("whole")
    assert share_cached < 0.3 and share_whole >= 1
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=1e-3)

    dataset = CorpusDataset(corpus, batch_size=5, heldout_size=0, seed=0)
    epoch = [tuple(each.token_ids) for step in range(dataset.steps_per_epoch) for each in dataset.examples(step)]
    assert sorted(epoch) == sorted(tuple(row["token_ids"]) for row in rows_of(arguments["out"]))


def test_replay_with_a_prefix_cache_gives_the_engines_own_rounds(monkeypatch):
    monkeypatch.setattr("draftsmith.models.prefix_cache.BLOCK_SIZE", 4)
    monkeypatch.setattr("draftsmith.engine.replay._MAX_TRACE_TOKENS", 200)
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter("eagle3", target)
    engine = tiny.engine(target, drafter, "tree:32")
    history = tiny.ragged_prompts([80])[0]
    outputs = engine.generate([Request(history[:end], 8) for end in range(50, 81, 5)])
    monkeypatch.setattr(target, "forward", None)
    traces = list(TargetTrace.in_batches(target, outputs, [drafter], 4))
    replayed = [each for trace in traces for each in ReplayEngine(target, trace, engine.config, drafter).run()]
    accepted = [[stats.num_accepted for stats in each.rounds] for each in outputs]
    assert [[stats.num_accepted for stats in each.rounds] for each in replayed] == accepted
    assert len(traces) == 4 and any(map(any, accepted))
