"""Every large/ recipe fits an 80 GB GPU with a tenth to spare, and `plan` knows its peak.

The recipes run on Qwen3's shapes with every hidden size, vocabulary and sequence length divided by 16. Each large
tensor has two such dimensions, so its bytes are multiplied by 256. With -rP, pytest prints the figures.
"""

import gc
import math

import pytest
import torch
from helpers import shapes, tiny
from transformers import AutoModelForCausalLM

import draftsmith
from draftsmith.commands import plan
from draftsmith.config.loader import built_in_recipes, load_recipe
from draftsmith.sizing.traffic import Traffic
from draftsmith.train import loss

pytestmark = pytest.mark.simulated_gpu  # a real allocator's rounding and workspaces do not scale

SCALE = 16
H100 = 81559 * 2**20
LIMIT = 0.9 * H100
LARGE = [name for name in built_in_recipes() if name.startswith("large/")]
IN_CI = ("large/hydra++",)

# Vocabulary, hidden size, MLP size, layers, and the summed size of the query heads and of the key heads.
QWEN3 = {
    "Qwen/Qwen3-8B": (151936, 4096, 12288, 36, 4096, 1024),
    "Qwen/Qwen3-0.6B": (151936, 1024, 3072, 28, 2048, 1024),
}
SCALED_KEYS = {
    "drafter": ("vocab_size", "width", "mlp_width", "anchors", "markov_rank", "selector_rank"),
    "corpus": ("max_new_tokens", "max_prompt_tokens"),
}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folders = {}
    for name, (vocabulary, hidden, mlp, layers, queries, keys) in QWEN3.items():
        folders[name] = tiny.save(
            tmp_path_factory.mktemp("qwen3"),
            template="{{ messages[0].content }}",
            family="qwen3",
            vocab_size=vocabulary // SCALE,
            hidden_size=hidden // SCALE,
            intermediate_size=mlp // SCALE,
            num_hidden_layers=layers,
            head_dim=64,
            num_attention_heads=queries // SCALE // 64,
            num_key_value_heads=keys // SCALE // 64,
            tie_word_embeddings=hidden < 4096,
            initializer_range=0.02,
        )
    return folders


