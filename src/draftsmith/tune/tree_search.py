"""The best fixed tree of N nodes, from a drafter's measured acceptance by depth and rank (Medusa, arXiv 2401.10774)."""

import heapq
from collections.abc import Sequence

from draftsmith.engine.proposers import Path
from draftsmith.engine.speculative_config import PolicySpec


def acceptance_by_rank(ends: Sequence[Path], depth: int, ranks: int) -> list[list[float]]:
    """[depth][rank]: how often that rank was right, among rounds whose first choices were right until there."""
    rates: list[list[float]] = []
    for level in range(depth):
        arrived = [end for end in ends if end[:level] == (0,) * level]
        counts = [sum(end[level : level + 1] == (rank,) for end in arrived) for rank in range(ranks)]
        # Few rounds get deep, so each level leans a little on the one above.
        prior = rates[-1] if rates else [0.5**rank / 4 for rank in range(ranks)]
        rates.append([(count + 4 * guess) / (len(arrived) + 4) for count, guess in zip(counts, prior, strict=True)])
    # A rank cannot be drafted without those before it, and it is only noise that makes it look better.
    return [sorted(level, reverse=True) for level in rates]


def best_tree(rates: Sequence[Sequence[float]], nodes: int) -> list[Path]:
    """A node is worth the product of the rates on its path. No node beats its parent, so greed is optimal."""
    paths: list[Path] = []
    candidates: list[tuple[float, Path, float]] = [(-rates[0][0], (0,), 1.0)]
    while candidates and len(paths) < nodes:
        negated, path, parent_worth = heapq.heappop(candidates)
        paths.append(path)
        if (level := len(path)) < len(rates):
            heapq.heappush(candidates, (negated * rates[level][0], (*path, 0), -negated))
        if (rank := path[-1] + 1) < len(rates[level - 1]):
            heapq.heappush(candidates, (-parent_worth * rates[level - 1][rank], (*path[:-1], rank), parent_worth))
    return paths


def as_spec(paths: Sequence[Path], options: dict[str, str]) -> PolicySpec:
    return PolicySpec("paths", "/".join(".".join(map(str, path)) for path in paths), options)
