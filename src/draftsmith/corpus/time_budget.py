"""Turns a time budget into a number of prompts, by timing a few rounds of a full batch."""

import logging
import time
from collections.abc import Sequence

from draftsmith.config.recipe import CorpusSettings
from draftsmith.engine.engine import Engine, Request
from draftsmith.engine.multi_turn import first_prompt_messages, turns
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation

logger = logging.getLogger(__name__)

_UNTIMED_STEPS = 3  # the prefill, and two rounds that may be compiled and captured
_TIMED_ROUNDS = 4
# Rough costs, in tokens of those first rounds. Later ones attend to more, but some replies end early.
_REPLY_TOKEN, _PROMPT_TOKEN, _OWN_PROMPT = 1.1, 0.7, 90


def rows_within(
    minutes: float,
    target: LanguageModel,
    chat: ChatTokenizer,
    settings: CorpusSettings,
    prompts: Sequence[Conversation] | None,
) -> int:
    each = seconds_per_prompt(target, chat, settings, prompts)
    rows = max(1, int(60 * minutes / each))
    logger.info("The target answers a prompt in %.2g s, so %g minutes allow %d.", each, minutes, rows)
    return rows


def seconds_per_prompt(
    target: LanguageModel, chat: ChatTokenizer, settings: CorpusSettings, prompts: Sequence[Conversation] | None
) -> float:
    engine = Engine(target, (), autoregressive_config(settings), batch_size=settings.batch_size)
    for seed in range(settings.batch_size):
        engine.add_request(Request(chat.user_opening(), _UNTIMED_STEPS + _TIMED_ROUNDS, seed))
    for _ in range(_UNTIMED_STEPS):
        engine.step()
    began = time.perf_counter()
    for _ in range(_TIMED_ROUNDS):
        engine.step()
    token_seconds = (time.perf_counter() - began) / _TIMED_ROUNDS / engine.rows
    reply = _REPLY_TOKEN * settings.max_new_tokens
    costs = [
        (_PROMPT_TOKEN * len(chat.encode(prompt, first_prompt_messages(prompt))) + reply) * len(list(turns(prompt)))
        for prompt in (prompts or ())[:64]
    ] or [_OWN_PROMPT + reply]
    return token_seconds * sum(costs) / len(costs)
