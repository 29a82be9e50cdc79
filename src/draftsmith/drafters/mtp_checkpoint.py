"""Reads the MTP head that a target's checkpoint holds, and converts a tuned one back to that checkpoint's tensors."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from draftsmith.drafters.mtp_layouts import LAYOUTS, layout_of
from draftsmith.errors import DraftsmithError
from draftsmith.models import fp8
from draftsmith.models.model_files import explain_loading_errors, find_file, weight_map

_SCALE_SUFFIX = "_scale_inv"
_OTHER_FAMILY = "Train another family, such as eagle3."


class MTPCheckpoint:
    """`name` is a folder or a Hub repository that holds a whole target. Only the head's shards are ever opened.

    The other arguments named `tensors` have the names of our module, and may be on the meta device.
    """

    def __init__(self, name: str, target_config: Any) -> None:
        self.name = name
        self._model_type = target_config.model_type
        self._num_layers = target_config.num_hidden_layers
        self._layout = layout_of(target_config)

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """Return the file of each tensor that belongs to an MTP head of any layout. It is empty if there is no head."""
        unused = self._layout.unused

        def is_of_head(name: str) -> bool:
            layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
            is_extra = re.search(r"(^|\.)(mtp|nextn)[._]", name) or (layer and int(layer[1]) >= self._num_layers)
            return bool(is_extra) and not (unused and re.match(unused, name))

        return {name: shard for name, shard in weight_map(self.name).items() if is_of_head(name)}

    @property
    def has_known_head(self) -> bool:
        return self._model_type in LAYOUTS and bool(self.shard_of)

    def check_model_type(self) -> None:
        if self.shard_of and self._model_type not in LAYOUTS:
            raise DraftsmithError(
                f"{self.name} has an MTP head ({min(self.shard_of)}), and Draftsmith does not know its layout for "
                f"{self._model_type}. It knows {', '.join(LAYOUTS)}. {_OTHER_FAMILY}"
            )

    def check_names(self, tensors: Mapping[str, Tensor]) -> None:
        expected = {name for name, _ in self._views(tensors)}
        found = {name.removesuffix(_SCALE_SUFFIX) for name in self.shard_of}
        if unknown := found - expected:
            raise self._unknown_layout(f"it has the tensor {min(unknown)}")
        if missing := expected - self.shard_of.keys():
            raise self._unknown_layout(f"it lacks the tensor {min(missing)}")

    def read(self, shapes: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the head's tensors. Each gets `dtype`, but for small ones such as a router's float32 bias."""
        self.check_names(shapes)
        tensors = {
            name: torch.empty(each.shape, dtype=dtype if each.ndim > 1 else torch.float32)
            for name, each in shapes.items()
        }
        for name, view in self._views(tensors):
            stored = self._load(name)
            if stored.shape != view.shape:
                raise self._unknown_layout(f"{name} has the shape {list(stored.shape)}, not {list(view.shape)}")
            scales = self._scales(name, stored)
            view.copy_(stored if scales is None else fp8.dequantize(stored, scales, self._block_size))
            if not view.isfinite().all():
                raise DraftsmithError(f"{self.name} has values in {name} that are not finite. Download it again.")
        return tensors

    def changed_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return those that differ from the checkpoint's, under its names and in its dtypes."""
        changed = {}
        for name, view in self._views(tensors):
            for key, tensor in self._encode(name, view).items():
                if not torch.equal(tensor.float(), self._load(key).float()):
                    changed[key] = tensor.contiguous()
        return changed

    def rounded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return copies with the values that the checkpoint's dtypes can hold, which are what an engine would load."""
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        for name, view in self._views(copies):
            codes, *scales = self._encode(name, view).values()
            view.copy_(fp8.dequantize(codes, scales[0], self._block_size) if scales else codes)
        return copies

    def _views(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield each name in the checkpoint, with the part of our tensors that it holds."""
        prefix = self._layout.prefix.format(self._num_layers)
        for own_name, tensor in tensors.items():
            start = next(filter(own_name.startswith, self._layout.names), "")
            name = prefix + self._layout.names.get(start, "") + own_name.removeprefix(start)
            if tensor.ndim < 3 or name in self.shard_of:
                yield name, tensor
                continue
            # transformers stacks the experts, and joins their gate and up projections.
            experts, _, joined = name.rpartition(".")
            projections = ("gate_proj", "up_proj") if joined == "gate_up_proj" else (joined,)
            for index, expert in enumerate(tensor):
                for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
                    yield f"{experts}.{index}.{projection}.weight", part

    def _encode(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        stored = self._load(name)
        scales = self._scales(name, stored)
        if scales is None:
            return {name: weight.to(stored.dtype, copy=True)}
        return dict(zip((name, name + _SCALE_SUFFIX), fp8.quantize(weight, scales, self._block_size), strict=True))

    def _scales(self, name: str, stored: Tensor) -> Tensor | None:
        has_scales = name + _SCALE_SUFFIX in self.shard_of
        if stored.is_floating_point() and stored.itemsize > 1 and not has_scales:
            return None
        if has_scales and stored.dtype == fp8.DTYPE and stored.ndim == len(self._block_size) == 2:
            scales = self._load(name + _SCALE_SUFFIX)
            num_blocks = [math.ceil(size / block) for size, block in zip(stored.shape, self._block_size, strict=True)]
            if list(scales.shape) == num_blocks and scales.is_floating_point():
                return scales
        raise self._unknown_layout(f"{name} is quantized, and not as block-wise FP8")

    @cached_property
    def _block_size(self) -> list[int]:
        path = find_file(self.name, "config.json")
        settings = json.loads(path.read_bytes()).get("quantization_config") if path else None
        return (settings or {}).get("weight_block_size") or []

    def _load(self, name: str) -> Tensor:
        shard = self.shard_of[name]
        with explain_loading_errors(f"{shard} of {self.name}"):
            if shard not in self._open_shards:
                path = find_file(self.name, shard)
                if not path:
                    raise DraftsmithError(f"{self.name} lacks {shard}, which holds its MTP head. Download it again.")
                self._open_shards[shard] = safe_open(path, "pt")
            return self._open_shards[shard].get_tensor(name)

    @cached_property
    def _open_shards(self) -> dict[str, Any]:
        return {}

    def _unknown_layout(self, fault: str) -> DraftsmithError:
        return DraftsmithError(
            f"The MTP head of {self.name} is in a layout that Draftsmith does not know: {fault}. {_OTHER_FAMILY}"
        )
