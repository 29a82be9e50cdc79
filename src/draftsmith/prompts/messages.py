"""Converts the many spellings of messages and tools into the one that chat templates take."""

import json
import math
from contextlib import suppress
from typing import Any

from draftsmith.prompts.conversation import IMAGE_PART_TYPES, RESOLVED_IMAGE, Message
from draftsmith.prompts.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, parse_json, too_deep, too_long

_TEXT_PART_TYPES = ("text", "input_text", "output_text")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
PAIR_KEYS = {
    "system": ("system",),
    "user": ("user", "human", "prompt", "question", "query", "input"),
    "assistant": ("assistant", "bot", "gpt", "response", "answer", "output"),
}


def to_text(value: Any) -> str:
    if not isinstance(value, str):
        if value is None or is_nan(value):
            return ""
        if isinstance(value, int | float):
            return str(value)
        raise BadRow("A value is not text", f"It is {value!r:.60}. Name a column of text with --column.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long()
    try:
        value.encode()
    except UnicodeEncodeError as error:  # Tokenizers fail on undecodable bytes and on half an emoji.
        excerpt = value[max(0, error.start - 20) : error.start + 20]
        raise BadRow("A character is broken", f"Retype {excerpt!r}, or pass the file's --encoding.") from None
    return value


def is_nan(value: Any) -> bool:
    """Return whether the value is NaN, which is how pandas writes an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def to_messages(turns: list[Any]) -> list[Message]:
    """Convert a list of messages, of [user, assistant] or {user, assistant} pairs, or of bare user turns."""
    messages: list[Message] = []
    for turn in turns:
        if isinstance(turn, str):
            turn = {"user": turn}
        elif isinstance(turn, list) and len(turn) == 2:
            turn = {"user": turn[0], "assistant": turn[1]}
        elif not isinstance(turn, dict):
            raise BadRow("A turn is not a message", f'Write {turn!r:.60} as {{"role": ..., "content": ...}}.')
        turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
        role = _first(turn, ROLE_KEYS)
        if role is not None:
            messages += _convert_message(str(role).strip().lower(), turn)
        elif _first(turn, PAIR_KEYS["user"]) is not None:
            for role, keys in PAIR_KEYS.items():
                if text := to_text(_first(turn, keys)):
                    messages.append({"role": role, "content": text})
        else:
            raise BadRow("A message has no role", f'Add "role" to {turn!r:.60}.')
    return messages


def is_message(value: Any) -> bool:
    """Return whether this is one message, rather than a whole row."""
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint(CONTENT_KEYS)


def to_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return tools in OpenAI's current form. Its older `functions` and Anthropic's `input_schema` are converted."""
    tools = []
    for tool in _objects(value, "tools"):
        if "name" in tool and tool.get("type", "function") == "function":
            fields = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": fields}
        tools.append(_checked(tool))
    return tools or None


def to_template_kwargs(value: Any) -> dict[str, Any] | None:
    objects = _objects(None if is_nan(value) else value, "chat_template_kwargs")
    return _checked(objects[0]) if objects else None


def _convert_message(name: str, turn: dict[str, Any]) -> list[Message]:
    """Return the message, after any tool results that its content holds. `name` is its role as the row spells it."""
    if name not in ROLES:
        raise BadRow("A role is unknown", f"Change {name!r:.40} to system, user, assistant or tool.")
    content = _first(turn, CONTENT_KEYS)
    calls = _objects(turn.get("tool_calls") or turn.get("function_call"), "tool calls")
    reasoning = _first(turn, REASONING_KEYS)
    tool_results: list[Message] = []
    if name in ("function_call", "tool_call"):
        calls = _objects(content, "tool calls")
        content = ""
    if content is None and not calls and not reasoning and ROLES[name] in ("system", "user"):
        raise BadRow("A message has no content", f'Give the {name} message a "content".')
    if ROLES[name] == "tool" and isinstance(content, list | dict) and not _has_parts(content):
        content = to_text(json.dumps(content, ensure_ascii=False))
    elif isinstance(content, list | dict):
        parts = []
        for part in map(_convert_part, content if isinstance(content, list) else [content]):
            if part["type"] in ("thinking", "reasoning"):
                reasoning = to_text(reasoning) + to_text(_first(part, REASONING_KEYS + CONTENT_KEYS))
            elif part["type"] in ("tool_use", "tool_call"):
                calls += _objects(part.get("value", part), "tool calls")
            elif part["type"] == "tool_result":
                tool_results += _convert_message("tool", {**part, "tool_call_id": part.get("tool_use_id")})
            elif part["type"] not in ("redacted_thinking", "cache_point"):
                parts.append(part)
        if tool_results and not parts:
            return tool_results
        only_text = all(part["type"] == "text" for part in parts)
        content = "\n".join(part["text"] for part in parts) if only_text else parts
    else:
        content = to_text(content)
    message = {"role": ROLES[name], "content": content}
    if reasoning:
        message["reasoning_content"] = to_text(reasoning)
    if calls:
        message["tool_calls"] = [_convert_tool_call(call) for call in calls]
    for key in ("name", "tool_call_id"):
        if turn.get(key):
            message[key] = to_text(turn[key])
    return [*tool_results, message]


def _has_parts(content: Any) -> bool:
    """Return whether a tool's result is content parts, as opposed to data of its own."""
    kinds = (*_TEXT_PART_TYPES, *IMAGE_PART_TYPES)
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _convert_part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": to_text(part)}
    part = part if "type" in part else _from_keyed_part(part)
    kind = part.get("type", "text")
    text = _first(part, ("text", "value"))
    if kind in _TEXT_PART_TYPES:
        if text is None:
            raise BadRow("A content part has no text", f'Give {part!r:.60} a "type" and its "text".')
        return {"type": "text", "text": to_text(text)}
    if kind == RESOLVED_IMAGE:  # It would name a file that no one has checked.
        raise BadRow("A content part has a reserved type", f'Change {kind!r} to "image_url".')
    if kind == "image_url" and "value" in part:
        return {"type": kind, kind: {"url": to_text(part["value"])}}
    return _checked(part)


def _from_keyed_part(part: dict[str, Any]) -> dict[str, Any]:
    """Gemini and Bedrock tell the kind of a content part by its key. Return the part as Anthropic would write it."""
    match part:
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            return {"type": "tool_use", "name": call.get("name"), "input": call.get("args")}
        case {"toolUse": dict(call)}:
            return {
                "type": "tool_use",
                "id": call.get("toolUseId"),
                "name": call.get("name"),
                "input": call.get("input"),
            }
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            return {"type": "tool_result", "name": result.get("name"), "content": result.get("response")}
        case {"toolResult": {"content": list(blocks)} as result}:
            texts = [block.get("text") or json.dumps(block.get("json")) for block in blocks]
            return {"type": "tool_result", "tool_use_id": result.get("toolUseId"), "content": "\n".join(texts)}
        case {"thought": True, "text": text} | {"reasoningContent": {"reasoningText": {"text": text}}}:
            return {"type": "thinking", "thinking": text}
        case {"cachePoint": _}:
            return {"type": "cache_point"}
    return part


def _convert_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow("A tool call has no name", f'Add the function\'s "name" to {call!r:.60}.')
    arguments = _first(function, ("arguments", "input")) or {}
    if isinstance(arguments, str):
        # Templates take a mapping. But models do write broken JSON, and a log of that is not a broken row.
        with suppress(BadRow):
            arguments = parse_json(arguments)
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments}
    return _checked({**identity, "type": "function", "function": function})


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Return a list of objects, given one object or a list of them, or either as JSON text."""
    if not value:
        return []
    if isinstance(value, str):
        value = parse_json(value.strip() or "[]") or []
    objects = list(value) if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRow(f"The {what} cannot be read", f"Write {value!r:.60} as a list of JSON objects.")
    return objects


def _checked(value: Any, depth: int = 1) -> Any:
    """Return a structure unchanged, after checking its depth and its text."""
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
