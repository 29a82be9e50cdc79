"""No file of the user's is replaced, no damaged file is used, and no failure passes for a result."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import tiny
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.commands import tune
from draftsmith.drafters.record import DrafterRecord
from draftsmith.pipeline.finalize import Finalizer
from draftsmith.pipeline.run import Run

MEDUSA = {"draft": None, "eval__policy": "chain:2"}
CPU = {"device": "cpu", "max_new_tokens": 4}


def zero_a_quarter(path):
    content = path.read_bytes()
    path.write_bytes(content[: -len(content) // 4] + bytes(-(-len(content) // 4)))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def train_command(arguments, steps):
    flags = [f"--{key.replace('_', '-')}={arguments[key]}" for key in ("target", "prompts", "eval_prompts", "out")]
    flags += [f"--set={key}={value}" for key, value in (arguments["overrides"] | {"train.max_steps": steps}).items()]
    return [sys.executable, "-m", "draftsmith", "train", "--recipe=medusa", *flags]


def test_a_signal_saves_a_checkpoint_although_the_reader_of_the_log_is_gone(job, tmp_path):
    command = train_command(job(train__save_steps=10**6, **MEDUSA), steps=10**6)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("At step 0" in line for line in process.stderr)
        process.stderr.close()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 75 and list(tmp_path.glob("run/stages/draft/checkpoint-*"))


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_training_needs_no_stderr(job, tmp_path, redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *train_command(job(**MEDUSA), steps=2)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (0, b"") and (tmp_path / "run/drafter").is_dir()


def test_the_users_recipe_and_edited_card_stay(job, tmp_path):
    recipe = tmp_path / "run/recipe.yaml"
    recipe.parent.mkdir()
    recipe.write_text("# Mine.\nextends: medusa\n")
    run = draftsmith.train_drafter(recipe, **job(**MEDUSA))
    card = run / "drafter/README.md"
    card.write_text(card.read_text().replace("# medusa", "# My"))
    draftsmith.run(recipe, **job(**MEDUSA))
    assert recipe.read_text() == "# Mine.\nextends: medusa\n" and card.read_text().startswith("# My")
    assert "recipe-resolved.yaml" in json.loads((run / "report/report.json").read_text())["command"]
    assert "learning_rate" in (run / "recipe-resolved.yaml").read_text()


def test_an_edit_of_the_resolved_recipe_stays_and_an_unedited_one_follows_the_run(job):
    run = draftsmith.build_corpus("medusa", **job(**MEDUSA))
    draftsmith.build_corpus("medusa", **job(eval__rows=3, **MEDUSA))
    edited = (run / "recipe.yaml").read_text().replace("  rows: 3\n", "  rows: 2\n")
    assert "  rows: 2\n" in edited
    (run / "recipe.yaml").write_text(edited)
    draftsmith.build_corpus("medusa", **job(**MEDUSA))
    assert (run / "recipe.yaml").read_text() == edited


def test_the_users_own_report_and_comparison_are_set_aside(models, job, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    options = {"target": models["target"], "prompts": job()["eval_prompts"], "timed_rows": 0, "out": out, **CPU}
    for name in ("report.md", "comparison.md"):
        (out / name).write_text(f"My {name}")
    draftsmith.evaluate(**options)
    draftsmith.compare(["lookup", "recycling"], **options)
    assert [path.read_text() for path in sorted(out.glob("earlier-*/*"))] == ["My report.md", "My comparison.md"]


def test_changed_weights_are_noticed_under_a_folder_called_snapshots(job, tmp_path):
    target = tiny.save(tmp_path / "snapshots/best")
    draftsmith.train_drafter("medusa", **job(target=target, **MEDUSA))
    tiny.save(target, seed=5)
    with pytest.raises(DraftsmithError, match=f"target has changed: the weights of {target}.*--extend"):
        draftsmith.train_drafter("medusa", **job(target=target, **MEDUSA))


def test_changed_prompts_are_named_by_their_file(job, tmp_path):
    arguments = job()
    draftsmith.build_corpus("distillspec", **arguments)
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "new"}])
    with pytest.raises(DraftsmithError, match=r"corpus\.prompts has changed: the prompts from \S+prompts\.jsonl\)"):
        draftsmith.build_corpus("distillspec", **arguments)


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_swapped_shard_is_refused(job, is_finished):
    corpus = draftsmith.build_corpus("distillspec", **job(corpus__shard_rows=5)) / "corpus"
    shutil.copyfile(corpus / "shard-00000.parquet", corpus / "shard-00001.parquet")
    if not is_finished:
        (corpus / "shard-00003.parquet").unlink()
    with pytest.raises(DraftsmithError, match=r"shard-00001\.parquet is not the shard"):
        draftsmith.train_drafter("distillspec", **job(corpus__shard_rows=5))


def test_a_manifest_that_lost_a_shard_is_refused(job):
    run = draftsmith.build_corpus("distillspec", **job(corpus__shard_rows=5))
    edit_json(run / "corpus/manifest.json", shard_sizes=[5, 5, 5], shard_checksums=None)
    with pytest.raises(DraftsmithError, match="does not list all the examples"):
        draftsmith.train_drafter("distillspec", **job(corpus__shard_rows=5))


def test_damaged_hidden_states_are_computed_again_and_those_without_a_checksum_still_serve(job, tmp_path, caplog):
    run = draftsmith.train_drafter("medusa", **job(corpus__shard_rows=10, **MEDUSA))
    damaged, older = sorted(run.glob("corpus/states-*/*/*.safetensors"))
    expected = load_file(damaged)["states"].clone()
    zero_a_quarter(damaged)
    save_file({"states": load_file(older)["states"].clone()}, older)
    draftsmith.train_drafter("medusa", **job(corpus=run, prompts=None, out=tmp_path / "again", **MEDUSA))
    assert f"{damaged} is damaged" in caplog.text and str(older) not in caplog.text
    assert (load_file(damaged)["states"] - expected)[-20:-1].abs().max() < 0.1
    assert not safe_open(older, "pt").metadata()


def test_damaged_weights_are_refused_and_a_changed_export_is_named(job, tmp_path, caplog):
    drafter = draftsmith.train_drafter("medusa", **job(**MEDUSA)) / "drafter"
    draftsmith.export_drafter(drafter, format="vllm", out=tmp_path / "export")
    for folder in (drafter, tmp_path / "export"):
        zero_a_quarter(folder / "model.safetensors")
    for use in (
        lambda: draftsmith.generate(drafter=drafter, prompt="a", **CPU),
        lambda: draftsmith.run("medusa", **job(**MEDUSA)),
        lambda: draftsmith.publish(drafter, repo="a/b", dry_run=True),
    ):
        with pytest.raises(DraftsmithError, match=r"model\.safetensors is damaged, or has been changed"):
            use()
    draftsmith.generate(drafter=tmp_path / "export", prompt="a", **CPU)
    assert "export: model.safetensors is damaged, or has been changed" in caplog.text


def test_tune_returns_its_result_where_it_cannot_store_it(job, monkeypatch, few_timings, caplog):
    drafter = draftsmith.train_drafter("medusa", **job(**MEDUSA)) / "drafter"
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
    result = draftsmith.tune(drafter=drafter, prompts=job()["eval_prompts"], batch_sizes=[1], timed_rows=1, **CPU)
    assert result["policy"] and not result["is_stored"] and "No space left" in caplog.text


def test_a_run_keeps_what_tune_stored_while_it_chose_its_own_policy(job, tmp_path, monkeypatch, few_timings):
    tuned = tune.Tuned(hardware={}, greedy=True, policy="chain:3", by_batch_size=[])
    path = tmp_path / "run/drafter/draftsmith.json"
    choose = Finalizer._tune
    monkeypatch.setattr(Finalizer, "_tune", lambda *arguments: tune._store(tuned, path) and choose(*arguments))
    draftsmith.train_drafter("medusa", **job(draft=None, eval__policy=None, eval__candidates=["chain:1", "chain:2"]))
    assert DrafterRecord.read(path).tuned == [tuned]


@pytest.mark.parametrize("heldout_rows", [0, 2])
@pytest.mark.parametrize(("steps", "learning_rate"), [(1, 1e30), (3, 1e30), (3, 100)])
def test_a_diverged_run_fails(job, tmp_path, steps, learning_rate, heldout_rows):
    keys = {
        "max_steps": steps,
        "learning_rate": learning_rate,
        "heldout_rows": heldout_rows,
        "warmup": 0,
        "log_steps": 1,
    }
    with pytest.raises(DraftsmithError, match="Training has diverged"):
        draftsmith.run("medusa", **job(overrides={f"train.{key}": value for key, value in keys.items()}, **MEDUSA))
    assert not (tmp_path / "run/drafter").exists()


def test_messages_are_no_prompt_text(models):
    with pytest.raises(DraftsmithError, match=r"prompt is .*it should be a valid string"):
        draftsmith.generate(models["target"], prompt=[{"role": "user", "content": "a"}], **CPU)


def test_a_run_that_another_overtook_before_the_lock_writes_nothing(job, tmp_path, monkeypatch):
    execute = Run.execute

    def after_the_other(run, dry_run):
        monkeypatch.setattr(Run, "execute", execute)
        draftsmith.build_corpus("distillspec", **job(overrides={"seed": 1}))
        execute(run, dry_run)

    monkeypatch.setattr(Run, "execute", after_the_other)
    with pytest.raises(DraftsmithError, match="Another run has written to"):
        draftsmith.build_corpus("distillspec", **job(overrides={"seed": 2}))
    assert json.loads((tmp_path / "run/corpus/manifest.json").read_text())["inputs"]["seed"] == 1
    assert "seed: 1\n" in (tmp_path / "run/recipe.yaml").read_text()
