"""Splits a run's time between its corpus, its training and its report, given how fast each goes."""

import math
from typing import NamedTuple

from draftsmith.config.recipe import EvalSettings
from draftsmith.sizing.traffic import Traffic

MAX_EPOCHS = 12
_EPOCH_DECAY = 5  # Each epoch is worth a fifth less than the one before (the form is that of arXiv 2305.16264).
_TIMED_ENGINES = 3.5  # the drafter, its rivals and the baseline, of which some draft
_STEPS_PER_BATCH_SIZE = 250  # that the cost model times
_PASSES_PER_RESPONSE = 8  # decoding, the replays and the exactness check, in forward passes over its tokens
_STEPS_PER_CANDIDATE = 120


class Rates(NamedTuple):
    """Each is in seconds. The first two and the last are for all ranks together."""

    prompt: float  # to answer one conversation of the corpus
    trained_prompt: float  # to train on it once
    decode_step: float  # of the target, at batch size 1
    forward_token: float  # in a long pass of the target
    set_up: float  # to load, compile and export
    writing: float = 0  # for the target to write one prompt


class Work(NamedTuple):
    prompts: int
    epochs: float
    written: int = 0  # of those prompts, by the target

    def seconds(self, rates: Rates) -> float:
        return self.prompts * (rates.prompt + self.epochs * rates.trained_prompt) + self.written * rates.writing


def report_seconds(rates: Rates, settings: EvalSettings, traffic: Traffic, num_prompts: int) -> float:
    response_tokens = traffic.response_tokens(settings.max_new_tokens)
    num_timed = min(settings.timed_rows, num_prompts)
    steps = num_timed * _TIMED_ENGINES * response_tokens + response_tokens
    steps += _STEPS_PER_BATCH_SIZE * len(settings.batch_sizes) * bool(num_timed)
    tokens = (_PASSES_PER_RESPONSE * num_prompts + num_timed * _TIMED_ENGINES) * traffic.tokens(settings.max_new_tokens)
    if len(settings.policies) > 1:
        steps += _STEPS_PER_CANDIDATE * len(settings.policies)
        tokens += 2 * settings.tuning_rows * traffic.tokens(settings.max_new_tokens)
    return steps * rates.decode_step + tokens * rates.forward_token


def best_work(rates: Rates, seconds: float, most_prompts: float = math.inf, own_prompts: float = math.inf) -> Work:
    """Return the corpus and the epochs that give the most in this time, where a repeated token is worth less.

    Beyond `own_prompts`, the target must write them first.
    """

    def with_epochs(epochs: float) -> Work:
        each = rates.prompt + epochs * rates.trained_prompt
        affordable = seconds / each
        if affordable > own_prompts:
            affordable = own_prompts + (seconds - own_prompts * each) / (each + rates.writing)
        prompts = max(1, int(min(most_prompts, affordable)))
        return Work(prompts, epochs, int(max(0, prompts - own_prompts)))

    def worth(work: Work) -> float:
        return work.prompts * (1 + _EPOCH_DECAY * -math.expm1((1 - work.epochs) / _EPOCH_DECAY))

    return max((with_epochs(quarters / 4) for quarters in range(4, 4 * MAX_EPOCHS + 1)), key=worth)
