"""Running again skips what is done, never reuses stale work, and deletes nothing."""

import errno
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from helpers import tiny

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.utils.files import run_lock


def contents(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def test_a_finished_run_is_not_repeated_even_from_its_resolved_recipe(job, monkeypatch):
    run = draftsmith.run("adaspec", **job())
    before = contents(run)
    tiny.forbid_loading(monkeypatch)
    draftsmith.run("adaspec", **job())
    draftsmith.run(run / "recipe.yaml", out=run)
    assert contents(run) == before
    report = json.loads((run / "report/report.json").read_text())
    assert report["rivals"].keys() == {"undistilled", "lookup"} and list(report["training"]) == ["reference", "draft"]


def test_each_changed_input_is_refused_by_name_before_any_weights_load(job, tmp_path, monkeypatch):
    run = draftsmith.train_drafter("distillspec", **job())
    before = contents(run)
    tiny.forbid_loading(monkeypatch)
    changes = [
        ("template", {"target": tiny.save(tmp_path / "template", "!" + tiny.CHATML)}),
        ("template", {"template__system": "Be brief."}),
        ("target", {"target": tiny.save(tmp_path / "target", seed=9)}),
        ("corpus.max_new_tokens was 12, is 13", {"corpus__max_new_tokens": 13}),
        ("seed", {"overrides": {"seed": 1}}),
        (
            "draft",
            {"draft": tiny.save(tmp_path / "draft", seed=1, hidden_size=24, num_hidden_layers=1, vocab_size=128)},
        ),
        ("train.learning_rate", {"train__learning_rate": 0.1}),
        ("drafter.lora", {"drafter__lora": {"rank": 2}}),
    ]
    for cause, change in changes:
        with pytest.raises(DraftsmithError, match=rf"another run \({cause}.*another --out"):
            draftsmith.run("distillspec", **job(**change))
    draftsmith.build_corpus("adaspec", **job())
    with pytest.raises(DraftsmithError, match="another run"):
        draftsmith.run("adaspec", **job())
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "the same file, with other contents"}])
    with pytest.raises(DraftsmithError, match=r"another run \(corpus.prompts"):
        draftsmith.run("distillspec", **job())
    assert contents(run) == before


def test_other_evaluation_settings_redo_only_the_report_and_keep_the_old_one(job):
    run = draftsmith.run("distillspec", **job())
    old = (run / "report/report.json").read_bytes()
    trained = contents(run, "*.safetensors")
    draftsmith.run("distillspec", **job(eval__policy="tree:5", train__save_steps=1, eval_prompts=None, eval__rows=2))
    assert json.loads((run / "report/report.json").read_text())["policy"] == "tree:5"
    assert json.loads((run / "drafter/draftsmith.json").read_text())["policy"] == "tree:5"
    assert (run / "report/earlier-1/report.json").read_bytes() == old
    assert contents(run, "*.safetensors") == trained


def test_a_corpus_is_reused_where_it_lies_and_its_prompts_stay_out_of_the_report(job, tmp_path):
    first = draftsmith.build_corpus("distillspec", **job(out=tmp_path / "first"))
    before = contents(first)
    leaky = tiny.write_rows(tmp_path / "leaky.jsonl", [{"prompt": text} for text in ("q0", "new", "newer")])
    run = draftsmith.run("adaspec", **job(corpus=first / "corpus", prompts=None, eval_prompts=leaky))
    assert not (run / "corpus").exists() and contents(first) == before
    assert json.loads((run / "report/report.json").read_text())["overall"]["prompts"] == 2
    with pytest.raises(DraftsmithError, match="another template"):
        draftsmith.run("adaspec", **job(corpus=first, out=tmp_path / "other", template__system="Be brief."))


def test_a_folder_of_other_files_is_left_alone(job, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/thesis.tex").write_text("mine")
    with pytest.raises(DraftsmithError, match="not a run's"):
        draftsmith.run("distillspec", **job())
    assert contents(tmp_path / "run") == {tmp_path / "run/thesis.tex": b"mine"}


def test_two_runs_cannot_write_one_folder(job, tmp_path):
    with run_lock(tmp_path / "run"), pytest.raises(DraftsmithError, match="Another run is writing"):
        draftsmith.run("distillspec", **job())


def test_a_disk_that_is_too_small_is_known_before_any_work(job, tmp_path, monkeypatch):
    tiny.forbid_loading(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(DraftsmithError, match="disk is too full"):
        draftsmith.run("distillspec", **job())
    assert not (tmp_path / "run").exists()


def test_a_disk_that_fills_up_loses_no_finished_work(job, tmp_path, monkeypatch):
    write = pq.write_table

    def fill_up(table, path, **options):
        write(table, path, **options)
        if "00002" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DraftsmithError, match="disk is full"):
        patch.setattr(pq, "write_table", fill_up)
        draftsmith.run("distillspec", **job(corpus__shard_rows=6))
    kept = sorted(path.name for path in (tmp_path / "run/corpus").iterdir())
    assert kept == [".locks", "manifest.json", "shard-00000.parquet", "shard-00001.parquet"]
    assert (draftsmith.run("distillspec", **job(corpus__shard_rows=6)) / "report/report.md").exists()


def test_a_newer_format_is_refused_rather_than_misread(job):
    path = draftsmith.build_corpus("distillspec", **job()) / "corpus/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(DraftsmithError, match="format version 3"):
        draftsmith.run("distillspec", **job())


@pytest.mark.parametrize("record", ["corpus/manifest.json", "stages/draft/stage.json"])
def test_work_without_its_record_is_not_adopted(job, record):
    (draftsmith.train_drafter("distillspec", **job()) / record).unlink()
    with pytest.raises(DraftsmithError, match=f"{record} is missing"):
        draftsmith.run("distillspec", **job())


def test_a_draft_that_cannot_be_trained_fails_before_the_corpus_is_written(job, tmp_path):
    with pytest.raises(DraftsmithError, match=r"drafter\.lora\.modules"):
        draftsmith.run("distillspec", **job(drafter__lora={"modules": ["nowhere"]}))
    assert not (tmp_path / "run/corpus").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_temporary_folder_is_named(job, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    with pytest.raises(DraftsmithError, match=r"No space left.*TMPDIR"):
        draftsmith.run("distillspec", **job())
