"""Cuts a response's text into the pieces that were drafted and those that the target had to supply."""

import itertools

from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.request import RequestOutput
from draftsmith.models.chat_tokenizer import ChatTokenizer, message_text
from draftsmith.prompts import Conversation
from draftsmith.report.schema import Sample, TokenSource


def annotated_sample(chat: ChatTokenizer, prompt: Conversation, output: RequestOutput) -> Sample:
    """`output` is the response to the prompt's first turn."""
    sources: list[TokenSource] = ["target"]
    for stats in output.rounds:
        sources.extend(itertools.repeat("accepted", stats.num_accepted))
        sources.append("corrected" if stats.num_verified > stats.num_accepted else "target")
    pieces = []
    num_tokens = 0
    num_characters = 0
    for source, tokens in itertools.groupby(sources[: len(output.token_ids)]):
        num_tokens += len(list(tokens))
        text = chat.decode(output.token_ids[:num_tokens], is_whole=num_tokens == len(output.token_ids))
        if len(text) > num_characters:
            pieces.append((source, text[num_characters:]))
            num_characters = len(text)
    return Sample(prompt=message_text(first_prompt_messages(prompt)[-1]), pieces=pieces)
