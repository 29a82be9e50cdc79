"""Copies a target with some tensors replaced. The other shards are hard links, so they take no space."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from rich.filesize import decimal
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.drafters.record import RECORD_FILE
from draftsmith.export.loading import required_file
from draftsmith.export.model_card import CARD_FILE
from draftsmith.models.download import download_model
from draftsmith.models.model_files import weight_map

logger = logging.getLogger(__name__)

_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")  # They would hold the old tensors.
_OWN_FILES = (RECORD_FILE, CARD_FILE, "serve.sh")  # The target may itself be an export.


def write_target_copy(target: str, replacements: Mapping[str, Tensor], folder: Path) -> None:
    download_model(target, allow_pickle=False)
    source = required_file(target, "config.json").parent
    shard_of = weight_map(target)
    changed = {shard_of[name] for name in replacements}
    copied_bytes = 0
    for shard in sorted(set(shard_of.values())):
        original = required_file(target, shard).resolve()  # A Hub snapshot holds symbolic links.
        copy = folder / shard
        copy.parent.mkdir(parents=True, exist_ok=True)
        if shard in changed:
            with safe_open(original, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                save_file({name: replacements.get(name, each) for name, each in tensors.items()}, copy, file.metadata())
            continue
        try:
            os.link(original, copy)
        except OSError:  # It is on another file system, or belongs to another user.
            shutil.copyfile(original, copy)
            copied_bytes += copy.stat().st_size
    if copied_bytes:
        logger.info("%s of unchanged shards could not be hard-linked here, and were copied.", decimal(copied_bytes))
    # Small files are copied, so that editing the export's config leaves the target's as it is.
    for path in source.glob("[!.]*"):
        if path.is_file() and path.suffix not in _OTHER_WEIGHTS and path.name not in _OWN_FILES:
            shutil.copyfile(path, folder / path.name)
