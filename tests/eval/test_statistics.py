from types import SimpleNamespace

import pytest

from draftsmith.eval.statistics import length_gain, speed_ratio, summarize
from draftsmith.report.schema import BatchTiming, PromptCounts


def counts(new_tokens, rounds, key=0):
    drafts = new_tokens - 1
    return PromptCounts(key, "", 1, new_tokens, rounds, accepted=drafts - rounds, judged=drafts, drafted=0)


def test_figures_pool_raw_counts_rather_than_average_ratios():
    timings = [BatchTiming("", 1, 10, seconds=1), BatchTiming("", 1, 90, seconds=3)]
    baseline = [BatchTiming("", 1, 10, seconds=1), BatchTiming("", 1, 90, seconds=9)]
    figures = summarize([counts(11, 10), counts(91, 30)], timings, baseline)
    assert (figures.accepted_length, figures.acceptance_rate) == (2.5, 0.6)
    assert (figures.tokens_per_second, figures.speedup) == (25, 2.5)
    assert figures.accepted_length_ci is figures.speedup_ci is None


def test_an_interval_by_hand():
    # A resample of five holds the long prompt 0 times in 33%, 3 times or more in 5.8%, and 4 or more in 0.7%.
    figures = summarize([counts(11, 10)] * 4 + [counts(61, 10)], [], [])
    assert (figures.accepted_length, figures.accepted_length_ci) == (2, (1, 4))


def test_a_paired_interval_sees_a_small_steady_gain_between_unlike_prompts():
    theirs = [counts(10 * key + 11, 10, key) for key in range(8)]
    ours = [counts(10 * key + 12, 10, key) for key in range(8)]
    assert length_gain(ours, theirs).accepted_length_gain_ci == pytest.approx((0.1, 0.1))


def test_speedups_are_compared_pair_by_pair_each_against_its_own_baseline():
    def timings(scale):
        return [BatchTiming(None, 1, 10, seconds=scale * n) for n in range(1, 6)]

    ours = SimpleNamespace(timings=timings(1), baseline_timings=timings(3))
    theirs = SimpleNamespace(timings=timings(4), baseline_timings=timings(8))
    ratio = speed_ratio(ours, theirs)
    assert [ratio.value, *ratio.interval] == pytest.approx([1.5] * 3)
