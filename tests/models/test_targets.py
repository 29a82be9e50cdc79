"""Targets beyond plain attention: recurrent layers, transformers' own cache and multimodal checkpoints."""

import json

import pytest
from helpers import tiny
from transformers import AutoConfig, AutoModelForImageTextToText

import draftsmith
from draftsmith.drafters.families.recycling import Recycling
from draftsmith.engine import engine as engine_module
from draftsmith.engine.request import Request

CPU = {"device": "cpu", "dtype": "float32"}


def saved(name, folder):
    tiny.architecture(name).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", tiny.ON_TRANSFORMERS_CACHE)
def test_transformers_own_cache_is_exact_past_any_chunk_or_budget(name):
    model = tiny.architecture(name)
    target = tiny.wrap(model)
    assert target.backend.slow_reason
    prompts = [[7] * 10 + prompt for prompt in tiny.ragged_prompts((1, 9, 4))]
    requests = [Request(prompt, 8 + 4 * index) for index, prompt in enumerate(prompts)]
    expected = [tiny.reference_greedy(model, *request[:2]) for request in requests]
    recycling = Recycling(target)  # The second time, it has seen these responses.
    for policy in ("chain:3", "tree:5"):
        outputs = tiny.engine(target, recycling, policy, batch_size=2).generate(requests)
        assert [output.token_ids for output in outputs] == expected, policy
    rounds = [stats for output in outputs for stats in output.rounds]
    assert any(stats.num_accepted for stats in rounds)
    assert any(stats.num_verified > stats.num_accepted for stats in rounds)


@pytest.mark.parametrize(("target_name", "draft_name"), [("qwen3.5", "llama"), ("llama", "qwen3.5")])
def test_the_recurrent_state_of_a_common_prefix_is_computed_once(target_name, draft_name):
    model = tiny.architecture(target_name)
    draft = tiny.draft_model(tiny.architecture(draft_name))
    requests = [Request([*range(20), *prompt], 8) for prompt in tiny.ragged_prompts()]
    engine = tiny.engine(tiny.wrap(model), draft, "chain:2", batch_size=3)
    starts = []
    forward = engine.target.backend.forward
    engine.target.backend.forward = lambda cache, batch, *args, **kwargs: (
        starts.extend(batch.seq_lens.tolist()) or forward(cache, batch, *args, **kwargs)
    )
    outputs = engine.generate(requests)
    assert [output.token_ids for output in outputs] == [tiny.reference_greedy(model, one.prompt, 8) for one in requests]
    assert (starts.count(0), starts.count(19)) == (1, len(requests))


def test_a_recurrent_state_counts_when_a_batch_is_fitted_to_memory(monkeypatch):
    target = tiny.wrap(tiny.architecture("qwen3.5", linear_key_head_dim=128, linear_value_head_dim=128))
    channels = 2 * 2 * 128 + 4 * 128
    conv = (3 + 1) * channels  # the window, and one node
    delta_rule = 4 * (128 * 128 + 128 + 128 + 1)  # for each head the state, and one node's key, value and decay
    state_bytes = 2 * (conv + delta_rule) * 4
    kv_bytes = 10 * 2 * (16 + 16) * 4  # Only one layer attends.
    assert target.backend.cache_bytes(max_seq_len=10, max_tree_nodes=1) == state_bytes + kv_bytes
    monkeypatch.setattr(engine_module, "free_memory", lambda device: 5.5 * state_bytes)
    engine = tiny.engine(target, batch_size=8)
    engine.generate([Request([1, 2], 2)] * 8)
    assert engine.num_slots == 3  # Four slots fit into 80% of the memory, and one is for a shared prefix.


def allocated_bytes(target, max_seq_len, max_tree_nodes):
    cache = target.backend.new_cache(1, max_seq_len, max_tree_nodes)
    size = sum(layer.nbytes for layer in cache.kv.layers.values())
    assert target.backend.cache_bytes(max_seq_len, max_tree_nodes) == size
    return size


