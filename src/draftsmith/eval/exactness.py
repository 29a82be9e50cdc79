"""Checks that greedy output is the target's own, token by token, against the unmodified model's forward pass."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.request import RequestOutput
from draftsmith.eval.cached_reference import CachedReference
from draftsmith.models.language_model import LanguageModel
from draftsmith.report.schema import Difference, Exactness
from draftsmith.utils.progress import progress

# Tensor shapes change how half-precision sums round, by a few units in the last place of a logit.
_ROUNDING_UNITS = 3
_SMALLEST_SCALE = 4.0  # a small logit is still a sum of large terms


class _Deviation(NamedTuple):
    is_tie: bool
    position: int
    logit_gap: float


def check_exactness(
    target: LanguageModel, outputs: Sequence[RequestOutput], group: ProcessGroup = SINGLE_PROCESS
) -> Exactness:
    """Sort greedy responses into identical ones, ties and mismatches. float32 allows no tie."""
    by_run = group.map(_runs_of_turns(outputs), partial(_check_all, target))
    deviations = [deviation for run in by_run for deviation in run]
    differences = [
        Difference(reply=index, position=deviation.position, logit_gap=deviation.logit_gap)
        for index, deviation in enumerate(deviations)
        if deviation
    ]
    ties = sum(deviation.is_tie for deviation in deviations if deviation)
    return Exactness(
        checked=len(outputs),
        identical=len(outputs) - len(differences),
        ties=ties,
        mismatches=len(differences) - ties,
        differences=differences,
    )


def _check_all(target: LanguageModel, runs: Sequence[list[RequestOutput]]) -> list[list[_Deviation | None]]:
    deviations = []
    cached = CachedReference(target)
    with progress("Checking the output", len(runs)) as advance:
        for turns in runs:
            deviations.append(_check(target, cached, turns))
            advance(1)
    return deviations


def _runs_of_turns(outputs: Sequence[RequestOutput]) -> list[list[RequestOutput]]:
    """Group the turns of which each begins with all the tokens of the one before, so that one pass checks them."""
    runs: list[list[RequestOutput]] = []
    earlier: list[int] = []
    for output in outputs:
        if earlier and output.request.prompt[: len(earlier)] == earlier and not output.request.images:
            runs[-1].append(output)
        else:
            runs.append([output])
        earlier = output.request.prompt + output.token_ids
    return runs


def _check(target: LanguageModel, cached: CachedReference, turns: list[RequestOutput]) -> list[_Deviation | None]:
    """Only a pass without any cache may find a deviation, so that no fault of transformers' cache passes for ours."""
    last = turns[-1]
    inputs = last.request.prompt + last.token_ids[:-1]
    positions = [position - 1 for turn in turns for position in range(len(turn.request.prompt), turn.seq_len)]
    if not last.request.images and (logit_chunks := cached.logit_chunks(inputs, positions)):
        deviations = _deviations(target, turns, logit_chunks)
        if not any(deviations):
            return deviations
    return _deviations(target, turns, target.reference_logit_chunks(inputs, positions, last.request.images))


def _deviations(
    target: LanguageModel, turns: list[RequestOutput], logit_chunks: Iterable[Tensor]
) -> list[_Deviation | None]:
    token_ids = torch.tensor([token_id for turn in turns for token_id in turn.token_ids], device=target.device)
    parts = []
    start = 0
    for logits in logit_chunks:
        chosen = token_ids[start : start + len(logits)]
        best_logits, best_ids = logits.max(-1)
        gaps = best_logits - logits.gather(1, chosen[:, None])[:, 0]
        parts.append(torch.stack([best_ids != chosen, gaps, best_logits]))
        start += len(logits)
    by_turn = torch.cat(parts, 1).split([len(turn.token_ids) for turn in turns], 1)
    return [
        _first_deviation(differs.bool(), gaps, best, target.lm_head.weight.dtype) for differs, gaps, best in by_turn
    ]


def _first_deviation(differs: Tensor, gaps: Tensor, best_logits: Tensor, dtype: torch.dtype) -> _Deviation | None:
    """Return the first mismatch, or else the first tie."""
    if not differs.any():
        return None
    tolerance = 0.0 if dtype == torch.float32 else _ROUNDING_UNITS * torch.finfo(dtype).eps
    mismatches = differs & ~(gaps < tolerance * best_logits.abs().clamp(min=_SMALLEST_SCALE))
    is_tie = not mismatches.any()
    position = int((differs if is_tie else mismatches).nonzero()[0])
    return _Deviation(is_tie, position, float(gaps[position]))
