"""Publishing runs the real Hub client against a test double on loopback."""

import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from helpers import exported, hub_double, tiny
from huggingface_hub import ModelCard

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.reader import Corpus

SECRET = "acme-merger"
CPU = {"device": "cpu", "dtype": "float32", "threads": 1, "max_new_tokens": 12}


def private_run(folder, recipe, target=None, **changes):
    """The secret is in every path, prompt and category, and in the system prompt."""
    folder /= SECRET
    target = target or exported.target(folder / "target", num_hidden_layers=4)
    rows = [{"prompt": f"{SECRET} {n}", "category": SECRET} for n in range(14)]
    files = {"prompts": rows[:12], "eval_prompts": rows[12:]}
    folder.mkdir(exist_ok=True)
    files = {key: tiny.write_rows(folder / f"{key}.jsonl", rows) for key, rows in files.items()}
    overrides = {"runtime.dtype": "float32", "runtime.device": "cpu", "corpus.max_new_tokens": 8, "train.max_steps": 2}
    overrides |= {"eval.max_new_tokens": 6, "eval.timed_rows": 1, "eval.policy": "chain:2", "template.system": SECRET}
    overrides |= {"eval.tuning_rows": 1, "runtime.threads": 1, "template.options": {"persona": SECRET}}
    run = draftsmith.run(recipe, target=target, out=folder / "run", overrides=overrides, **files, **changes)
    shutil.copy(files["prompts"], run / "drafter/notes.json")
    return SimpleNamespace(folder=run, drafter=run / "drafter", target=target)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return private_run(tmp_path_factory.mktemp("publish"), "eagle3")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_nothing_private_sent(hub, *secrets):
    sent = [body for _, _, body in hub.received] + [file for repo in hub.repos.values() for file in repo.files.values()]
    assert sum(map(len, sent)) > 1000
    for secret in (SECRET, hub_double.TOKEN, *secrets):
        assert not any(secret.encode() in content for content in sent), secret


@pytest.mark.parametrize(
    ("recipe", "formats"),
    [
        ("dspark", ["vllm", "speculators"]),
        ("distillspec", ["transformers", "gguf"]),
        ("medusa2", []),
        ("specdec++", []),
    ],
)
def test_it_decodes_by_its_id_and_no_uploaded_byte_is_private(hub, tmp_path, recipe, formats):
    draft = exported.target(tmp_path / SECRET / "draft", seed=1, num_hidden_layers=1) if "spec" in recipe else None
    run = private_run(tmp_path, recipe, draft=draft)
    for folder in [run.drafter, *(exported.export(run.drafter, format) for format in formats)]:
        assert draftsmith.publish(folder, repo="me/drafter") == f"{hub.address}/me/drafter"
        repo = hub.repos["me/drafter"]
        assert repo.private
        # Each upload replaces the last one's files.
        assert set(repo.files) == {str(path.relative_to(folder)) for path in contents(folder)} - {"notes.json"}
        # The system prompt is not uploaded, so both drafters get it as a message.
        prompts = tiny.write_rows(
            tmp_path / "p.jsonl",
            [{"messages": [{"role": "system", "content": SECRET}, {"role": "user", "content": "hi"}]}],
        )
        local, by_id = (
            draftsmith.generate(run.target, name, prompts=prompts, **CPU) for name in (folder, "me/drafter")
        )
        assert by_id == local
    assert_nothing_private_sent(hub, str(tmp_path))


