"""Targets that are peft adapters. The oracle is the adapted model before it was saved, with nothing merged."""

import json

import peft
import pytest
import torch
from helpers import tiny
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.models.model_spec import ModelSpec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.tensor([[5, 99, 7, 40, 41, 7]])
TIED = {"tie_word_embeddings": True}
EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def lora(*modules, **settings):
    return peft.LoraConfig(target_modules=["q_proj", *modules], **settings)


FORMS = {
    "dora": (lora(use_dora=True), {}),
    "rslora with ranks by module": (lora("up_proj", use_rslora=True, rank_pattern={"up_proj": 2}), {}),
    "pissa": (lora(init_lora_weights="pissa"), {}),
    "biases": (lora(bias="all"), {"attention_bias": True}),
    "whole modules": (lora(modules_to_save=["embed_tokens", "lm_head", "norm"]), {}),
    "a whole tied head": (lora(modules_to_save=["lm_head"]), TIED),
    "tied embeddings": (lora("embed_tokens"), TIED),
    "a tied head": (lora("lm_head"), TIED),
    "embeddings that stay tied": (lora("embed_tokens", ensure_weight_tying=True), TIED),
    "trainable tokens": (lora(trainable_token_indices=[7, 99]), TIED),
    "experts": (lora(target_parameters=["mlp.experts.down_proj"]), EXPERTS),
    "ia3": (peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]), {}),
}


def adapt(base, config, folder, **options):
    adapted = peft.get_peft_model(base, config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, **options)
    return adapted


def new_base(tmp_path, **settings):
    return AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base", **settings))


def check_same(folder, adapted, **runtime):
    spec = ModelSpec(str(folder), tiny.hardware(**runtime))
    whole, ends = spec.load(), spec.load_embeddings_and_head()
    torch.testing.assert_close(whole(TOKENS).logits, adapted(input_ids=TOKENS).logits, atol=1e-4, rtol=1e-4)
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(getattr(ends, getter)().weight, getattr(whole, getter)().weight)


@pytest.mark.parametrize("form", FORMS)
def test_the_merged_model_is_the_adapted_one(form, tmp_path):
    config, settings = FORMS[form]
    check_same(tmp_path / "adapter", adapt(new_base(tmp_path, **settings), config, tmp_path / "adapter"))


def test_a_pickled_adapter_needs_the_flag(tmp_path):
    adapted = adapt(new_base(tmp_path), lora(), tmp_path / "adapter", safe_serialization=False)
    check_same(tmp_path / "adapter", adapted, allow_pickle=True)
    with pytest.raises(DraftsmithError, match="--allow-pickle"):
        check_same(tmp_path / "adapter", adapted)


@pytest.mark.parametrize("settings", [{}, TIED], ids=["untied", "tied"])
def test_an_adapter_with_added_tokens_is_trained_for_and_exported(job, tmp_path, settings, caplog):
    base = new_base(tmp_path, **settings)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>", "<newer>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    check_same(tmp_path / "adapter", adapt(base, lora(), tmp_path / "adapter"))
    run = draftsmith.run("eagle3", **job(target=tmp_path / "adapter", draft=None))
    assert json.loads((run / "report/report.json").read_text())["lossless"]["identical"] == 4
    command = draftsmith.export_drafter(run / "drafter", format="vllm", out=tmp_path / "export")
    assert command.startswith("vllm serve merged-target ") and "merge_and_unload" in caplog.text
    assert json.loads((tmp_path / "export/config.json").read_text())["vocab_size"] == 102


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_a_multimodal_base_may_have_been_loaded_with_or_without_its_vision_encoder(tmp_path, auto_class):
    """Its first layer has no module of the adapter, which must not keep the embeddings and head from loading."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=tiny.architecture("qwen3.5").config, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    adapted = adapt(auto_class.from_pretrained(str(tmp_path / "base")), lora("lm_head"), tmp_path / "adapter")
    check_same(tmp_path / "adapter", adapted)
    assert (
        len(ModelSpec(str(tmp_path / "adapter"), tiny.hardware()).load_embeddings_and_head().get_decoder().layers) == 2
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds virtual tokens"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "only after its invocation tokens"),
        (lora(layer_replication=[(0, 2), (1, 2)]), "repeats layers"),
    ],
)
def test_a_dry_run_refuses_an_adapter_that_cannot_be_merged(job, tmp_path, config, message):
    adapt(new_base(tmp_path), config, tmp_path / "adapter")
    with pytest.raises(DraftsmithError, match=f"{message}.*Give its base model"):
        draftsmith.run("eagle3", dry_run=True, **job(target=tmp_path / "adapter", draft=None))


def test_weights_that_fit_no_module_are_refused(tmp_path):
    """peft only warns, and the base model would then be taken for the target."""
    adapt(new_base(tmp_path), lora(), tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({key.replace("layers", "blocks"): value for key, value in load_file(path).items()}, path)
    with pytest.raises(DraftsmithError, match=r"Cannot merge the adapter .*missing adapter keys"):
        ModelSpec(str(path.parent), tiny.hardware()).load()


@pytest.mark.parametrize("base", [None, "/gone/base"])
def test_a_base_model_that_is_not_there_is_named(tmp_path, base):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    with pytest.raises(DraftsmithError, match="That is the base_model_name_or_path"):
        ModelSpec(str(tmp_path), tiny.hardware())
