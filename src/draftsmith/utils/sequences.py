"""Compares and reorders sequences."""

from collections.abc import Sequence
from itertools import zip_longest


def common_prefix_len(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def interleaved_indices(categories: Sequence[str]) -> list[int]:
    """Return the first index of each category, then the second of each, and so on."""
    by_category: dict[str, list[int]] = {}
    for index, category in enumerate(categories):
        by_category.setdefault(category, []).append(index)
    return [index for group in zip_longest(*by_category.values()) for index in group if index is not None]
