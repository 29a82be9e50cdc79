"""Writing and reading a report's files, the command that repeats it, and the metric for `evaluate`."""

import csv
import importlib.metadata
import json
import math
import shlex
from types import SimpleNamespace

import pytest
from helpers import tiny

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.cli.app import main
from draftsmith.engine.request import Request, RequestOutput, RoundStats
from draftsmith.eval.samples import annotated_sample
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation
from draftsmith.report.files import read_report, write_report
from draftsmith.report.schema import StageResult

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
    source = {"path": prompts, "column": "q"}
    out = tmp_path / "my report"
    first = draftsmith.evaluate(models["target"], prompts=source, out=out, seed=3, temperature=0.7, **OPTIONS)
    monkeypatch.setattr("sys.argv", [*shlex.split(first["command"]), "--no-text"])
    with pytest.raises(SystemExit, match="0"):
        main()
    again = tmp_path / "my report-again"
    assert json.loads((again / "report.json").read_text())["by_prompt"] == first["by_prompt"]
    for folder, has_text in ((out, True), (again, False)):
        assert any(b"secret" in path.read_bytes() for path in folder.glob("report.*")) == has_text


@pytest.fixture(scope="module")
def stored(models, tmp_path_factory):
    options = OPTIONS | {"rows": 2, "timed_rows": 2, "batch_sizes": []}
    return draftsmith.evaluate(models["target"], out=tmp_path_factory.mktemp("report"), **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2, "overall": None}, "format version 2.*Upgrade"),
        ({"overall": {}}, "no report .overall.prompts: Field required"),
        ({"hardware": "cpu"}, "no report .hardware: "),
        ({"baseline_timings": []}, "baseline_timings differ in length"),
    ],
)
def test_a_report_that_breaks_the_schema_is_refused_with_the_key(stored, tmp_path, changes, message):
    (tmp_path / "report.json").write_text(json.dumps(stored | changes))
    with pytest.raises(DraftsmithError, match=message):
        read_report(tmp_path)


@pytest.mark.parametrize("text", ["[1]", "{}", '{"format_version": 1, "tar', "[" * 10**5], ids=len)
def test_another_file_is_no_report(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(DraftsmithError, match="or no report"):
        read_report(tmp_path / "other.json")


def test_unknown_keys_and_a_loss_that_is_not_finite_survive_reading_and_writing(stored, tmp_path):
    (tmp_path / "later.json").write_text(json.dumps(stored | {"of_a_later_release": [1]}))
    report = read_report(tmp_path / "later.json")
    assert report.to_dict() == stored | {"of_a_later_release": [1]}
    log = [{"step": 1, "loss": math.nan}]
    report.training = {"draft": StageResult(steps=1, tokens=1, skipped_steps=1, seconds=1, log=log)}
    write_report(tmp_path, report)
    assert math.isnan(read_report(tmp_path).training["draft"].log[0]["loss"])


def test_a_checkout_that_is_not_installed_reports_its_version(models, tmp_path, monkeypatch):
    installed = importlib.metadata.version("draftsmith")
    distribution = importlib.metadata.distribution
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: distribution(name.replace("draftsmith", "?")))
    assert draftsmith.evaluate(models["target"], out=tmp_path, rows=1, **OPTIONS)["versions"]["draftsmith"] == installed


def test_a_response_is_cut_where_the_target_stepped_in():
    chat = ChatTokenizer.__new__(ChatTokenizer)
    chat.stop_ids = ()
    chat.tokenizer = SimpleNamespace(decode=lambda ids, **_: bytes(ids).decode(errors="replace"))
    rounds = [RoundStats(2, 3, 4, 0), RoundStats(0, 1, 4, 0), RoundStats(2, 2, 2, 0), RoundStats(1, 1, 4, 0)]
    output = RequestOutput(0, Request([1], 9), list("abcdé".encode()) + list(b"fgh"), rounds)
    sample = annotated_sample(chat, Conversation([{"role": "user", "content": "hi"}]), output)
    kinds = ["target", "accepted", "corrected", "accepted", "target", "accepted"]
    assert dict(sample) == {"prompt": "hi", "pieces": list(zip(kinds, ["a", "bc", "d", "éf", "g", "h"], strict=True))}


def test_evaluate_loads_the_metric(tmp_path, monkeypatch):
    evaluate = pytest.importorskip("evaluate")
    monkeypatch.setattr("evaluate.config.HF_MODULES_CACHE", tmp_path / "modules")
    metric = evaluate.load(draftsmith.ACCEPTANCE_METRIC, cache_dir=str(tmp_path))
    found = metric.compute(accepted=[[2, 0], [4]], drafted=[[4, 4], [4]])
    assert (found["accepted_length"], found["acceptance_rate"], found["wasted_drafts"]) == (9 / 3, 6 / 8, 0.5)
    assert [(row["accepted"], row["judged"]) for row in found["by_position"]] == [(2, 3), (2, 2), (1, 2), (1, 1)]
    assert metric.compute(accepted=[[4]], drafted=[[4]], new_tokens=[5])["accepted_length"] == 4
    with pytest.raises(DraftsmithError, match="accepted <= drafted"):
        metric.compute(accepted=[[3]], drafted=[[2]])