def test_the_card_names_a_hub_target_and_quotes_the_report(hub, tmp_path):
    files = {path.name: content for path, content in contents(Path(exported.target(tmp_path / "base"))).items()}
    files["README.md"] = b"---\nlicense: other\nlicense_name: '<b>own|terms'\n---\n# Base\n"
    hub.repos["them/base"] = SimpleNamespace(private=False, files=files)
    run = private_run(tmp_path, "eagle3", "them/base")
    draftsmith.publish(exported.export(run.drafter, "vllm"), repo="me/drafter", public=True)
    assert not hub.repos["me/drafter"].private
    card = ModelCard.load("me/drafter")
    report = json.loads((run.folder / "report/report.json").read_text())
    assert (card.data.base_model, card.data.library_name) == ("them/base", "vllm")
    assert "speculative-decoding" in card.data.tags
    assert (card.data.license, card.data.base_model_relation) == ("other", "adapter")
    for result in card.data.eval_results:
        assert result.metric_value == pytest.approx(report["overall"][result.metric_type], abs=5e-4)
    assert {"accepted_length", "speedup"} <= {result.metric_type for result in card.data.eval_results}
    facts = [hub_double.commit_of(files), r"\<b\>own\|terms", "recipe eagle3", report["hardware"]["device"]]
    for fact in [*facts, "Draftsmith's own engine", '"model": "me/drafter"', "sglang.launch_server"]:
        assert fact in card.text
    assert_nothing_private_sent(hub, str(tmp_path))

    # The card's own steps work, and the target need not be named again.
    step = next(shlex.split(line) for line in card.text.splitlines() if "--format sglang" in line)
    assert step[:3] == ["draftsmith", "export", "me/drafter"]
    draftsmith.export_drafter(step[2], format="sglang", out=tmp_path / "again", threads=1)
    assert "Accepted length" in (tmp_path / "again/README.md").read_text()
    assert (
        draftsmith.generate(drafter="me/drafter", prompt="hi", **CPU)[0].text
        == draftsmith.generate("them/base", prompt="hi", **CPU)[0].text
    )


def test_figures_are_only_for_the_weights_and_the_target_that_were_measured(run, tmp_path):
    def has_figures(folder, **options):
        return "Accepted length" in draftsmith.publish(folder, repo="me/x", dry_run=True, **options)

    copy = shutil.copytree(run.folder, tmp_path / "run")
    export = exported.export(copy / "drafter", "vllm")
    other = exported.target(tmp_path / "other", seed=1, num_hidden_layers=4)
    assert has_figures(copy / "drafter") and has_figures(export) and has_figures(export, report=copy / "report")
    assert not has_figures(exported.export(copy / "drafter", "sglang", target=other))
    record = copy / "drafter/draftsmith.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"checksums": {}}))  # or its edit would be refused
    for folder in (export, copy / "drafter"):
        exported.edit_tensors(folder, **{"norm.weight": torch.ones(32)})
        assert not has_figures(folder)
        with pytest.raises(DraftsmithError, match="measured other weights"):
            has_figures(folder, report=copy / "report")
    draftsmith.evaluate(drafter=export, out=tmp_path / "new", rows=1, timed_rows=0, **CPU)
    assert has_figures(export, report=tmp_path / "new/report.json")
    with pytest.raises(DraftsmithError, match="missing, damaged or no report"):
        has_figures(export, report=export / "config.json.absent")


def test_an_export_keeps_its_figures_once_its_own_commands_have_run(run, tmp_path):
    export = exported.export(shutil.copytree(run.folder, tmp_path / "run") / "drafter", "vllm")
    (export / "drafter.gguf").write_bytes(b"GGUF")
    shutil.copytree(run.target, export / "merged-target")
    assert "Accepted length" in draftsmith.publish(export, repo="me/x", dry_run=True)


def test_no_message_that_names_a_folder_is_uploaded_and_the_warning_of_seen_prompts_is(hub, run, tmp_path):
    def edit(name, change):
        content = json.loads((copy / name).read_text())
        change(content)
        (copy / name).write_text(json.dumps(content))

    def as_untimed_tree_on_seen_prompts(report):
        report.update(untimed_reason=f"/{SECRET} is slow.", prompts_in_corpus=2, policy="tree:4")
        report["overall"]["speedup"] = None

    copy = shutil.copytree(run.folder, tmp_path / "run")
    edit("report/report.json", as_untimed_tree_on_seen_prompts)
    edit("drafter/draftsmith.json", lambda record: record.update(tuning={"fallbacks": [f"/{SECRET} failed."]}))
    for folder in (copy / "drafter", exported.export(copy / "drafter", "vllm")):
        draftsmith.publish(folder, repo="me/drafter")
        assert "inflates the figure" in ModelCard.load("me/drafter").text
    assert_nothing_private_sent(hub)


