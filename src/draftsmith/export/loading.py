"""A drafter is loaded from a folder or a Hub repository, in Draftsmith's own format or in any engine's."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.datastore import DATASTORE_FILE, Datastore
from draftsmith.drafters.families import FAMILIES, is_training_free
from draftsmith.drafters.families.draft_model import DRAFT_VOCAB_FILE, DraftModel, fit_vocabulary
from draftsmith.drafters.families.mtp import MTP
from draftsmith.drafters.feature_drafter import FeatureDrafter
from draftsmith.drafters.layers import rotary_cos_sin
from draftsmith.drafters.mtp_checkpoint import MTPCheckpoint
from draftsmith.drafters.record import (
    ACCEPTANCE_HEAD_FILE,
    ADAPTER_FILES,
    MERGED_TARGET,
    RECORD_FILE,
    DrafterRecord,
    check_weights,
    describe_change,
    read_record,
    refuse_run_folder,
)
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.drafters.weights import DrafterWeights, read_tensors
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters import CONVERTERS, converter_for, recognize_family
from draftsmith.export.engine_folder import CONFIG_FILE, read_engine_folder, read_json
from draftsmith.export.gguf import GGUF_FILE, read_gguf
from draftsmith.export.tensors import share_target_weights
from draftsmith.export.training_free import check_training_free, load_training_free
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hardware import Hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_files import check_links, find_file
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import digest_files

logger = logging.getLogger(__name__)

_MAX_DEPTH = 256
_MAX_HEAD_DIM = 4096


def family_of(name: str) -> type[TrainableDrafter]:
    if record := read_record(name):
        return FAMILIES[record.family]
    if find_file(name, "checkpoint.json"):
        raise DraftsmithError(
            f"{name} is a training checkpoint, which only its own run resumes from. Give that run's folder `drafter`."
        )
    refuse_run_folder(name)
    return recognize_family(name, read_json(name, CONFIG_FILE))


def any_record(name: str) -> DrafterRecord:
    """Return the drafter's record, or a blank one if another tool wrote the drafter."""
    return read_record(name) or DrafterRecord.blank(family_of(name).family)


def recorded_target(name: str, record: DrafterRecord, hardware: Hardware) -> ModelSpec:
    try:
        return ModelSpec(record.target, hardware)
    except DraftsmithError as error:
        raise DraftsmithError(
            f"{error} That is the target that {name} records. If it has moved, pass --target."
        ) from error


def check_drafter(name: str, target: ModelSpec) -> None:
    """Refuse a drafter that cannot draft for this target, without loading the target's weights."""
    if is_training_free(name):
        check_training_free(name, target)
        return
    record = read_record(name)
    if record:
        check_weights(name, record)
    if not family_of(name).needs_hidden_states:
        _check_tokenizer(name, target)
    elif record:
        _check_signature(name, record, target)
    else:
        read_weights(name, target.config, target.hardware.runtime.allow_pickle)
    if record and record.target_revision != target.revision:
        trained_for = record.target or record.target_revision
        logger.warning("%s was trained for other weights (%s), so fewer drafts may be accepted.", name, trained_for)


def load_target(spec: ModelSpec, drafter: str) -> LanguageModel:
    """Load the target that a drafter is for. If the drafter comes with a LoRA adapter, that is merged in."""
    record = read_record(drafter)
    if not record or record.target_change is None:
        return LanguageModel.load(spec)
    logger.warning("%s", describe_change(record.target_change))
    adapter_files = [required_file(drafter, filename) for filename in ADAPTER_FILES]
    return LanguageModel.load(spec, adapter_files[0].parent)


