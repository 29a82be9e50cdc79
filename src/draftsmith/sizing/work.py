"""Splits a run's time between its corpus, its training and its report, given how fast each goes."""

import math
from typing import NamedTuple

from draftsmith.config.recipe import EvalSettings
from draftsmith.sizing.traffic import Traffic

MAX_EPOCHS = 12
_EPOCH_DECAY = 5  # Each epoch is worth a fifth less than the one before (the form is that of arXiv 2305.16264).
_EARLIER_WORTH = 0.3  # of a prompt that the drafter was trained on before, for about six epochs
_TIMED_ENGINES = 7  # the drafter, its rivals and the baseline, each warmed up on the prompts that are timed
_STEPS_PER_BATCH_SIZE = 600  # that the cost model times
_PASSES_PER_RESPONSE = 8  # decoding, the replays and the exactness check, in forward passes over its tokens
_STEPS_PER_CANDIDATE = 350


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
    earlier: int = 0  # more prompts, which the run that is extended has answered

    @property
    def all_prompts(self) -> int:
        return self.prompts + self.earlier

    def seconds(self, rates: Rates) -> float:
        training = self.all_prompts * self.epochs * rates.trained_prompt
        return self.written * rates.writing + self.prompts * rates.prompt + training


def report_seconds(rates: Rates, settings: EvalSettings, traffic: Traffic, num_prompts: int) -> float:
    response_tokens = traffic.response_tokens(settings.max_new_tokens)
    num_timed = min(settings.timed_rows, num_prompts)
    steps = num_timed * _TIMED_ENGINES * response_tokens + response_tokens
    steps += _STEPS_PER_BATCH_SIZE * len(settings.batch_sizes) * bool(num_timed)
    tokens = (_PASSES_PER_RESPONSE * num_prompts + num_timed * _TIMED_ENGINES) * traffic.tokens(settings.max_new_tokens)
    if candidates := {each for group in (settings.policies, *settings.rivals.values()) if group[1:] for each in group}:
        steps += _STEPS_PER_CANDIDATE * len(candidates)
        tokens += 2 * settings.tuning_rows * traffic.tokens(settings.max_new_tokens)
    return steps * rates.decode_step + tokens * rates.forward_token


def best_work(
    rates: Rates,
    seconds: float,
    most_prompts: float = math.inf,
    own_prompts: float = math.inf,
    earlier: int = 0,
    fixed_epochs: float | None = None,
) -> Work:
    """Return the corpus and the epochs that give the most in this time, where a repeated token is worth less.

    Beyond `own_prompts`, the target must write them first.
    """

    def with_epochs(epochs: float) -> Work:
        each = rates.prompt + epochs * rates.trained_prompt
        left = seconds - earlier * epochs * rates.trained_prompt
        affordable = left / each
        if affordable > own_prompts:
            affordable = own_prompts + (left - own_prompts * each) / (each + rates.writing)
        prompts = max(1, int(min(most_prompts, affordable)))
        return Work(prompts, epochs, int(max(0, prompts - own_prompts)), earlier)

    def worth(work: Work) -> float:
        prompts = work.prompts + _EARLIER_WORTH * work.earlier
        return prompts * (1 + _EPOCH_DECAY * -math.expm1((1 - work.epochs) / _EPOCH_DECAY))

    if fixed_epochs:
        return with_epochs(fixed_epochs)
    least, *others = (with_epochs(quarters / 4) for quarters in range(4, 4 * MAX_EPOCHS + 1))
    return max([least, *(work for work in others if work.seconds(rates) <= seconds)], key=worth)
