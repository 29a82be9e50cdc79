"""Scores an acceptance head's predictions against what the target accepted while decoding."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import mannwhitneyu

from draftsmith.engine.request import RoundStats
from draftsmith.report.schema import AcceptanceHeadFigures, CalibrationBin

_NUM_BINS = 5


def acceptance_head_figures(rounds: Sequence[RoundStats]) -> AcceptanceHeadFigures | None:
    """Return None if the policy never consulted an acceptance head."""
    probs = np.array([prob for stats in rounds for prob in stats.acceptance_probs])
    if not len(probs):
        return None
    accepted = np.concatenate([np.arange(len(stats.acceptance_probs)) < stats.num_accepted for stats in rounds])
    auc = None
    if accepted.any() and not accepted.all():
        auc = mannwhitneyu(probs[accepted], probs[~accepted]).statistic / accepted.sum() / (~accepted).sum()
    bin_ids = np.minimum((probs * _NUM_BINS).astype(int), _NUM_BINS - 1)
    masks = [bin_ids == bin_id for bin_id in np.unique(bin_ids)]
    bins = [
        CalibrationBin(drafts=mask.sum(), forecast=probs[mask].mean(), accepted=accepted[mask].mean()) for mask in masks
    ]
    error = sum(one.drafts * abs(one.forecast - one.accepted) for one in bins) / len(probs)
    return AcceptanceHeadFigures(drafts=len(probs), auc=auc, calibration_error=error, calibration=bins)
