"""The best policy for each batch size, by SmartSpec's goodput (arXiv 2406.14066): tokens emitted over time taken."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.drafters.base import Drafter
from draftsmith.engine.speculative_config import NO_POLICY, format_schedule
from draftsmith.eval.evaluation import PLAIN, Evaluation
from draftsmith.eval.statistics import speed_figures
from draftsmith.eval.timing import BatchTooLargeError
from draftsmith.tune.calibration import CalibrationSet, finalists, with_best_timed_again
from draftsmith.utils.progress import progress
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

_NOISE = 0.03  # a fall smaller than this does not end a line
_TREES = {1: (2, 3, 5), 2: (3, 5, 7, 11), 3: (5, 7, 11, 15, 31), 5: (11, 15, 31, 63), 7: (31, 63)}  # by depth
_WITH_LOOKUP = ((2, 1), (3, 2), (5, 3), (11, 4), (31, 6))  # nodes and depth
_LOOKUP, *_LONGER_LOOKUPS = (f",lookup={length}" for length in (4, 7, 11))


def candidate_lines(drafter: Drafter) -> list[list[str]]:
    """Policies in lines of rising cost, along each of which goodput rises and then falls."""
    deepest = drafter.max_depth or 16
    lines = [[f"chain:{depth}" for depth in (1, 2, 3, 4, 5, 7, 11, 15) if depth <= deepest]]
    stops = {"confidence": (0.7, 0.5, 0.3, 0.15), **({"risk": (0.3, 0.5, 0.7)} if drafter.acceptance_head else {})}
    lines += [[f"chain:{min(deepest, 11)},{name}={limit}" for limit in limits] for name, limits in stops.items()]
    lines += [[f"tree:{n},depth={depth}" for n in sizes] for depth, sizes in _TREES.items() if depth <= deepest]
    if drafter.family != "lookup":
        trees = [f"tree:{nodes},depth={min(depth, deepest)}" for nodes, depth in _WITH_LOOKUP]
        lines.append([policy + _LOOKUP for policy in ("chain:1", *trees)])
    return lines


def projected_speedups(trial: CalibrationSet, drafter: Drafter, rows: int) -> dict[str, float]:
    """Of the candidates that were worth timing at this batch size, and of not speculating."""
    costs, found = trial.costs, dict[str, float]()

    def speedup(policy: str, closely: bool = False) -> float:
        acceptance = trial.acceptance(drafter, trial.strategy(drafter, policy))
        ceiling = acceptance.length / costs.verification(rows, acceptance)  # if drafting were free
        if closely or policy == NO_POLICY or ceiling > max(found.values()):
            found[policy] = min(ceiling, costs.speedup(trial.project(drafter, policy, rows, closely)))
        return found.get(policy, ceiling)

    def climb(line: Sequence[str], peak: float = 0.0) -> None:
        for height in map(speedup, line):
            if height < (1 - _NOISE) * (peak := max(peak, height)):
                return

    lines = [[NO_POLICY], *candidate_lines(drafter)]
    with progress(f"Trying policies at batch {rows}", len(lines) + 2) as advance:
        for line in lines:
            climb(line)
            advance(1)
        if grafted := [policy for policy in finalists(found) if policy.endswith(_LOOKUP)]:
            climb([grafted[0].replace(_LOOKUP, longer) for longer in _LONGER_LOOKUPS], found[grafted[0]])
        advance(1)
        return with_best_timed_again(dict(found), lambda policy: speedup(policy, closely=True))


def tune_policies(
    trial: CalibrationSet, drafter: Drafter, check: Evaluation, batch_sizes: Sequence[int]
) -> dict[str, Any]:
    results: list[dict[str, Any]] = []
    for rows in sorted({1, *batch_sizes}):
        try:
            results.append(_tune_batch(trial, drafter, check, rows))
        except (BatchTooLargeError, torch.OutOfMemoryError):
            if not results:
                raise
            logger.warning("A batch of %d does not fit in memory, so the table ends before it.", rows)
            break
    return {"policy": _as_table({row["batch_size"]: row["policy"] for row in results}), "by_batch_size": results}


def _tune_batch(trial: CalibrationSet, drafter: Drafter, check: Evaluation, rows: int) -> dict[str, Any]:
    """Chooses on the trial's prompts, and then times the choice on those of `check`. If it loses, it is dropped."""
    speedups = projected_speedups(trial, drafter, rows)
    choice = max(speedups, key=speedups.__getitem__)
    strategy = trial.strategy(drafter, choice)
    count = rows * max(2, math.ceil(check.settings.timed_rows / rows))
    check = replace(
        check,
        prompts=list(itertools.islice(itertools.cycle(check.prompts), max(count, len(check.prompts)))),
        settings=check.settings.model_copy(update={"batch_size": rows, "timed_rows": count}),
    )
    timings = check.time({choice: (strategy, drafter)}).timings
    timed = speed_figures(timings[choice], timings[PLAIN])
    return {
        "batch_size": rows,
        "policy": choice if timed["speedup"] > 1 else NO_POLICY,
        "timed_policy": choice,
        "accepted_length": trial.acceptance(drafter, strategy).length,
        "projected_speedup": speedups[choice],
        **{name: timed[name] for name in ("speedup", "speedup_ci", "tokens_per_second")},
        "candidates": speedups,
    }


def tuned_text(tuned: dict[str, Any]) -> str:
    return render(Path(__file__).with_name("tuned.md.jinja"), **tuned)


def _as_table(best: Mapping[int, str]) -> str:
    """A batch takes the policy of the measured size that is nearest by ratio."""
    sizes = list(best)
    starts = [1, *(math.isqrt(smaller * larger) + 1 for smaller, larger in itertools.pairwise(sizes))]
    return format_schedule(dict(zip(starts, best.values(), strict=True)))
