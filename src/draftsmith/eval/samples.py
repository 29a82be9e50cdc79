"""Replies as text, cut into the pieces that were drafted and those that the target had to supply."""

import itertools
from collections.abc import Sequence
from typing import Any

from draftsmith.engine.engine import RequestOutput
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.models.chat_tokenizer import ChatTokenizer, message_text
from draftsmith.prompts import Conversation


def sample_replies(
    chat: ChatTokenizer, prompts: Sequence[Conversation], answers: Sequence[list[RequestOutput]]
) -> list[dict[str, Any]]:
    """The first turn of each conversation."""
    return [
        {"prompt": message_text(first_prompt_messages(prompt)[-1]), "pieces": _pieces(chat, replies[0])}
        for prompt, replies in zip(prompts, answers, strict=True)
    ]


def _pieces(chat: ChatTokenizer, reply: RequestOutput) -> list[tuple[str, str]]:
    """Each is `accepted`, `corrected` in place of a rejected draft, or the `target`'s own after all were accepted."""
    kinds = ["target"]
    for counts in reply.rounds:
        kinds += ["accepted"] * counts.accepted + ["corrected" if counts.judged > counts.accepted else "target"]
    pieces, tokens, shown = [], 0, 0
    for kind, run in itertools.groupby(kinds[: len(reply.token_ids)]):
        tokens += len(list(run))
        text = chat.decode(reply.token_ids[:tokens], is_whole=tokens == len(reply.token_ids))
        if len(text) > shown:
            pieces.append((kind, text[shown:]))
            shown = len(text)
    return pieces
