"""The many spellings of messages and tools, turned into the one that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from draftsmith.prompts.conversation import Message
from draftsmith.prompts.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, parse_json, too_deep, too_long

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
    "function_response": "tool",
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
PAIR_KEYS = {
    "system": ("system",),
    "user": ("user", "human", "prompt", "question", "query", "input"),
    "assistant": ("assistant", "bot", "gpt", "response", "answer", "output"),
}


def to_text(value: Any) -> str:
    if isinstance(value, str):
        return _checked_text(value)
    if isinstance(value, int | float) and value == value:  # NaN is how pandas writes an empty cell.
        return str(value)
    if value is None or isinstance(value, float):
        return ""
    raise BadRow("not text", f"found {value!r:.60}; name a column of text with --column")


def _checked_text(value: str) -> str:
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long()
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:  # Undecodable bytes, or half an emoji: tokenizers fail on both.
            near = value[max(0, error.start - 20) : error.start + 20]
            raise BadRow("broken character", f"retype {near!r}, or name the file's --encoding") from None
    return value


def to_messages(turns: list[Any]) -> list[Message]:
    """Reads a list of messages, of [user, assistant] or {user, assistant} pairs, or of bare user turns."""
    messages: list[Message] = []
    for turn in turns:
        if isinstance(turn, str):
            turn = {"user": turn}
        elif isinstance(turn, list) and len(turn) == 2:
            turn = {"user": turn[0], "assistant": turn[1]}
        elif not isinstance(turn, dict):
            raise BadRow("not a message", f'write {turn!r:.60} as {{"role": ..., "content": ...}}')
        turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
        if (role := _first(turn, ROLE_KEYS)) is not None:
            messages += _message(str(role).strip().lower(), turn)
        elif _first(turn, PAIR_KEYS["user"]) is not None:
            for role, keys in PAIR_KEYS.items():
                if text := to_text(_first(turn, keys)):
                    messages.append({"role": role, "content": text})
        else:
            raise BadRow("message without a role", f'add "role" to {turn!r:.60}')
    return messages


def is_turn(value: Any) -> bool:
    """Whether this is one message, rather than a whole row."""
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint(CONTENT_KEYS)


def to_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tools in OpenAI's current form, also from its older `functions` and from Anthropic's `input_schema`."""
    tools = []
    for tool in _objects(value, "tools"):
        if "name" in tool and tool.get("type", "function") == "function":
            fields = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": fields}
        tools.append(_checked(tool))
    return tools or None


def _message(name: str, turn: dict[str, Any]) -> list[Message]:
    if name not in ROLES:
        raise BadRow("unknown role", f"change {name!r:.40} to system, user, assistant or tool")
    content = _first(turn, CONTENT_KEYS)
    calls = _objects(turn.get("tool_calls") or turn.get("function_call"), "tool calls")
    reasoning = _first(turn, REASONING_KEYS)
    results: list[Message] = []
    if name in ("function_call", "tool_call"):
        content, calls = "", _objects(content, "tool calls")
    if content is None and not calls and not reasoning and ROLES[name] in ("system", "user"):
        raise BadRow("message without content", f'give the {name} message a "content"')
    if ROLES[name] == "tool" and isinstance(content, list | dict) and not _has_parts(content):
        content = to_text(json.dumps(content, ensure_ascii=False))
    elif isinstance(content, list | dict):
        parts = []
        for part in map(_part, content if isinstance(content, list) else [content]):
            if part["type"] in ("thinking", "reasoning"):
                reasoning = to_text(reasoning) + to_text(_first(part, REASONING_KEYS + CONTENT_KEYS))
            elif part["type"] in ("tool_use", "tool_call"):
                calls += _objects(part.get("value", part), "tool calls")
            elif part["type"] == "tool_result":
                results += _message("tool", {**part, "tool_call_id": part.get("tool_use_id")})
            else:
                parts.append(part)
        if results and not parts:
            return results
        only_text = all(part["type"] == "text" for part in parts)
        content = "\n".join(part["text"] for part in parts) if only_text else parts
    else:
        content = to_text(content)
    message = {"role": ROLES[name], "content": content}
    if reasoning:
        message["reasoning_content"] = to_text(reasoning)
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    for key in ("name", "tool_call_id"):
        if turn.get(key):
            message[key] = to_text(turn[key])
    return [*results, message]


def _has_parts(content: Any) -> bool:
    """Whether a tool's result is content parts, as opposed to data of its own."""
    kinds = ("text", "input_text", "output_text", "image", "image_url")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": to_text(part)}
    kind = part.get("type", "text")
    text = _first(part, ("text", "value"))
    if kind in ("text", "input_text", "output_text"):
        if text is None:
            raise BadRow("content part without text", f'give {part!r:.60} a "type" and its "text"')
        return {"type": "text", "text": to_text(text)}
    if kind == "image_url" and "value" in part:
        return {"type": kind, kind: {"url": to_text(part["value"])}}
    return _checked(part)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow("tool call without a name", f'add the function\'s "name" to {call!r:.60}')
    arguments = _first(function, ("arguments", "input")) or {}
    if isinstance(arguments, str):
        # Templates take a mapping. But models do write broken JSON, and a log of that is not a broken row.
        with suppress(BadRow):
            arguments = parse_json(arguments)
    identity = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": arguments}
    return _checked({**identity, "type": "function", "function": function})


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """A list of objects, from one or several, or from either as JSON text."""
    if not value:
        return []
    if isinstance(value, str):
        value = parse_json(value.strip() or "[]") or []
    objects = list(value) if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRow(f"unreadable {what}", f"write {value!r:.60} as a list of JSON objects")
    return objects


def _checked(value: Any, depth: int = 1) -> Any:
    """A structure that is passed on as it is, once its depth and text are known to be sound."""
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, dict):
        return {to_text(key): _checked(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_checked(item, depth + 1) for item in value]
    return to_text(value) if isinstance(value, str) else value


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None
