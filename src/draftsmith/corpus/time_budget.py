"""Turns a time budget into a number of prompts, by timing a few decode steps of a full batch."""

import logging
import statistics
from collections.abc import Sequence

from draftsmith.config.recipe import CorpusSettings, SamplingParams
from draftsmith.corpus import magpie
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import turns
from draftsmith.engine.request import Request
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation
from draftsmith.runtime.graph_runner import recording_at_once
from draftsmith.utils.timer import seconds_of

logger = logging.getLogger(__name__)

_WARMUP_STEPS = 3  # the prefill, and two decode steps that may be compiled and captured
_TIMED_STEPS = 30
# These rough costs are in units of a token of the timed steps.
RESPONSE_TOKEN_COST = 1.1  # Later steps attend to more tokens, but some responses end early.
PROMPT_TOKEN_COST = 0.7
PROMPT_WRITING_TOKENS = 60


def prompts_within(
    minutes: float,
    target: LanguageModel,
    chat: ChatTokenizer,
    settings: CorpusSettings,
    prompts: Sequence[Conversation] | None,
) -> int:
    seconds = seconds_per_prompt(target, chat, settings, prompts)
    count = max(1, int(60 * minutes / seconds))
    logger.info("The target answers a prompt in %.2g s, so %g minutes allow %d prompts.", seconds, minutes, count)
    return count


def decode_step_seconds(target: LanguageModel, chat: ChatTokenizer, sampling: SamplingParams, batch_size: int) -> float:
    """Return the time of a step for each of its sequences."""
    engine = Engine(target, (), autoregressive_config(sampling), batch_size=batch_size)
    for seed in range(batch_size):
        engine.add_request(Request(chat.user_prefix(), _WARMUP_STEPS + _TIMED_STEPS, seed))
    with recording_at_once():
        for _ in range(_WARMUP_STEPS):
            engine.step()
    timings = [seconds_of(engine.step, target.device) for _ in range(_TIMED_STEPS)]
    lower_quartile, *_ = statistics.quantiles(timings)  # A shared machine can be slow for many steps on end.
    return lower_quartile / engine.num_slots


def seconds_per_prompt(
    target: LanguageModel, chat: ChatTokenizer, settings: CorpusSettings, prompts: Sequence[Conversation] | None
) -> float:
    """Without `prompts`, the estimate includes the time that the target takes to write them."""
    seconds_per_token = decode_step_seconds(target, chat, settings, settings.batch_size)
    response_cost = RESPONSE_TOKEN_COST * settings.max_new_tokens
    if not prompts:
        return seconds_per_token * (PROMPT_WRITING_TOKENS + response_cost * magpie.num_turns(chat, settings))
    costs = []
    for conversation in prompts[:64]:
        histories = [turn.history for turn in turns(conversation)]
        # The KV cache carries from turn to turn, so each token of the history is prefilled about once.
        prompt_cost = PROMPT_TOKEN_COST * len(chat.encode(conversation, histories[-1]).token_ids)
        costs.append(prompt_cost + response_cost * len(histories))
    return seconds_per_token * statistics.mean(costs)
