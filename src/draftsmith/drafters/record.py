"""draftsmith.json, the record beside a drafter's weights that says what the drafter was trained for."""

import logging
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from draftsmith.config.recipe import ENGINE_NAMES, ExportFormat, TemplateSettings
from draftsmith.drafters.families import FAMILIES, is_training_free
from draftsmith.drafters.families.draft_model import DRAFT_VOCAB_FILE
from draftsmith.errors import DraftsmithError
from draftsmith.models.model_files import check_links, find_file
from draftsmith.utils.files import Record, file_checksum

logger = logging.getLogger(__name__)

RECORD_FILE = "draftsmith.json"
ACCEPTANCE_HEAD_FILE = "acceptance_head.safetensors"
MERGED_TARGET = "merged-target"  # the folder in which the user saves a target that is an adapter, to serve it
ADAPTER_FOLDER = "target_adapter"
ADAPTER_FILES = (f"{ADAPTER_FOLDER}/adapter_config.json", f"{ADAPTER_FOLDER}/adapter_model.safetensors")


class Measured(BaseModel):
    """A model card may show this part of a report. It holds no prompt, path or category."""

    verdict: list[str]
    figures: dict[str, float]
    conditions: dict[str, str]
    chain: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by the chain's length


class Export(BaseModel):
    """An export's record says this about how it was made."""

    format: ExportFormat
    # The config values that the engine's files would misstate, since they may hold copies of the target's weights.
    sizes: dict[str, bool] = Field(default_factory=dict)
    weights: str | None = None  # the digest of the export's weight files, as they were written
    source_weights: str | None = None  # the digest of the source drafter's, unless the export drafts differently
    shards: list[str] | None = None  # those that hold an MTP head, if the export is a copy of the target
    measured: Measured | None = None  # from the source drafter's report


class Tuned(BaseModel):
    """`tune` found this on one kind of hardware, for one engine, and for greedy or for sampled decoding."""

    hardware: dict[str, str | int]
    greedy: bool
    policy: str
    by_batch_size: list[dict[str, Any]]
    engine: ExportFormat = "draftsmith"

    def is_for(self, engine: ExportFormat) -> bool:
        return ENGINE_NAMES[engine] == ENGINE_NAMES[self.engine]

    def holds_for(self, hardware: dict[str, str | int], greedy: bool, engine: ExportFormat = "draftsmith") -> bool:
        is_same_hardware = all(hardware.get(key) == value for key, value in self.hardware.items())
        return greedy == self.greedy and is_same_hardware and self.is_for(engine)


class DrafterRecord(Record):
    family: str
    target: str  # empty in a published drafter whose target was a local folder
    target_revision: str
    target_shape: dict[str, int | str] = Field(default_factory=dict)  # the target's `ModelSpec.signature`
    template: TemplateSettings
    policy: str | None
    recipe: str | None  # None if another tool trained the drafter
    fingerprint: str
    has_acceptance_head: bool = False
    has_draft_vocab: bool = False  # for a draft model, whose own LM head stays whole
    has_datastore: bool = False
    # Set if the drafter comes with a LoRA adapter for the target. It holds `divergence` and `agreement`, if any
    # examples were held out to measure them.
    target_change: dict[str, float] | None = None
    tuning: dict[str, Any] | None = None  # how the policy was chosen, if it was chosen by measuring
    tuned: list[Tuned] = Field(default_factory=list)
    export: Export | None = None
    checksums: dict[str, int] = Field(default_factory=dict)  # the CRC-32 of each weight file. Older records have none

    @classmethod
    def blank(cls, family: str) -> Self:
        template = TemplateSettings()
        return cls(
            family=family, target="", target_revision="", template=template, policy=None, recipe=None, fingerprint=""
        )

    @property
    def template_keys(self) -> list[str]:
        """Return the keys with which the record changes every prompt, and so the target's responses."""
        return [f"template.{key}" for key in self.template.model_dump(exclude_defaults=True)]

    @property
    def format(self) -> ExportFormat:
        return self.export.format if self.export else "draftsmith"

    @property
    def extra_files(self) -> list[str]:
        """Return the files that the folder should have beside the drafter's weights, apart from a datastore."""
        files = []
        if self.has_acceptance_head and self.format == "draftsmith":
            files.append(ACCEPTANCE_HEAD_FILE)
        if self.has_draft_vocab:
            files.append(DRAFT_VOCAB_FILE)
        if self.target_change is not None:
            files.extend(ADAPTER_FILES)
        return files


def read_record(name: str) -> DrafterRecord | None:
    """Return the record in a folder or Hub repository, or None for a drafter that Draftsmith did not write."""
    if is_training_free(name):
        return None
    path = find_file(name, RECORD_FILE)
    if not path:
        return None
    check_links(name)
    record = DrafterRecord.read(path)
    if record.family not in FAMILIES:
        raise DraftsmithError(
            f"{name} is of the family {record.family}, which this version of Draftsmith does not support. Upgrade it."
        )
    return record


def weight_checksums(folder: Path, shards: list[str] | None = None) -> dict[str, int]:
    files = sorted(path for pattern in ("*.safetensors", "*.gguf") for path in folder.rglob(pattern))
    names = shards or [path.relative_to(folder).as_posix() for path in files]
    return {name: file_checksum(folder / name) for name in names}


def check_weights(name: str, record: DrafterRecord) -> None:
    """Other tools may go on to train or to quantize an export, so only a run's own drafter is refused."""
    for filename, checksum in record.checksums.items():
        path = find_file(name, filename)
        if path and file_checksum(path) != checksum:
            message = f"{name}: {filename} is damaged, or has been changed since Draftsmith wrote it."
            if not record.export:
                raise DraftsmithError(f'{message} Restore it, or remove "checksums" from {RECORD_FILE} to use it.')
            logger.warning("%s", message)


def describe_template(keys: list[str]) -> str:
    return f"This drafter CHANGES THE PROMPTS, and so the responses: it comes with settings for {' and '.join(keys)}."


def refuse_run_folder(name: str) -> None:
    drafter = Path(name, "drafter")
    if (drafter / RECORD_FILE).is_file():
        raise DraftsmithError(f"{name} is a whole run. Give its drafter, {drafter}.")


def describe_change(change: dict[str, float]) -> str:
    """Return the warning that goes with a record's `target_change`."""
    text = "This drafter CHANGES THE TARGET: it comes with a LoRA adapter, and responses are the adapted model's."
    if not change:
        return f"{text} No examples were held out, so its divergence from the original is not measured."
    return (
        f"{text} On held-out responses its KL divergence from the original is {change['divergence']:.4f} nats a token, "
        f"and its greedy token differs at {1 - change['agreement']:.1%} of positions."
    )
