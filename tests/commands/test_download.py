"""What `download` fetches is enough for a machine without internet."""

import shutil

import pytest
from helpers import tiny

import draftsmith
from draftsmith.models.language_model import LanguageModel


def test_a_run_needs_no_hub_dataset_once_it_is_downloaded(job, tmp_path, monkeypatch):
    hub = tmp_path / "set"  # `datasets` accepts a local folder in place of a Hub repository.
    hub.mkdir()
    tiny.write_rows(hub / "train.jsonl", [{"prompt": f"question {n}"} for n in range(12)])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    text = {"stages.pretrain.text": f"hf:{hub}", "train.text_column": "prompt", "drafter.width": 64}
    arguments = job(draft=None, prompts=f"hf:{hub}", overrides=text)
    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, "load", lambda *_: pytest.fail("a login node loaded the target"))
        draftsmith.download("fastdraft", **arguments)
    shutil.rmtree(hub)
    run = draftsmith.train_drafter("fastdraft", **arguments)
    assert '"conversations": 12' in (run / "corpus/manifest.json").read_text()
