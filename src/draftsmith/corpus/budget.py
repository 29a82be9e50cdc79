"""Turns a time budget into a number of prompts, by timing a few rounds of a full batch."""

import logging
import time
from collections.abc import Sequence

from draftsmith.config import CorpusSettings
from draftsmith.decode.engine import Engine, Request
from draftsmith.decode.strategy import plain_strategy
from draftsmith.decode.turns import first_history, turns
from draftsmith.prompts import Conversation
from draftsmith.target.chat import Chat
from draftsmith.target.model import LanguageModel

logger = logging.getLogger(__name__)

_UNTIMED_STEPS = 3  # the prefill, and two rounds that may be compiled and captured
_TIMED_ROUNDS = 4
# Rough costs, in tokens of those first rounds. Later ones attend to more, but some replies end early.
_REPLY_TOKEN, _PROMPT_TOKEN, _OWN_PROMPT = 1.1, 0.7, 90


def rows_within(
    minutes: float, target: LanguageModel, chat: Chat, settings: CorpusSettings, prompts: Sequence[Conversation] | None
) -> int:
    each = seconds_per_prompt(target, chat, settings, prompts)
    rows = max(1, int(60 * minutes / each))
    logger.info("The target answers a prompt in %.2g s, so %g minutes allow %d.", each, minutes, rows)
    return rows


def seconds_per_prompt(
    target: LanguageModel, chat: Chat, settings: CorpusSettings, prompts: Sequence[Conversation] | None
) -> float:
    engine = Engine(target, (), plain_strategy(settings), batch_size=settings.batch_size)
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
        (_PROMPT_TOKEN * len(chat.encode(prompt, first_history(prompt))) + reply) * len(list(turns(prompt)))
        for prompt in (prompts or ())[:64]
    ] or [_OWN_PROMPT + reply]
    return token_seconds * sum(costs) / len(costs)
