"""Every row of a prompt file is read into a Conversation."""

import json
import unicodedata
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """The messages are in OpenAI's form, and at least one is the user's. `origin` names the file and line."""

    messages: list[Message]
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    origin: str = ""

    @property
    def key(self) -> int:
        """The key is a stable 64-bit digest of the user's turns, which matches training with evaluation prompts."""
        return _digest(self._contents("user"))

    @property
    def system_digest(self) -> int:
        """The digest covers the system prompt and tools, and is 0 without them. Duplicates share it and `key`."""
        texts = self._contents("system")
        if self.tools:
            texts.append(json.dumps(self.tools, sort_keys=True))
        return _digest(["setting", *texts]) if texts else 0

    def _contents(self, role: str) -> list[str]:
        return [_as_text(message["content"]) for message in self.messages if message["role"] == role]


def _as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, sort_keys=True)


def _digest(texts: list[str]) -> int:
    joined = unicodedata.normalize("NFC", "\n".join([" ".join(text.split()) for text in texts]))
    return int.from_bytes(blake2b(joined.encode(), digest_size=8).digest(), "big", signed=True)
