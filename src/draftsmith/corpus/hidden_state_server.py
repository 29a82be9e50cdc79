"""A client of a vLLM server that extracts hidden states. They come as files, in a folder that both sides see."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.config.recipe import GREEDY, SamplingParams, ServerSettings
from draftsmith.corpus.abortable_client import AbortableClient
from draftsmith.corpus.server import Dialect, ServerConnection, ServerEngine, backoff_seconds
from draftsmith.corpus.shared_storage import BadFileError, SharedStorage
from draftsmith.engine.request import Request, RequestOutput
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hidden_states import HiddenStates

logger = logging.getLogger(__name__)


class HiddenStateConnection(ServerConnection):
    """Hidden states are [tokens, layers, hidden size], as the server sends them."""

    after_error = " Finished work is kept: run the same command again."

    def __init__(self, settings: ServerSettings, chat: ChatTokenizer, storage: SharedStorage, command: str) -> None:
        self.command = command  # that starts the server
        self.faults: Counter[str] = Counter()  # the files that had to be asked for again
        self.shape: torch.Size | None = None  # of a token's hidden states, once the probe has seen them
        self._storage = storage
        self._lock = threading.Lock()
        try:
            super().__init__(settings, chat)
            if not (self._dialect.sends_ids and self._dialect.receives_ids):
                raise DraftsmithError(f"The server at {settings.url} does not take and return token IDs, as vLLM does.")
        except DraftsmithError as error:
            if "_abortable" in vars(self):
                self.close()
            raise self.refusal(str(error).removesuffix(self.after_error)) from None

    def close(self) -> None:
        """Abort the requests in flight, and leave none of the run's files behind."""
        self._storage.closing.set()
        self._storage.clear(has_aborted=self._abortable.close())

    def refusal(self, reason: str) -> DraftsmithError:
        return DraftsmithError(f"{reason} This command starts the server for this run:\n{self.command}")

    def engine(self, sampling: SamplingParams, convert: Callable[[Tensor], HiddenStates] | None = None) -> ServerEngine:
        """With `convert`, each output carries its hidden states, which the request for its response has captured."""
        return _CapturingEngine(self, sampling, convert) if convert else ServerEngine(self, sampling)

    def probe(self, prompt: list[int], max_new_tokens: int) -> tuple[list[int], Tensor]:
        """Return a greedy response, and the hidden states from which the server chose each of its tokens."""
        with self._explain_errors():
            choice = self._complete(Request(prompt, max_new_tokens, return_hidden_states=True), GREEDY, self._dialect)
        url = self.settings.url
        if not choice["kv_transfer_params"]:
            raise self.refusal(f"The server at {url} does not extract hidden states.")
        states = choice["hidden_states"]
        if isinstance(states, BadFileError):  # It may be a passing fault.
            states = self.prefill(prompt + choice["token_ids"][:-1])
        self.shape = states.shape[1:]
        return choice["token_ids"], states[len(prompt) - 1 :]

    def prefill(self, token_ids: list[int]) -> Tensor:
        """A sequence that fills the context leaves no room to generate, so its last token gets zeros."""
        if len(token_ids) == self.max_model_len:
            return _with_last_token(self.prefill(token_ids[:-1]))
        if len(token_ids) > self.max_model_len:
            raise DraftsmithError(
                f"An example has {len(token_ids):,} tokens, and the server's context has {self.max_model_len:,}. "
                "Start the server with a larger --max-model-len."
            )
        request = Request(token_ids, 1, return_hidden_states=True)
        for attempt in range(self.settings.retries + 1):
            self._storage.closing.wait(backoff_seconds(attempt))
            with self._explain_errors():
                states = self._complete(request, GREEDY, self._dialect)["hidden_states"]
            if not isinstance(states, BadFileError):
                return states
        raise DraftsmithError(
            f"The server at {self.settings.url} gave no usable hidden states in {attempt + 1} tries: the last file "
            f"{states}. Check its log, and that its shared_storage_path is that folder here.{self.after_error}"
        )

    def generate_and_capture(
        self, index: int, request: Request, sampling: SamplingParams
    ) -> tuple[RequestOutput, Tensor | None]:
        """If the file is bad, the response is kept, and only its hidden states are asked for again."""
        output, choice = self._generate(index, request._replace(return_hidden_states=True), sampling)
        if not output.token_ids:
            return output, None
        inputs = request.prompt + output.token_ids[:-1]  # The server never runs a response's last token.
        states = choice["hidden_states"]
        if isinstance(states, BadFileError) or len(states) < len(inputs):
            states = self.prefill(inputs)
        return output, _with_last_token(states[: len(inputs)])

    def _complete(self, request: Request, sampling: SamplingParams, dialect: Dialect) -> dict[str, Any]:
        with self._storage.request() as request_id:
            keys = {"request_id": request_id, "kv_transfer_params": {"include_output_tokens": True}}
            choice = super()._complete(request, sampling, dialect._replace(extra_body=dialect.extra_body | keys))
            if request.return_hidden_states:
                path = (choice["kv_transfer_params"] or {}).get("hidden_states_path")
                inputs = request.prompt + (choice.get("token_ids") or [])[:-1]
                try:
                    tensors = self._storage.take(request_id, path, self.settings.timeout)
                    choice["hidden_states"] = self._checked(tensors, inputs)
                except BadFileError as fault:
                    choice["hidden_states"] = fault
                    if path:
                        self._count(str(fault))
        return choice

    def _checked(self, tensors: dict[str, Tensor], token_ids: list[int]) -> Tensor:
        states = tensors.get("hidden_states", torch.empty(0))
        if states.ndim != 3 or not states.is_floating_point() or self.shape not in (None, states.shape[1:]):
            raise BadFileError("has hidden states of another shape")
        if len(states) < len(token_ids):
            raise BadFileError("is short of tokens")
        if tensors.get("token_ids", torch.empty(0)).flatten()[: len(token_ids)].tolist() != token_ids:
            raise BadFileError("is for other tokens")
        states = states[: len(token_ids)]
        if not all(bound.isfinite() for bound in states.aminmax()):
            raise BadFileError("has values that are not finite")
        return states

    def _count(self, fault: str) -> None:
        kind = fault.partition(" (")[0]
        with self._lock:
            if not (self.faults[kind] or self._storage.closing.is_set()):
                logger.warning("A file of hidden states %s, so it is asked for again.", fault)
            self.faults[kind] += 1

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._abortable.post(route, {"model": self.model, **body})

    @cached_property
    def _abortable(self) -> AbortableClient:
        return AbortableClient(**self._client_options)


@dataclass
class _CapturingEngine(ServerEngine):
    connection: HiddenStateConnection
    convert: Callable[[Tensor], HiddenStates]

    def generate_one(self, index: int, request: Request) -> RequestOutput:
        output, states = self.connection.generate_and_capture(index, request, self.sampling)
        output.hidden_states = None if states is None else self.convert(states)
        return output


def _with_last_token(states: Tensor) -> Tensor:
    return F.pad(states, (0, 0, 0, 0, 0, 1))
