"""A client of an OpenAI-compatible server, which keeps the key out of every message."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openai

from draftsmith.config.recipe import ServerSettings
from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

KEY_VARIABLE = "DRAFTSMITH_SERVER_KEY"  # not OPENAI_API_KEY, which a user would not want sent to another server

PROBE = "Do we agree? 3.14159 + 2026 = x;\n\tif (a != b) { return snake_case[0]; }  It's unbelievably ordinary."
REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError, openai.NotFoundError)


class ServerClient:
    # Messages name the settings as the user knows them.
    url_setting: str
    model_setting: str
    after_error = ""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._root = settings.url.removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DraftsmithError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        # The client backs off between its retries, and waits as long as Retry-After asks.
        self._client_options: dict[str, Any] = {"base_url": settings.url, "api_key": self._key or "none"}
        self._client_options |= {"timeout": settings.timeout, "max_retries": settings.retries}
        self._client = openai.OpenAI(**self._client_options)
        self.model = settings.model or self._only_model()

    def check_tokenizer(self, tokenizer: Any) -> None:
        probe_ids = tokenizer.encode(PROBE, add_special_tokens=False)
        body = {"prompt": PROBE, "content": PROBE, "add_special_tokens": False}
        with self._explain_errors():
            try:
                agrees = self._post(f"{self._root}/tokenize", body)["tokens"] == probe_ids
            except REFUSALS:
                logger.warning("The server has no /tokenize route, so only its count of a text's tokens is checked.")
                usage = self._post("/completions", {"prompt": PROBE, "max_tokens": 1})["usage"]
                agrees = usage["prompt_tokens"] - len(probe_ids) in (0, 1)  # It may add BOS.
        if not agrees:
            raise DraftsmithError(
                f"{self.settings.url} serves {self.model}, whose tokenizer is not the target's. "
                "Serve the target there, or name the served model as --target."
            )

    def model_names(self) -> list[str]:
        with self._explain_errors():
            return [model.id for model in self._client.models.list()]

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._client.post(route, body={"model": self.model, **body}, cast_to=object)

    def _only_model(self) -> str:
        names = self.model_names()
        if len(names) != 1:
            raise DraftsmithError(f"{self.settings.url} serves {len(names)} models. Name one in {self.model_setting}.")
        return names[0]

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """The original exception is dropped, because a server may repeat the key in its message."""
        try:
            yield
            return
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            reason = f"refused the request. Put its key in {KEY_VARIABLE}."
        except openai.APIConnectionError as error:
            how = f"in {self.settings.timeout:g} s" if isinstance(error, openai.APITimeoutError) else "at all"
            tries = f", in {self.settings.retries + 1} tries" if self.settings.retries else ""
            reason = f"did not answer {how}{tries}. Check that it is running."
        except openai.APIError as error:
            message = " ".join(error.message.replace(self._key or "\0", "...").split())[:300]
            reason = f"answered: {message}. Check the server's log, {self.url_setting} and {self.model_setting}."
        except (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError):
            reason = f"does not answer as an OpenAI-compatible server does. Check {self.url_setting}."
        raise DraftsmithError(f"The server at {self.settings.url} {reason}{self.after_error}") from None
