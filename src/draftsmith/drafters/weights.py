"""A feature drafter's config and tensors, apart from any module. Every format is converted to and from this."""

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
from draftsmith.models.model_files import find_file

ARCHITECTURE_FILE = "architecture.json"
WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class DrafterWeights:
    family: str
    config: DrafterConfig
    tensors: dict[str, Tensor]  # named as in the family's state dict
    confidence: dict[str, Tensor] | None = None  # the state dict of its confidence head, if the family has one

    @classmethod
    def read(cls, family: str, name: str) -> Self:
        path = find_file(name, ARCHITECTURE_FILE) or Path(name, ARCHITECTURE_FILE)
        try:
            config = DrafterConfig.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise DraftsmithError(f"{name}: {ARCHITECTURE_FILE} is missing or damaged. Restore it.") from error
        return cls(family, config, read_tensors(name, WEIGHTS_FILE))

    def write(self, folder: Path) -> None:
        write_tensors(self.tensors, folder)
        (folder / ARCHITECTURE_FILE).write_text(self.config.model_dump_json(indent=2, by_alias=True) + "\n")

    @property
    def dtype(self) -> torch.dtype:
        return next(tensor.dtype for name, tensor in self.tensors.items() if name.endswith(".weight"))

    def replace(self, tensors: dict[str, Tensor], **config_fields: Any) -> "DrafterWeights":
        assert config_fields.keys() <= DrafterConfig.model_fields.keys()
        return DrafterWeights(self.family, self.config.model_copy(update=config_fields), tensors, self.confidence)


def read_tensors(name: str, filename: str) -> dict[str, Tensor]:
    try:
        return load_file(find_file(name, filename) or Path(name, filename))
    except (OSError, SafetensorError) as error:
        raise DraftsmithError(f"{name}: {filename} is missing or damaged ({error}). Restore it.") from error


def write_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS_FILE, {"format": "pt"})
