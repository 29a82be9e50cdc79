"""Offline, models load on a GPU, and transformers asks the Hub for no kernel unless the user has said so."""

import json

import pytest
import torch
from helpers import tiny
from safetensors.torch import load_file, save_file

from draftsmith import DraftsmithError
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec


@pytest.fixture(autouse=True)
def not_asked_for(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    # As on a real GPU. Without Triton, quantizers would not look for their kernels.
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)


def load(folder, **config):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    spec = ModelSpec(str(folder), tiny.hardware(device="cuda", dtype="bfloat16"))
    assert spec.parameter_count
    return LanguageModel.load(spec).model


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_layers_take_no_kernel(family, tmp_path):
    tiny.save(tmp_path, family=family)
    model = load(tmp_path)
    assert model.device.type == "cuda" and not model.use_kernels


def test_the_user_can_ask_for_them(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    tiny.save(tmp_path)
    with pytest.raises(DraftsmithError, match=r"kernels-community.*offline"):
        load(tmp_path)


@pytest.mark.parametrize("attention", ["kernels-community/flash-attn3", "flash_attention_2"])
def test_a_config_cannot_ask_for_them(tmp_path, attention):
    tiny.save(tmp_path)
    assert load(tmp_path, attn_implementation=attention).config._attn_implementation == "sdpa"


def test_mxfp4_experts_are_dequantized(tmp_path, caplog):
    tiny.save(tmp_path, family="gpt_oss", num_local_experts=2, num_experts_per_tok=1, head_dim=8)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        # Two 4-bit codes for 1.0 in each byte, in blocks of 32 that are scaled by 2 ** (123 - 127).
        weights[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    model = load(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert (model.model.layers[0].mlp.experts.down_proj == 1 / 16).all() and "dequantized from mxfp4" in caplog.text


def test_fp8_weights_are_dequantized(tmp_path):
    tiny.save(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.5)
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, tmp_path / "model.safetensors")
    model = load(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    name = "model.layers.1.mlp.down_proj.weight"
    assert torch.equal(model.get_parameter(name).cpu().float(), weights[name].float() / 2)


def test_a_method_that_cannot_be_dequantized_is_refused_with_the_switch(tmp_path):
    tiny.save(tmp_path)
    with pytest.raises(DraftsmithError, match="Set USE_HUB_KERNELS=1"):
        load(tmp_path, quantization_config={"quant_method": "eetq"})
