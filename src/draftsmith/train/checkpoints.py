"""A drafter's trainable weights on disk, and which checkpoint a run can go on from."""

import logging
import shutil
import zlib
from pathlib import Path

from pydantic import Field
from safetensors.torch import load_file, save_file
from torch import nn

from draftsmith.distributed.data_parallel import LAUNCHES, Backend
from draftsmith.errors import DraftsmithError
from draftsmith.utils.files import NewerFormatError, Record

logger = logging.getLogger(__name__)

WEIGHTS, RECORD = "model.safetensors", "checkpoint.json"
KEPT = 2  # the newest, and one to fall back on


class CheckpointRecord(Record):
    checksums: dict[str, int] = Field(default_factory=dict)  # CRC-32
    backend: Backend = "replicas"
    processes: int = 1
    tokens: int = 0
    skipped_steps: int = 0
    seconds: float = 0


def save_weights(drafter: nn.Module, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: p.detach().contiguous() for name, p in drafter.named_parameters() if p.requires_grad}, folder / WEIGHTS
    )


def load_weights(drafter: nn.Module, folder: Path) -> None:
    stored = load_file(folder / WEIGHTS)
    trainable = {name: p for name, p in drafter.named_parameters() if p.requires_grad}
    if stored.keys() != trainable.keys():
        raise DraftsmithError(f"{folder} does not hold this drafter's weights. Pass another --out.")
    for name, parameter in trainable.items():
        parameter.data.copy_(stored[name])


def checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD):
        with path.open("rb") as file:
            total = 0
            while block := file.read(2**24):
                total = zlib.crc32(block, total)
        sums[path.relative_to(folder).as_posix()] = total
    return sums


def checkpoints(stage: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in stage.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("checkpoint-")))


def newest_whole_checkpoint(stage: Path) -> Path | None:
    for path in checkpoints(stage):
        if _is_whole(path):
            return path
        logger.warning("%s is damaged, so training goes on from before it.", path)
        shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
        path.rename(aside)
    return None


def check_can_continue(checkpoint: Path, backend: Backend, processes: int) -> None:
    """The optimizer's state is stored as its backend held it. Only ZeRO's also depends on the number of processes."""
    stored = CheckpointRecord.read(checkpoint / RECORD)
    if stored.backend != backend:
        theirs, ours = (LAUNCHES[name] + " or one process" * (name == "replicas") for name in (stored.backend, backend))
        reason = f"its optimizer state is in the layout of {theirs}, not of {ours}"
    elif backend.startswith("zero") and stored.processes != processes:
        reason = f"DeepSpeed split its optimizer state over {stored.processes} processes, and this run has {processes}"
    else:
        return
    raise DraftsmithError(f"Cannot go on from {checkpoint}: {reason}. Launch it as before, or pass another --out.")


def _is_whole(checkpoint: Path) -> bool:
    try:
        return CheckpointRecord.read(checkpoint / RECORD).checksums.items() <= checksums(checkpoint).items()
    except NewerFormatError:
        raise
    except DraftsmithError:
        return False


def drop_old_checkpoints(stage: Path) -> None:
    for path in checkpoints(stage)[KEPT:]:
        shutil.rmtree(path)
