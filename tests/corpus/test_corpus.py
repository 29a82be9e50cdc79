import json

import pytest
from helpers import tiny
from helpers.run_folder import rows_of

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus import builder
from draftsmith.corpus.responses import TurnTokens, join_turns
from draftsmith.engine.multi_turn import turns
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation

ADDS_BOS = "{{ bos_token }}" + tiny.CHATML
REWRITES_HISTORY = tiny.CHATML.replace("{{ m.content }}", "{{ '...' if m.role == 'assistant' else m.content }}")


def manifest(run):
    return json.loads((run / "corpus/manifest.json").read_text())


def turns_of(row):
    """Return each response in a row of a shard, with all the tokens before it."""
    ids = row["token_ids"]
    mask = [*row["reply_mask"], False]
    starts = [index for index in range(1, len(ids)) if mask[index] and not mask[index - 1]]
    return [(ids[:start], ids[start : mask.index(False, start)]) for start in starts]


def message(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize("template", [tiny.CHATML, ADDS_BOS, REWRITES_HISTORY], ids=["plain", "bos", "rewrites"])
def test_ids_are_the_served_prompt_and_the_generated_response_turn_by_turn(job, tmp_path, template):
    target = tiny.save(tmp_path / "target", template)
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"turns": ["first", "second", "third"], "category": "talk"}])
    run = draftsmith.build_corpus("distillspec", **job(target=target, prompts=prompts, corpus__temperature=0))
    tokenizer = tiny.tokenizer(template)
    history = []
    expected = []
    for text in ("first", "second", "third"):
        history.append(message("user", text))
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        expected.append((prompt, tiny.reference_greedy(tiny.model(), prompt, 12, tiny.END)))
        history.append(message("assistant", tokenizer.decode(expected[-1][1], skip_special_tokens=True)))
    rows = rows_of(run)
    assert [turn for row in rows for turn in turns_of(row)] == expected
    assert expected[0][0].count(tiny.BOS) == (template == ADDS_BOS)
    assert {row["category"] for row in rows} == {"talk"}
    assert len(rows) == 3 or template != REWRITES_HISTORY


def test_role_markers_inside_a_response_stay_part_of_it():
    marker = [tiny.START, 50, 51]
    answered = [TurnTokens([7], [8, *marker]), TurnTokens([7, 8, *marker, 9], [10]), TurnTokens([7, 99], [11])]
    examples = join_turns(answered, Conversation([]))
    assert [example.token_ids for example in examples] == [[7, 8, *marker, 9, 10], [7, 99, 11]]
    assert [list(map(int, example.loss_mask)) for example in examples] == [[0, 1, 1, 1, 1, 0, 1], [0, 0, 1]]


def test_a_base_model_continues_plain_text(job, tmp_path):
    target = tiny.save(tmp_path / "base", None)
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "Once"}])
    run = draftsmith.build_corpus("distillspec", **job(target=target, prompts=prompts, corpus__temperature=0))
    prompt = [tiny.BOS, *tiny.tokenizer().convert_tokens_to_ids(list("Once"))]
    assert turns_of(*rows_of(run)) == [(prompt, tiny.reference_greedy(tiny.model(), prompt, 12, tiny.END))]


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "base"])
def test_without_prompts_the_target_writes_its_own(job, tmp_path, template):
    target = tiny.save(tmp_path / "target", template)
    rows = rows_of(draftsmith.build_corpus("distillspec", **job(target=target, prompts=None, corpus__rows=15)))
    prompts = {tiny.tokenizer().decode(turns_of(row)[0][0]) for row in rows}
    assert len(prompts) == len(rows) == 15
    assert all(prompt.startswith("<|start|>user\n" if template else "<|bos|>") for prompt in prompts)


def test_varied_prompts_have_openings_and_two_follow_up_turns(job, tmp_path, monkeypatch):
    monkeypatch.setattr("draftsmith.corpus.prompt_variety._OPENINGS", ("Who was", "Compare"))
    monkeypatch.setattr("draftsmith.corpus.prompt_variety._FOLLOW_UPS", ("Go on.", "Shorter."))
    arguments = job(prompts=None, corpus__rows=40, corpus__varied_prompts=True)
    rows = rows_of(draftsmith.build_corpus("distillspec", **arguments))
    assert sum(len(turns_of(row)) for row in rows) == 3 * 40
    last_prompts = {row["prompt_key"]: tiny.tokenizer().decode(turns_of(row)[-1][0]) for row in rows}.values()
    assert all("user\nGo on.<|end|>" in text and "user\nShorter.<|end|>" in text for text in last_prompts)
    with_opening = sum(text.startswith(("<|start|>user\nWho was", "<|start|>user\nCompare")) for text in last_prompts)
    assert 20 < with_opening < len(last_prompts) == 40


def test_a_base_model_gets_no_follow_up_turns(job, tmp_path):
    arguments = job(target=tiny.save(tmp_path / "target", None), prompts=None, corpus__rows=15)
    plain = rows_of(draftsmith.build_corpus("distillspec", **arguments))
    arguments["overrides"]["corpus.varied_prompts"] = True
    assert rows_of(draftsmith.build_corpus("distillspec", **arguments | {"out": tmp_path / "varied"})) == plain


def test_given_answers_make_a_fixed_set_or_a_mix(job, tmp_path):
    given = [{"question": f"q{n}", "answer": "yes"} for n in range(40)]
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [*given, {"question": "open"}])

    def answers(share):
        run = draftsmith.build_corpus(
            "distillspec", **job(prompts=prompts, out=tmp_path / str(share), corpus__given_answers=share)
        )
        return [tiny.tokenizer().decode(turns_of(row)[0][1]) for row in rows_of(run)], manifest(run)["counts"]

    fixed, counts = answers(1)
    assert fixed == ["yes<|end|>"] * 40
    assert counts["without_answer"] == 1
    mixed, _ = answers(0.5)
    assert len(mixed) == 41 and 10 < mixed.count("yes<|end|>") < 30


