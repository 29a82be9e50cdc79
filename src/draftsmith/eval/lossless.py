"""Is the output the target's own? Every emitted token is checked against the plain model's forward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from draftsmith.decode.engine import Reply
from draftsmith.progress import progress
from draftsmith.target.model import LanguageModel

# Shapes change how half-precision sums round, by a few units in the last place of a logit.
_ROUNDING_UNITS = 3
_SMALLEST_SCALE = 4.0  # a small logit is still a sum of large terms


def check_lossless(target: LanguageModel, replies: Sequence[Reply]) -> dict[str, Any]:
    """Sorts greedy replies into identical ones, ties and mismatches. float32 allows no tie."""
    dtype = target.head.weight.dtype
    allowance = 0.0 if dtype == torch.float32 else _ROUNDING_UNITS * torch.finfo(dtype).eps
    counts = {"identical": 0, "ties": 0, "mismatches": 0}
    differences = []
    with progress("Checking the output", len(replies)) as advance:
        for index, reply in enumerate(replies):
            emitted = torch.tensor(reply.token_ids, device=target.device)
            logits = target.plain_logits(reply.request.prompt + reply.token_ids[:-1], len(emitted))
            best, tokens = logits.max(-1)
            gaps = best - logits.gather(1, emitted[:, None])[:, 0]
            differs = tokens != emitted
            wrong = differs & ~(gaps < allowance * best.abs().clamp(min=_SMALLEST_SCALE))
            kind = "mismatches" if wrong.any() else "ties" if differs.any() else "identical"
            counts[kind] += 1
            if kind != "identical":
                position = int((wrong if kind == "mismatches" else differs).nonzero()[0])
                differences.append({"reply": index, "position": position, "logit_gap": float(gaps[position])})
            advance(1)
    return {"checked": len(replies), **counts, "differences": differences}
