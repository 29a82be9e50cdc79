"""Draft models for a target that has no small sibling: a few of its own layers, or a model with another tokenizer."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from draftsmith.errors import DraftsmithError
from draftsmith.models.introspection import find_decoder, find_layers
from draftsmith.models.model_spec import ModelSpec

_LAYERS_PER_KEPT_LAYER = 10
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def pruned_architecture(target: ModelSpec, num_layers: int | None) -> tuple[Any, list[int]]:
    """Return the draft model without weights, and the target's layers that it keeps.

    Those are the first ones and the last, which prepares the hidden states for the LM head.
    """
    total = target.num_layers
    count = num_layers or min(total, max(2, round(total / _LAYERS_PER_KEPT_LAYER)))
    if count > total:
        raise DraftsmithError(f"drafter.layers is {count}, and {target.name} has only {total}.")
    layer_ids = [*range(count - 1), total - 1]
    model = _empty_model(target, layer_ids)
    # Some configs choose a layer's kind by its index, such as which layers have experts.
    if _shapes(model, count - 1) != _shapes(target.meta_model, total - 1):
        layer_ids = list(range(count))
        model = _empty_model(target, layer_ids)
    return model, layer_ids


def pruned_model(target: ModelSpec, num_layers: int | None) -> Any:
    architecture, layer_ids = pruned_architecture(target, num_layers)
    source = target.load_layers(layer_ids)
    model = type(architecture)(architecture.config).float()
    try:
        find_decoder(model).load_state_dict(find_decoder(source).state_dict())
        model.get_output_embeddings().load_state_dict(source.get_output_embeddings().state_dict())
    except RuntimeError as error:
        raise DraftsmithError(
            f"The layers of {target.name} cannot be copied into a draft model, as happens with quantized weights. "
            "Pass --draft with any small model, or use --recipe fastdraft."
        ) from error
    return model


@torch.no_grad()
def swap_vocabulary(model: Any, tokenizer: Any, target: ModelSpec) -> Any:
    """Give the model the target's tokens. Each starts as the mean of the pieces in which `tokenizer` spells it."""
    token_ids = range(min(len(target.tokenizer), target.config.vocab_size))
    spellings = _spellings(token_ids, target.tokenizer, tokenizer)
    spellings += [[]] * (target.config.vocab_size - len(spellings))

    def tables() -> list[torch.Tensor]:
        lm_head = model.get_output_embeddings()
        return [
            table for table in (model.get_input_embeddings().weight, lm_head.weight, lm_head.bias) if table is not None
        ]

    swapped = []
    for table in tables():
        unknown = table.mean(0)
        swapped.append(torch.stack([table[pieces].mean(0) if pieces else unknown for pieces in spellings]))
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(target.config.vocab_size, mean_resizing=False)
    for table, values in zip(tables(), swapped, strict=True):
        table.copy_(values)
    for key in _SPECIAL_TOKENS:
        setattr(model.config.get_text_config(), key, getattr(target.tokenizer, key))
    return model


def _spellings(token_ids: Sequence[int], theirs: Any, ours: Any) -> list[list[int]]:
    """Return each of their tokens in ours. Tokenizers mark a leading space differently, so it goes through text."""
    anchor = theirs.encode("a", add_special_tokens=False)[-1:]  # Alone, a token may lose its leading space.
    prefix = theirs.decode(anchor)
    decoded = theirs.batch_decode([[*anchor, token_id] for token_id in token_ids], clean_up_tokenization_spaces=False)
    texts = [text.removeprefix(prefix) for text in decoded]
    own_vocab = ours.get_vocab()
    own_prefix = ours.encode("\n", add_special_tokens=False)  # Alone, a text may gain a leading space.
    alone, prefixed = (
        ours([start + text for text in texts], add_special_tokens=False).input_ids for start in ("", "\n")
    )
    spellings = []
    for name, plain, pieces in zip(theirs.convert_ids_to_tokens(list(token_ids)), alone, prefixed, strict=True):
        has_prefix = pieces[: len(own_prefix)] == own_prefix
        spellings.append([own_vocab[name]] if name in own_vocab else pieces[len(own_prefix) :] if has_prefix else plain)
    return spellings


def config_with_layers(original: Any, layer_ids: Sequence[int]) -> Any:
    """Return the config of an unquantized model that has only these layers."""
    config = copy.deepcopy(original)
    for key, value in config.to_dict().items():
        if isinstance(value, list) and len(value) == original.num_hidden_layers and "layer" in key:
            setattr(config, key, [value[layer_id] for layer_id in layer_ids])
    config.num_hidden_layers = len(layer_ids)
    vars(config).pop("quantization_config", None)
    return config


def _empty_model(target: ModelSpec, layer_ids: Sequence[int]) -> Any:
    config = config_with_layers(target.config, layer_ids)
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=target.hardware.runtime.trust_remote_code)
    except Exception as error:  # transformers can fail in any way on a config
        raise DraftsmithError(
            f"transformers cannot build {target.name} with fewer layers ({str(error)[:200]}). "
            "Pass --draft with any small model, or use --recipe fastdraft."
        ) from error


def _shapes(model: Any, layer_id: int) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in find_layers(find_decoder(model))[layer_id].state_dict().items()}
