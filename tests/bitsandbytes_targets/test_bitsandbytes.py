"""Targets that bitsandbytes has quantized. `make test-bitsandbytes` installs it."""

import pytest
import torch
from helpers import tiny
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import draftsmith


def quantized(folder, bits):
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    base = tiny.save(folder.with_name("base"), hidden_size=64, intermediate_size=128)
    AutoModelForCausalLM.from_pretrained(base, quantization_config=settings, device_map="cpu").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")


def assert_decodes_as(true_model, drafter):
    prompt = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    (generation,) = draftsmith.generate(drafter=drafter, prompt="Hi", max_new_tokens=20, device="cpu", dtype="float32")
    assert generation.token_ids == tiny.reference_greedy(true_model, prompt["input_ids"], 20, tiny.END)


@pytest.mark.parametrize("bits", [4, 8])
def test_it_decodes_exactly_trains_and_exports(bits, job, tmp_path, caplog):
    model = quantized(tmp_path / "target", bits)
    run = draftsmith.train_drafter("eagle3", **job(target=tmp_path / "target", draft=None, eval__policy="tree:4"))
    draftsmith.export_drafter(run / "drafter", format="vllm", out=tmp_path / "export")
    assert ("dequantized from bitsandbytes" in caplog.text) == (bits == 8)
    assert_decodes_as(model.dequantize() if bits == 8 else model, tmp_path / "export")


def test_a_qlora_adapter_keeps_its_whole_effect(job, tmp_path):
    torch.manual_seed(0)
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    unmerged = get_peft_model(quantized(tmp_path / "target", 4), settings).eval()
    unmerged.save_pretrained(tmp_path / "adapter")
    run = draftsmith.train_drafter("eagle3", **job(target=tmp_path / "adapter", draft=None, eval__policy="tree:4"))
    assert_decodes_as(unmerged, run / "drafter")
