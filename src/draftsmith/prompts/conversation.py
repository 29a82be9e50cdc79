"""The one shape that every prompt file is read into."""

import json
import unicodedata
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """OpenAI-style messages, at least one of them from the user."""

    messages: list[Message]
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    origin: str = ""

    @property
    def key(self) -> int:
        """A stable 64-bit digest of the user turns, by which training and evaluation prompts are matched."""
        return _digest(self._turns("user"))

    @property
    def setting(self) -> int:
        """The same of the system prompt and tools; 0 without them. Duplicates agree in key and setting."""
        texts = self._turns("system")
        if self.tools:
            texts.append(json.dumps(self.tools, sort_keys=True))
        return _digest(["setting", *texts]) if texts else 0

    def _turns(self, role: str) -> list[str]:
        contents = (message["content"] for message in self.messages if message["role"] == role)
        return [text if isinstance(text, str) else json.dumps(text, sort_keys=True) for text in contents]


def _digest(texts: list[str]) -> int:
    joined = unicodedata.normalize("NFC", "\n".join([" ".join(text.split()) for text in texts]))
    return int.from_bytes(blake2b(joined.encode(), digest_size=8).digest(), "big", signed=True)
