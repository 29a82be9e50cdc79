"""Applies a target's chat template as a server does, to messages that may have been written for another model."""

import inspect
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from draftsmith.config.recipe import TemplateSettings
from draftsmith.errors import DraftsmithError
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation, Message
from draftsmith.prompts.conversation import RESOLVED_IMAGE, image_parts
from draftsmith.utils.files import fingerprint

PLACEHOLDER = "DRAFTSMITH-MARK"

_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


class PromptError(DraftsmithError):
    """The target cannot take this one conversation."""


class ChatTemplate:
    """A model without a chat template continues plain text. `now` is the time that a template may print."""

    def __init__(self, spec: ModelSpec, settings: TemplateSettings, now: datetime) -> None:
        self._spec = spec
        self._tokenizer = spec.tokenizer
        self._settings = settings
        self._now = now
        # A logged request may set a template's variables, but must not replace the template.
        self._reserved = {
            *inspect.signature(spec.tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
        }

    def render(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = True) -> str:
        if conversation.raw:
            return "".join(map(message_text, messages))
        if self._settings.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        has_images = bool(image_parts(messages))
        if not (self._tokenizer.chat_template or has_images):
            parts = [("" if each["role"] == "assistant" else "\n\n") + message_text(each) for each in messages]
            return "".join(parts).removeprefix("\n\n")
        # The processor may have a template of its own, where the tokenizer's knows no images.
        options = {"chat_template": self._spec.processor.chat_template} if has_images else {}
        options |= self._settings.options
        options["chat_template"] = self._with_fixed_time(options.get("chat_template"), conversation.tools)
        options |= {
            key: value for key, value in (conversation.template_kwargs or {}).items() if key not in self._reserved
        }
        options |= {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        errors = []
        for spelling, tools in itertools.product(_spellings(messages), _tool_spellings(conversation.tools)):
            try:
                served = [self._as_served(message, has_images) for message in spelling]
                return self._tokenizer.apply_chat_template(served, tools=tools, **options)
            except _TEMPLATE_ERRORS as error:
                errors.append(error)
        raise PromptError(
            f"{conversation.origin or 'template'}: the target's chat template refuses this conversation "
            f"({errors[0]}). Fix the row, or the recipe's `template` keys."
        ) from errors[0]

    def _with_fixed_time(self, template: str | None, tools: Any) -> str:
        """transformers lets no function of ours into a template, so each call is replaced by its result."""
        text = self._tokenizer.get_chat_template(template, tools)
        return _STRFTIME_CALL.sub(lambda call: json.dumps(self._now.strftime(call["format"])), text)

    def _as_served(self, message: Message, has_images: bool) -> Message:
        content: Any = _content_parts(message) if has_images or self._needs_content_parts else message_text(message)
        has_calls = "tool_calls" in message
        served = message | {"content": None if has_calls and not content and self._needs_null_content else content}
        if reasoning := message.get("reasoning_content"):  # Templates read it under three names.
            served["reasoning"] = reasoning
            # gpt-oss takes text beside a call as the reasoning, and refuses to be given both.
            served["thinking"] = "" if has_calls and content else reasoning
        return served

    @cached_property
    def _needs_content_parts(self) -> bool:
        """The templates of some multimodal models take only lists of parts, and drop a string in silence."""
        as_text, as_parts = ({"role": "user", "content": each} for each in (PLACEHOLDER, [_text_part(PLACEHOLDER)]))
        return not self._shows([as_text]) and self._shows([as_parts])

    @cached_property
    def _needs_null_content(self) -> bool:
        """Some of DeepSeek's templates drop the calls of a message whose content is an empty string."""
        call = {"id": "123456789", "type": "function", "function": {"name": PLACEHOLDER, "arguments": "{}"}}

        def shows_call(content: str | None) -> bool:
            reply = {"role": "assistant", "content": content, "tool_calls": [call]}
            return self._shows([{"role": "user", "content": "a"}, reply, {"role": "tool", "content": "b"}])

        return not shows_call("") and shows_call(None)

    def _shows(self, messages: list[Any]) -> bool:
        try:
            return PLACEHOLDER in self._tokenizer.apply_chat_template(messages, tokenize=False)
        except _TEMPLATE_ERRORS:
            return False


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the messages as they are, and then with ever more of the changes that some template insists on."""
    yield messages
    changes = [_with_text_arguments, _without_broken_arguments, _with_short_call_ids, _with_one_system_message]
    changes = [change for change in changes if change(messages) != messages]
    for count in range(1, len(changes) + 1):
        for combination in itertools.combinations(changes, count):
            spelling = messages
            for change in combination:
                spelling = change(spelling)
            yield spelling


def _tool_spellings(tools: list[dict[str, Any]] | None) -> list[Any]:
    """The API lets a function leave out its description and its parameters, and some templates do not."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    whole = tools and [
        tool | {"function": defaults | tool["function"]} if isinstance(tool.get("function"), dict) else tool
        for tool in tools
    ]
    return [tools] if whole == tools else [tools, whole]


def _with_arguments(messages: list[Message], convert: Any) -> list[Message]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": list(map(converted, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    """DeepSeek V3's templates join the arguments to a string."""
    return _with_arguments(
        messages, lambda each: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
    )


def _without_broken_arguments(messages: list[Message]) -> list[Message]:
    """vLLM replaces arguments that are no JSON object by an empty one."""
    return _with_arguments(messages, lambda each: each if isinstance(each, dict) else {})


def _with_short_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates need nine letters or digits. A result without an ID answers the earliest open call."""
    changed = []
    open_ids: deque[str] = deque()
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [fingerprint(call.get("id", [place, index]))[:9] for index, call in enumerate(calls)]
            message = message | {"tool_calls": [call | {"id": new} for call, new in zip(calls, ids, strict=True)]}
            open_ids = deque(ids)
        elif message["role"] == "tool":
            in_order = open_ids.popleft() if open_ids else "0" * 9
            stated = message.get("tool_call_id")
            message = message | {"tool_call_id": fingerprint(stated)[:9] if stated else in_order}
        changed.append(message)
    return changed


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """The Responses API has instructions and developer messages, where Qwen's templates take one system message."""
    texts = [message_text(message) for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else messages


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _content_parts(message: Message) -> list[dict[str, str]]:
    """Return the content as the templates of multimodal models take it."""
    content = message.get("content") or ""
    parts = [_text_part(content)] if isinstance(content, str) else content
    return [
        {"type": "image"} if part["type"] == RESOLVED_IMAGE else part
        for part in parts
        if part["type"] in ("text", RESOLVED_IMAGE)
    ]
