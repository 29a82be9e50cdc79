"""CPU matmuls for a few rows at a time, from weights laid out once for the kernel.

A decoding step reads every weight to multiply one to a few dozen rows, and `F.linear` repacks the weight
on each call. Most checkpoints are stored in 16 bits, so a float32 model's weights also fit float16
without loss: FBGEMM then reads half the bytes and still computes in float32.
"""

from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from draftsmith.models.hardware import has_native_bfloat16

Linear = Callable[[Tensor], Tensor]

# The spacing of float16's subnormal numbers, and far below the rounding of a float32 dot product.
_NEGLIGIBLE = 2.0**-24


def prepack_linears(model: nn.Module) -> dict[nn.Module, Linear]:
    """A faster `forward` for each of the model's linear layers, where this CPU has one."""
    linears: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
    # The packed copy stands beside the original, which training and the exactness check use.
    if 2.5 * sum(parameter.nbytes for parameter in model.parameters()) > psutil.virtual_memory().total:
        return {}
    return {module: packed for module in linears if (packed := pack(_matrix(module), module.bias))}


def round_for_serving(weights: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Casts to `dtype`. float32 weights are first rounded to values that float16 holds, so that they pack small."""
    for weight in weights:  # not `Module.to`, which would round RoPE's frequencies too
        weight.data = (weight.data.clamp(-65504, 65504).half() if dtype == torch.float32 else weight.data).to(dtype)


def _matrix(module: Any) -> Tensor:
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def pack(weight: Tensor, bias: Tensor | None) -> Linear | None:
    weight, bias = weight.detach().contiguous(), None if bias is None else bias.detach()
    if weight.device.type != "cpu" or "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    if weight.dtype == torch.float32 and _fits_float16(weight):
        halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        # The wrapper searches each call's arguments for fake objects, which adds up over hundreds of layers.
        multiply = getattr(multiply, "_op", multiply)
        return lambda hidden: multiply(hidden, halved)
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_native_bfloat16(weight.device))
    if native and torch.backends.mkldnn.is_available():
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda hidden: multiply(hidden, blocked, bias, "none", [], "")
    return None


def _fits_float16(weight: Tensor) -> bool:
    return all(bool((part.half().float() - part).abs().max() <= _NEGLIGIBLE) for part in weight.split(256))
