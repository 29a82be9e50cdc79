"""Every row of a prompt file is read into a Conversation."""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

Message = dict[str, Any]

RESOLVED_IMAGE = "draftsmith_image"  # the type of a content part that holds an image's `location` and `sha256`


@dataclass(frozen=True)
class Conversation:
    """The messages are in OpenAI's form, and at least one is the user's. `origin` names the file and line."""

    messages: list[Message]
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    origin: str = ""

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
    def system_digest(self) -> int:
        """The digest covers the system prompt and tools, and is 0 without them. Duplicates share it and `key`."""
        texts = self._contents("system")
        if self.tools:
            texts.append(json.dumps(self.tools, sort_keys=True))
        return _digest(["setting", *texts]) if texts else 0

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
    joined = unicodedata.normalize("NFC", "\n".join([" ".join(text.split()) for text in texts]))
    return int.from_bytes(blake2b(joined.encode(), digest_size=8).digest(), "big", signed=True)
