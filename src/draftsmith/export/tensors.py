"""The converters share these changes to a drafter's tensors.

Our drafters read the embeddings, and often the LM head, from the target, and list a draft vocabulary as token ids in
the tensor `vocabulary`. Engines want the LM head written out, and the draft vocabulary as offsets (`d2t`).
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converter import ExportJob


def rename(tensors: dict[str, Tensor], rules: dict[str, str]) -> dict[str, Tensor]:
    """Apply the rules in turn. Each maps a pattern at the start of a name to its replacement."""
    for pattern, replacement in rules.items():
        tensors = {re.sub(f"^(?:{pattern})", replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def engine_tensors(job: ExportJob, lm_heads: list[str], use_token_map: bool) -> dict[str, Tensor]:
    """Return the drafter's tensors, with the named LM heads written out and the draft vocabulary in an engine's form.

    That form is `d2t` and `t2d`, or `token_map` for a loader that takes only LM heads over the whole vocabulary.
    """
    weights = job.weights
    vocab_size = weights.config.target_vocab_size
    tensors = rename(weights.tensors, {"embeddings": "embed_tokens.weight"})
    if not weights.config.train_head:
        tensors |= {name: _target_lm_head(weights, job.target_model).to(weights.dtype, copy=True) for name in lm_heads}
    token_ids = tensors.pop("vocabulary", None)
    if token_ids is None:
        return tensors
    if use_token_map:
        # The other tokens get the mean weights. A mean never has the highest logit, so greedy drafts stay the same.
        for name in lm_heads:
            tensors[name] = tensors[name].mean(0).repeat(vocab_size, 1).index_copy_(0, token_ids, tensors[name])
        tensors["token_map"] = token_ids
    else:
        tensors["d2t"] = token_ids - torch.arange(len(token_ids))
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, token_ids, True)
    return tensors


def import_vocabulary(weights: DrafterWeights, output_layers: tuple[str, ...] = ("lm_head",)) -> DrafterWeights:
    """Replace `d2t` or `token_map` with ascending token ids, and put the output layers in the same order."""
    config = weights.config
    tensors = {name: tensor for name, tensor in weights.tensors.items() if name != "t2d"}
    offsets = tensors.pop("d2t", None)
    token_ids = tensors.pop("token_map", None)
    if offsets is not None:
        token_ids = offsets + torch.arange(len(offsets))
    if token_ids is None:
        if config.has_draft_vocab:
            raise ValueError(f"its draft vocabulary of {config.draft_vocab_size} tokens needs the tensor d2t")
        return weights.replace(tensors)

    ascending, order = token_ids.long().sort()
    if ascending[0] < 0 or ascending[-1] >= config.target_vocab_size or not ascending.diff().all():
        raise ValueError("its d2t or token_map repeats a token, or points past the vocabulary")
    for name, weight in list(tensors.items()):
        if name.startswith(output_layers) and len(weight) == len(token_ids):
            tensors[name] = weight[order]
        elif name.startswith(output_layers) and len(weight) == config.target_vocab_size:
            tensors[name] = weight[ascending]
    if len(token_ids) < config.target_vocab_size:
        tensors["vocabulary"] = ascending
    return weights.replace(tensors, draft_vocab_size=len(token_ids))


def share_target_weights(weights: DrafterWeights, target_model: Any) -> DrafterWeights:
    """Drop the drafter's embeddings and LM head where they are only copies of the target's."""
    # Sharing would also bring in a scale of the embeddings or a bias of the LM head, which a copy does not have.
    embeddings = target_model.get_input_embeddings()
    if weights.config.own_embeddings and type(embeddings) is nn.Embedding:
        weights = _drop_copies(weights, "embeddings", embeddings.weight, own_embeddings=False)
    if weights.config.train_head and target_model.get_output_embeddings().bias is None:
        weights = _drop_copies(weights, "lm_head", _target_lm_head(weights, target_model), train_head=False)
    return weights


def _target_lm_head(weights: DrafterWeights, target_model: Any) -> Tensor:
    weight = target_model.get_output_embeddings().weight.detach()
    token_ids = weights.tensors.get("vocabulary")
    return weight if token_ids is None else weight[token_ids.to(weight.device)]


def _drop_copies(weights: DrafterWeights, prefix: str, original: Tensor, **config_changes: bool) -> DrafterWeights:
    """Drop the tensors whose names have this prefix, if all of them equal `original`."""
    candidates = [tensor for name, tensor in weights.tensors.items() if name.startswith(prefix)]
    if not all(torch.equal(original.to(tensor), tensor) for tensor in candidates):
        return weights
    kept = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith(prefix)}
    return weights.replace(kept, **config_changes)


def sort_aux_layers(weights: DrafterWeights) -> DrafterWeights:
    """Return an equivalent drafter that reads each target layer once and in ascending order, as engines do."""
    listed = weights.config.aux_layer_ids
    layer_ids = tuple(sorted(set(listed)))
    if listed == layer_ids:
        return weights
    tensors = dict(weights.tensors)
    fc = tensors["fc.weight"]
    columns = fc.float().unflatten(1, (len(listed), -1))  # [hidden_size, listed layers, hidden_size]
    hidden_size = weights.config.hidden_size
    # Once the norms' weights are folded into `fc`, the columns that read the same layer can be added up.
    if "fc_norm.0.weight" in tensors:
        columns = columns * torch.stack([tensors.pop(f"fc_norm.{index}.weight") for index in range(len(listed))])
        tensors |= {f"fc_norm.{index}.weight": fc.new_ones(hidden_size) for index in range(len(layer_ids))}
    if "input_norm.weight" in tensors:
        columns = columns * tensors["input_norm.weight"].view(len(listed), -1)
        tensors["input_norm.weight"] = fc.new_ones(len(layer_ids) * hidden_size)
    merged = [columns[:, torch.tensor(listed) == layer].sum(1) for layer in layer_ids]
    tensors["fc.weight"] = torch.cat(merged, 1).to(fc.dtype)
    return weights.replace(tensors, aux_layer_ids=layer_ids)