@pytest.fixture(autouse=True)
def scaled_constants(monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cuda", loss.LOGITS_PER_CHUNK["cuda"] // SCALE**2)
    monkeypatch.setattr(loss, "_CHUNK_TOKEN_MULTIPLE", loss._CHUNK_TOKEN_MULTIPLE // SCALE)
    monkeypatch.setattr("draftsmith.drafters.families.fastdraft._HEAD_DIM", 16)
    for module in ("train.task", "drafters.families.dflash"):  # the recipes' longest sequences need no padding
        monkeypatch.setattr(f"draftsmith.{module}.length_bucket", lambda length: length)


def scaled(name, prompts):
    """Return overrides for two steps of two micro-batches each, on the longest sequences that the recipe allows."""
    recipe = load_recipe(name, {})
    whole_steps = math.lcm(*(2 * recipe.stage(stage).micro_batch_rows for stage in recipe.stages))
    keys = {"corpus.rows": whole_steps, "train.heldout_rows": 0}
    for section, names in SCALED_KEYS.items():
        values = getattr(recipe, section).model_dump(include=set(names), exclude_none=True)
        keys |= {f"{section}.{key}": value // SCALE for key, value in values.items()}
    for name in recipe.stages:
        stage = recipe.stage(name)
        keys |= {f"stages.{name}.max_steps": 2, f"stages.{name}.batch_rows": 2 * stage.micro_batch_rows}
        if stage.text:
            text = {"text": prompts, "text_column": "prompt", "text_row_tokens": stage.text_row_tokens // SCALE}
            keys |= {f"stages.{name}.{key}": value for key, value in text.items()}
    return keys | {"eval.policy": "chain:2"}


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in LARGE]
)
def test_a_large_recipe_fits_and_plan_knows_its_peak(name, qwen3, tmp_path, monkeypatch):
    recipe = load_recipe(name, {})
    length = recipe.corpus.max_prompt_tokens // SCALE
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}".ljust(length, "?")} for n in range(20)])
    target = qwen3[recipe.target]
    draft = qwen3.get(recipe.draft)
    overrides = scaled(name, prompts)

    gc.collect()
    held_before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run = draftsmith.train_drafter(
        name, target=target, draft=draft, prompts=prompts, out=tmp_path / "run", overrides=overrides
    )
    peak = (torch.cuda.max_memory_allocated() - held_before) * SCALE**2
    weights = next(run.glob(f"stages/{list(recipe.stages)[-1]}/checkpoint-2")) / "model.safetensors"
    under_ddp = peak + weights.stat().st_size * SCALE**2  # its buckets are as large as the float32 weights

    # Timing a model of 36 layers on the simulated device would take minutes, and tell nothing.
    monkeypatch.setattr("draftsmith.tuning.cost_model._repeat", lambda *args, **kwargs: iter([0]))
    monkeypatch.setattr(plan._Planner, "_time_passes", lambda self: [])
    monkeypatch.setattr(plan._Planner, "_measure_untrained", lambda *_: {"policy": "chain:2", "speedup": 1})
    monkeypatch.setattr(plan._Planner, "_recipes", lambda self: {name: None})
    monkeypatch.setattr(plan, "seconds_per_prompt", lambda *_: 1)
    monkeypatch.setattr(plan, "seconds_per_token", lambda *args, **kwargs: 1)
    monkeypatch.setattr(plan, "load_recipe", lambda name, keys: load_recipe(name, keys | overrides | {"draft": draft}))
    planned = draftsmith.plan(target, prompts=prompts, rows=1, max_new_tokens=2)["families"][name]
    figures = [peak, under_ddp, planned["memory_bytes"] * SCALE**2]
    print(f"| {name} | {planned['memory_sequence_length'] * SCALE:,} |", *(f"{size / 1e9:.1f} |" for size in figures))

    assert under_ddp < LIMIT
    assert planned["memory_bytes"] * SCALE**2 == pytest.approx(peak, rel=0.15)
    assert planned["ddp_memory_bytes"] * SCALE**2 == pytest.approx(under_ddp, rel=0.15)


@pytest.mark.slow
def test_the_corpus_with_the_longest_sequences_sizes_its_batch_to_fit(qwen3, tmp_path, monkeypatch, caplog):
    gc.collect()
    held_before = torch.cuda.memory_allocated()
    card = held_before + H100 // SCALE**2
    monkeypatch.setattr("draftsmith.engine.engine.free_memory", lambda device: card - torch.cuda.memory_allocated())
    for module in ("model_runner", "scheduler"):
        monkeypatch.setattr(f"draftsmith.engine.{module}.MAX_PREFILL_TOKENS", 1024 // SCALE)
    monkeypatch.setattr("draftsmith.engine.engine.kv_len_bucket", lambda kv_len: math.ceil(kv_len / 8) * 8)
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}".ljust(250, "?")} for n in range(128)])
    overrides = {"corpus.max_prompt_tokens": 250, "corpus.max_new_tokens": 5}
    torch.cuda.reset_peak_memory_stats()
    draftsmith.build_corpus(
        "large/dspark", target=qwen3["Qwen/Qwen3-8B"], prompts=prompts, out=tmp_path / "run", overrides=overrides
    )
    peak = (torch.cuda.max_memory_allocated() - held_before) * SCALE**2
    print(f"The corpus peaks at {peak / 1e9:.1f} GB.")
    assert "The batch size is lowered from 128" in caplog.text and peak < LIMIT


@pytest.mark.parametrize(
    "shape", ["8B", *(pytest.param(name, marks=pytest.mark.slow) for name in list(shapes.SHAPES)[1:])]
)
def test_a_dry_run_projects_the_peak_of_the_sizes_that_it_chose(shape, tmp_path, monkeypatch):
    """The sizes are those for the whole shape and four hours on one B200. The run then has them scaled down."""
    whole = tmp_path / "whole"
    shapes.config(shape).save_pretrained(whole)
    target = tmp_path / "scaled"
    AutoModelForCausalLM.from_config(shapes.config(shape, SCALE), dtype=torch.bfloat16).save_pretrained(target)
    for folder in (whole, target):
        tiny.tokenizer("{{ messages[0].content }}").save_pretrained(folder)
    with monkeypatch.context() as unscaled:
        unscaled.setitem(loss.LOGITS_PER_CHUNK, "cuda", loss.LOGITS_PER_CHUNK["cuda"] * SCALE**2)
        keys = {"train.micro_batch_rows": 4, "train.batch_rows": 8, "corpus.batch_size": 1, "corpus.keep_states_gb": 0}
        plan = draftsmith.estimate(target=whole, budget="4h", hardware="B200", overrides=keys, out=tmp_path / "plan")
    recipe = plan["recipe"]

    keys |= {f"drafter.{key}": recipe["drafter"][key] for key in ("depth", "train_head")}
    keys |= {f"drafter.{key}": recipe["drafter"][key] // SCALE for key in ("vocab_size", "mlp_width")}
    keys |= {"drafter.key_value_heads": recipe["drafter"]["key_value_heads"] // 4, "drafter.wired": False}
    keys |= {"train.vocab_size": None, "train.unroll_after": 0, "train.max_steps": 2, "train.heldout_rows": 0}
    keys |= {"train.gradient_checkpointing": recipe["train"]["gradient_checkpointing"], "eval.policy": "chain:2"}
    keys |= {"corpus.given_answers": 1, "corpus.max_new_tokens": recipe["corpus"]["max_new_tokens"] // SCALE}
    rows = [{"prompt": f"{n}".ljust(Traffic().longest_prompt // SCALE), "answer": "a" * 99} for n in range(16)]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    gc.collect()
    held_before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    draftsmith.train_drafter("eagle3", target=target, prompts=prompts, out=tmp_path / "run", overrides=keys)
    peak = (torch.cuda.max_memory_allocated() - held_before) * SCALE**2 / 1e9
    print(f"| {shape} | {plan['estimate']['peak_memory_gb']:.1f} | {peak:.1f} |")
    assert 0.95 * peak <= plan["estimate"]["peak_memory_gb"] <= 1.2 * peak