def load_drafter(name: str, target: EmbeddingsAndHead) -> Drafter:
    """Load a training-free drafter by its name, a trained one in any format, or any causal language model."""
    if is_training_free(name):
        return load_training_free(name, target)
    family = family_of(name)
    hardware = target.hardware
    drafter: TrainableDrafter
    if issubclass(family, FeatureDrafter):
        weights = read_weights(name, target.config, hardware.runtime.allow_pickle)
        drafter = family.restore(target, share_target_weights(weights, target.model)).prepare_for_inference()
    else:
        assert issubclass(family, DraftModel)
        model = read_draft_model(ModelSpec(name, hardware), hardware.dtype).to(hardware.device)
        drafter = family(LanguageModel(fit_vocabulary(model, target.vocab_size), hardware, name))
    if record := read_record(name):
        attach_stored_parts(drafter, name, record, target)
        if record.has_datastore and (path := find_file(name, DATASTORE_FILE)):
            drafter.datastore = Datastore.read(path, target.device, target.vocab_size)
    return drafter


def attach_stored_parts(drafter: TrainableDrafter, name: str, record: DrafterRecord, target: EmbeddingsAndHead) -> None:
    """Give the drafter what is stored beside its weights: a policy, a draft vocabulary and an acceptance head."""
    drafter.policy = record.policy
    if record.has_draft_vocab and isinstance(drafter, DraftModel):
        drafter.read_vocabulary(required_file(name, DRAFT_VOCAB_FILE))
    if not record.has_acceptance_head or drafter.has_confidence_head:
        return
    path = required_file(name, ACCEPTANCE_HEAD_FILE)
    try:
        with safe_open(path, "pt") as file:
            head = AcceptanceHead(drafter.output_size, **json.loads(file.metadata()["sizes"]))
        head.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError, LookupError, TypeError, ValueError) as error:
        raise DraftsmithError(f"{name}: {ACCEPTANCE_HEAD_FILE} is damaged. Restore it.") from error
    drafter.acceptance_head = head.to(target.device)


def read_draft_model(spec: ModelSpec, dtype: torch.dtype | None = None) -> Any:
    """Return a draft model as a transformers model, by default in the dtype that it is stored in."""
    record = read_record(spec.name)
    if record and record.format == "gguf":
        return read_gguf(required_file(spec.name, GGUF_FILE), spec.config, dtype or spec.config.dtype)
    return spec.load(dtype or "auto")


def read_weights(name: str, target_config: Any, allow_pickle: bool) -> DrafterWeights:
    """Read a feature drafter in any format, and check that it has every tensor that it needs and no other."""
    family = family_of(name)
    assert issubclass(family, FeatureDrafter)
    record = read_record(name)
    if record and record.format == "draftsmith":
        weights = DrafterWeights.read(family.family, name)
        if family.has_confidence_head and record.has_acceptance_head:
            weights = replace(weights, confidence=read_tensors(name, ACCEPTANCE_HEAD_FILE))
    elif family is MTP:
        check_links(name)
        weights = MTP.read_shipped(MTPCheckpoint(name, target_config), target_config, torch.float32)
    else:
        weights = read_engine_folder(converter_for(family), name, target_config, allow_pickle)

    weights = weights.replace(weights.tensors, target_config=target_config)
    config = weights.config
    if config.hidden_size != target_config.hidden_size or config.target_vocab_size != target_config.vocab_size:
        raise DraftsmithError(
            f"{name} is for a target with hidden size {config.hidden_size} and {config.target_vocab_size} tokens, but "
            f"this one has {target_config.hidden_size} and {target_config.vocab_size}. Use its own target."
        )
    _check_sizes(name, config, target_config.num_hidden_layers, len(weights.tensors))
    _check_rope(name, config)
    _check_tensors(name, weights.tensors, family.tensor_shapes(config))
    if weights.confidence:
        shapes = {"proj.weight": (1, config.hidden_size + config.markov_rank), "proj.bias": (1,)}
        expected = shapes if family.has_confidence_head else {}
        _check_tensors(f"The confidence head of {name}", weights.confidence, expected)
    return weights


