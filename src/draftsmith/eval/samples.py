"""Cuts a response's text into the pieces that were drafted and those that the target had to supply."""

import itertools

from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.request import RequestOutput
from draftsmith.models.chat_template import message_text
from draftsmith.models.chat_tokenizer import ChatTokenizer, Detokenizer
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
    detokenizer = Detokenizer(chat)
    for source, group in itertools.groupby(sources[: len(output.token_ids)]):
        token_ids = output.token_ids[num_tokens : num_tokens + len(list(group))]
        num_tokens += len(token_ids)
        if text := detokenizer.add(token_ids, is_last=num_tokens == len(output.token_ids)):
            pieces.append((source, text))
    return Sample(prompt=message_text(first_prompt_messages(prompt)[-1]), pieces=pieces)
