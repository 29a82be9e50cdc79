"""A drafter on disk: its family's files, and beside them a record of what it was trained for."""

import logging
from pathlib import Path

from draftsmith.config import Template
from draftsmith.drafters import FAMILIES, TRAINING_FREE
from draftsmith.drafters.base import Drafter, TrainedDrafter
from draftsmith.drafters.standalone import Standalone
from draftsmith.errors import DraftsmithError
from draftsmith.formats.files import Record, whole_or_absent
from draftsmith.target.checkpoint import Checkpoint, find_file
from draftsmith.target.model import LanguageModel

logger = logging.getLogger(__name__)

RECORD = "draftsmith.json"


class DrafterRecord(Record):
    family: str
    target: str
    target_revision: str
    template: Template
    policy: str | None
    recipe: str
    fingerprint: str


def save_drafter(drafter: TrainedDrafter, folder: Path, record: DrafterRecord, target: Checkpoint, depth: int) -> None:
    with whole_or_absent(folder) as partial:
        drafter.save(partial, target, depth)
        record.write(partial / RECORD)


def read_record(name: str) -> DrafterRecord | None:
    """None for a drafter that Draftsmith did not train."""
    path = None if name in TRAINING_FREE else find_file(name, RECORD)
    record = DrafterRecord.read(path) if path else None
    if record and record.family not in FAMILIES:
        raise DraftsmithError(f"{name} is a {record.family} drafter, which this Draftsmith lacks. Upgrade it.")
    return record


def check_drafter(name: str, target: Checkpoint) -> None:
    """Refuses a drafter that cannot serve this target, before any weights are read."""
    if name in TRAINING_FREE:
        return
    if not target.shares_tokenizer(Checkpoint(name, target.hardware)):
        raise DraftsmithError(
            f"{name} and {target.name} have different tokenizers, so one cannot draft for the other. "
            "Use a small model of the target's own family."
        )
    if (record := read_record(name)) and record.target_revision != target.revision:
        logger.warning("%s was trained for other weights (%s), so it may be accepted less.", name, record.target)


def load_drafter(name: str, target: LanguageModel) -> Drafter:
    """`name` is a training-free drafter, an exported one, or any causal language model."""
    if name in TRAINING_FREE:
        return TRAINING_FREE[name](target)
    record = read_record(name)
    drafter = (FAMILIES[record.family] if record else Standalone).load(target, name)
    drafter.policy = record.policy if record else None
    return drafter