def weights_digest(name: str) -> str | None:
    """Return the digest that ties a report to the weights that it measured, or None for a drafter without weights."""
    if is_training_free(name):
        return None
    marker = find_file(name, RECORD_FILE) or find_file(name, CONFIG_FILE)
    if not marker:
        return None
    record = read_record(name)
    if record and record.export and record.export.shards:
        return digest_files(required_file(name, shard) for shard in record.export.shards)
    # An export's own commands leave other GGUF files and a merged target in its folder.
    patterns = ["*.safetensors", GGUF_FILE if record else "*.gguf", "pytorch_model*.bin"]
    patterns += [filename for converter in CONVERTERS for filename in converter.weight_files]
    paths = {path for pattern in patterns for path in marker.parent.rglob(pattern)}
    return digest_files(sorted(path for path in paths if path.parent != marker.parent / MERGED_TARGET))


def required_file(name: str, filename: str) -> Path:
    path = find_file(name, filename)
    if not path:
        raise DraftsmithError(f"{name} lacks {filename}. Restore it.")
    return path


def _check_tokenizer(name: str, target: ModelSpec) -> None:
    if not target.shares_tokenizer(ModelSpec(name, target.hardware)):
        raise DraftsmithError(
            f"{name} and {target.name} have different tokenizers, so one cannot draft for the other. "
            "Use a small model of the target's own family."
        )


def _check_signature(name: str, record: DrafterRecord, target: ModelSpec) -> None:
    differing = [key for key, value in target.signature.items() if record.target_shape.get(key) != value]
    if differing:
        expected = ", ".join(f"{key} {record.target_shape.get(key)}" for key in differing)
        found = ", ".join(f"{key} {target.signature[key]}" for key in differing)
        raise DraftsmithError(
            f"{name} was trained on the hidden states of {record.target or 'another target'} ({expected}), and cannot "
            f"draft for {target.name} ({found}). Use its own target, or train a drafter for this one."
        )


def _check_sizes(name: str, config: DrafterConfig, num_target_layers: int, num_tensors: int) -> None:
    """These come before any module is built from the config, which an absurd size would take hours for."""
    faults = {
        f"reads a layer that the target's {num_target_layers} lack": not all(
            0 <= layer_id < num_target_layers for layer_id in config.aux_layer_ids
        ),
        "states more layers than it has weights for": config.num_hidden_layers > num_tensors,
        f"states a depth of over {_MAX_DEPTH}": config.depth > _MAX_DEPTH,
        f"states a head size of over {_MAX_HEAD_DIM}": config.head_dim > _MAX_HEAD_DIM,
        "has convolution groups that do not divide its hidden size": bool(
            config.selector_rank and config.hidden_size % config.conv_group_size
        ),
        "has a mask token outside the vocabulary": config.mask_token_id >= config.target_vocab_size,
    }
    for fault, is_present in faults.items():
        if is_present:
            raise DraftsmithError(f"{name} {fault}. Correct its config.")


def _check_rope(name: str, config: DrafterConfig) -> None:
    rope = config.rope_parameters
    is_complete = {"rope_type", "rope_theta"} <= rope.keys()
    with suppress(Exception):  # transformers can fail in any way on bad values
        if is_complete and rotary_cos_sin(config, 2, torch.float32, torch.device("cpu")).isfinite().all():
            return
    raise DraftsmithError(f"{name} states the RoPE {rope}, which gives no finite angles. Correct its config.")


def _check_tensors(name: str, tensors: dict[str, torch.Tensor], shapes: dict[str, Any]) -> None:
    faults = [f"lacks the tensor {key}" for key in shapes if key not in tensors]
    for key, tensor in tensors.items():
        if key not in shapes:
            faults.append(f"has the unknown tensor {key}")
        elif tensor.shape != shapes[key]:
            faults.append(f"has {key} of shape {list(tensor.shape)}, not {list(shapes[key])}")
        elif key != "vocabulary" and not (tensor.is_floating_point() and tensor.itemsize > 1):
            faults.append(f"has {key} quantized to {tensor.dtype}")
        elif not tensor.isfinite().all():
            faults.append(f"has values in {key} that are not finite")
    if faults:
        raise DraftsmithError(
            f"{name} {' and '.join(faults[:3])}. It is damaged, made for another target, or a variant that Draftsmith "
            "does not support."
        )
