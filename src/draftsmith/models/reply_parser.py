"""Splits what the target generated into reasoning, content and tool calls, as a server does for its client."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any

from draftsmith.models.chat_template import ChatTemplate, PromptError
from draftsmith.prompts import Conversation, Message
from draftsmith.prompts.messages import to_messages
from draftsmith.prompts.rows import BadRow
from draftsmith.utils.sequences import common_prefix_len

_REASONING = "DRAFTSMITH-REASONING"
_CONTENT = "DRAFTSMITH-CONTENT"
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_PROMPT_TAIL = 64  # These tokens hold whatever a template has written of the reply, such as an opening <think>.


class ReplyParser:
    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._stop_ids = stop_ids

    def parse(self, conversation: Conversation, prompt: list[int], token_ids: list[int]) -> Message:
        if self._response_template:
            # A model may write a call that is not valid, which a server then returns as text.
            with suppress(ValueError, TypeError, LookupError, BadRow):
                options = {"prefix": prompt[-_PROMPT_TAIL:], "tools": conversation.tools}
                parsed = self._tokenizer.parse_response(token_ids, self._response_template, **options)
                (message,) = to_messages([parsed | {"role": "assistant"}])
                if len(message) > 2 or message["content"]:
                    return message | {"content": self._without_special_tokens(message["content"])}
        return self._split_at_reasoning(prompt, [token for token in token_ids if token not in self._stop_ids])

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """Return the tokenizer's own, or else the one that TRL has for this very chat template."""
        if own := getattr(self._tokenizer, "response_template", None):
            return own
        if not any(word in str(self._tokenizer.chat_template) for word in ("tool", "think")):
            return None
        from trl import add_response_schema  # It is slow to import.

        try:
            return add_response_schema(copy.copy(self._tokenizer)).response_template
        except ValueError:
            return None

    def _split_at_reasoning(self, prompt: list[int], token_ids: list[int]) -> Message:
        """Without a parser, the chat template still shows which marks stand before and after the reasoning."""
        text = self._decode(token_ids)
        reasoning = ""
        if self._reasoning_marks:
            opening, closing, content_opening = self._reasoning_marks
            is_open = bool(opening) and self._decode(prompt[-_PROMPT_TAIL:]).rstrip().endswith(opening)
            if closing in text or is_open or (opening and text.lstrip().startswith(opening)):
                reasoning, _, text = text.lstrip().removeprefix(opening).partition(closing)
                text = text.lstrip()
            text = text.removeprefix(content_opening)
        message = {"role": "assistant", "content": self._without_special_tokens(text)}
        return (
            message | {"reasoning_content": self._without_special_tokens(reasoning).strip()} if reasoning else message
        )

    @cached_property
    def _reasoning_marks(self) -> tuple[str, str, str] | None:
        """Return what opens the reasoning, what closes it, and what opens a reply that has none."""
        question = {"role": "user", "content": "a"}
        conversation = Conversation([question], template_kwargs={"enable_thinking": True})

        def before_content(**fields: Any) -> str:
            reply = {"role": "assistant", "content": _CONTENT, **fields}
            with suppress(PromptError):
                return self._template.render(conversation, [question, reply], False).partition(_CONTENT)[0]
            return ""

        before, found, closing = before_content(reasoning_content=_REASONING).partition(_REASONING)
        if not found:  # Gemma 4 shows reasoning only before a tool call.
            before, found, after = before_content(reasoning_content=_REASONING, tool_calls=[_CALL]).partition(
                _REASONING
            )
            closing = next((token for token in self._special_tokens if after.lstrip().startswith(token)), "")
        if not (found and closing.strip()):
            return ("<think>", "</think>", "") if "</think>" in str(self._tokenizer.chat_template) else None
        prompt = self._template.render(conversation, [question])
        opening, content_opening = (text[common_prefix_len(prompt, text) :] for text in (before, before_content()))
        # Where the prompt itself opens the reasoning, the mark is its last word.
        return opening.strip() or before.split()[-1], closing.strip(), content_opening.strip()

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def _without_special_tokens(self, text: str) -> str:
        for token in self._special_tokens:
            text = text.replace(token, "")
        return text

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        return [token.content for token_id, token in added.items() if token.special or token_id in self._stop_ids]
