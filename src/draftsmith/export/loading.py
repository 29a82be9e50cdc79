"""A drafter on disk: its family's files, and beside them a record of what it was trained for."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from draftsmith.config.recipe import ExportFormat, TemplateSettings
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import Drafter, TrainableDrafter
from draftsmith.drafters.families import FAMILIES, TRAINING_FREE
from draftsmith.drafters.families.draft_model import DraftModel, fit_vocabulary
from draftsmith.drafters.feature_drafter import FeatureDrafter
from draftsmith.drafters.weights import DrafterWeights, read_tensors
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters.base import CONFIG, engine_family, read_engine_folder
from draftsmith.export.converters.gguf import GGUF, read_gguf
from draftsmith.export.converters.tensors import without_copies
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec, find_file
from draftsmith.utils.files import Record, atomic_write, digest_files

logger = logging.getLogger(__name__)

RECORD, HEAD, ADAPTER = "draftsmith.json", "acceptance_head.safetensors", "target_adapter"
ADAPTER_FILES = f"{ADAPTER}/adapter_config.json", f"{ADAPTER}/adapter_model.safetensors"


class Measured(BaseModel):
    """The part of a report that a model card may show. It holds no prompt, path or category."""

    verdict: list[str]
    figures: dict[str, float]
    conditions: dict[str, str]


class Export(BaseModel):
    format: ExportFormat
    # Sizes that its files would misstate, since an engine may need copies of the target's head and embeddings.
    sizes: dict[str, bool] = Field(default_factory=dict)
    weights: str | None = None  # the digest of its own weight files, as they were written
    source_weights: str | None = None  # that of the drafter it was made from, unless it drafts otherwise
    measured: Measured | None = None  # from that drafter's report


class Tuned(BaseModel):
    """What `tune` found on one kind of hardware."""

    hardware: dict[str, str | int]
    greedy: bool
    policy: str
    by_batch_size: list[dict[str, Any]]

    def holds_for(self, hardware: dict[str, str | int], greedy: bool) -> bool:
        return greedy == self.greedy and all(hardware.get(key) == value for key, value in self.hardware.items())


class DrafterRecord(Record):
    family: str
    target: str  # empty in a published drafter whose target was a local folder
    target_revision: str
    target_shape: dict[str, int | str] = Field(default_factory=dict)
    template: TemplateSettings
    policy: str | None
    recipe: str | None  # None if another tool trained it
    fingerprint: str
    has_acceptance_head: bool = False
    # Set if it comes with an adapter for the target: `divergence` and `agreement` on held-out rows, if there were any.
    target_change: dict[str, float] | None = None
    tuning: dict[str, Any] | None = None  # how the policy was chosen, if by measuring
    tuned: list[Tuned] = Field(default_factory=list)
    export: Export | None = None

    @property
    def format(self) -> ExportFormat:
        return self.export.format if self.export else "draftsmith"

    @property
    def side_files(self) -> list[str]:
        """The weights that lie beside the family's own."""
        head = [HEAD] if self.has_acceptance_head and self.format == "draftsmith" else []
        return head if self.target_change is None else [*head, *ADAPTER_FILES]

    def drop_acceptance_head(self) -> None:
        self.has_acceptance_head, self.tuned = False, [one for one in self.tuned if "risk" not in one.policy]
        self.policy = None if "risk" in (self.policy or "") else self.policy


def save_drafter(drafter: TrainableDrafter, folder: Path, record: DrafterRecord, target: ModelSpec, depth: int) -> None:
    head, tuned = drafter.acceptance_head, drafter.tuned_target
    drafter.acceptance_head = drafter.tuned_target = None  # each has a file of its own
    with atomic_write(folder) as partial:
        drafter.save(partial, target, depth)
        if head:
            save_head(head, partial)
        if tuned:
            tuned.save(partial / ADAPTER)
        record.model_copy(update={"has_acceptance_head": head is not None}).write(partial / RECORD)


