"""Every row of a prompt file is read into a Conversation."""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal

Message = dict[str, Any]
RawForm = Literal["text", "token_ids"]

IMAGE_PART_TYPES = ("image_url", "input_image", "image")  # as requests name them
RESOLVED_IMAGE = "draftsmith_image"  # the type of a content part that holds an image's `location` and `sha256`


@dataclass(frozen=True)
class Conversation:
    """The messages are in OpenAI's form, and at least one is the user's. `origin` names the file and line."""

    messages: list[Message]
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    origin: str = ""
    template_kwargs: dict[str, Any] | None = None  # a request's `chat_template_kwargs`
    raw: RawForm | None = None  # set for a completion, whose one user message is the prompt as the model reads it
    is_request: bool = False  # It comes from a log, so each answer that was ever given is among its messages.

    @property
    def key(self) -> int:
        """The key is a stable 64-bit digest of the user's turns, which matches training with evaluation prompts.

        It also covers the images of the other turns, such as a screenshot that a tool returned.
        """
        texts = self._contents("user")
        if self.has_content_parts:
            others = [message for message in self.messages if message["role"] != "user"]
            texts += [part["sha256"] for part in image_parts(others)]
        return _digest(texts)

    @property
    def turn_keys(self) -> list[int]:
        """Return the `key` that the conversation had at each of the user's turns."""
        keys = _running_digests(self._contents("user"))
        return keys if not self.has_content_parts or self.key in keys else [*keys, self.key]

    @property
    def request_digests(self) -> list[int]:
        """Return a digest for each message that the target would answer, which covers all that it would see by then.

        Duplicates agree in the last one. If that is among another's earlier ones, the other continues this one.
        An answer counts only by its tool calls, since clients send the rest back in many forms.
        """
        texts = []
        for message in self.messages:
            if message["role"] in ("user", "tool"):
                texts.append(f"{message['role']} {_as_text(message['content'])}")
            elif "tool_calls" in message and message is not self.messages[-1]:
                texts.append(json.dumps([call["function"] for call in message["tool_calls"]], sort_keys=True))
        system_digest = self.system_digest
        return [digest ^ system_digest for digest in _running_digests(texts)]

    @property
    def system_digest(self) -> int:
        """The digest covers the system prompt, the tools and how the template is applied. It is 0 without them."""
        texts = self._contents("system")
        texts += [json.dumps(part, sort_keys=True) for part in (self.tools, self.template_kwargs, self.raw) if part]
        return _digest(["setting", *texts]) if texts else 0

    @property
    def has_tool_calls(self) -> bool:
        return any(message["role"] == "tool" or "tool_calls" in message for message in self.messages)

    @property
    def template_inputs(self) -> list[object]:
        """Return what a fingerprint needs beside the messages and tools. It is empty for an ordinary row."""
        return [self.template_kwargs, self.raw] if self.template_kwargs or self.raw else []

    @property
    def portable_messages(self) -> list[Message]:
        """In these an image is known by its digest alone, so that no fingerprint changes when its folder moves."""
        return [message | {"content": _without_locations(message["content"])} for message in self.messages]

    @property
    def has_content_parts(self) -> bool:
        """Text alone is always a string, so parts mean images or other media."""
        return any(isinstance(message["content"], list) for message in self.messages)

    def _contents(self, role: str) -> list[str]:
        return [_as_text(message["content"]) for message in self.messages if message["role"] == role]


def image_parts(messages: Iterable[Message]) -> list[dict[str, Any]]:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [part for content in contents for part in content if part.get("type") == RESOLVED_IMAGE]


def _as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(_without_locations(content), sort_keys=True)


def _without_locations(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [part | {"location": None} if part.get("type") == RESOLVED_IMAGE else part for part in content]


def _digest(texts: list[str]) -> int:
    return _running_digests(texts or [""])[-1]


def _running_digests(texts: list[str]) -> list[int]:
    """Return the digest of the first text, of the first two, and so on. Differences in whitespace do not count."""
    state = blake2b(digest_size=8)
    digests = []
    for text in texts:
        state.update(unicodedata.normalize("NFC", " ".join(text.split())).encode())
        digests.append(int.from_bytes(state.digest(), "big", signed=True))
        state.update(b"\n")
    return digests
