"""Takes exports through vLLM's own config parser, weight loaders and modules. It runs in vLLM's environment.

vLLM's wheel has no CPU kernels, so plain torch stands in for its matmuls and its paged attention.

    python vllm_probe.py JOBS RESULTS
"""

import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from vllm import config as configs
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import get_model_architecture
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config


class CachedAttention(torch.nn.Module):
    def __init__(self, outer):
        super().__init__()
        self.width, self.causal, self.entries = outer.head_dim, getattr(outer, "causal", True), []

    def forward(self, *inputs):
        query, *entry = (part.unflatten(-1, (-1, self.width)).transpose(0, 1) for part in inputs)
        self.entries.append(torch.stack(entry))
        keys, values = torch.cat(self.entries, 2)
        sees = torch.ones(query.shape[1], keys.shape[1], dtype=torch.bool)
        sees = sees.tril(keys.shape[1] - query.shape[1]) if self.causal else sees
        return F.scaled_dot_product_attention(query, keys, values, sees, enable_gqa=True).transpose(0, 1).flatten(1)


def eagle3(model, features, tokens, anchor, count):
    """The drafts from one row, each step being fed the text's own next token."""
    states, rows, logits = model.combine_hidden_states(features[: anchor + 1]), torch.arange(anchor + 1), []
    for _ in range(count):
        normed, states = model(tokens[rows + 1], rows, states)
        logits.append(model.compute_logits(normed[-1:]))
        states, rows = states[-1:], rows[-1:] + 1
    return torch.cat(logits)


def block(model, features, tokens, anchor, count):
    context = model.model.hidden_norm(model.combine_hidden_states(features[:anchor]))
    for layer in model.model.layers:
        layer.self_attn(torch.arange(anchor), context)
    from_anchor = getattr(model.config, "sample_from_anchor", False)
    inputs = F.pad(tokens[anchor, None], (0, count - from_anchor), value=model.model.mask_token_id)
    states = model(inputs, anchor + torch.arange(len(inputs)))[-count:]
    logits = model.compute_logits(states)
    if hasattr(model, "markov_bias"):
        bias = model.markov_bias(model.markov_embed(tokens[anchor : anchor + count]))
        logits[:, model.map_draft_to_target(torch.arange(bias.shape[1]))] += bias
    return logits


def probe(target, speculative, states, hidden, tokens, anchor):
    settings = configs.ModelConfig(model=target, skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
    parallel = configs.ParallelConfig()
    spec = configs.SpeculativeConfig(**speculative, target_model_config=settings, target_parallel_config=parallel)
    is_standalone, draft = spec.method == "draft_model", spec.draft_model_config
    config = configs.VllmConfig(
        **({"model_config": draft} if is_standalone else {"model_config": settings, "speculative_config": spec}),
        compilation_config=configs.CompilationConfig(mode=0, custom_ops=["none"]),
    )
    with configs.set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = get_model_architecture(draft)[0](vllm_config=config)
    for name, weight in model.named_parameters():  # a tensor that a file lacks raises nothing
        weight.fill_(torch.nan if weight.is_floating_point() else -(10**9)) if "mask_embedding" not in name else None
    model.load_weights(load_file(Path(spec.model, "model.safetensors")).items())
    shared = load_file(Path(target, "model.safetensors"))
    if spec.method in ("eagle3", "dflash", "dspark"):  # as the engine does, by the flags that the loader sets
        for flag, name in (("embed_tokens", "model.embed_tokens.weight"), ("lm_head", "lm_head.weight")):
            if not getattr(model, f"has_own_{flag}", False):
                (weight := model.get_parameter(name)).weight_loader(weight, shared[name])
    unset = [name for name, weight in model.named_parameters() if not (weight > -(10**9)).all()]
    if unset:
        return {"unset": unset}

    for module in list(model.modules()):
        module.cpu_linear = F.linear
        if hasattr(module, "qkv_proj"):
            module.attn = CachedAttention(module)
    result = {"unset": unset, "contexts": (draft.max_model_len, settings.max_model_len)}
    count = spec.num_speculative_tokens
    if is_standalone:
        return result | {"logits": model.compute_logits(model(tokens[: anchor + 1], torch.arange(anchor + 1))[-1:])}
    if spec.method == "medusa":
        return result | {"logits": torch.cat(model.compute_logits(model(hidden[anchor, None])))}
    # The target captures the inputs of these layers as it passes them.
    features = torch.cat([states[layer] for layer in sorted(set(get_eagle3_aux_layers_from_config(spec)))], -1)
    return result | {"logits": (eagle3 if spec.method == "eagle3" else block)(model, features, tokens, anchor, count)}


if __name__ == "__main__":
    CpuPlatform.check_and_update_config = lambda *_: None  # it demands Triton, which only the engine needs
    registry._run_in_subprocess = lambda inspect: inspect()  # or it imports itself anew for each architecture
    torch.set_grad_enabled(False)
    results = {}
    for name, job in torch.load(sys.argv[1]).items():
        try:
            results[name] = probe(**job)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    torch.save(results, sys.argv[2])
