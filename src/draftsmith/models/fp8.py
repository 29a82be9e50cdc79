"""Block-wise FP8, in which DeepSeek-V3 and others are published. Each block of a matrix has one float32 scale."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPE = torch.float8_e4m3fn
_LARGEST = 448.0
_ROUNDS_TO_LARGEST = 464.0


def dequantize(codes: Tensor, scales: Tensor, block_size: Sequence[int]) -> Tensor:
    return codes.float() * _per_element(scales, block_size, codes.shape)


def quantize(weight: Tensor, scales: Tensor, block_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the codes and their scales. A block keeps its scale while that fits, so unchanged weights stay exact.

    Otherwise the scale is doubled as often as needed, since some kernels take only powers of two.
    """
    largest = F.max_pool2d(weight.float().abs()[None], list(block_size), ceil_mode=True)[0]
    usable = scales.float().where(scales > 0, 1.0)
    doublings = (largest / usable / _ROUNDS_TO_LARGEST).log2().ceil().clamp(min=0)
    usable = usable * 2**doublings
    codes = (weight.float() / _per_element(usable, block_size, weight.shape)).clamp(-_LARGEST, _LARGEST)
    return codes.to(DTYPE), usable.to(scales.dtype)


def _per_element(scales: Tensor, block_size: Sequence[int], shape: torch.Size) -> Tensor:
    expanded = scales.float().repeat_interleave(block_size[0], 0).repeat_interleave(block_size[1], 1)
    return expanded[: shape[0], : shape[1]]
