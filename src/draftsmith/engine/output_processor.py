"""Turns an engine's outputs into text. It ends them at stop strings, and says which text is safe to stream."""

from collections.abc import Iterator, Sequence

from draftsmith.engine.engine import Engine
from draftsmith.engine.request import FollowUp, Request, RequestOutput, no_follow_up
from draftsmith.models.chat_tokenizer import ChatTokenizer, Detokenizer


class _Text:
    def __init__(self, output: RequestOutput, chat: ChatTokenizer) -> None:
        self.output = output
        self.detokenizer = Detokenizer(chat)
        self.num_tokens = 0
        self.pieces: list[str] = []
        self.num_sent = 0
        self.held = ""  # It may yet become a stop string.


class OutputProcessor:
    """A processor wraps an engine for one call."""

    def __init__(self, engine: Engine, chat: ChatTokenizer, stops: Sequence[str]) -> None:
        self._engine = engine
        self._chat = chat
        self._stops = stops
        self._texts: dict[int, _Text] = {}

    def stream(self, requests: Sequence[Request], follow_up: FollowUp = no_follow_up) -> Iterator[RequestOutput]:
        """A response ends with the token that completes a stop string, however many more its round accepted."""
        for output in self._engine.stream(requests, follow_up):
            if output.index not in self._texts or self._texts[output.index].output is not output:
                self._texts[output.index] = _Text(output, self._chat)
            text = self._texts[output.index]
            for count in range(text.num_tokens + 1, len(output.token_ids) + 1):
                is_last = bool(output.finish_reason) and count == len(output.token_ids)
                if self._add_token(text, output.token_ids[count - 1], is_last):
                    self._stop(output, count)
                    break
            text.num_tokens = len(output.token_ids)
            yield output

    def text(self, output: RequestOutput) -> str:
        """Return the text before any stop string. Until the response ends, what may yet become one is held back."""
        return "".join(self._texts[output.index].pieces)

    def new_text(self, output: RequestOutput) -> str:
        """Return what `text` has gained since the last call for this output."""
        text = self._texts[output.index]
        new = "".join(text.pieces[text.num_sent :])
        text.num_sent = len(text.pieces)
        return new

    def _stop(self, output: RequestOutput, num_tokens: int) -> None:
        was_running = not output.finish_reason
        self._engine.abort(output)
        output.finish_reason = "stop"
        del output.token_ids[num_tokens:]
        if was_running:
            self._engine.remember(output)

    def _add_token(self, text: _Text, token_id: int, is_last: bool) -> bool:
        """Return whether the token completes a stop string."""
        pending = text.held + text.detokenizer.add([token_id], is_last)
        stops = [pending.index(stop) for stop in self._stops if stop in pending]
        prefixes = [] if is_last else [stop[:length] for stop in self._stops for length in range(1, len(stop))]
        ends = stops or [len(pending) - len(prefix) for prefix in prefixes if pending.endswith(prefix)]
        end = min(ends, default=len(pending))
        text.pieces.append(pending[:end])
        text.held = pending[end:]
        return bool(stops)