def test_the_code_that_a_config_names_is_uploaded_and_no_other(run, tmp_path):
    folder = exported.export(shutil.copytree(run.drafter, tmp_path / "drafter"), "vllm")
    exported.edit_config(folder, auto_map={"AutoModel": "modeling.Mine"})
    for name, text in {"modeling": "from .layers import Block\n", "layers": "", "notes": ""}.items():
        (folder / f"{name}.py").write_text(text)
    shown = draftsmith.publish(folder, repo="me/x", dry_run=True, trust_remote_code=True)
    assert "modeling.py" in shown and "layers.py" in shown and "notes.py" not in shown


def test_a_dry_run_shows_what_would_go_and_sends_nothing(hub, run):
    shown = draftsmith.publish(run.drafter, repo="me/drafter", dry_run=True)
    assert hub.received == []
    draftsmith.publish(run.drafter, repo="me/drafter")
    files = hub.repos["me/drafter"].files
    assert shown.endswith(files["README.md"].decode())
    assert all(f"{len(content):,}  {name}\n" in shown for name, content in files.items())


@pytest.mark.parametrize(
    ("token", "repo", "drop", "message"),
    [
        ("", "me/drafter", None, "hf auth login"),
        ("hf_revoked", "me/drafter", None, "refused to write to me/drafter .*hf auth whoami"),
        (None, "them/drafter", None, "refused to write .*You may not write here"),
        *((None, name, None, "OWNER/NAME") for name in ("drafter", "me/a b", "a/b/c", "me/../x", "")),
        *((None, "me/drafter", step, "Run the same command again") for step in ("create", "blob", "commit")),
    ],
)
def test_a_failure_loses_nothing_and_the_next_try_succeeds(hub, run, monkeypatch, token, repo, drop, message):
    before = contents(run.folder)
    hub.drop = drop
    with monkeypatch.context() as patch, pytest.raises(DraftsmithError, match=message):
        patch.setenv("HF_TOKEN", hub_double.TOKEN if token is None else token)
        patch.setattr("time.sleep", lambda seconds: None)  # the client's own retries
        draftsmith.publish(run.drafter, repo=repo)
    assert contents(run.folder) == before
    assert not any(repo.files for repo in hub.repos.values())
    hub.drop = None
    draftsmith.publish(run.drafter, repo="me/drafter")
    assert hub.repos["me/drafter"].files["model.safetensors"] == before[run.drafter / "model.safetensors"]


@pytest.mark.parametrize(
    ("private", "files", "message"),
    [(False, {}, "exists and is public"), (True, {"model.safetensors": b"theirs"}, "Draftsmith did not publish")],
)
def test_it_neither_leaks_into_a_public_repository_nor_overwrites_a_model(hub, run, private, files, message):
    hub.repos["me/taken"] = SimpleNamespace(private=private, files=dict(files))
    with pytest.raises(DraftsmithError, match=message):
        draftsmith.publish(run.drafter, repo="me/taken")
    assert hub.repos["me/taken"].files == files


def test_a_corpus_goes_only_by_its_own_flag_and_can_be_trained_on(hub, run, tmp_path):
    for folder, message in (
        (run.folder / "corpus", "--as-dataset"),
        (run.folder, "is a whole run"),
        (tmp_path, "no draftsmith"),
    ):
        with pytest.raises(DraftsmithError, match=message):
            draftsmith.publish(folder, repo="me/corpus")
    draftsmith.publish(run.folder / "corpus", repo="me/corpus", as_dataset=True)
    repo = hub.repos["datasets/me/corpus"]
    assert repo.private and set(repo.files) == {"README.md", "manifest.json", "shard-00000.parquet"}
    assert SECRET.encode() not in repo.files["manifest.json"] + repo.files["README.md"]
    copy = huggingface_hub.snapshot_download("me/corpus", repo_type="dataset", local_dir=tmp_path / "corpus")
    assert Corpus(Path(copy)).shard(0) == Corpus(run.folder).shard(0)
    overrides = {
        "train.max_steps": 1,
        "eval.policy": "chain:2",
        "template": {"system": SECRET, "options": {"persona": SECRET}},
    }
    again = draftsmith.train_drafter(
        "medusa", target=run.target, corpus=copy, out=tmp_path / "run", overrides=overrides
    )
    assert (again / "drafter/model.safetensors").exists()
