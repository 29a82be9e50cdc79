"""A serving engine in the place of our own: vLLM, SGLang, llama.cpp, or any other with OpenAI's completions route."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any

import openai

from draftsmith.config.recipe import SamplingParams, ServerSettings
from draftsmith.engine.engine import Request, RequestOutput
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer

logger = logging.getLogger(__name__)

KEY_VARIABLE = "DRAFTSMITH_SERVER_KEY"  # not OPENAI_API_KEY, which a user would not want sent to another server

_PROBE = "Do we agree? 3.14159 + 2026 = x;\n\tif (a != b) { return snake_case[0]; }  It's unbelievably ordinary."
# Servers take defaults from the model's generation config, which the target's distribution does not include.
_NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError, openai.NotFoundError)


class Connection:
    """Making one checks that the server has the target's tokenizer, and finds out whether it speaks token ids."""

    def __init__(self, settings: ServerSettings, chat: ChatTokenizer) -> None:
        self.settings, self.chat, self._root = settings, chat, settings.url.removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DraftsmithError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        # The client backs off between its retries, and waits as long as Retry-After asks.
        self._client = openai.OpenAI(
            base_url=settings.url, api_key=self._key or "none", timeout=settings.timeout, max_retries=settings.retries
        )
        probe = chat.tokenizer.encode(_PROBE, add_special_tokens=False)
        self._sends_ids = True
        self._extras: dict[str, Any] = {}
        with self._explained():
            self.model = settings.model or self._only_model()
            self._check_tokenizer(probe)
            self._receives_ids = self._negotiate(Request(probe, 1))
        if not (self._sends_ids and self._receives_ids):
            logger.warning("The server does not take and give token ids, so text is re-tokenised.")
        if not self._extras:
            logger.warning("The server takes only OpenAI's own keys, so any penalties of its own still apply.")

    def describe(self) -> dict[str, str]:
        """For the manifest. The address is left out: it may be private, and change when a job is requeued."""
        forms = {True: "token ids", False: "re-tokenised text"}
        return {"model": self.model, "prompts": forms[self._sends_ids], "replies": forms[self._receives_ids]}

    def reply(self, index: int, request: Request, sampling: SamplingParams) -> RequestOutput:
        with self._explained():
            choice = self._complete(request, sampling)
        stop_ids, limit = self.chat.stop_ids, min(request.max_new_tokens, self.chat.context - len(request.prompt))
        tokens = choice.get("token_ids") if self._receives_ids else None
        if tokens is None and self._receives_ids and choice.get("text"):
            raise DraftsmithError(f"{self.settings.url} has stopped giving token ids. Run the same command again.")
        if tokens is None:
            tokens = self.chat.tokenizer.encode(choice.get("text") or "", add_special_tokens=False, verbose=False)
        if not tokens or choice.get("finish_reason") == "stop":  # some leave the stop token out
            tokens = [*tokens, self.chat.end_of_turn]
        ends = (place for place, token in enumerate(tokens, 1) if token in stop_ids)
        tokens = tokens[: min(limit, next(ends, limit))]
        return RequestOutput(index, request, tokens, finish="stop" if tokens[-1] in stop_ids else "length")

    def _complete(self, request: Request, sampling: SamplingParams) -> dict[str, Any]:
        text = self.chat.tokenizer.decode(request.prompt, clean_up_tokenization_spaces=False)
        body = {
            "prompt": request.prompt if self._sends_ids else text,
            "max_tokens": min(request.max_new_tokens, self.chat.context - len(request.prompt)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": request.seed % 2**31,
            **self._extras,
        }
        if self._extras:
            body["top_k"] = sampling.top_k or -1
        elif sampling.top_k:
            raise DraftsmithError(f"{self.settings.url} takes no top_k. Give --prompts, and set corpus.top_k=0.")
        if "return_tokens" not in self._extras:
            return self._post("/completions", body)["choices"][0]
        # llama.cpp's own route. Its other one gives only the last id of a character that spans several tokens.
        found = self._post(f"{self._root}/completion", body | {"n_predict": body["max_tokens"]})
        reason = "length" if found["stop_type"] == "limit" else "stop"
        return {"token_ids": found["tokens"], "text": found["content"], "finish_reason": reason}

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._client.post(route, body={"model": self.model, **body}, cast_to=object)

    def _negotiate(self, request: Request) -> bool:
        """Settles on the first way of asking that gives ids back, or else on the first that works at all."""
        engines = _NEUTRAL | {"stop_token_ids": sorted(self.chat.stop_ids), "add_special_tokens": False}
        # vLLM's and SGLang's way of asking for ids, then llama.cpp's. Other servers may refuse unknown keys.
        extras = [engines | {"return_token_ids": True}, engines | {"return_tokens": True}, {}]
        working, refusal = [], None
        for self._sends_ids in (True, False):
            for self._extras in extras:
                try:
                    if self._complete(request, SamplingParams()).get("token_ids") is not None:
                        return True
                    working.append((self._sends_ids, self._extras))
                except _REFUSALS as error:
                    refusal = error
            if working:
                self._sends_ids, self._extras = working[0]
                return False
        assert refusal
        raise refusal

    def _only_model(self) -> str:
        if len(names := [model.id for model in self._client.models.list()]) != 1:
            raise DraftsmithError(f"{self.settings.url} serves {len(names)} models. Name one in corpus.server.model.")
        return names[0]

    def _check_tokenizer(self, ours: list[int]) -> None:
        body = {"prompt": _PROBE, "content": _PROBE, "add_special_tokens": False}
        try:
            agrees = self._post(f"{self._root}/tokenize", body)["tokens"] == ours
        except _REFUSALS:
            logger.warning("The server has no /tokenize route, so only its count of a text's tokens is checked.")
            usage = self._post("/completions", {"prompt": _PROBE, "max_tokens": 1})["usage"]
            agrees = usage["prompt_tokens"] - len(ours) in (0, 1)  # it may add BOS
        if not agrees:
            raise DraftsmithError(
                f"{self.settings.url} serves {self.model}, which tokenizes otherwise than the target. "
                "Serve the target there, or name the served model as --target."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The cause is dropped, since a server may repeat the key in its message."""
        try:
            yield
            return
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            reason = f"refused the request. Put its key in {KEY_VARIABLE}."
        except openai.APIStatusError as error:
            said = " ".join(error.message.replace(self._key or "\0", "...").split())[:300]
            reason = f"answered: {said}. Check the server's log, and corpus.server.url and model."
        except openai.APIConnectionError as error:
            how = f"in {self.settings.timeout:g} s" if isinstance(error, openai.APITimeoutError) else "at all"
            reason = f"did not answer {how}, in {self.settings.retries + 1} tries. Check that it is running."
        except (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError):
            reason = "does not answer as an OpenAI-compatible server does. Check corpus.server.url."
        raise DraftsmithError(
            f"The server at {self.settings.url} {reason} Finished shards are kept: run the same command again."
        ) from None


class ServerEngine:
    """Has the part of `Engine` that a corpus needs."""

    def __init__(self, connection: Connection, sampling: SamplingParams) -> None:
        self.connection, self.sampling = connection, sampling

    def stream(self, requests: Sequence[Request]) -> Iterator[RequestOutput]:
        # This pool's threads do not hold up the exit, as a stalled request in those of `concurrent.futures` would.
        with ThreadPool(self.connection.settings.concurrency) as pool:
            yield from pool.imap_unordered(
                lambda each: self.connection.reply(*each, self.sampling), enumerate(requests)
            )