def save_head(head: AcceptanceHead, folder: Path) -> None:
    sizes = {"blocks": len(head.blocks), "looks_ahead": head.looks_ahead, "rejection_weight": head.rejection_weight}
    save_file(head.state_dict(), folder / HEAD, {"sizes": json.dumps(sizes)})


def read_record(name: str) -> DrafterRecord | None:
    """None for a drafter that Draftsmith did not write."""
    path = None if name in TRAINING_FREE else find_file(name, RECORD)
    record = DrafterRecord.read(path) if path else None
    if record and record.family not in FAMILIES:
        raise DraftsmithError(f"{name} is a {record.family} drafter, which this Draftsmith lacks. Upgrade it.")
    return record


def refuse_run_folder(name: str) -> None:
    if Path(name, "drafter", RECORD).is_file():
        raise DraftsmithError(f"{name} is a whole run. Give its drafter, {Path(name, 'drafter')}.")


def family_of(name: str) -> type[TrainableDrafter]:
    record = read_record(name)
    return FAMILIES[record.family if record else engine_family(name) or "standalone"]


def weights_digest(name: str) -> str | None:
    """Ties a report to the very weights that it measured. None for a drafter without any."""
    config = None if name in TRAINING_FREE else find_file(name, RECORD) or find_file(name, CONFIG)
    patterns = "*.safetensors", "*.gguf", "pytorch_model*.bin", "medusa_lm_head.pt"
    return digest_files(sorted(path for glob in patterns for path in config.parent.rglob(glob))) if config else None


def check_drafter(name: str, target: ModelSpec) -> None:
    """Refuses a drafter that cannot serve this target, before the target's weights are read."""
    if name in TRAINING_FREE:
        return
    record, family = read_record(name), family_of(name)
    if record and family.reads_target:
        if differing := [key for key, value in target.shape.items() if record.target_shape.get(key) != value]:
            theirs, ours = (
                ", ".join(f"{k} {shape.get(k)}" for k in differing) for shape in (record.target_shape, target.shape)
            )
            raise DraftsmithError(
                f"{name} grew on {record.target or 'a target'} ({theirs}), and cannot draft for {target.name} "
                f"({ours}). Use its own target, or train a drafter for this one."
            )
    elif family.reads_target:
        read_stored(name, target.config, target.hardware.runtime.allow_pickle)
    elif not target.shares_tokenizer(ModelSpec(name, target.hardware)):
        raise DraftsmithError(
            f"{name} and {target.name} have different tokenizers, so one cannot draft for the other. "
            "Use a small model of the target's own family."
        )
    if record and record.target_revision != target.revision:
        trained_for = record.target or record.target_revision
        logger.warning("%s was trained for other weights (%s), so it may be accepted less.", name, trained_for)


def load_target(checkpoint: ModelSpec, drafter: str) -> LanguageModel:
    """The target that a drafter is for: with its adapter merged in, if it has one."""
    if not (record := read_record(drafter)) or record.target_change is None:
        return LanguageModel.load(checkpoint)
    logger.warning("%s", describe_change(record.target_change))
    files = [required_file(drafter, name) for name in ADAPTER_FILES]
    return LanguageModel.load(checkpoint, files[0].parent)


def describe_change(change: dict[str, float]) -> str:
    text = "This drafter CHANGES THE TARGET: it comes with a LoRA adapter, and replies are the adapted model's."
    if not change:
        return f"{text} No rows were held out, so its divergence from the original is not measured."
    return (
        f"{text} On held-out replies its KL divergence from the original is {change['divergence']:.4f} nats a token, "
        f"and its greedy token differs at {1 - change['agreement']:.1%} of positions."
    )


