"""Indexing along the second dimension of a batch, with shapes that do not depend on any value."""

import torch
from torch import Tensor


def batched_index(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[b, index[b]]` for every b."""
    batch = torch.arange(len(index), device=index.device)
    return values[batch if index.ndim == 1 else batch[:, None], index]


def argsort_true_first(mask: Tensor) -> Tensor:
    """Return the indices at which `mask` is true, in order, and then the others."""
    return (~mask).byte().argsort(dim=-1, stable=True)
