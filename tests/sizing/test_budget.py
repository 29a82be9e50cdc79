"""A run keeps to its budget. No test here depends on a real time."""

import json
import math
import re
from types import SimpleNamespace

import pytest
from helpers import tiny
from helpers.corpora import prompt_keys

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus import builder
from draftsmith.corpus.reader import Corpus
from draftsmith.eval.scaling import project_doubling
from draftsmith.pipeline import budget
from draftsmith.prompts import PromptSource, select_prompts
from draftsmith.sizing.devices import Devices
from draftsmith.sizing.work import best_work
from draftsmith.train.loop import TrainingLoop


@pytest.fixture
def machine(monkeypatch):
    """A prompt takes 4 s to answer, an epoch 2 s for each prompt, and the report no time. The clock stands still."""
    machine = SimpleNamespace(now=0.0, corpus_slowdown=1, stage_minutes=[])
    clock = SimpleNamespace(monotonic=lambda: machine.now)
    for module in ("pipeline.budget", "commands.run", "pipeline.run"):
        monkeypatch.setattr(f"draftsmith.{module}.time", clock)
    devices = Devices("a double", 1, False, 16e9, 1e9, 1e9, 4)
    monkeypatch.setattr("draftsmith.pipeline.run_sizes.present_devices", lambda *_: devices)
    monkeypatch.setattr("draftsmith.sizing.projection._SET_UP_SECONDS", {"cpu": 0})
    monkeypatch.setattr(budget, "best_work", lambda rates, *others: best_work(rates._replace(prompt=4), *others))
    monkeypatch.setattr(budget.Budget, "_training_seconds", lambda *_: 2 * budget._STEP_SHARE)
    monkeypatch.setattr(budget, "report_seconds", lambda *_: 0)

    def steps_within(minutes, task, dataset, group):
        machine.stage_minutes.append(minutes)
        return 4

    def write_shard(path, examples, *others, write=builder.write_shard):
        machine.now += 4 * machine.corpus_slowdown * len(examples)
        write(path, examples, *others)

    monkeypatch.setattr("draftsmith.pipeline.training_stage.steps_within", steps_within)
    monkeypatch.setattr("draftsmith.corpus.builder.write_shard", write_shard)
    return machine


@pytest.fixture
def arguments(job, tmp_path, few_timings):
    prompts = tiny.write_rows(tmp_path / "many.jsonl", [{"prompt": f"q{n}"} for n in range(200)])
    given = job(draft=None, prompts=prompts, budget="10m", eval__tuning_rows=1)
    del given["overrides"]["train.max_steps"]
    return given


def num_prompts(run):
    return json.loads((run / "corpus/manifest.json").read_text())["counts"]["conversations"]


@pytest.mark.parametrize("slowdown", [1, 1.5])
def test_timing_splits_the_budget_and_training_gets_what_the_corpus_leaves(machine, arguments, slowdown):
    machine.corpus_slowdown = slowdown
    run = draftsmith.run(**arguments)
    # By hand, 600 / (4 + 2 E) prompts are worth the most at about E = 4 epochs, which gives 50.
    assert 45 <= num_prompts(run) <= 55
    (minutes,) = machine.stage_minutes
    assert 60 * minutes == pytest.approx(budget._STEP_SHARE * (600 - 4 * slowdown * num_prompts(run)), abs=0.1)
    assert json.loads((run / "report/report.json").read_text())["training"]["draft"]["steps"] == 4


def test_a_resumed_run_keeps_its_sizes_on_another_machine_and_refuses_another_budget(machine, arguments, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "run", lambda loop: (_ for _ in ()).throw(KeyboardInterrupt))
        draftsmith.train_drafter(**arguments)
    run = arguments["out"]
    before = (run / "recipe.yaml").read_text(), num_prompts(run)
    faster = Devices("a double", 1, False, 64e9, 1e13, 1e12, 4)
    monkeypatch.setattr("draftsmith.pipeline.run_sizes.present_devices", lambda *_: faster)
    draftsmith.train_drafter(**arguments)
    assert ((run / "recipe.yaml").read_text(), num_prompts(run)) == before and len(machine.stage_minutes) == 1
    with pytest.raises(DraftsmithError, match="budget was '10m', is '20m'"):
        draftsmith.train_drafter(**arguments | {"budget": "20m"})


