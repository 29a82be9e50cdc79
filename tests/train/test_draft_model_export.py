import pytest
import torch
from helpers import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftsmith


@pytest.mark.parametrize(
    ("target_settings", "draft_settings", "shard_size"),
    [
        ({"vocab_size": 128}, {"tie_word_embeddings": True}, "1GB"),
        ({"tie_word_embeddings": True}, {"vocab_size": 128}, "20KB"),
        ({"family": "gpt_neox", "vocab_size": 112}, {"family": "gpt2", "tie_word_embeddings": True}, "1GB"),
    ],
    ids=["target padded, tied draft", "draft padded, sharded", "other architectures"],
)
def test_transformers_uses_the_export_as_its_assistant(job, tmp_path, target_settings, draft_settings, shard_size):
    target = tiny.save(tmp_path / "target", **target_settings)
    draft = tmp_path / "draft"
    tiny.model(seed=1, hidden_size=24, **draft_settings).save_pretrained(draft, max_shard_size=shard_size)
    tiny.tokenizer().save_pretrained(draft)
    assert (draft / "model.safetensors.index.json").exists() == (shard_size == "20KB")
    run = draftsmith.run("distillspec", **job(target=target, draft=draft, eval__policy="chain:3"))

    target_model, assistant = (AutoModelForCausalLM.from_pretrained(folder) for folder in (target, run / "drafter"))
    assert assistant.config.vocab_size == target_model.config.vocab_size
    assert assistant.config.use_cache and assistant.generation_config.num_assistant_tokens == 3
    assert assistant.config.tie_word_embeddings == draft_settings.get("tie_word_embeddings", False)
    prompt = AutoTokenizer.from_pretrained(run / "drafter")("hello", return_tensors="pt")
    assisted = target_model.generate(**prompt, assistant_model=assistant, max_new_tokens=12, do_sample=False)
    assert assisted[0, 6:].tolist() == tiny.reference_greedy(target_model, prompt["input_ids"][0].tolist(), 12)


def test_the_export_has_the_serving_dtype(job):
    run = draftsmith.train_drafter("distillspec", **job(runtime__dtype="bfloat16"))
    assert AutoModelForCausalLM.from_pretrained(run / "drafter").dtype == torch.bfloat16


def test_a_drafts_own_generation_settings_do_not_reach_the_export(job, tmp_path):
    """transformers loads these, but refuses to save them."""
    draft = tiny.save(tmp_path / "draft", seed=1)
    (tmp_path / "draft/generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    run = draftsmith.train_drafter("distillspec", **job(draft=draft))
    assert "temperature" not in (run / "drafter/generation_config.json").read_text()
