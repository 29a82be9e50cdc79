"""Stock transformers and a real llama-server decode with our exports. `make test-engines` runs this."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import exported, llama_cpp, tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import draftsmith
from draftsmith.export.gguf import write_gguf
from draftsmith.prompts import Conversation

PROMPTS = ["What is 2+2?", "Name a fruit.", "Go on"]
MAX_NEW_TOKENS = 41
BENCHMARK = Path(__file__).parents[2] / "benchmarks/accepted_counts.py"


def overfitted(folder, recipe, architecture, **changes):
    target = exported.target(folder / "target", architecture, max_position_embeddings=256, num_hidden_layers=4)
    draft = exported.target(folder / "draft", architecture, seed=1, num_hidden_layers=1, tie_word_embeddings=True)
    prompts = tiny.write_rows(folder / "prompts.jsonl", [{"prompt": text} for text in PROMPTS])
    overrides = {"runtime.dtype": "float32", "runtime.device": "cpu", "eval.policy": "chain:3", "train.on_policy": 0}
    overrides |= {"corpus.temperature": 0, "corpus.max_new_tokens": MAX_NEW_TOKENS, "train.heldout_rows": 0}
    overrides |= {"train.max_steps": 120, "train.learning_rate": 0.01, "train.objective": "hard_labels", **changes}
    models = {"target": target, "draft": draft if recipe == "distillspec" else None}
    run = draftsmith.train_drafter(recipe, **models, prompts=prompts, out=folder / "run", overrides=overrides)
    return run / "drafter"


def assert_as_in_our_engine(drafter, format):
    conversations = [Conversation([{"role": "user", "content": text}]) for text in PROMPTS]
    comparison = runpy.run_path(str(BENCHMARK))["EngineComparison"](str(drafter), conversations, MAX_NEW_TOKENS)
    ours = comparison.in_draftsmith()
    theirs = comparison.in_engine(format)
    assert theirs.responses == theirs.baseline_responses == ours.responses
    assert ours.num_accepted > 0.6 * sum(map(len, ours.responses))
    # Engines differ in whether they draft a response's first token and its last.
    assert abs(theirs.num_accepted - ours.num_accepted) <= 2 * len(PROMPTS)


@llama_cpp.needs_llama_server
@pytest.mark.parametrize("architecture", ["llama", "llama-linear", "llama-llama3", "llama-yarn"])
def test_llama_server_accepts_as_much(tmp_path, architecture):
    assert_as_in_our_engine(overfitted(tmp_path, "distillspec", architecture), "gguf")


@pytest.mark.parametrize(
    ("recipe", "changes"), [("distillspec", {}), ("dflash", {"drafter.feature_layers": [3, 0, 2], "drafter.layers": 2})]
)
def test_transformers_accepts_as_much_and_the_printed_command_runs(tmp_path, recipe, changes):
    drafter = overfitted(tmp_path, recipe, "llama-llama3", **changes)
    assert_as_in_our_engine(drafter, "transformers")
    command = draftsmith.export_drafter(drafter, format="transformers", out=tmp_path / "it's $HOME")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shown = subprocess.run(["sh", "-c", command], env=os.environ | {"PATH": path}, stdout=subprocess.PIPE, check=True)
    model = exported.loaded(str(tmp_path / "target")).model
    tokenizer = llama_cpp.tokenizer()
    prompt = tokenizer("The sky is blue because")["input_ids"]
    assert tokenizer.decode(prompt + tiny.reference_greedy(model, prompt, 64)) in shown.stdout.decode()


def sentencepiece_tokenizer():
    """Like Llama 2's, it has merges in the order of their ids, and bytes for the rest."""
    merges = [("a", "b"), ("\u2581", "ab"), ("b", "c")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), *"\u2581abc"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, add_bos_token=True, **special)


@llama_cpp.needs_llama_server
@pytest.mark.parametrize("make", [llama_cpp.tokenizer, sentencepiece_tokenizer])
def test_llama_server_reads_the_tokenizer_and_a_padded_bfloat16_model(tmp_path, make):
    tokenizer = make()
    text = "abc bc, 12 ab"
    model = tiny.model(vocab_size=288).bfloat16()
    model.lm_head.weight.data[0, 0] = 1e-20  # so that it is not stored as float16
    write_gguf(model, tokenizer, tmp_path / "model.gguf")
    with llama_cpp.serving(["llama-server", "-m", tmp_path / "model.gguf"]) as address:
        tokens = llama_cpp.call(address, "/tokenize", content=text, add_special=True)["tokens"]
    assert tokens == tokenizer(text)["input_ids"]