def test_a_download_leaves_the_sizes_to_the_machine_that_trains(machine, arguments):
    run = draftsmith.download(**arguments)
    draftsmith.build_corpus(**arguments, part="0/2")
    assert not json.loads((run / "run.json").read_text())["is_sized"] and not (run / "corpus").exists()
    assert 45 <= num_prompts(draftsmith.train_drafter(**arguments)) <= 55


def test_stages_share_the_time_and_a_given_corpus_leaves_all_of_it_to_them(machine, arguments, job, tmp_path):
    corpus = draftsmith.build_corpus("medusa", **job(draft=None, out=tmp_path / "corpus"))
    draftsmith.train_drafter("medusa2", **arguments | {"corpus": corpus, "prompts": None})
    assert machine.stage_minutes == pytest.approx([5 * budget._STEP_SHARE, 10 * budget._STEP_SHARE], abs=0.01)


def test_real_timings_size_a_whole_run(arguments, monkeypatch):
    monkeypatch.setattr("draftsmith.train.time_budget._MAX_TIMED_SECONDS", 0)
    arguments["prompts"] = tiny.write_rows(
        arguments["out"].with_name("few.jsonl"), [{"prompt": f"q{n}"} for n in range(6)]
    )
    arguments["overrides"]["corpus.more_prompts"] = False
    run = draftsmith.run(**arguments | {"budget": "30m"})
    assert num_prompts(run) == 6
    assert json.loads((run / "stages/draft/stage.json").read_text())["budget_steps"] >= 1