def test_latent_attention_caches_only_its_latents():
    """These are the attention sizes of DeepSeek V3, whose expanded keys and values are 71 times as large."""
    sizes = {"num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    model = tiny.architecture("deepseek-v3", qk_nope_head_dim=128, v_head_dim=128, num_hidden_layers=1, **sizes)
    assert allocated_bytes(tiny.wrap(model), 100, 5) == 100 * (512 + 64) * 4


@pytest.mark.parametrize("max_seq_len", [100, 500])
def test_a_sliding_window_layer_keeps_only_its_window_and_a_tree(max_seq_len):
    sliding, full = 6 + 5 + 1, max_seq_len
    assert allocated_bytes(tiny.wrap(tiny.architecture("gemma3")), max_seq_len, 5) == (sliding + full) * 2 * 16 * 4


@pytest.mark.parametrize("policy", ["chain:3", "tree:7"])
def test_a_ring_buffer_is_exact_over_ragged_chunks_and_a_shared_prefix(policy, monkeypatch):
    for module in ("scheduler", "model_runner"):
        monkeypatch.setattr(f"draftsmith.engine.{module}.MAX_PREFILL_TOKENS", 24)
    model = tiny.architecture("gemma3")
    requests = [Request([*range(40), *prompt], 30) for prompt in tiny.ragged_prompts((1, 9, 4, 60, 2))]
    outputs = tiny.engine(tiny.wrap(model), tiny.draft_model(model), policy, batch_size=3).generate(requests)
    expected = [tiny.reference_greedy(model, request.prompt, 30) for request in requests]
    assert [output.token_ids for output in outputs] == expected
    if policy == "chain:3":  # The target drafts for itself, so a rejection would be a fault in the draft's cache.
        assert all(stats.num_accepted == stats.num_verified for output in outputs for stats in output.rounds)


def test_a_run_on_transformers_own_cache_gives_acceptance_and_withholds_speeds(job, tmp_path):
    target = saved("llama4", tmp_path / "llama4")
    keys = {
        "corpus__rows": 6,
        "eval__batch_sizes": [1],
        "eval__policy": None,
        "eval__candidates": ["chain:2", "tree:3"],
    }
    run = draftsmith.run("eagle3", **job(target=target, draft=None, **keys))
    report = json.loads((run / "report/report.json").read_text())
    assert report["overall"]["accepted_length"] >= 1 and report["lossless"]["identical"] == 4
    assert report["overall"]["speedup"] is None and not report["by_batch_size"]
    assert report["policy"] == "chain:2" and not report["tuning"]["tokens_per_second"]
    assert "one sequence at a time on transformers" in (run / "report/report.md").read_text()
    for command, arguments in ((draftsmith.tune, {"drafter": run / "drafter"}), (draftsmith.plan, {"target": target})):
        with pytest.raises(draftsmith.DraftsmithError, match="timings would say nothing"):
            command(**arguments, **CPU)


@pytest.mark.parametrize(("recipe", "role"), [("kangaroo", "target"), ("distillspec", "draft")])
def test_a_dry_run_refuses_a_family_that_an_architecture_rules_out(job, tmp_path, monkeypatch, recipe, role):
    names = {"draft": None, role: saved("llama4", tmp_path / "llama4")}
    tiny.forbid_loading(monkeypatch)
    with pytest.raises(draftsmith.DraftsmithError, match=r"chunked_attention.*such as eagle3"):
        draftsmith.run(recipe, dry_run=True, **job(**names))


def test_a_dry_run_refuses_kangaroo_for_layers_that_attend_twice(job, tmp_path):
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    sizes |= {"ffn_hidden_size": 16, "expert_ffn_hidden_size": 16, "n_routed_experts": 2, "zero_expert_num": 1}
    target = tiny.save(
        tmp_path / "longcat", family="longcat_flash", num_hidden_layers=4, head_dim=8, moe_topk=1, **sizes
    )
    with pytest.raises(draftsmith.DraftsmithError, match="attends twice"):
        draftsmith.run("kangaroo", dry_run=True, **job(target=target, draft=None))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_that_exposes_no_hidden_states_stops_a_run_but_not_an_export(job, tmp_path, caplog, engine):
    target = tiny.save(tmp_path / "gpt2", family="gpt2", num_hidden_layers=3)
    arguments = {"target": target, "draft": None, "drafter__feature_layers": [1, 2]}
    with pytest.raises(draftsmith.DraftsmithError, match=r"hidden states of GPT2LMHeadModel.*--recipe distillspec"):
        draftsmith.run("eagle3", dry_run=True, **job(**arguments, overrides={"engine": engine}))
    draftsmith.run("distillspec", dry_run=True, **job(target=target, overrides={"engine": engine}))
    drafter = draftsmith.train_drafter("eagle3", **job(**arguments)) / "drafter"
    draftsmith.export_drafter(drafter, format=engine, out=tmp_path / "export")
    assert "does not expose the hidden states" in caplog.text


def test_a_multimodal_checkpoint_is_decoded_trained_for_and_exported(job, tmp_path):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 28, "patch_size": 14}
    text = tiny.architecture("mistral").config.to_dict()
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / "mistral3")
    tiny.tokenizer().save_pretrained(tmp_path / "mistral3")
    arguments = job(target=tmp_path / "mistral3", draft=None, eval__policy="chain:2")
    drafter = draftsmith.train_drafter("eagle3", **arguments) / "drafter"
    (generation,) = draftsmith.generate(drafter=drafter, prompt="Hi", max_new_tokens=12, **CPU)
    turns = [{"role": "user", "content": "Hi"}]
    prompt = tiny.tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert generation.token_ids == tiny.reference_greedy(model, prompt, 12, tiny.END)
    draftsmith.export_drafter(drafter, format="speculators", out=tmp_path / "export", device="cpu")
    exported = json.loads((tmp_path / "export/config.json").read_text())
    assert exported["speculators_config"]["verifier"]["architectures"] == ["Mistral3ForConditionalGeneration"]


def test_a_drafter_takes_its_sizes_from_the_first_layer_where_layers_differ():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    model = tiny.model("gemma4_text", head_dim=8, global_head_dim=16, hidden_size_per_layer_input=0, **layers)
    target = tiny.wrap(model)
    drafter = tiny.feature_drafter("eagle3", target).eval()
    assert drafter.config.head_dim == 8
    (output,) = tiny.engine(target, drafter, "tree:4").generate([Request([3, 4, 5], 12)])
    assert output.token_ids == tiny.reference_greedy(model, [3, 4, 5], 12)
