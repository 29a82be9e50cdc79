"""Ends replies at a string, and tells which of a growing reply's text is safe to show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from draftsmith.decode.engine import Engine, Reply, Request
from draftsmith.target.chat import Chat


@dataclass
class StopStrings:
    """Wraps an engine. A reply ends with the token that completes a stop string, however many its round accepted."""

    engine: Engine
    chat: Chat
    stops: Sequence[str]

    def stream(self, requests: Sequence[Request]) -> Iterator[Reply]:
        for reply in self.engine.stream(requests):
            if self._has_stop(reply.token_ids):
                self.engine.abort(reply)
                reply.finish = "stop"
                while self._has_stop(reply.token_ids[:-1]):
                    reply.token_ids.pop()
            yield reply

    def text(self, reply: Reply) -> str:
        """Returns the text before any stop string. Until the reply ends, what may yet become one is held back."""
        text = self.chat.decode(reply.token_ids, is_whole=bool(reply.finish))
        if reply.finish:
            starts = [text.index(stop) for stop in self.stops if stop in text]
        else:
            beginnings = [stop[:length] for stop in self.stops for length in range(1, len(stop))]
            starts = [len(text) - len(beginning) for beginning in beginnings if text.endswith(beginning)]
        return text[: min(starts, default=len(text))]

    def _has_stop(self, token_ids: list[int]) -> bool:
        text = self.chat.decode(token_ids) if self.stops else ""
        return any(stop in text for stop in self.stops)