def test_what_is_dropped_or_truncated_is_counted(job, tmp_path):
    texts = ["a", "b", "a", "c", "e1", "x" * 600]
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in texts])
    run = draftsmith.build_corpus("distillspec", **job(prompts=prompts, corpus__max_prompt_tokens=100, eval__rows=1))
    rows = rows_of(run)
    counts = manifest(run)["counts"]
    assert counts.items() >= {"read": 6, "duplicates": 1, "evaluation_prompts": 1, "too_long": 1, "rows": 3}.items()
    assert counts["truncated_replies"] == sum(row["token_ids"][-1] != tiny.END for row in rows) > 0
    assert counts["reply_tokens"] == sum(sum(row["reply_mask"]) for row in rows)


def test_a_conversation_that_outgrows_the_context_keeps_its_earlier_turns(job, tmp_path):
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"turns": ["short", "x" * 600]}])
    (row,) = rows_of(draftsmith.build_corpus("distillspec", **job(prompts=prompts)))
    assert len(turns_of(row)) == 1


def test_an_interrupted_build_resumes_from_its_last_whole_shard(job, tmp_path, monkeypatch):
    whole = draftsmith.build_corpus("distillspec", **job(out=tmp_path / "whole", corpus__shard_rows=6))
    write = builder.write_shard
    written = []

    def interrupt(path, *arguments):
        written.append(path.name)
        if len(written) == 3:
            raise KeyboardInterrupt
        write(path, *arguments)

    monkeypatch.setattr(builder, "write_shard", interrupt)
    with pytest.raises(KeyboardInterrupt):
        draftsmith.build_corpus("distillspec", **job(corpus__shard_rows=6))
    with pytest.raises(DraftsmithError, match="unfinished"):
        draftsmith.run("distillspec", **job(corpus=tmp_path / "run", out=tmp_path / "other"))
    resumed = draftsmith.build_corpus("distillspec", **job(corpus__shard_rows=6, corpus__batch_size=2))
    assert written == [f"shard-0000{index}.parquet" for index in (0, 1, 2, 2, 3)]
    assert rows_of(resumed) == rows_of(whole)
    assert manifest(resumed) == manifest(whole)


def test_a_damaged_shard_is_named_and_can_be_written_again(job):
    run = draftsmith.build_corpus("distillspec", **job(corpus__shard_rows=6))
    rows = rows_of(run)
    shard = run / "corpus/shard-00001.parquet"
    shard.write_bytes(shard.read_bytes()[:200])
    with pytest.raises(DraftsmithError, match=r"shard-00001\.parquet is missing or damaged"):
        draftsmith.train_drafter("distillspec", **job(corpus__shard_rows=6))
    shard.unlink()
    assert rows_of(draftsmith.build_corpus("distillspec", **job(corpus__shard_rows=6))) == rows


def test_template_options_are_the_same_in_corpus_report_and_generation(job, tmp_path, monkeypatch):
    target = tiny.save(tmp_path / "target", tiny.CHATML + "{% if thinking %}<think>{% endif %}")
    encode = ChatTokenizer.encode
    prompts = []
    monkeypatch.setattr(ChatTokenizer, "encode", lambda *arguments: prompts.append(encode(*arguments)) or prompts[-1])
    run = draftsmith.run(
        "distillspec", **job(target=target, template__system="Be brief.", template__options={"thinking": True})
    )
    draftsmith.generate(drafter=run / "drafter", prompt="later", max_new_tokens=2, device="cpu")
    texts = [tiny.tokenizer().decode(prompt.token_ids) for prompt in prompts]
    assert all(text.startswith("<|start|>system\nBe brief.") and text.endswith("<think>") for text in texts)
    assert all(any(word in text for text in texts) for word in ("q7", "e1", "later"))


def test_tools_and_images_that_the_target_will_not_see_are_named(job, tmp_path, caplog):
    caplog.set_level("WARNING", "draftsmith")  # A test of the CLI may have left it at INFO.
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What is it?"}]
    rows = [{"messages": [message("user", "Call f.")], "tools": tools}, {"messages": [message("user", parts)]}]
    prompts = tiny.write_rows(tmp_path / "p.jsonl", rows)
    draftsmith.build_corpus("distillspec", **job(prompts=prompts))
    assert f"not see the tools in {prompts}:1" in caplog.text
    assert f"not see the images or other media in {prompts}:2" in caplog.text
    caplog.clear()
    target = tiny.save(tmp_path / "target", "{{ tools[0].function.name if tools }}" + tiny.CHATML)
    draftsmith.build_corpus("distillspec", **job(target=target, prompts=prompts, out=tmp_path / "b"))
    assert "the tools" not in caplog.text


def test_a_chat_with_tool_calls_keeps_its_own_history_and_any_other_takes_the_targets():
    call = message("assistant", "", tool_calls=[{"function": {"name": "f"}}])
    opening = [message("user", "a"), call, message("tool", "1"), message("tool", "2")]
    conversation = Conversation([*opening, message("assistant", "given"), message("user", "b")])
    ours = message("assistant", "ours")
    remaining = turns(conversation)
    assert next(remaining).history == opening[:1]
    assert remaining.send(ours).history == opening
    assert remaining.send(ours).history == conversation.messages
    assert [turn.history for turn in turns(conversation, keep_earlier_answers=True)] == [conversation.messages]
    remaining = turns(Conversation([message("user", "a"), message("assistant", "given"), message("user", "b")]))
    next(remaining)
    assert remaining.send(ours).history == [message("user", "a"), ours, message("user", "b")]
