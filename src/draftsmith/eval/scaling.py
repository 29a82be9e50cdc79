"""Says what twice the training should buy, from a run's own held-out measurements.

Accepted length grows with the logarithm of the tokens (Scylla, arXiv 2505.07858). Training measures only the first
draft's acceptance, so that is what is fitted, and every position of the draft is taken to gain in proportion.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from draftsmith.report.schema import Report, Scaling

_WARM_UP_SHARE = 0.2  # of the steps, in which a new drafter gains far faster than it does later
_MIN_POINTS = 4
# A longer run has a larger corpus and a slower decay of its learning rate, which no point of this run shows.
_EXTRAPOLATION_ERROR = 0.5


def project_doubling(report: Report) -> Scaling | None:
    """Return None if the last stage that trained the drafter was measured too seldom."""
    length = report.overall.accepted_length
    stages = [stage for stage in report.training.values() if any("eval_agreement" in entry for entry in stage.log)]
    if not (stages and length):
        return None
    stage = stages[-1]
    points = [
        entry for entry in stage.log if "eval_agreement" in entry and entry["step"] >= _WARM_UP_SHARE * stage.steps
    ]
    if len(points) < _MIN_POINTS or not points[-1]["eval_agreement"]:
        return None
    doublings = [math.log2(entry["step"]) for entry in points]
    fit = stats.linregress(doublings, [entry["eval_agreement"] for entry in points])
    margin = math.hypot(stats.t.ppf(0.975, len(points) - 2) * fit.stderr, _EXTRAPOLATION_ERROR * fit.slope)
    rates = [position.acceptance_rate for position in report.by_position]

    def gain(slope: float) -> float:
        now = _accepted_drafts(rates, 1)
        later = _accepted_drafts(rates, max(0, 1 + slope / points[-1]["eval_agreement"]))
        return (length - 1) * (later / now - 1) if now else 0.0

    return Scaling(
        tokens=stage.tokens,
        points=len(points),
        doubling_gain=gain(fit.slope),
        doubling_gain_ci=(gain(fit.slope - margin), gain(fit.slope + margin)),
    )


def _accepted_drafts(rates: Sequence[float], factor: float) -> float:
    """A draft is accepted only if all before it are."""
    return float(np.minimum(np.multiply(rates, factor), 1).cumprod().sum())
