"""Is the output the target's own? Every emitted token is checked against the plain model's forward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.engine import RequestOutput
from draftsmith.models.language_model import LanguageModel
from draftsmith.utils.progress import progress

# Shapes change how half-precision sums round, by a few units in the last place of a logit.
_ROUNDING_UNITS = 3
_SMALLEST_SCALE = 4.0  # a small logit is still a sum of large terms


def check_exactness(
    target: LanguageModel, replies: Sequence[RequestOutput], team: ProcessGroup = SINGLE_PROCESS
) -> dict[str, Any]:
    """Sorts greedy replies into identical ones, ties and mismatches. float32 allows no tie."""
    verdicts = team.map(replies, partial(_judge, target))
    counts = {kind: sum(kind == found for found, _ in verdicts) for kind in ("identical", "ties", "mismatches")}
    differences = [{"reply": index, **where} for index, (_, where) in enumerate(verdicts) if where]
    return {"checked": len(replies), **counts, "differences": differences}


def _judge(target: LanguageModel, replies: Sequence[RequestOutput]) -> list[tuple[str, dict[str, float]]]:
    """Each reply's kind, and where it first differs."""
    dtype = target.head.weight.dtype
    allowance = 0.0 if dtype == torch.float32 else _ROUNDING_UNITS * torch.finfo(dtype).eps
    verdicts = []
    with progress("Checking the output", len(replies)) as advance:
        for reply in replies:
            emitted = torch.tensor(reply.token_ids, device=target.device)
            logits = target.plain_logits(reply.request.prompt + reply.token_ids[:-1], len(emitted))
            best, tokens = logits.max(-1)
            gaps = best - logits.gather(1, emitted[:, None])[:, 0]
            differs = tokens != emitted
            wrong = differs & ~(gaps < allowance * best.abs().clamp(min=_SMALLEST_SCALE))
            kind, places = ("mismatches", wrong) if wrong.any() else ("ties", differs)
            if places.any():
                position = int(places.nonzero()[0])
                verdicts.append((kind, {"position": position, "logit_gap": float(gaps[position])}))
            else:
                verdicts.append(("identical", {}))
            advance(1)
    return verdicts
