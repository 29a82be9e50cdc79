"""A drafter's trainable weights on disk, and which checkpoint a run can go on from."""

import logging
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import nn

from draftsmith.errors import DraftsmithError
from draftsmith.formats.files import Record

logger = logging.getLogger(__name__)

WEIGHTS, RECORD = "model.safetensors", "checkpoint.json"
KEPT = 2  # the newest, and one to fall back on


class CheckpointRecord(Record):
    file_sizes: dict[str, int]
    tokens: int
    skipped_steps: int
    seconds: float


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


def file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def checkpoints(stage: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in stage.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("checkpoint-")))


def newest_whole_checkpoint(stage: Path) -> Path | None:
    for path in checkpoints(stage):
        if (path / RECORD).exists() and CheckpointRecord.read(path / RECORD).file_sizes.items() <= file_sizes(
            path
        ).items():
            return path
        logger.warning("%s is damaged, so training goes on from before it.", path)
        shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
        path.rename(aside)
    return None


def drop_old_checkpoints(stage: Path) -> None:
    for path in checkpoints(stage)[KEPT:]:
        shutil.rmtree(path)
