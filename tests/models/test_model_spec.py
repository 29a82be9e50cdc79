import json
import shutil

import httpx2
import pytest
import torch
from helpers import tiny
from huggingface_hub.errors import GatedRepoError
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.models import model_files
from draftsmith.models.model_spec import ModelSpec


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models["target"], tmp_path / "model")


def open_(name, **runtime):
    return ModelSpec(str(name), tiny.hardware(**runtime))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["./no/such/folder", "nobody/nothing"])
def test_a_missing_model(name):
    with pytest.raises(DraftsmithError, match=name):
        open_(name)


def test_a_gated_model(monkeypatch):
    def refuse(*args, **kwargs):
        response = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1/"))
        raise OSError("cannot access") from GatedRepoError("gated", response=response)

    monkeypatch.setattr(model_files, "cached_file", refuse)
    with pytest.raises(DraftsmithError, match=r"gated.*hf auth login"):
        open_("owner/gated")


def test_pickled_weights_load_only_on_request(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(DraftsmithError, match="--allow-pickle"):
        open_(folder).load()
    assert torch.equal(open_(folder, allow_pickle=True).load().lm_head.weight, tiny.model().lm_head.weight)


def test_remote_code_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(DraftsmithError, match="--trust-remote-code"):
        open_(folder)
    assert not (folder / "ran").exists()


def test_a_missing_weight_is_never_left_random(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if k != "lm_head.weight"}, folder / "model.safetensors")
    with pytest.raises(DraftsmithError, match=r"lacks 1 weight.*lm_head"):
        open_(folder).load()


def test_a_cut_off_weights_file(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(DraftsmithError, match="Cannot load"):
        open_(folder).load()


def test_a_folder_without_a_tokenizer(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with pytest.raises(DraftsmithError, match="tokenizer"):
        open_(tmp_path)


def test_stop_tokens_are_gathered_from_every_place(folder):
    edit(folder / "config.json", eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=[8, 9])
    assert open_(folder).stop_ids == {tiny.END, 7, 8, 9}


def test_tokenizers_are_compared_by_their_maps_and_not_their_sizes(models, tmp_path):
    target = open_(models["target"])
    assert target.shares_tokenizer(open_(tiny.save(tmp_path / "padded", vocab_size=128)))
    assert not target.shares_tokenizer(open_(tiny.save(tmp_path / "other", reverse=True)))


def test_the_revision_follows_the_weights_and_not_the_path(models, folder):
    assert open_(folder).revision == open_(models["target"]).revision
    tiny.model(seed=5).save_pretrained(folder)
    assert open_(folder).revision != open_(models["target"]).revision


def test_a_target_may_be_a_lora_adapter(models, tmp_path):
    base = open_(models["target"]).load()
    prompt = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    before = tiny.reference_greedy(base, prompt["input_ids"], 12, tiny.END)
    adapted = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    (generation,) = draftsmith.generate(tmp_path, prompt="hi", max_new_tokens=12, device="cpu", dtype="float32")
    assert generation.token_ids == tiny.reference_greedy(base, prompt["input_ids"], 12, tiny.END) != before


def test_a_penalty_that_we_do_not_apply_is_named(folder, caplog):
    edit(folder / "generation_config.json", repetition_penalty=1.1)
    draftsmith.generate(folder, prompt="hi", max_new_tokens=1, device="cpu")
    assert "sets repetition_penalty" in caplog.text


def test_hub_kernels_are_off_even_where_none_would_be_fetched(models, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    assert not ModelSpec(models["target"], tiny.hardware()).load().use_kernels
