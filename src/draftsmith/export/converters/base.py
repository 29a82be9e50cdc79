"""A folder in an engine's layout, whether Draftsmith or another tool wrote it."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from draftsmith.drafters.layers import rotary_cos_sin
from draftsmith.drafters.weights import WEIGHTS, DrafterWeights, read_tensors, write_tensors
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters.decoder_config import (
    MUSE,
    native_config,
    read_config,
    speculators_config,
    transformers_config,
)
from draftsmith.export.converters.medusa import medusa_config, read_medusa
from draftsmith.export.converters.tensors import from_engine, in_layer_order, our_names, to_engine
from draftsmith.models.model_spec import ModelSpec, find_file

CONFIG = "config.json"


def write_engine_folder(
    stored: DrafterWeights, format: str, folder: Path, target: ModelSpec, ends: Any, drafts: int
) -> None:
    """`ends` has the target's embeddings and head."""
    stored = in_layer_order(stored)
    if stored.family == "medusa":
        config = medusa_config(stored.sizes)
    elif format == "speculators":
        config = speculators_config(stored, target, drafts)
    else:
        config = transformers_config(stored) if format == "transformers" else native_config(stored, target)
    write_tensors(to_engine(stored, format, ends), folder)
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def engine_family(name: str) -> str | None:
    """None for anything else, such as a language model."""
    content = read_json(name, CONFIG)
    kind = str(content.get("speculators_model_type") or content.get("architectures")).lower()
    if "speculators_model_type" in content and kind not in ("eagle3", "dflash", "dspark"):
        raise DraftsmithError(f"{name} is a {kind} speculator. Draftsmith reads eagle3, dflash and dspark ones.")
    marks = {
        "medusa": content.get("model_type") == "medusa" or "medusa_num_heads" in content,
        "dspark": "dspark" in kind,
        "dflash": "dflash" in kind or content.get("model_type") == MUSE,
        "eagle3": "eagle3" in kind or "draft_vocab_size" in content,  # the authors' own call themselves plain Llamas
    }
    return next((family for family, is_marked in marks.items() if is_marked), None)


def read_engine_folder(family: str, name: str, target: Any, allow_pickle: bool) -> DrafterWeights:
    """`target` is the target's config."""
    if find_file(name, "mask_embedding.pt"):
        raise DraftsmithError(f"{name} has a mask embedding of its own, which Draftsmith's {family} lacks.")
    content, tensors = read_json(name, CONFIG), our_names(family, _read_weights(name, allow_pickle))
    try:
        sizes = read_medusa(content, tensors, target) if family == "medusa" else read_config(family, content, target)
        if content.get("enable_confidence_head") and "confidence_head.proj.weight" not in tensors:
            raise ValueError("it lacks the tensor confidence_head.proj.weight")
        if not rotary_cos_sin(sizes, 2, torch.zeros(())).isfinite().all():
            raise ValueError(f"its RoPE, {sizes.rope}, gives no angles")
        return from_engine(family, sizes, tensors)
    except Exception as error:  # transformers can fail in any way on a foreign config
        reason = " ".join(str(error).split())
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"
        raise DraftsmithError(f"Cannot use {name} as a {family} drafter: {reason}. See its {CONFIG}.") from error


def read_json(name: str, filename: str) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())} if (path := find_file(name, filename)) else {}
    except (OSError, ValueError, TypeError) as error:
        raise DraftsmithError(f"{name}: {filename} is damaged ({error}). Restore it.") from error


def _read_weights(name: str, allow_pickle: bool) -> dict[str, Tensor]:
    shards = set(read_json(name, f"{WEIGHTS}.index.json").get("weight_map", {}).values())
    if files := shards or [file for file in (WEIGHTS, "medusa_lm_head.safetensors") if find_file(name, file)][:1]:
        return {key: tensor for file in files for key, tensor in read_tensors(name, file).items()}
    if not (path := find_file(name, "pytorch_model.bin") or find_file(name, "medusa_lm_head.pt")):
        raise DraftsmithError(f"{name} lacks {WEIGHTS}. Restore it.")
    if not allow_pickle:
        raise DraftsmithError(f"{name} has no safetensors weights. If you trust its pickled ones, pass --allow-pickle.")
    try:
        return {key: tensor.detach().clone() for key, tensor in torch.load(path, "cpu", weights_only=True).items()}
    except (OSError, EOFError, RuntimeError, AttributeError, pickle.UnpicklingError) as error:
        raise DraftsmithError(f"{path} is damaged, or holds more than tensors. Restore it.") from error
