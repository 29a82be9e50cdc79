"""A grown drafter's tensors under the engines' names, in both directions.

We read the embeddings and most heads from the target, and list a draft vocabulary by its token ids. Engines want
the head's rows written out, and the vocabulary as offsets.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.weights import DrafterWeights

_CONFIDENCE = "confidence_head."

# A pattern at the start of a name, and what replaces it.
_TO_ENGINES = {
    "embeddings": "embed_tokens.weight",
    "markov_": "markov_head.markov_",
    r"(blocks\.\d+)\.(\d+)\.linear": r"\1.layers.\2",
}
_TO_FORMAT = {
    "speculators": {"midlayer": "layers.0"},
    "transformers": {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"},
}
_FROM_ENGINES = {
    r"model\.|medusa_heads?\.|markov_head\.": "",
    "embed_tokens.weight": "embeddings",
    "encoder.fc": "fc",
    "encoder.output_norm_enc": "hidden_norm",
    r"(blocks\.\d+)\.layers\.(\d+)": r"\1.\2.linear",
    # The original Medusa numbers a head's blocks, and then its output layer.
    r"(\d+\.\d+\.linear)": r"blocks.\1",
    r"(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
}


def to_engine(stored: DrafterWeights, format: str, target: Any) -> dict[str, Tensor]:
    """`target` is a transformers model."""
    sizes, tensors = stored.sizes, dict(stored.tensors)
    tokens = tensors.pop("vocabulary", None)
    # Only DFlash can share the target's whole head in every engine.
    if not sizes.train_head and (sizes.is_reduced or stored.family in ("eagle3", "medusa")):
        tensors |= {name: _head_rows(target, tokens).to(stored.dtype, copy=True) for name in _heads(stored)}
    if tokens is not None and (stored.family == "medusa" or (stored.family, format) == ("dflash", "sglang")):
        # These loaders take only whole heads. A mean of rows never outscores them all, so greedy drafts stay the same.
        for name in _heads(stored):
            rows = tensors[name]
            tensors[name] = rows.mean(0).repeat(sizes.target_vocab_size, 1).index_copy_(0, tokens, rows)
        tensors["token_map"] = tokens
    elif tokens is not None:
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.zeros(sizes.target_vocab_size, dtype=torch.bool).index_fill_(0, tokens, True)
    if (stored.family, format) == ("eagle3", "speculators") and not sizes.own_embeddings:
        # Without them it loads, and then embeds with uninitialised memory.
        tensors["embeddings"] = target.get_input_embeddings()(torch.arange(sizes.target_vocab_size)).to(stored.dtype)
    tensors |= {_CONFIDENCE + name: tensor for name, tensor in (stored.confidence or {}).items()}
    return _renamed(tensors, _TO_ENGINES | _TO_FORMAT.get(format, {}))


def our_names(family: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return _renamed(tensors, _FROM_ENGINES | ({r"layers\.0": "midlayer"} if family == "eagle3" else {}))


def from_engine(family: str, sizes: DrafterConfig, tensors: dict[str, Tensor]) -> DrafterWeights:
    """`tensors` have `our_names`. A ValueError says what is wrong with the vocabulary."""
    confidence = {name.removeprefix(_CONFIDENCE): tensors[name] for name in tensors if name.startswith(_CONFIDENCE)}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith((_CONFIDENCE, "t2d"))}
    offsets, tokens = tensors.pop("d2t", None), tensors.pop("token_map", None)
    if offsets is not None:
        tokens = offsets + torch.arange(len(offsets))
    elif tokens is None and sizes.is_reduced:
        raise ValueError(f"its draft vocabulary of {sizes.vocab_size} tokens needs the tensor d2t")
    heads = [name for name in tensors if name.startswith(("lm_head", "markov_w2"))]
    if tokens is not None:
        whole, (ascending, order) = sizes.target_vocab_size, tokens.long().sort()
        if ascending[0] < 0 or ascending[-1] >= whole or not ascending.diff().all():
            raise ValueError("its d2t or token_map repeats a token, or points past the vocabulary")
        for name in heads:
            rows = {whole: ascending, len(tokens): order}.get(len(tensors[name]), slice(None))
            tensors[name] = tensors[name][rows]
        sizes = sizes.model_copy(update={"vocab_size": len(tokens)})
        tensors |= {"vocabulary": ascending} if sizes.is_reduced else {}
    # EAGLE-3's head is its own, so a file without one is not whole. DFlash falls back on the target's.
    has_head = family in ("eagle3", "medusa") or sizes.is_reduced or "lm_head.weight" in tensors
    stored = DrafterWeights(family, sizes, tensors, confidence or None)
    return stored.changed(tensors, train_head=has_head, own_embeddings="embeddings" in tensors)


def without_copies(stored: DrafterWeights, target: Any) -> DrafterWeights:
    """Borrows the embeddings and the head from `target` wherever the drafter's are only copies of them."""
    tensors, embeddings = dict(stored.tensors), target.get_input_embeddings()

    def drop(prefix: str, original: Tensor) -> bool:
        names = [name for name in tensors if name.startswith(prefix)]
        are_copies = all(torch.equal(original.to(tensors[name]), tensors[name]) for name in names)
        for name in names if are_copies else ():
            del tensors[name]
        return are_copies

    # Borrowing would also bring the embeddings' scale, or the head's bias.
    sizes, is_plain_table = stored.sizes, type(embeddings) is nn.Embedding
    if sizes.own_embeddings and is_plain_table and drop("embeddings", embeddings.weight):
        stored = stored.changed(tensors, own_embeddings=False)
    is_plain_head = target.get_output_embeddings().bias is None
    if sizes.train_head and is_plain_head and drop("lm_head", _head_rows(target, tensors.get("vocabulary"))):
        stored = stored.changed(tensors, train_head=False)
    return stored


