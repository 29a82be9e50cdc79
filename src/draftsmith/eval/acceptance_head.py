"""How well an acceptance head foresaw the target's verdicts, on the drafts that were judged while decoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from draftsmith.engine.engine import RequestOutput

_BINS = 5


def judge_forecasts(replies: Sequence[RequestOutput]) -> dict[str, Any] | None:
    """None if the policy asked for no forecast."""
    pairs = [
        (forecast, depth < counts.accepted)
        for reply in replies
        for counts in reply.rounds
        for depth, forecast in enumerate(counts.forecasts)
    ]
    if not pairs:
        return None
    forecasts, accepted = np.array(pairs).T
    right, wrong = forecasts[accepted == 1], forecasts[accepted == 0]
    bins = np.minimum((forecasts * _BINS).astype(int), _BINS - 1)
    calibration = [
        {"drafts": int(inside.sum()), "forecast": forecasts[inside].mean(), "accepted": accepted[inside].mean()}
        for inside in (bins == number for number in np.unique(bins))
    ]
    return {
        "drafts": len(pairs),
        "auc": mannwhitneyu(right, wrong).statistic / len(right) / len(wrong) if len(right) and len(wrong) else None,
        "calibration_error": sum(b["drafts"] * abs(b["forecast"] - b["accepted"]) for b in calibration) / len(pairs),
        "calibration": calibration,
    }
