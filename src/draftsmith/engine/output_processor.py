"""Turns an engine's outputs into text. It ends them at stop strings, and says which text is safe to stream."""

from collections import Counter
from collections.abc import Iterator, Sequence

from draftsmith.engine.engine import Engine
from draftsmith.engine.request import Request, RequestOutput
from draftsmith.models.chat_tokenizer import ChatTokenizer


class OutputProcessor:
    """A processor wraps an engine for one call."""

    def __init__(self, engine: Engine, chat: ChatTokenizer, stops: Sequence[str]) -> None:
        self._engine = engine
        self._chat = chat
        self._stops = stops
        self._sent_characters: Counter[int] = Counter()

    def stream(self, requests: Sequence[Request]) -> Iterator[RequestOutput]:
        """A response ends with the token that completes a stop string, however many more its round accepted."""
        checked_tokens: Counter[int] = Counter()
        for output in self._engine.stream(requests):
            # One token at a time, since an unfinished character can make earlier bytes decode as U+FFFD too.
            for count in range(checked_tokens[output.index] + 1, len(output.token_ids) + 1):
                if self._stops and self._stop_positions(self._chat.decode(output.token_ids[:count])):
                    self._engine.abort(output)
                    output.finish_reason = "stop"
                    del output.token_ids[count:]
                    break
            checked_tokens[output.index] = len(output.token_ids)
            yield output

    def text(self, output: RequestOutput) -> str:
        """Return the text before any stop string. Until the response ends, what may yet become one is held back."""
        text = self._chat.decode(output.token_ids, is_whole=bool(output.finish_reason))
        if output.finish_reason:
            ends = self._stop_positions(text)
        else:
            prefixes = [stop[:length] for stop in self._stops for length in range(1, len(stop))]
            ends = [len(text) - len(prefix) for prefix in prefixes if text.endswith(prefix)]
        return text[: min(ends, default=len(text))]

    def new_text(self, output: RequestOutput) -> str:
        """Return what `text` has gained since the last call for this output."""
        new = self.text(output)[self._sent_characters[output.index] :]
        self._sent_characters[output.index] += len(new)
        return new

    def _stop_positions(self, text: str) -> list[int]:
        return [text.index(stop) for stop in self._stops if stop in text]
