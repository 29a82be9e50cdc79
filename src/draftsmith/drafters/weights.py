"""A drafter that grows on its target, apart from any module: what every layout on disk is mapped to and from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftsmith.drafters.config import DrafterConfig
from draftsmith.errors import DraftsmithError
from draftsmith.models.model_spec import find_file

ARCHITECTURE, WEIGHTS = "architecture.json", "model.safetensors"


@dataclass(frozen=True)
class DrafterWeights:
    family: str
    sizes: DrafterConfig
    tensors: dict[str, Tensor]  # named as in the family's state dict
    confidence: dict[str, Tensor] | None = None  # the state dict of DSpark's acceptance head

    @classmethod
    def read(cls, family: str, name: str) -> Self:
        try:
            sizes = DrafterConfig.model_validate_json(
                (find_file(name, ARCHITECTURE) or Path(name, ARCHITECTURE)).read_bytes()
            )
        except (OSError, ValidationError) as error:
            raise DraftsmithError(f"{name}: {ARCHITECTURE} is missing or damaged. Restore it.") from error
        return cls(family, sizes, read_tensors(name, WEIGHTS))

    def write(self, folder: Path) -> None:
        write_tensors(self.tensors, folder)
        (folder / ARCHITECTURE).write_text(self.sizes.model_dump_json(indent=2) + "\n")

    @property
    def dtype(self) -> torch.dtype:
        return next(tensor.dtype for name, tensor in self.tensors.items() if name.endswith(".weight"))

    def changed(self, tensors: dict[str, Tensor], **sizes: Any) -> "DrafterWeights":
        return DrafterWeights(self.family, self.sizes.model_copy(update=sizes), tensors, self.confidence)


def read_tensors(name: str, filename: str) -> dict[str, Tensor]:
    try:
        return load_file(find_file(name, filename) or Path(name, filename))
    except (OSError, SafetensorError) as error:
        raise DraftsmithError(f"{name}: {filename} is missing or damaged ({error}). Restore it.") from error


def write_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
