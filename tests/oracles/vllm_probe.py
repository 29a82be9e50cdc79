"""Take exports through vLLM's own config parser, weight loaders and modules. It runs in vLLM's environment.

vLLM's wheel has no CPU kernels, so plain torch stands in for its matmuls and its paged attention.

    python vllm_probe.py JOBS RESULTS
"""

import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import helpers.torchvision_ops  # noqa: F401 - Qwen3.5 imports torchvision
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from vllm import config as configs
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.model_executor.model_loader import get_model_architecture
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config


class CachedAttention(torch.nn.Module):
    def __init__(self, outer):
        super().__init__()
        self.head_dims = [outer.attn.head_size, outer.attn.head_size, outer.attn.head_size_v]
        self.scale = outer.attn.impl.scale
        self.causal = getattr(outer, "causal", True)
        self.window = None if hasattr(outer, "causal") else outer.attn.sliding_window  # a block's is not followed
        self.sinks = getattr(outer, "attention_sink_bias", None)
        self.kv_cache = []

    def forward(self, *inputs):
        query, *key_and_value = (
            part.reshape(len(part), -1, size).transpose(0, 1) for part, size in zip(inputs, self.head_dims, strict=True)
        )
        self.kv_cache.append(key_and_value)
        keys, values = (torch.cat(parts, 1) for parts in zip(*self.kv_cache, strict=True))
        mask = torch.ones(query.shape[1], keys.shape[1], dtype=torch.bool)
        if self.causal:
            mask = mask.tril(keys.shape[1] - query.shape[1])
        if self.window:
            mask = mask.triu(keys.shape[1] - query.shape[1] - self.window + 1)
        if self.sinks is not None:  # A key of zeros scores what the mask adds.
            keys, values = (F.pad(part, (0, 0, 0, 1)) for part in (keys, values))
            sinks = self.sinks[:, None, None].expand(-1, len(mask), 1)
            mask = torch.cat([mask.log().expand(len(sinks), -1, -1), sinks], -1)
        output = F.scaled_dot_product_attention(query, keys, values, mask, scale=self.scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)


def run_experts(runner, hidden_states, router_logits, shared_experts_input, *_):
    """Stand in for the fused kernel, with vLLM's own router and the weights as its loader has packed them."""
    if runner.gate is not None:
        router_logits, _ = runner.gate(hidden_states)
    weights, expert_ids = runner.router.select_experts(hidden_states, router_logits)
    experts = runner.routed_experts
    gate, up = torch.einsum("th,tkih->tki", hidden_states, experts.w13_weight[expert_ids.long()]).chunk(2, -1)
    routed = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, experts.w2_weight[expert_ids.long()], weights)
    return runner._shared_experts._layer(shared_experts_input), routed


def eagle3_logits(model, aux_hidden_states, token_ids, anchor, num_tokens):
    """Draft from one position, and feed each step the sequence's own next token."""
    hidden_states = model.combine_hidden_states(aux_hidden_states[: anchor + 1])
    positions = torch.arange(anchor + 1)
    logits = []
    for _ in range(num_tokens):
        normed, hidden_states = model(token_ids[positions + 1], positions, hidden_states)
        logits.append(model.compute_logits(normed[-1:]))
        hidden_states = hidden_states[-1:]
        positions = positions[-1:] + 1
    return torch.cat(logits)


def block_logits(model, aux_hidden_states, token_ids, anchor, num_tokens):
    context = model.model.hidden_norm(model.combine_hidden_states(aux_hidden_states[:anchor]))
    for layer in model.model.layers:
        layer.self_attn(torch.arange(anchor), context)
    num_masks = num_tokens - 1 if getattr(model.config, "sample_from_anchor", False) else num_tokens
    inputs = F.pad(token_ids[anchor, None], (0, num_masks), value=model.model.mask_token_id)
    hidden_states = model(inputs, anchor + torch.arange(len(inputs)))[-num_tokens:]
    logits = model.compute_logits(hidden_states)
    if selector := getattr(model.model, "candidate_selector", None):  # each draft is a sequence of one step
        unary, candidates = logits[:, None].topk(selector.top_k)
        scores = selector(candidates, unary, hidden_states[:, None], token_ids[anchor : anchor + num_tokens])
        logits = torch.full_like(logits, -torch.inf).scatter(1, candidates[:, 0], scores[:, 0, 0])
    if hasattr(model, "markov_bias"):
        bias = model.markov_bias(model.markov_embed(token_ids[anchor : anchor + num_tokens]))
        logits[:, model.map_draft_to_target(torch.arange(bias.shape[1]))] += bias
    return logits


