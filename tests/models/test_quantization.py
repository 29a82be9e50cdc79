"""Quantized targets. Each test packs a tiny model by hand, and keeps the weights that the packed ones stand for."""

import json
import sys

import pytest
import torch
from helpers import tiny
from safetensors.torch import load_file, save_file

import draftsmith
from draftsmith import DraftsmithError

CPU = {"device": "cpu", "dtype": "float32"}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(name, weight):
    scales = 2.0 ** torch.randint(-3, 0, [size // 16 for size in weight.shape])
    packed = (4 * weight).to(torch.float8_e4m3fn)
    true = packed.float() * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    return true, {name: packed, f"{name}_scale_inv": scales}


def mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(122, 125, codes.shape[:-1])
    true = (E2M1[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT
    return true, {
        f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        f"{name}_scales": exponents.byte(),
    }


def w4a16(name, weight):
    codes = torch.randint(-8, 8, weight.shape)
    scales = 2.0 ** torch.randint(-6, -3, (len(weight), weight.shape[1] // 16))
    packed = ((codes + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    tensors = {"packed": packed, "scale": scales.bfloat16(), "shape": torch.tensor(weight.shape)}
    return codes * scales.repeat_interleave(16, 1), {f"{name}_{key}": value for key, value in tensors.items()}


W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 16}}
    },
}
METHODS = {
    "fp8": ("qwen3", fp8, "_proj.weight", {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    "mxfp4": ("gpt-oss", mxfp4, ("gate_up_proj", "down_proj"), {"quant_method": "mxfp4"}),
    "w4a16": ("llama", w4a16, "_proj.weight", W4A16),
}


def state_quantization(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize("method", METHODS)
def test_it_decodes_exactly_trains_and_exports(method, job, tmp_path):
    architecture, pack, suffixes, settings = METHODS[method]
    folder = tmp_path / "target"
    tiny.architecture(architecture).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    true_weights = dict(stored)
    for name in [name for name in stored if name.endswith(suffixes)]:
        true_weights[name], packed = pack(name, stored.pop(name).float())
        stored |= packed
    save_file(stored, folder / "model.safetensors")
    state_quantization(folder, settings)
    true_model = tiny.architecture(architecture)
    true_model.load_state_dict(true_weights)

    drafter = draftsmith.train_drafter("eagle3", **job(target=folder, draft=None, eval__policy="tree:4")) / "drafter"
    draftsmith.export_drafter(drafter, format="vllm", out=tmp_path / "export")
    prompt = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    (generation,) = draftsmith.generate(drafter=tmp_path / "export", prompt="Hi", max_new_tokens=20, **CPU)
    assert generation.token_ids == tiny.reference_greedy(true_model, prompt["input_ids"], 20, tiny.END)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "modelopt"}, "quantized with modelopt, which transformers cannot load"),
        ({"quant_method": "awq"}, "pip install gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "pip install (optimum|gptqmodel)"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "pip install .*bitsandbytes"),
        (W4A16, "pip install compressed-tensors"),
    ],
)
def test_one_that_cannot_run_is_refused_with_the_cause_even_by_a_dry_run(job, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(sys.modules["transformers.utils.quantization_config"], "is_compressed_tensors_available", bool)
    target = tiny.save(tmp_path / "target")
    state_quantization(tmp_path / "target", settings)
    with pytest.raises(DraftsmithError, match=message):
        draftsmith.run("eagle3", dry_run=True, **job(target=target, draft=None))
    with pytest.raises(DraftsmithError, match=message):
        draftsmith.generate(target, "lookup", prompt="Hi", **CPU)
