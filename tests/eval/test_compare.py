import json
import shutil

import pytest
from helpers import tiny

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.commands.compare import comparison_text
from draftsmith.report.files import read_report
from draftsmith.report.text import verdict


@pytest.fixture
def report_folder(models, job, tmp_path, cpu_options):
    def write(name, target=models["target"], drafter="lookup", **changes):
        options = {"prompts": job()["eval_prompts"], "timed_rows": 2, "batch_sizes": [], **cpu_options} | changes
        draftsmith.evaluate(target, drafter, out=tmp_path / name, **options)
        return tmp_path / name

    return write


def test_a_real_lead_is_told_from_noise(models, job, tmp_path, cpu_options):
    same_draft = tiny.save(tmp_path / "same", seed=1, hidden_size=24, num_hidden_layers=1)
    drafters = [models["draft"], models["target"], same_draft]
    options = {"prompts": job()["prompts"], "timed_rows": 0, "policy": "chain:3", "out": tmp_path / "compared"}
    comparison = draftsmith.compare(drafters, target=models["target"], **options, **cpu_options)
    assert list(comparison["drafters"]) == [models["target"], models["draft"], same_draft]
    assert [pair["length"] for pair in comparison["pairs"]] == ["longer", "longer", "within noise"]
    assert comparison["drafters"][models["target"]]["overall"]["acceptance_rate"] == 1  # it drafts for itself
    assert "is ahead in accepted length" in (tmp_path / "compared/comparison.md").read_text()
    assert "No clear winner" in comparison_text(comparison | {"pairs": comparison["pairs"][2:]})


def test_figures_on_a_drafters_own_corpus_say_so(job, tmp_path, cpu_options):
    drafter = draftsmith.train_drafter("medusa", **job(draft=None)) / "drafter"
    options = {"prompts": [job()["prompts"], job()["eval_prompts"]], "timed_rows": 0, **cpu_options}
    draftsmith.evaluate(drafter=drafter, out=tmp_path / "report", **options)
    assert "on 24 prompts. The drafter's corpus holds 20 of them" in verdict(read_report(tmp_path / "report"))[0]
    text = comparison_text(draftsmith.compare([drafter, "lookup"], **options))
    assert text.count("in its corpus") == text.count("drafter (20 of the prompts are in its corpus)") == 1
    # Another drafter in the run's folder need not have been trained there.
    other = shutil.copytree(drafter, drafter.with_name("other"))
    assert draftsmith.evaluate(drafter=other, out=tmp_path / "other", **options)["prompts_in_corpus"] == 0


def test_reports_are_ranked_by_their_stored_timings(report_folder, tmp_path):
    slow = report_folder("slow") / "report.json"
    report = json.loads(slow.read_text())
    for key in ("prompts_in_corpus", "execution", "baseline_execution", "unfair_speedup", "fallbacks"):
        del report[key]  # an earlier report may lack it
    report["overall"]["speedup"] /= 3
    for timing in report["timings"]:
        timing["seconds"] *= 3
    fast = shutil.copytree(slow.parent, tmp_path / "fast")
    slow.write_text(json.dumps(report))
    (pair,) = draftsmith.compare([slow, fast])["pairs"]
    assert (pair["first"], pair["second"]) == (str(fast), str(slow))
    assert pair["speed_ratio"] == pytest.approx(3)


def test_reports_are_compared_only_if_they_measured_alike(report_folder, models, job):
    first = report_folder("first")
    assert len(draftsmith.compare([first, report_folder("second", drafter=models["draft"])])["drafters"]) == 2
    differences = {
        "prompts": {"prompts": job()["prompts"], "rows": 4},
        "target": {"target": models["draft"]},
        "temperature": {"temperature": 1},
        "max_new_tokens": {"max_new_tokens": 5},
    }
    for name, changes in differences.items():
        with pytest.raises(DraftsmithError, match=f"they differ in {name}"):
            draftsmith.compare([first, report_folder(name, **changes)])
    with pytest.raises(DraftsmithError, match="only reports and no settings"):
        draftsmith.compare([first, "lookup"])