def mtp_logits(model, last_hidden_state, token_ids, anchor, num_tokens):
    hidden_states = last_hidden_state[: anchor + 1]
    positions = torch.arange(anchor + 1)
    logits = []
    for _ in range(num_tokens):
        output = model(token_ids[positions + 1], positions, hidden_states)
        for_logits, hidden_states = output if isinstance(output, tuple) else (output, output)
        logits.append(model.compute_logits(for_logits[-1:]))
        hidden_states = hidden_states[-1:]
        positions = positions[-1:] + 1
    return torch.cat(logits)


def parse_extraction_flags(target, speculative_config, kv_transfer_config):
    """Return the layers that vLLM would extract, and the connector with its folder."""
    settings = configs.ModelConfig(model=target, skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
    spec = configs.SpeculativeConfig(
        **speculative_config, target_model_config=settings, target_parallel_config=configs.ParallelConfig()
    )
    transfer = configs.KVTransferConfig(**kv_transfer_config)
    return {
        "layer_ids": list(get_eagle3_aux_layers_from_config(spec)),
        "connector": KVConnectorFactory.get_connector_class(transfer).__name__,
        "folder": transfer.get_from_extra_config("shared_storage_path", None),
    }


def probe(target, speculative_config, layer_inputs, last_hidden_state, token_ids, anchor):
    options = {"skip_tokenizer_init": True, "dtype": "float32", "enforce_eager": True, "trust_remote_code": True}
    settings = configs.ModelConfig(model=target, **options)
    parallel = configs.ParallelConfig()
    spec = configs.SpeculativeConfig(
        **speculative_config, target_model_config=settings, target_parallel_config=parallel
    )
    is_standalone = spec.method == "draft_model"
    draft = spec.draft_model_config
    config = configs.VllmConfig(
        **({"model_config": draft} if is_standalone else {"model_config": settings, "speculative_config": spec}),
        compilation_config=configs.CompilationConfig(mode=0, custom_ops=["none"]),
    )
    with configs.set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        destroy_model_parallel()  # Only a model with experts makes their group.
        ensure_model_parallel_initialized(1, 1)
        model = get_model_architecture(draft)[0](vllm_config=config)
    for name, weight in model.named_parameters():  # a tensor that a file lacks raises nothing
        if "mask_embedding" not in name:
            weight.fill_(torch.nan if weight.is_floating_point() else -(10**9))
    shards = sorted(Path(spec.model).glob("model*.safetensors"))
    model.load_weights(item for shard in shards for item in load_file(shard).items())
    if spec.method in ("eagle3", "dflash", "dspark"):  # as the engine does, by the flags that the loader sets
        shared = load_file(Path(target, "model.safetensors"))
        for flag, name in (("embed_tokens", "model.embed_tokens.weight"), ("lm_head", "lm_head.weight")):
            if not getattr(model, f"has_own_{flag}", False):
                weight = model.get_parameter(name)
                weight.weight_loader(weight, shared[name])
    unset = [name for name, weight in model.named_parameters() if not (weight > -(10**9)).all()]
    if unset:
        return {"unset": unset}

    for module in list(model.modules()):
        module.cpu_linear = F.linear
        if hasattr(module, "o_proj") and hasattr(module, "attn"):
            module.attn = CachedAttention(module)
        if hasattr(module, "routed_experts"):
            module._forward_entry = partial(run_experts, module)
    if is_standalone:
        logits = model.compute_logits(model(token_ids[: anchor + 1], torch.arange(anchor + 1))[-1:])
    elif spec.method == "mtp":
        logits = mtp_logits(model, last_hidden_state, token_ids, anchor, spec.num_speculative_tokens)
    elif spec.method == "medusa":
        logits = torch.cat(model.compute_logits(model(last_hidden_state[anchor, None])))
    else:
        # The target captures the inputs of these layers as it passes them.
        layer_ids = sorted(set(get_eagle3_aux_layers_from_config(spec)))
        aux_hidden_states = torch.cat([layer_inputs[layer] for layer in layer_ids], -1)
        draft_logits = eagle3_logits if spec.method == "eagle3" else block_logits
        logits = draft_logits(model, aux_hidden_states, token_ids, anchor, spec.num_speculative_tokens)
    return {
        "unset": unset,
        "logits": logits,
        "draft_max_model_len": draft.max_model_len,
        "target_max_model_len": settings.max_model_len,
    }


if __name__ == "__main__":
    CpuPlatform.check_and_update_config = lambda *_: None  # it demands Triton, which only the engine needs
    registry._run_in_subprocess = lambda inspect: inspect()  # or it imports itself anew for each architecture
    torch.set_grad_enabled(False)
    results = {}
    for name, job in torch.load(sys.argv[1]).items():
        try:
            results[name] = (parse_extraction_flags if "kv_transfer_config" in job else probe)(**job)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    torch.save(results, sys.argv[2])
