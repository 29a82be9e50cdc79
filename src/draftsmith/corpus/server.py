"""Generates a corpus's responses on vLLM, SGLang, llama.cpp, or any other server with OpenAI's completions route."""

import itertools
import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any, NamedTuple

import openai

from draftsmith.config.recipe import SamplingParams, ServerSettings
from draftsmith.corpus.server_client import PROBE, REFUSALS, ServerClient
from draftsmith.engine.request import FinishReason, FollowUp, Request, RequestOutput, no_follow_up
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer

logger = logging.getLogger(__name__)

# Servers take defaults from the model's generation config, which the target's distribution does not include.
_NO_PENALTIES = {
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_CONTEXT_REFUSAL = re.compile(
    r"context (length|size|window)|maximum (allowed|model) length|max_model_len", re.IGNORECASE
)
_LLAMA_CPP_SAMPLERS = ["temperature", "top_k", "top_p"]  # By default it applies the temperature last.
# With any other finish reason, such as "abort" or "error", the response is not one that the target gave.
_STOPPED = ("stop", "eos", "eos_token")
_CUT_OFF = ("length", "limit", "repetition")
_MAX_BACKOFF_SECONDS = 8


def backoff_seconds(attempt: int) -> float:
    return min(2**attempt / 4, _MAX_BACKOFF_SECONDS) if attempt else 0


class Dialect(NamedTuple):
    """One way to ask a server for a completion."""

    sends_ids: bool  # The prompt is sent as token IDs, not as text.
    extra_body: dict[str, Any]  # the keys that OpenAI's own API lacks
    receives_ids: bool = False


class ServerConnection(ServerClient):
    """The constructor checks that the server has the target's tokenizer, and finds out whether it speaks token IDs."""

    url_setting = "corpus.server.url"
    model_setting = "corpus.server.model"
    after_error = " Finished shards are kept: run the same command again."

    def __init__(self, settings: ServerSettings, chat: ChatTokenizer) -> None:
        super().__init__(settings)
        self.chat = chat
        probe_ids = chat.tokenizer.encode(PROBE, add_special_tokens=False)
        with self._explain_errors():
            self.max_model_len = min(chat.max_model_len, self._stated_max_model_len() or chat.max_model_len)
            self.check_tokenizer(chat.tokenizer)
            self._dialect = self._find_dialect(Request(probe_ids[: self.max_model_len - 1], 1))
        if self.max_model_len < chat.max_model_len:
            logger.info("The server's context has %d tokens, so conversations end there.", self.max_model_len)
        if not (self._dialect.sends_ids and self._dialect.receives_ids):
            logger.warning("The server does not both take and return token IDs, so text is tokenized again.")
        if not self._dialect.extra_body:
            logger.warning("The server takes only OpenAI's own keys, so any penalties of its own still apply.")

    def describe(self) -> dict[str, str]:
        """The manifest stores this. It leaves out the address, which may be private and may change between jobs."""
        dialect = self._dialect
        forms = {True: "token ids", False: "re-tokenised text"}
        return {"model": self.model, "prompts": forms[dialect.sends_ids], "replies": forms[dialect.receives_ids]}

    def generate(self, index: int, request: Request, sampling: SamplingParams) -> RequestOutput:
        """The output has no tokens if the prompt does not fit the server's context, or if a filter has blocked it."""
        return self._generate(index, request, sampling)[0]

    def _generate(self, index: int, request: Request, sampling: SamplingParams) -> tuple[RequestOutput, dict[str, Any]]:
        """Return the output, and the choice in the server's reply that it was made from."""
        for attempt in range(self.settings.retries + 1):
            time.sleep(backoff_seconds(attempt))
            with self._explain_errors():
                choice = self._complete_within_context(request, sampling)
                if choice is None:
                    return RequestOutput(index, request, finish_reason="context"), {}
                reason = choice.get("finish_reason")
                if reason == "content_filter":
                    return RequestOutput(index, request, finish_reason="abort"), choice
                if token_ids := self._real_response(request, choice):
                    finish_reason: FinishReason = "stop" if token_ids[-1] in self.chat.stop_ids else "length"
                    return RequestOutput(index, request, token_ids, finish_reason=finish_reason), choice
        raise DraftsmithError(
            f"The server at {self.settings.url} gave no whole response in {attempt + 1} tries (its finish reason was "
            f"{reason!r:.40}). Check its log.{self.after_error}"
        )

    def _complete_within_context(self, request: Request, sampling: SamplingParams) -> dict[str, Any] | None:
        """A server may not state its context. SGLang also keeps some of it for draft tokens."""
        while self._max_tokens(request) > 0:
            try:
                return self._complete(request, sampling, self._dialect)
            except openai.BadRequestError as error:
                if not _CONTEXT_REFUSAL.search(error.message):
                    raise
            request = request._replace(max_new_tokens=self._max_tokens(request) // 2)
        return None

    def _real_response(self, request: Request, choice: dict[str, Any]) -> list[int] | None:
        """Return the tokens up to the first stop token, or None if the server broke the response off."""
        reason = choice.get("finish_reason")
        # We send no stop strings. SGLang names one when the logits were NaN.
        if any(isinstance(choice.get(key), str) for key in ("stop_reason", "matched_stop")) and reason in _STOPPED:
            return None
        text = choice.get("text") or ""
        token_ids = choice.get("token_ids") if self._dialect.receives_ids else None
        if token_ids is None:
            if self._dialect.receives_ids and text:
                raise DraftsmithError(f"{self.settings.url} has stopped returning token IDs. Run the command again.")
            token_ids = self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not all(0 <= token_id < self.chat.vocab_size for token_id in token_ids):
            return None
        if reason in _STOPPED:  # Some servers leave the stop token out.
            token_ids = [*token_ids, self.chat.end_of_turn]
        max_tokens = self._max_tokens(request)
        stops = [length for length, token_id in enumerate(token_ids, 1) if token_id in self.chat.stop_ids]
        shows_its_end = bool(stops) or len(token_ids) >= max_tokens
        is_real = reason in (*_STOPPED, *_CUT_OFF) or (reason is None and shows_its_end)
        return token_ids[: min([*stops, max_tokens])] if is_real else None

    def _max_tokens(self, request: Request) -> int:
        return min(request.max_new_tokens, self.max_model_len - len(request.prompt))

    def _complete(self, request: Request, sampling: SamplingParams, dialect: Dialect) -> dict[str, Any]:
        text = self.chat.tokenizer.decode(request.prompt, clean_up_tokenization_spaces=False)
        body = {
            "prompt": request.prompt if dialect.sends_ids else text,
            "max_tokens": self._max_tokens(request),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": request.seed % 2**31,
            **dialect.extra_body,
        }
        if dialect.extra_body:
            body["top_k"] = sampling.top_k or -1
        elif sampling.top_k:
            raise DraftsmithError(f"{self.settings.url} takes no top_k. Give --prompts, and set corpus.top_k=0.")
        if "return_tokens" not in dialect.extra_body:
            reply = self._post("/completions", body)
            return reply["choices"][0] | {"kv_transfer_params": reply.get("kv_transfer_params")}
        # This is llama.cpp's own route. Its OpenAI route gives only the last ID of a character of several tokens.
        result = self._post(f"{self._root}/completion", body | {"n_predict": body["max_tokens"]})
        return {"token_ids": result["tokens"], "text": result["content"], "finish_reason": result["stop_type"]}

    def _find_dialect(self, probe: Request) -> Dialect:
        """Return the first dialect that gets token IDs back, or else the first that works at all."""
        shared = _NO_PENALTIES | {"stop_token_ids": sorted(self.chat.stop_ids), "add_special_tokens": False}
        shared["skip_special_tokens"] = False
        # The first is vLLM's and SGLang's, and the second llama.cpp's. Other servers may refuse unknown keys.
        extra_bodies = [
            shared | {"return_token_ids": True},
            shared | {"return_tokens": True, "samplers": _LLAMA_CPP_SAMPLERS},
            {},
        ]
        refusals = []
        for sends_ids in (True, False):
            working = []
            for extra_body in extra_bodies:
                dialect = Dialect(sends_ids, extra_body)
                try:
                    if self._complete(probe, SamplingParams(), dialect).get("token_ids") is not None:
                        return dialect._replace(receives_ids=True)
                    working.append(dialect)
                except REFUSALS as error:
                    refusals.append(error)
            if working:
                return working[0]
        raise refusals[-1]

    def _stated_max_model_len(self) -> int | None:
        """vLLM and SGLang state it with the model, and llama.cpp among its properties."""
        with suppress(openai.APIStatusError, LookupError, TypeError):
            listed: Any = self._client.get("/models", cast_to=object)
            if length := {model["id"]: model for model in listed["data"]}[self.model].get("max_model_len"):
                return int(length)
        with suppress(openai.APIStatusError, LookupError, TypeError):
            properties: Any = self._client.get(f"{self._root}/props", cast_to=object, options={"max_retries": 0})
            return int(properties["default_generation_settings"]["n_ctx"])
        return None


@dataclass
class ServerEngine:
    """This `EngineClient` sends its requests to a server, several at a time."""

    connection: ServerConnection
    sampling: SamplingParams

    def generate_one(self, index: int, request: Request) -> RequestOutput:
        return self.connection.generate(index, request, self.sampling)

    def stream(self, requests: Sequence[Request], follow_up: FollowUp = no_follow_up) -> Iterator[RequestOutput]:
        return self.stream_groups([requests], follow_up)

    def stream_groups(self, groups: Iterable[Sequence[Request]], follow_up: FollowUp) -> Iterator[RequestOutput]:
        concurrency = self.connection.settings.concurrency
        results: SimpleQueue[RequestOutput | BaseException] = SimpleQueue()
        # With the threads of `concurrent.futures`, a stalled request would keep the process from exiting.
        with ThreadPool(concurrency) as pool:

            def submit(index: int, request: Request) -> None:
                pool.apply_async(self.generate_one, (index, request), {}, results.put, results.put)

            requests = enumerate(itertools.chain.from_iterable(groups))
            num_open = 0
            while True:
                for index, request in itertools.islice(requests, concurrency - num_open):
                    submit(index, request)
                    num_open += 1
                if not num_open:
                    return
                if isinstance(output := results.get(), BaseException):
                    raise output
                yield output
                if next_request := follow_up(output):
                    submit(output.index, next_request)
                else:
                    num_open -= 1
