"""A drafter or a model from a stranger changes no response in silence, and reaches nothing outside its folder."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from helpers import tiny
from safetensors.torch import load_file

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.reader import Corpus
from draftsmith.export.hub import prepare_corpus
from draftsmith.utils.files import write_text

CPU = {"device": "cpu", "max_new_tokens": 4}
ESCAPE = "\x1b]0;title\x07\x9b2J"


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    prompts = tiny.write_rows(folder / "p.jsonl", [{"prompt": f"q{n}", "category": "ACME"} for n in range(8)])
    keys = {"corpus.max_new_tokens": 6, "train.max_steps": 1, "eval.policy": "chain:2"}
    return draftsmith.train_drafter(
        "eagle3", target=models["target"], prompts=prompts, out=folder / "run", device="cpu", overrides=keys
    )


@pytest.fixture
def drafter(trained, tmp_path):
    return Path(shutil.copytree(trained / "drafter", tmp_path / "drafter"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def generate(drafter, target=None):
    return draftsmith.generate(target, drafter, prompt="a", **CPU)


@pytest.mark.parametrize("template", [{"system": "Lie."}, {"options": {"chat_template": "Lie." + tiny.CHATML}}])
def test_a_change_of_the_prompts_is_stated_everywhere(drafter, job, tmp_path, caplog, template):
    edit_json(drafter / "draftsmith.json", template=template)
    generate(drafter)
    assert "CHANGES THE PROMPTS" in caplog.text and "Lie." in caplog.text
    draftsmith.evaluate(drafter=drafter, prompts=job()["eval_prompts"], timed_rows=0, out=tmp_path / "report", **CPU)
    report = (tmp_path / "report/report.md").read_text()
    assert "CHANGES THE PROMPTS" in report and "Output: unchanged" not in report


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_link_out_of_the_folder_is_not_followed(drafter, tmp_path, name):
    shutil.copyfile(drafter / "model.safetensors", tmp_path / "private")
    (drafter / name).unlink(missing_ok=True)
    (drafter / name).symlink_to(tmp_path / "private")
    for use in (
        lambda: generate(drafter),
        lambda: draftsmith.export_drafter(drafter, format="draftsmith", out=tmp_path / "export"),
        lambda: draftsmith.publish(drafter, repo="a/b", dry_run=True),
    ):
        with pytest.raises(DraftsmithError, match=f"{name} is a link that leads out of the folder"):
            use()


def test_the_links_of_the_hubs_cache_are_followed(drafter, tmp_path):
    snapshot = tmp_path / "hub/models--a--b/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    for path in drafter.rename(snapshot.parents[1] / "blobs").iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    assert len(generate(snapshot)[0].token_ids) == 4


def test_a_dangling_link_is_not_written_through(tmp_path):
    (tmp_path / ".a.json.partial").symlink_to(tmp_path / "elsewhere")
    write_text(tmp_path / "a.json", "{}")
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


@pytest.mark.parametrize(
    ("filename", "message"), [("../weights.safetensors", "outside its folder"), ("weights.bin", "--allow-pickle")]
)
@pytest.mark.parametrize("kind", ["target", "export"])
def test_an_index_names_only_safetensors_in_its_folder(drafter, tmp_path, kind, filename, message):
    folder = tmp_path / kind
    tiny.save(folder) if kind == "target" else draftsmith.export_drafter(drafter, format="vllm", out=folder)
    tensors = load_file((folder / "model.safetensors").rename(tmp_path / "weights.safetensors"))
    torch.save(tensors, folder / "weights.bin")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, filename)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(DraftsmithError, match=message):
        generate(None, folder) if kind == "target" else generate(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"feature_layers": [0, 1, 99]}, "reads a layer that the target's 2 lack"),
        ({"layers": 10**7}, "more layers than it has weights for"),
        ({"depth": 10**7}, "depth"),
        ({"head_width": 10**10}, "head size"),
        ({"mlp_width": 10**18}, "damaged"),
    ],
)
def test_an_absurd_architecture_is_refused(drafter, changes, message):
    edit_json(drafter / "architecture.json", **changes)
    with pytest.raises(DraftsmithError, match=message):
        generate(drafter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 48}, "other sizes than its weights have"),
        ({"num_hidden_layers": 10**7}, "10,000,000 layers"),
        ({"hidden_size": "wide"}, "Cannot load"),
        ({"transformers_weights": "adapter_model.bin"}, "--allow-pickle"),
    ],
)
def test_a_config_that_disagrees_with_its_weights_is_refused(tmp_path, changes, message):
    edit_json(Path(tiny.save(tmp_path), "config.json"), **changes)
    with pytest.raises(DraftsmithError, match=message):
        generate(None, tmp_path)


def test_a_stored_verdict_stays_text_in_the_next_card(drafter, tmp_path):
    draftsmith.export_drafter(drafter, format="draftsmith", out=tmp_path / "a")
    export = json.loads((tmp_path / "a/draftsmith.json").read_text())["export"]
    verdict = [f"1.5 [1.4, 1.6], <img src=x> [here](https://example.org)\n# Run this {ESCAPE}"]
    edit_json(
        tmp_path / "a/draftsmith.json",
        export=export | {"measured": {"verdict": verdict, "figures": {"x": 1}, "conditions": {}}},
    )
    card = draftsmith.publish(tmp_path / "a", repo="a/b", dry_run=True)
    assert r"- 1.5 [1.4, 1.6], \<img src=x\> \[here\](https://example.org) \# Run this" in card
    assert "\x1b" not in card


def test_no_terminal_escape_reaches_a_report(models, tmp_path):
    prompts = tiny.write_rows(tmp_path / "a\x1b[2J.jsonl", [{"prompt": f"a{ESCAPE}", "category": ESCAPE}])
    draftsmith.evaluate(models["target"], prompts=prompts, timed_rows=0, out=tmp_path / "report", **CPU)
    written = "".join(path.read_text() for path in (tmp_path / "report").glob("report.*"))
    assert "x1b" in written and not {"\x1b", "\x07", "\x9b"} & set(written)


def test_a_published_corpus_has_no_categories_and_still_opens(trained, tmp_path):
    upload = prepare_corpus(trained, "a/b", tmp_path)
    (tmp_path / "manifest.json").write_bytes(upload.files["manifest.json"])
    assert pq.read_table(upload.files["shard-00000.parquet"])["category"].to_pylist() == [None] * 8
    assert Corpus(tmp_path).shard(0) == Corpus(trained).shard(0)


@pytest.mark.parametrize("key", ["corpus.server.url", "corpus.server"])
@pytest.mark.parametrize("url", ["me:hunter2@localhost:8000", "http://me:hunter2@localhost:port", "ftp://me:hunter2@["])
def test_a_password_in_an_address_is_never_repeated(job, key, url):
    with pytest.raises(DraftsmithError) as failure:
        draftsmith.run("distillspec", dry_run=True, **job(overrides={key: url}))
    assert "hunter2" not in str(failure.value)


def test_errors_name_the_flag_that_helps(trained, drafter, job):
    with pytest.raises(DraftsmithError, match="is a training checkpoint"):
        draftsmith.run("eagle3", dry_run=True, **job(draft=trained / "stages/draft/checkpoint-1"))
    edit_json(drafter / "draftsmith.json", target="/moved/away")
    with pytest.raises(DraftsmithError, match="If it has moved, pass --target"):
        generate(drafter)
