"""A drafter on disk: its family's files, and beside them a record of what it was trained for."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from draftsmith.config import Template
from draftsmith.drafters import FAMILIES, TRAINING_FREE
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import Drafter, TrainedDrafter
from draftsmith.drafters.standalone import Standalone
from draftsmith.errors import DraftsmithError
from draftsmith.formats.files import Record, digest_files, whole_or_absent
from draftsmith.target.checkpoint import Checkpoint, find_file
from draftsmith.target.model import LanguageModel

logger = logging.getLogger(__name__)

RECORD, HEAD, ADAPTER = "draftsmith.json", "acceptance_head.safetensors", "target_adapter"


class DrafterRecord(Record):
    family: str
    target: str
    target_revision: str
    target_shape: dict[str, int | str] = Field(default_factory=dict)
    template: Template
    policy: str | None
    recipe: str
    fingerprint: str
    has_acceptance_head: bool = False
    # Set if it comes with an adapter for the target: `divergence` and `agreement` on held-out rows, if there were any.
    target_change: dict[str, float] | None = None
    tuning: dict[str, Any] | None = None  # how the policy was chosen, if by measuring


def save_drafter(drafter: TrainedDrafter, folder: Path, record: DrafterRecord, target: Checkpoint, depth: int) -> None:
    head, tuned = drafter.acceptance_head, drafter.tuned_target
    drafter.acceptance_head = drafter.tuned_target = None  # each has a file of its own
    with whole_or_absent(folder) as partial:
        drafter.save(partial, target, depth)
        if head:
            sizes = {
                "blocks": len(head.blocks),
                "looks_ahead": head.looks_ahead,
                "rejection_weight": head.rejection_weight,
            }
            save_file(head.state_dict(), partial / HEAD, {"sizes": json.dumps(sizes)})
        if tuned:
            tuned.save(partial / ADAPTER)
        record.model_copy(update={"has_acceptance_head": head is not None}).write(partial / RECORD)


def read_record(name: str) -> DrafterRecord | None:
    """None for a drafter that Draftsmith did not train."""
    path = None if name in TRAINING_FREE else find_file(name, RECORD)
    record = DrafterRecord.read(path) if path else None
    if record and record.family not in FAMILIES:
        raise DraftsmithError(f"{name} is a {record.family} drafter, which this Draftsmith lacks. Upgrade it.")
    return record


def weights_digest(name: str) -> str | None:
    """Ties a report to the very weights that it measured. None for a drafter without any."""
    config = None if name in TRAINING_FREE else find_file(name, RECORD) or find_file(name, "config.json")
    return digest_files(sorted(config.parent.rglob("*.safetensors"))) if config else None


def check_drafter(name: str, target: Checkpoint) -> None:
    """Refuses a drafter that cannot serve this target, before any weights are read."""
    if name in TRAINING_FREE:
        return
    record = read_record(name)
    if record and FAMILIES[record.family].reads_target:
        if differing := [key for key, value in target.shape.items() if record.target_shape.get(key) != value]:
            theirs, ours = (
                ", ".join(f"{k} {shape.get(k)}" for k in differing) for shape in (record.target_shape, target.shape)
            )
            raise DraftsmithError(
                f"{name} grew on {record.target} ({theirs}), and cannot draft for {target.name} ({ours}). "
                "Use its own target, or train a drafter for this one."
            )
    elif not target.shares_tokenizer(Checkpoint(name, target.hardware)):
        raise DraftsmithError(
            f"{name} and {target.name} have different tokenizers, so one cannot draft for the other. "
            "Use a small model of the target's own family."
        )
    if record and record.target_revision != target.revision:
        logger.warning("%s was trained for other weights (%s), so it may be accepted less.", name, record.target)


def load_target(checkpoint: Checkpoint, drafter: str) -> LanguageModel:
    """The target that a drafter is for: with its adapter merged in, if it has one."""
    if not (record := read_record(drafter)) or record.target_change is None:
        return LanguageModel.load(checkpoint)
    logger.warning("%s", describe_change(record.target_change))
    files = [_required(drafter, f"{ADAPTER}/{name}") for name in ("adapter_config.json", "adapter_model.safetensors")]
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
    """`name` is a training-free drafter, an exported one, or any causal language model."""
    if name in TRAINING_FREE:
        return TRAINING_FREE[name](target)
    record = read_record(name)
    drafter = (FAMILIES[record.family] if record else Standalone).load(target, name)
    if record:
        attach_head_and_policy(drafter, name, record, target)
    return drafter


def attach_head_and_policy(drafter: TrainedDrafter, name: str, record: DrafterRecord, target: LanguageModel) -> None:
    drafter.policy = record.policy
    if record.has_acceptance_head:
        try:
            with safe_open(path := _required(name, HEAD), "pt") as file:
                head = AcceptanceHead(drafter.state_width, **json.loads(file.metadata()["sizes"]))
            head.load_state_dict(load_file(path))
        except (SafetensorError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise DraftsmithError(f"{name}: {HEAD} is damaged. Restore it.") from error
        drafter.acceptance_head = head.to(target.device)


def _required(name: str, filename: str) -> Path:
    if not (path := find_file(name, filename)):
        raise DraftsmithError(f"{name} lacks {filename}. Restore it.")
    return path