def load_drafter(name: str, target: LanguageModel) -> Drafter:
    """`name` is a training-free drafter, one in any layout that we read, or any causal language model."""
    if name in TRAINING_FREE:
        return TRAINING_FREE[name](target)
    family, record, hardware = family_of(name), read_record(name), target.hardware
    drafter: TrainableDrafter
    if issubclass(family, FeatureDrafter):
        stored = read_stored(name, target.model.config.get_text_config(), hardware.runtime.allow_pickle)
        drafter = family.restore(target, without_copies(stored, target.model)).freeze()
    else:
        assert issubclass(family, DraftModel)
        model = read_model(ModelSpec(name, hardware), hardware.dtype).to(hardware.device)
        drafter = family(LanguageModel(fit_vocabulary(model, target.vocab_size), hardware, name))
    if record:
        attach_head_and_policy(drafter, name, record, target)
    return drafter


def read_model(draft: ModelSpec, dtype: torch.dtype | None = None) -> Any:
    """A standalone draft as a transformers model, by default in the dtype that it is stored in."""
    if (record := read_record(draft.name)) and record.format == "gguf":
        return read_gguf(required_file(draft.name, GGUF), draft.config, dtype or draft.config.dtype)
    return draft.load(dtype or "auto")


def read_stored(name: str, target: Any, allow_pickle: bool) -> DrafterWeights:
    """A grown drafter in any layout, with every tensor that it needs and no other. `target` is the target's config."""
    family, record = family_of(name), read_record(name)
    assert issubclass(family, FeatureDrafter)
    if record and record.format == "draftsmith":
        stored = DrafterWeights.read(family.family, name)
        if family.forecasts and record.has_acceptance_head:
            stored = replace(stored, confidence=read_tensors(name, HEAD))
    else:
        stored = read_engine_folder(family.family, name, target, allow_pickle)
    sizes = stored.sizes
    if (sizes.width, sizes.target_vocab_size) != (target.hidden_size, target.vocab_size):
        raise DraftsmithError(
            f"{name} is for a target of width {sizes.width} and {sizes.target_vocab_size} tokens, and this one has "
            f"{target.hidden_size} and {target.vocab_size}. Use its own target."
        )
    _check_tensors(name, stored.tensors, family.tensor_shapes(sizes))
    head_shapes = {"proj.weight": (1, sizes.width + sizes.markov_rank), "proj.bias": (1,)}
    if stored.confidence:
        _check_tensors(f"The confidence head of {name}", stored.confidence, head_shapes if family.forecasts else {})
    return stored


def attach_head_and_policy(drafter: TrainableDrafter, name: str, record: DrafterRecord, target: LanguageModel) -> None:
    drafter.policy = record.policy
    if record.has_acceptance_head and not drafter.forecasts:
        try:
            with safe_open(path := required_file(name, HEAD), "pt") as file:
                head = AcceptanceHead(drafter.state_width, **json.loads(file.metadata()["sizes"]))
            head.load_state_dict(load_file(path))
        except (SafetensorError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise DraftsmithError(f"{name}: {HEAD} is damaged. Restore it.") from error
        drafter.acceptance_head = head.to(target.device)


def required_file(name: str, filename: str) -> Path:
    if not (path := find_file(name, filename)):
        raise DraftsmithError(f"{name} lacks {filename}. Restore it.")
    return path


def _check_tensors(name: str, tensors: dict[str, torch.Tensor], shapes: dict[str, Any]) -> None:
    faults = [f"lacks the tensor {key}" for key in shapes if key not in tensors]
    for key, tensor in tensors.items():
        if key not in shapes:
            faults.append(f"has the unknown tensor {key}")
        elif tensor.shape != shapes[key]:
            faults.append(f"has {key} of shape {list(tensor.shape)}, not {list(shapes[key])}")
        elif key != "vocabulary" and not (tensor.is_floating_point() and tensor.itemsize > 1):
            faults.append(f"has {key} quantised to {tensor.dtype}")
        elif not tensor.isfinite().all():
            faults.append(f"has values in {key} that are not finite")
    if faults:
        raise DraftsmithError(
            f"{name} {' and '.join(faults[:3])}. It is damaged, for another target, or a variant that Draftsmith lacks."
        )
