"""What users stored with the first release opens whole, and their runs go on where they were cut off."""

import json
from pathlib import Path

import pytest
import torch
from helpers import later_release
from helpers.run_folder import rows_of
from released.record import CPU, RECORD
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import draftsmith


def decoded(drafter):
    responses = draftsmith.generate("target", drafter, prompts="learnt.jsonl", max_new_tokens=12, **CPU)
    return [{"token_ids": response.token_ids, "rounds": response.rounds} for response in responses]


@pytest.mark.parametrize("folder", RECORD["decoded"])
def test_a_drafter_or_an_export_drafts_as_it_did(released, folder):
    expected = RECORD["decoded"][folder]
    assert decoded(folder) == expected
    # It knows these responses by heart, so a weight that was lost or misread would have cost rounds.
    assert sum(response["rounds"] for response in expected) < 0.6 * sum(
        len(response["token_ids"]) for response in expected
    )


@pytest.mark.parametrize("family", ["eagle3", "dflash", "dspark", "medusa", "distillspec"])
def test_a_drafter_exports_the_tensors_that_it_did(released, family):
    draftsmith.export_drafter(f"drafters/{family}", format="vllm", out="again", target="target", device="cpu")
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("again", f"exports/{family}-vllm"))
    torch.testing.assert_close(ours, theirs)


def finished_work(run):
    """Each file that a run must not write again, with the time of its last change."""
    patterns = ["corpus/*.parquet", "corpus/prompts/*.jsonl", "corpus/states-*/*/*.safetensors"]
    patterns += ["stages/*/checkpoint-*/*", "drafter/*.safetensors"]
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in run.glob(pattern)}


@pytest.mark.parametrize("start", ["its command", "its recipe.yaml"])
@pytest.mark.parametrize("name", RECORD["runs"])
def test_a_run_goes_on_to_the_drafter_that_it_would_have_given(released, name, start, monkeypatch):
    call = RECORD["runs"][name]
    run = Path("runs", name)
    before = finished_work(run)
    steps = []
    # Without a checkpoint, a first-release run takes a later release's training keys, and so ends elsewhere.
    if (name, start) != ("in-the-corpus", "its command"):
        later_release.change_recipes(monkeypatch, released / "later")
    # Counted at the optimizer, so that this holds whatever loop calls it.
    with register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer)):
        draftsmith.run(**call if start == "its command" else {"recipe": run / "recipe.yaml", "out": run})
    assert before and before.items() <= finished_work(run).items()
    assert len(steps) == {"in-the-corpus": 4, "in-the-second-stage": 2, "with-own-prompts": 2, "finished": 0}[name]
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (run / "drafter", Path("whole", name)))
    # Another CPU rounds otherwise. Going on without the optimizer's state moves the weights by 1e-5 or more.
    assert ours.keys() == theirs.keys()
    assert torch.cat([(ours[key] - theirs[key]).abs().flatten() for key in theirs]).mean() < 5e-6
    assert json.loads((run / "report/report.json").read_text())["lossless"]["identical"] == 4


def test_a_corpus_and_a_drafter_serve_a_new_run(released):
    stored = rows_of(Path("runs/finished"))
    arguments = RECORD["runs"]["finished"] | {"prompts": None, "corpus": "runs/finished/corpus", "out": "new"}
    run = draftsmith.run(**arguments | {"draft": "drafters/dflash"})
    report = json.loads((run / "report/report.json").read_text())
    assert (report["corpus"]["rows"], report["corpus"]["tokens"]) == (20, sum(len(row["token_ids"]) for row in stored))
    assert "frozen" in report["rivals"]


def test_reports_are_compared_and_quoted(released):
    names = ["runs/finished", "reports/lookup"]
    stored = [json.loads(next(Path(name).rglob("report.json")).read_text()) for name in names]
    comparison = draftsmith.compare(names, out="compared")
    for name, report in zip(names, stored, strict=True):
        assert comparison["drafters"][name]["overall"] == report["overall"]
    record = Path("runs/finished/drafter/draftsmith.json")
    record.write_text(record.read_text().replace("/tmp/draftsmith-v1", str(released)))  # where its target was
    card = draftsmith.publish("runs/finished/drafter", repo="owner/name", dry_run=True)
    assert f"{stored[0]['overall']['tokens_per_second']:.1f} against" in card