def test_with_too_few_prompts_the_target_writes_more_like_them(machine, arguments, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    system = {"role": "system", "content": "Be brief."}
    rows = [{"messages": [system, {"role": "user", "content": f"Translate {n} to French"}]} for n in range(8)]
    run = draftsmith.build_corpus(**arguments | {"prompts": tiny.write_rows(tmp_path / "few.jsonl", rows)})
    corpus = Corpus(run)
    shards = map(corpus.shard, range(len(corpus.shard_sizes)))
    texts = [tiny.tokenizer().decode(ids) for shard in shards for ids in shard["token_ids"].to_pylist()]
    assert all(text.startswith("<|start|>system\nBe brief.<|end|><|start|>user\nTranslat") for text in texts)
    assert sum("to French" in text for text in texts) == 8
    assert corpus.manifest.counts["written_prompts"] == len(set(texts)) - 8 > 30
    assert "Your 8 prompts are too few" in caplog.text


def test_the_target_writes_no_prompt_like_a_completion_request(machine, arguments, tmp_path):
    rows = [{"url": "/v1/completions", "body": {"prompt": [5, 6, 7, number]}} for number in range(8, 16)]
    arguments["overrides"]["corpus.more_prompts"] = True
    run = draftsmith.build_corpus(**arguments | {"prompts": tiny.write_rows(tmp_path / "few.jsonl", rows)})
    assert Corpus(run).manifest.counts["conversations"] == 8


def test_doubling_is_projected_from_the_slope_over_the_logarithm_of_the_steps():
    log = [{"step": step, "eval_agreement": 0.5 + 0.05 * math.log2(step / 800)} for step in (200, 400, 600, 800)]
    stage = SimpleNamespace(steps=800, tokens=9, log=[{"step": 0, "eval_agreement": 0.0}, *log])
    positions = [SimpleNamespace(acceptance_rate=0.5)] * 2
    report = SimpleNamespace(
        overall=SimpleNamespace(accepted_length=1.75), training={"draft": stage}, by_position=positions
    )
    scaling = project_doubling(report)
    assert scaling.doubling_gain == pytest.approx(0.55 + 0.55**2 - 0.75)
    assert scaling.doubling_gain_ci == pytest.approx((0.525 + 0.525**2 - 0.75, 0.575 + 0.575**2 - 0.75))
    stage.log.pop()
    assert project_doubling(report) is None


def test_a_larger_budget_spends_only_the_difference(machine, arguments):
    run = draftsmith.train_drafter(**arguments)
    first = num_prompts(run)
    machine.now = 0
    draftsmith.train_drafter(out=run, budget="25m", extend=True)
    added = num_prompts(run) - first
    assert added > 0
    assert 60 * machine.stage_minutes[1] == pytest.approx(budget._STEP_SHARE * (900 - 4 * added), abs=0.1)
    assert len(set(prompt_keys(run))) == first + added
    with pytest.raises(DraftsmithError, match=r"A budget of 26m is too small.*about --budget (2[6-9]|3\d)m"):
        draftsmith.train_drafter(out=run, budget="25m1s", extend=True)


def test_an_extension_whose_prompts_are_all_answered_has_the_target_write_more(machine, arguments, tmp_path):
    rows = [{"prompt": f"Translate {n} to French", "chat_template_kwargs": {"style": "brief"}} for n in range(8)]
    run = draftsmith.train_drafter(**arguments | {"prompts": tiny.write_rows(tmp_path / "few.jsonl", rows)})
    first = num_prompts(run)
    draftsmith.train_drafter(out=run, budget="20m", extend=True)
    assert Corpus(run).manifest.counts["written_prompts"] == len(set(prompt_keys(run))) - first > 20
    written = select_prompts([PromptSource(path=str(run / "corpus/prompts"))], None, seed=0)
    assert all(prompt.template_kwargs == {"style": "brief"} for prompt in written)


def test_a_built_in_recipe_has_a_default_budget(machine, arguments):
    del arguments["budget"]
    run = draftsmith.train_drafter("medusa", **arguments)
    assert 45 <= num_prompts(run) <= 55


def test_a_corpus_that_a_budget_sized_serves_another_recipe_in_the_same_folder(machine, arguments):
    del arguments["budget"]
    run = draftsmith.build_corpus("eagle3", **arguments)
    before = prompt_keys(run)
    draftsmith.train_drafter("medusa", **arguments)
    assert prompt_keys(run) == before and (run / "drafter").is_dir()


def test_a_corpus_from_before_there_were_varied_prompts_serves_another_recipe(machine, arguments):
    arguments["prompts"] = None
    overrides = arguments["overrides"] | {"corpus.varied_prompts": False}
    run = draftsmith.build_corpus("eagle3", **arguments | {"overrides": overrides})
    for name in ("run.json", "corpus/manifest.json"):
        text, count = re.subn(
            r'\s*"(corpus\.)?varied_prompts": false,|,\s*"corpus\.varied_prompts": false', "", (run / name).read_text()
        )
        assert count
        (run / name).write_text(text)
    before = prompt_keys(run)
    assert prompt_keys(draftsmith.train_drafter("medusa", **arguments)) == before


def test_auto_trains_the_method_that_it_names_on_a_corpus_that_was_written_for_another(machine, arguments):
    draftsmith.build_corpus(**arguments)
    run = draftsmith.train_drafter(**arguments, engine="transformers")
    assert json.loads((run / "drafter/draftsmith.json").read_text())["family"] == "dflash"


def test_the_recipe_of_a_default_budget_runs_again_on_its_corpus(machine, arguments, tmp_path):
    run = draftsmith.train_drafter(**arguments | {"budget": None})
    again = draftsmith.train_drafter(run / "recipe.yaml", corpus=run, out=tmp_path / "again")
    assert (again / "drafter").exists() and len(machine.stage_minutes) == 2


def test_a_limit_that_is_set_after_the_corpus_was_sized_wins(machine, arguments):
    run = draftsmith.build_corpus(**arguments)
    arguments["overrides"]["train.max_steps"] = 7
    draftsmith.train_drafter(**arguments)
    assert json.loads((run / "stages/draft/stage.json").read_text())["result"]["steps"] == 7


def test_under_a_default_budget_a_job_array_writes_the_corpus_as_stated(arguments, monkeypatch, caplog):
    monkeypatch.setattr("draftsmith.sizing.sizes._TUNED_HIDDEN_SIZE", 1)  # This makes the target a large one.
    del arguments["budget"]
    for part in ("0/2", "1/2"):
        run = draftsmith.build_corpus("eagle3", **arguments, part=part)
    assert len(Corpus(run)) == 200 and "512 prompts are few for this target" in caplog.text
    draftsmith.train_drafter("eagle3", **arguments | {"overrides": arguments["overrides"] | {"train.max_steps": 2}})
    assert len(Corpus(run)) == 200 and json.loads((run / "run.json").read_text())["is_sized"]
    draftsmith.train_drafter(out=run, extend=True, overrides={"train.max_steps": 3, "corpus.rows": 200})
    assert json.loads((run / "run.json").read_text())["is_sized"] and (run / "earlier-1/drafter").is_dir()


def test_an_acceptance_head_keeps_its_own_policies_and_learning_rate(machine, arguments, job, tmp_path):
    draft = draftsmith.train_drafter("eagle3", **job(draft=None, out=tmp_path / "first")) / "drafter"
    recipe = draftsmith.estimate("specdec++", **arguments | {"draft": draft})["recipe"]
    assert all("risk=" in policy for policy in recipe["eval"]["candidates"])
    assert recipe["train"]["learning_rate"] == 3e-4
