"""Compares texts, and lists of token IDs."""

from collections.abc import Sequence


def common_prefix_len(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
