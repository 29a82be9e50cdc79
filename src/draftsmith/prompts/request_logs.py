"""Finds the generation requests in the rows of a server's or a gateway's log, and leaves other rows as they are."""

import json
import re
import sqlite3
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from draftsmith.prompts.apis import reply_of, to_chat_request, to_completion_prompts
from draftsmith.prompts.columns import COMPANIONS, ENVELOPES, RANKS, normalize_name
from draftsmith.prompts.conversation import RawForm
from draftsmith.prompts.rows import BadRow, NotAGeneration, parse_json

# Names are compared in lower case and without separators, so these also cover camel case.
_BODY_KEYS = ("body", "request", "requestbody", "req", "reqpayload", "payload", "proxyserverrequest", "inputbodyjson")
_RESPONSE_KEYS = ("response", "responsebody", "resppayload", "outputbodyjson", "output")
_ROUTE_KEYS = ("url", "path", "endpoint", "route", "uri", "requesturi", "requestpath", "requesturl", "targeturl")
_STATUS_KEYS = ("status", "statuscode", "httpstatus", "responsestatus", "responsecode")
_LOG_KEYS = {*_BODY_KEYS, *_ROUTE_KEYS, "model", "calltype", "event"}
_HTTP_METHODS = ("POST", "GET", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")

_CHAT_ROUTES = re.compile(r"/(chat(/completions(/batch)?)?|responses|messages|api/generate)$|generatecontent$")
_COMPLETION_ROUTES = re.compile(r"/(completions?|(vertex_)?generate(_stream)?)$")
_OTHER_ROUTES = re.compile(
    r"/(embed(dings?)?|encode|pooling|classify|rerank|score|generative_scoring|moderations|decisions|(de)?tokenize|"
    r"count_tokens|input_tokens|(de)?render|cancel|health\w*|ping|metrics|version|models|audio/\w+|images/\w+)$"
    r"|:(\w*embedcontents?|counttokens)$"
)
_GENERATING_CALLS = re.compile("completion|responses|messages|generate_content|pass_through")  # LiteLLM's `call_type`

_SAMPLING_KEYS = {
    "temperature": ("temperature",),
    "top_p": ("topp", "p"),
    "max_tokens": ("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "numpredict", "npredict"),
}
# Some APIs and gateways keep a request's settings in an object of their own.
_SETTINGS_KEYS = (
    *("modelparameters", "extrabody", "samplingparams", "parameters", "options"),
    *("generationconfig", "inferenceconfig"),
)
_SGLANG_CUT_TEXT = re.compile(r"(?s).{1024}\.\.\..{1024}")


class LoggedRequest(NamedTuple):
    row: dict[str, Any]  # in a shape that `parse_row` reads
    raw: RawForm | None  # set for a completion, whose prompt no chat template is applied to
    template_kwargs: dict[str, Any]
    sampling: dict[str, float]


class RequestLog:
    """One object reads one source, since a row's meaning may depend on the rows before it."""

    def __init__(self) -> None:
        self._has_openai_events = False

    def requests_in(self, row: Any, column: str | None) -> list[LoggedRequest] | None:
        """Return None for a row that is no logged request. Raise NotAGeneration for one that asks for no text."""
        if not (isinstance(row, dict) and _may_be_logged(tuple(row))):
            return None
        if str(row.get("event")).startswith("request.") and isinstance(row.get("obj"), dict):
            layers = [self._sglang_request(row), row["obj"]]
        else:
            layers = _layers(row)
        body = layers[-1]
        fields = {name: value for layer in reversed(layers) for name, value in _by_plain_name(layer).items()}
        route = _route(fields, is_wrapped=len(layers) > 1)
        if not (route or "calltype" in fields or _is_request_body(body, is_wrapped=len(layers) > 1)):
            return None
        response = _response(fields)
        _check_is_generation(fields, route, body, response)

        settings = _by_plain_name(body)
        for key in _SETTINGS_KEYS:
            if isinstance(nested := settings.get(key), dict):
                settings = _by_plain_name(nested) | settings
        raw_prompts = to_completion_prompts(body) if _is_completion(fields, route, body) else []
        sampling = _sampling(settings)
        if column is not None:
            return [LoggedRequest(row, "text" if raw_prompts and route else None, _template_kwargs(settings), sampling)]
        if raw_prompts:
            reply = reply_of(response) if len(raw_prompts) == 1 else None
            return [_completion(prompt, reply, fields.get("category"), sampling) for prompt in raw_prompts]
        rows = self._chat_rows(_companions(layers) | body, settings, response)
        return [LoggedRequest(chat, None, _template_kwargs(settings), sampling) for chat in rows]

    def _sglang_request(self, row: dict[str, Any]) -> dict[str, Any]:
        """SGLang logs a request as it arrives, again as token IDs, and a third time when it ends."""
        if row["event"] == "request.received.openai":
            self._has_openai_events = True
        elif row["event"] != "request.received" or self._has_openai_events:
            raise NotAGeneration("SGLang's further events for a request")
        elif not (row["obj"].get("text") or row["obj"].get("input_ids")):
            raise BadRow("SGLang has left the prompt out", "Start it with --log-requests-level 3.")
        if _has_cut_text(row["obj"]):
            raise BadRow("SGLang has cut a long text short", "Start it with --log-requests-level 3.")
        return {"path": "/generate"} if row["event"] == "request.received" else {}

    def _chat_rows(self, body: dict[str, Any], settings: dict[str, Any], response: Any) -> list[dict[str, Any]]:
        if "tools" in settings:
            body["tools"] = settings["tools"]
        row = to_chat_request(body)
        if earlier_id := body.get("previous_response_id"):
            found = self._stored.execute("SELECT messages FROM responses WHERE id = ?", [str(earlier_id)]).fetchone()
            if not found:
                raise NotAGeneration("requests that continue a response which is not in the log")
            row["messages"] = json.loads(found[0]) + row.get("messages", [])
        if reply := reply_of(response):
            row["response"] = reply
            if isinstance(response, dict) and "output" in response and "messages" in row:
                entry = [str(response.get("id")), json.dumps([*row["messages"], reply])]
                self._stored.execute("INSERT OR REPLACE INTO responses VALUES (?, ?)", entry)
        if row.get("instructions") and isinstance(row.get("messages"), list):  # A developer message may follow it.
            row["messages"] = [{"role": "system", "content": row.pop("instructions")}, *row["messages"]]
        match row.get("messages"):
            case [[{"role": _}, *_], *_] as batch:
                return [row | {"messages": messages, "response": None} for messages in batch]
        return [row]

    @cached_property
    def _stored(self) -> sqlite3.Connection:
        """The Responses API keeps the history on the server. A database without a name is a temporary file."""
        database = sqlite3.connect("")
        database.execute("CREATE TABLE responses (id TEXT PRIMARY KEY, messages TEXT)")
        return database


@lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


@lru_cache(maxsize=256)
def _may_be_logged(keys: tuple[str, ...]) -> bool:
    return not _LOG_KEYS.isdisjoint(map(_plain_name, keys)) or {"modelId", "input"} <= set(keys)


def _by_plain_name(layer: dict[str, Any]) -> dict[str, Any]:
    return {_plain_name(key): value for key, value in layer.items() if value is not None}


def _as_object(value: Any) -> Any:
    """Many logs hold a body as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(BadRow):
            return parse_json(value)
    return value


def _layers(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the row and each object inside it, down to the request's body."""
    fields = _by_plain_name(row)
    inner = [_as_object(fields[key]) for key in _BODY_KEYS if key in fields]
    if isinstance(traced := fields.get("input"), dict) and {"messages", "inputBodyJson"} & traced.keys():
        inner.append(traced)
    inner = [value for value in inner if isinstance(value, dict)]
    has_own_prompt = any(RANKS.get(normalize_name(key), len(RANKS)) < RANKS["body"] for key in row if row[key])
    return [row] if has_own_prompt or not inner else [row, *_layers(inner[0])]


def _companions(layers: list[dict[str, Any]]) -> dict[str, Any]:
    names = {name for part, spellings in COMPANIONS.items() if part != "context" for name in spellings}
    return {key: value for layer in layers for key, value in layer.items() if normalize_name(key) in names}


def _route(fields: dict[str, Any], is_wrapped: bool) -> str | None:
    """A dataset may have a column `url` or `path` too, so an unknown address counts only in what looks like a log."""
    for key in (*_ROUTE_KEYS, "request"):
        match = re.match(r"([A-Z]+ )?(https?://[^/\s]+)?(/[^?#\s]*)", str(fields.get(key)))
        if not match:
            continue
        path = match[3].lower().rstrip("/") or "/"
        is_known = any(routes.search(path) for routes in (_CHAT_ROUTES, _COMPLETION_ROUTES, _OTHER_ROUTES))
        is_api = is_known and ("model" in fields or not match[2] or "/v1/" in path)
        if is_api or is_wrapped or match[1] or fields.get("method") in _HTTP_METHODS:
            return path
    return None


def _is_request_body(body: dict[str, Any], is_wrapped: bool) -> bool:
    """Datasets also name the model that wrote a row, beside a prompt that is meant for a chat."""
    if is_wrapped:
        return True
    return "model" in body and (
        isinstance(body.get("messages"), list)
        or isinstance(body.get("input"), list)
        or isinstance(body.get("max_tokens"), int)
        or not {"previous_response_id", "encoding_format"}.isdisjoint(body)
    )


def _response(fields: dict[str, Any]) -> Any:
    response = next((_as_object(fields[key]) for key in _RESPONSE_KEYS if key in fields), None)
    if isinstance(response, dict):
        inner = _as_object(response.get("body") or response.get("outputBodyJson"))
        return response | inner if isinstance(inner, dict) else response
    return response


def _check_is_generation(fields: dict[str, Any], route: str | None, body: dict[str, Any], response: Any) -> None:
    is_other_call = "calltype" in fields and not _GENERATING_CALLS.search(str(fields["calltype"]))
    is_other_method = fields.get("method") in _HTTP_METHODS[1:]
    if is_other_call or is_other_method or (_OTHER_ROUTES.search(route) if route else _is_pooling(body)):
        raise NotAGeneration("requests to other routes")
    outcomes = [fields, _by_plain_name(response)] if isinstance(response, dict) else [fields]
    for outcome in outcomes:
        statuses = [str(outcome.get(key)).lower() for key in _STATUS_KEYS]
        if outcome.get("error") or any(re.match(r"[45]\d\d\b|fail|error", status) for status in statuses):
            raise NotAGeneration("requests that failed")
    has_prompt = any(normalize_name(key) in RANKS and normalize_name(key) not in ENVELOPES for key in body)
    if route and not (has_prompt or _CHAT_ROUTES.search(route) or _COMPLETION_ROUTES.search(route)):
        raise NotAGeneration("requests to other routes")


def _is_pooling(body: dict[str, Any]) -> bool:
    """Tell a request for embeddings or scores by its body, where the log has no route."""
    if not {"encoding_format", "dimensions", "text_1"}.isdisjoint(body) or {"query", "documents"} <= body.keys():
        return True
    match body.get("input"):
        case [str() | int() | list(), *_]:
            return "model" in body
        case str():
            return "embed" in str(body.get("model")).lower()
    return False


def _is_completion(fields: dict[str, Any], route: str | None, body: dict[str, Any]) -> bool:
    if "messages" in body and "text_completion" not in str(fields.get("calltype")):
        return False
    if route and _CHAT_ROUTES.search(route):
        return body.get("raw") is True  # Ollama's /api/generate applies the template unless it is told not to.
    if (route and _COMPLETION_ROUTES.search(route)) or "text_completion" in str(fields.get("calltype")):
        return True
    return "model" in body and "prompt" in body and "options" not in body


def _completion(prompt: str | list[int], reply: Any, category: Any, sampling: dict[str, float]) -> LoggedRequest:
    text = prompt if isinstance(prompt, str) else json.dumps(prompt)
    row = {"messages": [{"role": "user", "content": text}], "response": reply, "category": category}
    return LoggedRequest(row, "text" if isinstance(prompt, str) else "token_ids", {}, sampling)


def _template_kwargs(settings: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, a reasoning effort goes to the chat template, and turns thinking on or off."""
    kwargs = {}
    reasoning = settings.get("reasoning")
    if effort := settings.get("reasoningeffort") or (isinstance(reasoning, dict) and reasoning.get("effort")):
        kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    stated = _as_object(settings.get("chattemplatekwargs"))
    return kwargs | stated if isinstance(stated, dict) else kwargs


def _sampling(settings: dict[str, Any]) -> dict[str, float]:
    stated = ((name, settings.get(key)) for name, keys in _SAMPLING_KEYS.items() for key in keys)
    return {name: value for name, value in stated if isinstance(value, int | float)}


def _has_cut_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_cut_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_SGLANG_CUT_TEXT.fullmatch(value))
