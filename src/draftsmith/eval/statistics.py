"""The figures of a report, from raw counts, with bootstrap intervals over prompts."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from draftsmith.engine.engine import RequestOutput, RoundStats

_FEWEST_FOR_AN_INTERVAL = 5  # with fewer, even the whole range of the samples is far short of 95%

DEFINITIONS = {
    "rounds": "Verification passes of the target. The prefill, which gives a reply's first token, is not one.",
    "accepted_length": "(new tokens - replies) / rounds. Plain decoding scores 1.",
    "acceptance_rate": "Accepted draft positions over those judged, the first rejected one included.",
    "wasted_drafts": "The share of drafted tokens that were not accepted.",
    "tokens_per_second": "All new tokens over all time, the prefill included, on the timed prompts.",
    "speedup": "Tokens per second over those of the same engine without a drafter, timed in turn, a moment each.",
    "intervals": "95% percentile bootstrap over five or more prompts or timed batches. Comparisons are paired.",
    "lossless": "Greedy replies, each token checked against one forward pass of the plain transformers model.",
}


@dataclass(frozen=True)
class PromptCounts:
    """One prompt's raw counts, over all its turns."""

    prompt_key: int
    category: str
    replies: int
    new_tokens: int
    rounds: int
    accepted: int
    judged: int
    drafted: int

    @classmethod
    def of(cls, prompt_key: int, category: str, replies: Sequence[RequestOutput]) -> "PromptCounts":
        new_tokens = sum(len(reply.token_ids) for reply in replies)
        return cls.of_rounds(prompt_key, category, len(replies), new_tokens, rounds_of(replies))

    @classmethod
    def of_rounds(
        cls, prompt_key: int, category: str, replies: int, new_tokens: int, rounds: Sequence[RoundStats]
    ) -> "PromptCounts":
        totals = (sum(getattr(counts, name) for counts in rounds) for name in ("accepted", "judged", "drafted"))
        return cls(prompt_key, category, replies, new_tokens, len(rounds), *totals)


@dataclass(frozen=True)
class Timing:
    """One timed batch."""

    category: str | None  # None for a mixed batch
    prompts: int
    new_tokens: int
    seconds: float


def rounds_of(replies: Sequence[RequestOutput]) -> list[RoundStats]:
    return [counts for reply in replies for counts in reply.rounds]


def summarise(counts: Sequence[PromptCounts], timings: Sequence[Timing], plain: Sequence[Timing]) -> dict[str, Any]:
    """A figure that the counts cannot give, such as a speed where nothing was timed, is None."""
    return acceptance_figures(counts) | speed_figures(timings, plain)


def acceptance_figures(counts: Sequence[PromptCounts]) -> dict[str, Any]:
    names = ("replies", "new_tokens", "rounds", "accepted", "judged", "drafted")
    totals = {name: sum(getattr(prompt, name) for prompt in counts) for name in names}
    length, length_ci = _estimate(_ratio, *_length_terms(counts))
    return {
        "prompts": len(counts),
        **totals,
        "accepted_length": length,
        "accepted_length_ci": length_ci,
        "acceptance_rate": totals["accepted"] / totals["judged"] if totals["judged"] else None,
        "wasted_drafts": 1 - totals["accepted"] / totals["drafted"] if totals["drafted"] else None,
    }


def speed_figures(timings: Sequence[Timing], plain: Sequence[Timing]) -> dict[str, Any]:
    speedup, speedup_ci = _estimate(_ratio_of_ratios, *_speed_terms(timings), *_speed_terms(plain if timings else ()))
    return {
        "timed_prompts": sum(timing.prompts for timing in timings),
        "tokens_per_second": float(_ratio(*_speed_terms(timings))) if timings else None,
        "baseline_tokens_per_second": float(_ratio(*_speed_terms(plain))) if plain else None,
        "speedup": speedup,
        "speedup_ci": speedup_ci,
    }


def length_gain(ours: Sequence[PromptCounts], theirs: Sequence[PromptCounts]) -> dict[str, Any]:
    """How much longer our accepted length is than theirs, on the same prompts in the same order."""
    assert [prompt.prompt_key for prompt in ours] == [prompt.prompt_key for prompt in theirs]
    gain, interval = _estimate(_difference_of_ratios, *_length_terms(ours), *_length_terms(theirs))
    return {"accepted_length_gain": gain, "accepted_length_gain_ci": interval}


def speed_ratio(*timings: Sequence[Timing]) -> dict[str, Any]:
    """Our speedup over theirs, from our timings and our baseline's, then theirs and their baseline's."""

    def of_speedups(*terms: np.ndarray, axis: int = -1) -> np.ndarray:
        ours, our_plain, theirs, their_plain = (_ratio(terms[n], terms[n + 1], axis) for n in range(0, 8, 2))
        return ours / our_plain / (theirs / their_plain)

    ratio, interval = _estimate(of_speedups, *(terms for side in timings for terms in _speed_terms(side)))
    return {"speed_ratio": ratio, "speed_ratio_ci": interval}


def by_position(rounds: Sequence[RoundStats]) -> list[dict[str, Any]]:
    """Acceptance at each depth, among the rounds that got that far."""
    positions = []
    for position in range(1, max((counts.judged for counts in rounds), default=0) + 1):
        judged = sum(counts.judged >= position for counts in rounds)
        accepted = sum(counts.accepted >= position for counts in rounds)
        positions.append(
            {"position": position, "judged": judged, "accepted": accepted, "acceptance_rate": accepted / judged}
        )
    return positions


def _length_terms(counts: Sequence[PromptCounts]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([c.new_tokens - c.replies for c in counts]), np.array([c.rounds for c in counts])


def _speed_terms(timings: Sequence[Timing]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([t.new_tokens for t in timings]), np.array([t.seconds for t in timings])


def _ratio(top: np.ndarray, bottom: np.ndarray, axis: int = -1) -> np.ndarray:
    return top.sum(axis) / bottom.sum(axis)


def _ratio_of_ratios(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, axis: int = -1) -> np.ndarray:
    return _ratio(a, b, axis) / _ratio(c, d, axis)


def _difference_of_ratios(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, axis: int = -1) -> np.ndarray:
    return _ratio(a, b, axis) - _ratio(c, d, axis)


def _estimate(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> tuple[float | None, list[float] | None]:
    with np.errstate(divide="ignore", invalid="ignore"), warnings.catch_warnings(action="ignore"):
        if not np.isfinite(value := statistic(*samples)):
            return None, None
        if len(samples[0]) < _FEWEST_FOR_AN_INTERVAL:
            return float(value), None
        result = bootstrap(samples, statistic, paired=True, method="percentile", n_resamples=4000, batch=200, rng=0)
    # A resample can hold only replies that ended in the prefill, and then has no rounds to divide by.
    return float(value), np.nanpercentile(result.bootstrap_distribution, [2.5, 97.5]).tolist()
