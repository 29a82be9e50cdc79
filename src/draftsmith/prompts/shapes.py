"""Converts one row, in any of the shapes that datasets use, into a conversation."""

import ast
import json
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftsmith.errors import DraftsmithError
from draftsmith.prompts.columns import ENVELOPES, RANKS, Columns, choose_columns, conversation_keys, normalize_name
from draftsmith.prompts.conversation import Conversation, Message
from draftsmith.prompts.images import ImageResolver
from draftsmith.prompts.messages import is_message, is_nan, to_messages, to_text, to_tools
from draftsmith.prompts.rows import BadRow, parse_json

# This is how a list of messages starts when a table's cell holds it as text.
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser takes hundreds of bytes for each character.


def prompt_as_conversation(prompt: Any, origin: str, with_images: bool = False) -> Conversation:
    """Convert a prompt that a program passes. Unlike in a file, a string is always text, whatever it looks like."""
    if not isinstance(prompt, str | list | tuple):
        raise DraftsmithError(f"{origin} is {prompt!r:.60}, but it should be a string or a list of messages.")
    try:
        messages = to_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt))
        conversation = Conversation(messages, origin=origin)
        if with_images:
            conversation = ImageResolver(Path())(conversation)
    except BadRow as error:
        raise DraftsmithError(f"{origin}: {error}") from None
    if not any(message["role"] == "user" for message in messages):
        raise DraftsmithError(f"{origin} has no message from the user. Add one.")
    if messages[-1]["role"] == "assistant":
        raise DraftsmithError(f"{origin} ends with an answer. Remove it, or add the user's next message.")
    return conversation


def parse_row(row: Any, column: str | None, origin: str) -> tuple[Conversation, str, Columns]:
    """Return the conversation and, for the summary, the name of the row's shape and the columns that were read."""
    row, columns = _unwrap(row, column)
    companions = {part: row[key] for part, key in columns.companions.items() if not is_nan(row[key])}
    if isinstance(companions.get("context"), dict):  # In a log, such a context holds the details of the request.
        del companions["context"]
        columns = columns.without("context")
    prompt = _prompt(row[columns.prompt], columns)
    if isinstance(prompt, list):
        messages = to_messages(prompt)
        has_prompt = any(message["role"] == "user" and _has_content(message) for message in messages)
        shape = "user turns" if prompt and isinstance(prompt[0], str) else "messages"
    else:
        text = to_text(prompt)
        if "context" in companions and prompt is not None and (context := _context(companions["context"])):
            text = f"{text}\n\n{context}" if text else context
        messages = [{"role": "user", "content": text}]
        has_prompt = bool(text.strip())
        shape = "text"
    if not has_prompt:
        raise BadRow("The row has no prompt", f"{columns.prompt!r} holds no text from the user. Fill it in.")
    if history := companions.get("history"):
        history = _parse_list(history) if isinstance(history, str) else history
        messages = to_messages(history if isinstance(history, list) else [history]) + messages
    if companions.get("system") and messages[0]["role"] != "system":
        system = to_messages([{"role": "system", "content": companions["system"]}])
        messages = list(filter(_has_content, system)) + messages
    if "answer" in companions and messages[-1]["role"] != "assistant":
        messages += _answer(companions["answer"])
    category = _category(companions["category"]) if "category" in companions else None
    tools = to_tools(companions["tools"]) if "tools" in companions else None
    return Conversation(messages, category, tools, origin), shape, columns


def _unwrap(row: Any, column: str | None) -> tuple[dict[str, Any], Columns]:
    """Return the object that holds the prompt and its columns, following a dotted column or a request's body."""
    if isinstance(row, str) or (isinstance(row, list) and row and is_message(row[0])):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise BadRow("The row is not a prompt", f'Write {row!r:.60} as {{"prompt": "..."}}.')
    rest = None
    if column is not None and column not in row and "." in column:
        column, rest = column.split(".", 1)
    keys = tuple(row)
    for key in conversation_keys(keys):
        if column is not None or _is_list(row[key]):
            continue
        keys = tuple(other for other in keys if other != key)  # "turns" may be a count, and "conversation" an id.
        if not any(normalize_name(other) in RANKS for other in keys):
            hint = f"Make {key!r} one, or name the column of text with --column."
            raise BadRow("The conversation is not a list of messages", hint)
    columns = choose_columns(keys, column)
    inner = row[columns.prompt]
    is_envelope = rest is not None or columns.prompt.lower() in ENVELOPES
    if is_envelope and isinstance(inner, str) and inner.startswith('{"'):
        inner = parse_json(inner)
    if isinstance(inner, dict) and (is_envelope or column is not None):
        return _unwrap({key: row[key] for key in columns.companions.values()} | inner, rest)
    return row, columns


def _prompt(value: Any, columns: Columns) -> Any:
    """Parse a list that a cell holds as text. A prompt that only starts like a list stays text."""
    if columns.is_conversation and isinstance(value, str) and _is_list(value):
        return _parse_list(value)
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        with suppress(BadRow):
            return _parse_list(value)
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _parse_list(text: str) -> Any:
    """Parse a list in JSON, or in Python's spelling, which is what pandas writes."""
    try:
        return parse_json(text)
    except BadRow:
        # Python would join the items of a NumPy array, which have no commas between them, into one.
        if len(text) <= MAX_LITERAL_CHARACTERS and not re.search(r"""['"]\s+['"]""", text):
            with suppress(SyntaxError, ValueError, TypeError, MemoryError), warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(text.strip())))
        raise


def _context(value: Any) -> str:
    text = "\n\n".join(map(to_text, value)) if isinstance(value, list) else to_text(value)
    return text if text.strip() else ""


def _answer(value: Any) -> list[Message]:
    """Return the assistant's message, given as text, as a message or as a logged API response."""
    match value:
        case str(text) if text:
            return [{"role": "assistant", "content": to_text(text)}]
        case {"body": dict(body)}:
            return _answer(body)
        case {"choices": [{"message": message}, *_]} | [*_, message] if is_message(message):
            return to_messages([message])
        case {"choices": [{"text": text}, *_]} | [text]:
            value = text
        case dict() if is_message(value):
            return to_messages([value])
    text = _scalar(value)
    return [{"role": "assistant", "content": text}] if text else []


def _category(value: Any) -> str | None:
    labels = value if isinstance(value, list) else [value]
    return ", ".join(map(_scalar, labels)).strip() or None


def _scalar(value: Any) -> str:
    """Return a label or an answer as text. Both are optional, so a structured one is dropped instead of refused."""
    return "" if isinstance(value, dict | list) else to_text(value)


def _has_content(message: Message) -> bool:
    return not isinstance(message["content"], str) or bool(message["content"].strip())