def in_layer_order(stored: DrafterWeights) -> DrafterWeights:
    """The same drafter, reading each layer once and in ascending order: engines capture them in no other way."""
    listed, tensors = stored.sizes.feature_layers, dict(stored.tensors)
    if listed == (layers := tuple(sorted(set(listed)))):
        return stored
    fc = tensors["fc.weight"]
    parts, ones = fc.float().unflatten(1, (len(listed), -1)), fc.new_ones(len(layers), stored.sizes.width)
    # The norms' weights move into `fc`, whose columns for one layer can then be added up.
    if "fc_norm.0.weight" in tensors:
        parts = parts * torch.stack([tensors.pop(f"fc_norm.{place}.weight") for place in range(len(listed))])
        tensors |= {f"fc_norm.{place}.weight": row.clone() for place, row in enumerate(ones)}
    if "input_norm.weight" in tensors:
        parts, tensors["input_norm.weight"] = parts * tensors["input_norm.weight"].view(len(listed), -1), ones.flatten()
    merged = [parts[:, torch.tensor(listed) == layer].sum(1) for layer in layers]
    return stored.changed(tensors | {"fc.weight": torch.cat(merged, 1).to(fc.dtype)}, feature_layers=layers)


def _heads(stored: DrafterWeights) -> list[str]:
    medusa = [f"lm_heads.{k}.weight" for k in range(stored.sizes.depth)]
    return medusa if stored.family == "medusa" else ["lm_head.weight"]


def _head_rows(target: Any, tokens: Tensor | None) -> Tensor:
    weight = target.get_output_embeddings().weight.detach()
    return weight if tokens is None else weight[tokens.to(weight.device)]


def _renamed(tensors: dict[str, Tensor], rules: dict[str, str]) -> dict[str, Tensor]:
    for pattern, replacement in rules.items():
        tensors = {re.sub(f"^(?:{pattern})", replacement, name): tensor for name, tensor in tensors.items()}
    return tensors
