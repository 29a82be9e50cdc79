"""One row, in any of the shapes that data sets use, to one conversation."""

import re
from typing import Any

from draftsmith.prompts.columns import CONVERSATIONS, ENVELOPES, Columns, choose_columns, plain_name
from draftsmith.prompts.conversation import Conversation, Message
from draftsmith.prompts.messages import is_turn, to_messages, to_text, to_tools
from draftsmith.prompts.rows import BadRow, parse_json

# How a list of messages starts when a table's cell holds it as text.
MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"')


def to_conversation(row: Any, column: str | None, origin: str) -> tuple[Conversation, str, Columns]:
    """The conversation, and for the summary the name of its shape and the columns that it came from."""
    row, columns = _unwrap(row, column)
    extras = {part: row[key] for part, key in columns.companions.items()}
    prompt = row[columns.prompt]
    if isinstance(prompt, str) and _is_json_list(prompt, columns.prompt):
        prompt = parse_json(prompt)
    if isinstance(prompt, list):
        messages = to_messages(prompt)
        shape = "user turns" if prompt and isinstance(prompt[0], str) else "messages"
    else:
        text, context = to_text(prompt), _context(extras.get("context"))
        messages = [{"role": "user", "content": f"{text}\n\n{context}" if text.strip() and context else text}]
        shape = "text"
    if not any(message["role"] == "user" and _has_content(message) for message in messages):
        raise BadRow("no prompt", f"{columns.prompt!r} holds no text from the user; fill it in")
    if not extras:
        return Conversation(messages, origin=origin), shape, columns
    if history := extras.get("history"):
        history = parse_json(history) if isinstance(history, str) else history
        messages = to_messages(history if isinstance(history, list) else [history]) + messages
    if extras.get("system") and messages[0]["role"] != "system":
        system = to_messages([{"role": "system", "content": extras["system"]}])
        messages = list(filter(_has_content, system)) + messages
    if messages[-1]["role"] != "assistant":
        messages += _answer(extras.get("answer"))
    category = extras.get("category")
    category = ", ".join(map(to_text, category)) if isinstance(category, list) else _scalar(category)
    return (
        Conversation(messages, category.strip() or None, to_tools(extras.get("tools")), origin),
        shape,
        columns,
    )


def _unwrap(row: Any, column: str | None) -> tuple[dict[str, Any], Columns]:
    """Descends to the object that holds the prompt: along a dotted column, or into a request's body."""
    if isinstance(row, str) or (isinstance(row, list) and row and is_turn(row[0])):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise BadRow("not a prompt", f'write {row!r:.60} as {{"prompt": "..."}}')
    rest = None
    if column is not None and column not in row and "." in column:
        column, rest = column.split(".", 1)
    columns = choose_columns(tuple(row), column)
    inner = row[columns.prompt]
    is_envelope = rest is not None or (isinstance(inner, dict | str) and columns.prompt.lower() in ENVELOPES)
    if is_envelope and isinstance(inner, str) and inner.startswith('{"'):
        inner = parse_json(inner)
    if isinstance(inner, dict) and (is_envelope or column is not None):
        return _unwrap({key: row[key] for key in columns.companions.values()} | inner, rest)
    return row, columns


def _is_json_list(text: str, key: str) -> bool:
    if not text.lstrip().startswith("["):
        return False
    return plain_name(key) in (*CONVERSATIONS, "history") or MESSAGES_AS_TEXT.match(text) is not None


def _context(value: Any) -> str:
    text = "\n\n".join(map(to_text, value)) if isinstance(value, list) else to_text(value)
    return text if text.strip() else ""


def _answer(value: Any) -> list[Message]:
    match value:
        case {"body": dict(body)}:
            return _answer(body)
        case {"choices": [{"message": message}, *_]} | [*_, message] if is_turn(message):
            return to_messages([message])
        case {"choices": [{"text": text}, *_]} | [text]:
            value = text
        case dict() if is_turn(value):
            return to_messages([value])
    text = _scalar(value)
    return [{"role": "assistant", "content": text}] if text else []


def _scalar(value: Any) -> str:
    """A label or an answer is optional, so one with a structure of its own does not spoil the prompt."""
    return "" if isinstance(value, dict | list) else to_text(value)


def _has_content(message: Message) -> bool:
    return not isinstance(message["content"], str) or bool(message["content"].strip())
