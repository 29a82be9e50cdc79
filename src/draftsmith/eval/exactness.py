"""Checks that greedy output is the target's own, token by token, against the unmodified model's forward pass."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.request import RequestOutput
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
    deviations = group.map(outputs, partial(_check_all, target))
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


def _check_all(target: LanguageModel, outputs: Sequence[RequestOutput]) -> list[_Deviation | None]:
    deviations = []
    with progress("Checking the output", len(outputs)) as advance:
        for output in outputs:
            deviations.append(_check(target, output))
            advance(1)
    return deviations


def _check(target: LanguageModel, output: RequestOutput) -> _Deviation | None:
    """Return the first mismatch, or else the first tie."""
    token_ids = torch.tensor(output.token_ids, device=target.device)
    request = output.request
    logits = target.reference_logits(request.prompt + output.token_ids[:-1], len(token_ids), request.images)
    best_logits, best_ids = logits.max(-1)
    differs = best_ids != token_ids
    if not differs.any():
        return None
    gaps = best_logits - logits.gather(1, token_ids[:, None])[:, 0]
    dtype = target.lm_head.weight.dtype
    tolerance = 0.0 if dtype == torch.float32 else _ROUNDING_UNITS * torch.finfo(dtype).eps
    mismatches = differs & ~(gaps < tolerance * best_logits.abs().clamp(min=_SMALLEST_SCALE))
    is_tie = not mismatches.any()
    position = int((differs if is_tie else mismatches).nonzero()[0])
    return _Deviation(is_tie, position, float(gaps[position]))
