"""Users' text in the report's files, the command that repeats it, and the metric for `evaluate`."""

import csv
import json
import shlex
from types import SimpleNamespace

import pytest
import tiny

import draftsmith
from draftsmith.cli.app import main
from draftsmith.engine.engine import Request, RequestOutput, RoundStats
from draftsmith.eval.samples import sample_replies
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation

OPTIONS = {"device": "cpu", "dtype": "float32", "max_new_tokens": 9, "timed_rows": 0}
PROMPTS = ["=HYPERLINK(1);+2", "  @SUM(A1)", "<script>alert(1)</script> **secret**"]


@pytest.fixture
def prompts(tmp_path):
    return tiny.write_rows(tmp_path / "my prompts.jsonl", [{"q": text, "category": "-<i>|x"} for text in PROMPTS])


def test_prompts_and_categories_stay_text_in_every_file(models, prompts, tmp_path):
    draftsmith.evaluate(models["target"], prompts={"path": prompts, "column": "q"}, out=tmp_path, **OPTIONS)
    with (tmp_path / "report.csv").open(encoding="utf-8-sig", newline="") as sheet:
        rows = list(csv.DictReader(sheet))
    assert {row["prompt"].strip() for row in rows} == {"'" + PROMPTS[0], "'" + PROMPTS[1], PROMPTS[2]}
    assert {row["category"] for row in rows} == {"'-<i>|x"}
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;alert(1)" in page
    assert r"-\<i\>\|x" in (tmp_path / "report.md").read_text()


def test_the_reports_command_repeats_it_and_a_flag_leaves_the_text_out(models, prompts, tmp_path, monkeypatch):
    source, out = {"path": prompts, "column": "q"}, tmp_path / "my report"
    first = draftsmith.evaluate(models["target"], prompts=source, out=out, seed=3, temperature=0.7, **OPTIONS)
    monkeypatch.setattr("sys.argv", [*shlex.split(first["command"]), "--no-text"])
    with pytest.raises(SystemExit, match="0"):
        main()
    again = tmp_path / "my report-again"
    assert json.loads((again / "report.json").read_text())["by_prompt"] == first["by_prompt"]
    for folder, has_text in ((out, True), (again, False)):
        assert any(b"secret" in path.read_bytes() for path in folder.glob("report.*")) == has_text


def test_a_reply_is_cut_where_the_target_stepped_in():
    chat = ChatTokenizer.__new__(ChatTokenizer)
    chat.stop_ids, chat.tokenizer = (), SimpleNamespace(decode=lambda ids, **_: bytes(ids).decode(errors="replace"))
    rounds = [RoundStats(2, 3, 4, 0), RoundStats(0, 1, 4, 0), RoundStats(2, 2, 2, 0), RoundStats(1, 1, 4, 0)]
    reply = RequestOutput(0, Request([1], 9), list("abcdé".encode()) + list(b"fgh"), rounds)
    (sample,) = sample_replies(chat, [Conversation([{"role": "user", "content": "hi"}])], [[reply]])
    kinds = ["target", "accepted", "corrected", "accepted", "target", "accepted"]
    assert sample == {"prompt": "hi", "pieces": list(zip(kinds, ["a", "bc", "d", "éf", "g", "h"], strict=True))}


def test_evaluate_loads_the_metric(tmp_path, monkeypatch):
    evaluate = pytest.importorskip("evaluate")
    monkeypatch.setattr("evaluate.config.HF_MODULES_CACHE", tmp_path / "modules")
    metric = evaluate.load(draftsmith.ACCEPTANCE_METRIC, cache_dir=str(tmp_path))
    found = metric.compute(accepted=[[2, 0], [4]], drafted=[[4, 4], [4]])
    assert (found["accepted_length"], found["acceptance_rate"], found["wasted_drafts"]) == (9 / 3, 6 / 8, 0.5)
    assert [(row["accepted"], row["judged"]) for row in found["by_position"]] == [(2, 3), (2, 2), (1, 2), (1, 1)]
    assert metric.compute(accepted=[[4]], drafted=[[4]], new_tokens=[5])["accepted_length"] == 4
    with pytest.raises(draftsmith.DraftsmithError, match="accepted <= drafted"):
        metric.compute(accepted=[[3]], drafted=[[2]])
