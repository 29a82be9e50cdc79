"""Finds the best fixed tree of N nodes from the measured acceptance by depth and rank (Medusa, arXiv 2401.10774)."""

import heapq
from collections.abc import Sequence

from draftsmith.engine.policy import PolicySpec, TreePath

_PRIOR_ROUNDS = 4


def acceptance_by_rank(accepted_paths: Sequence[TreePath], depth: int, num_ranks: int) -> list[list[float]]:
    """Return [depth][rank]: how often that rank was right, in rounds whose first choices were right until there."""
    rates = []
    prior = [0.5**rank / 4 for rank in range(num_ranks)]
    for level in range(depth):
        reached = [path for path in accepted_paths if path[:level] == (0,) * level]
        counts = [sum(path[level : level + 1] == (rank,) for path in reached) for rank in range(num_ranks)]
        # Few rounds get deep, so each level's rates are the prior of the next.
        total = len(reached) + _PRIOR_ROUNDS
        prior = [(count + _PRIOR_ROUNDS * rate) / total for count, rate in zip(counts, prior, strict=True)]
        # A rank cannot be drafted without those before it, and only noise makes it look better than they do.
        rates.append(sorted(prior, reverse=True))
    return rates


def best_tree(rates: Sequence[Sequence[float]], num_nodes: int) -> list[TreePath]:
    """A node's value is the product of the rates on its path. No node beats its parent, so greed is optimal."""
    paths: list[TreePath] = []
    values: dict[TreePath, float] = {(): 1.0}
    frontier: list[tuple[float, TreePath]] = []

    def offer(parent: TreePath, rank: int) -> None:
        level = len(parent)
        if level < len(rates) and rank < len(rates[level]):
            path = (*parent, rank)
            values[path] = values[parent] * rates[level][rank]
            heapq.heappush(frontier, (-values[path], path))

    offer((), 0)
    while frontier and len(paths) < num_nodes:
        _, path = heapq.heappop(frontier)
        paths.append(path)
        offer(path, 0)
        offer(path[:-1], path[-1] + 1)
    return paths


def paths_policy(paths: Sequence[TreePath], options: dict[str, str]) -> PolicySpec:
    return PolicySpec("paths", "/".join(".".join(map(str, path)) for path in paths), options)
