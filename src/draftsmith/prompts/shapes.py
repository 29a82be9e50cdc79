"""One row, in any of the shapes that data sets use, to one conversation."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from draftsmith.errors import DraftsmithError
from draftsmith.prompts.columns import ENVELOPES, RANKS, Columns, choose_columns, conversation_keys, plain_name
from draftsmith.prompts.conversation import Conversation, Message
from draftsmith.prompts.messages import is_turn, to_messages, to_text, to_tools
from draftsmith.prompts.rows import BadRow, parse_json

# How a list of messages starts when a table's cell holds it as text.
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser takes hundreds of bytes for each.


def prompt_as_conversation(prompt: Any, origin: str) -> Conversation:
    """For a prompt that a program passes. Unlike in a file, a string is always text, whatever it looks like."""
    if not isinstance(prompt, str | list | tuple):
        raise DraftsmithError(f"{origin} is {prompt!r:.60}, but it should be a string or a list of messages.")
    try:
        messages = to_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt))
    except BadRow as error:
        raise DraftsmithError(f"{origin}: {error}.") from None
    if not any(message["role"] == "user" for message in messages):
        raise DraftsmithError(f"{origin} has no message from the user. Add one.")
    if messages[-1]["role"] == "assistant":
        raise DraftsmithError(f"{origin} ends with an answer. Remove it, or add the user's next message.")
    return Conversation(messages, origin=origin)


def to_conversation(row: Any, column: str | None, origin: str) -> tuple[Conversation, str, Columns]:
    """The conversation, and for the summary the name of its shape and the columns that it came from."""
    row, columns = _unwrap(row, column)
    # NaN, which differs from itself, is how pandas writes an empty cell.
    extras = {part: row[key] for part, key in columns.companions.items() if row[key] == row[key]}
    if isinstance(extras.get("context"), dict):  # In a log, that is details of the request.
        del extras["context"]
        columns = columns.without("context")
    prompt = _prompt(row[columns.prompt], columns)
    if isinstance(prompt, list):
        messages = to_messages(prompt)
        shape = "user turns" if prompt and isinstance(prompt[0], str) else "messages"
    else:
        text = to_text(prompt)
        if "context" in extras and prompt is not None and (context := _context(extras["context"])):
            text = f"{text}\n\n{context}" if text else context
        messages, shape = [{"role": "user", "content": text}], "text"
    if not any(message["role"] == "user" and _has_content(message) for message in messages):
        raise BadRow("no prompt", f"{columns.prompt!r} holds no text from the user; fill it in")
    if history := extras.get("history"):
        history = _parse_list(history) if isinstance(history, str) else history
        messages = to_messages(history if isinstance(history, list) else [history]) + messages
    if extras.get("system") and messages[0]["role"] != "system":
        system = to_messages([{"role": "system", "content": extras["system"]}])
        messages = list(filter(_has_content, system)) + messages
    if "answer" in extras and messages[-1]["role"] != "assistant":
        messages += _answer(extras["answer"])
    category = _category(extras["category"]) if "category" in extras else None
    tools = to_tools(extras["tools"]) if "tools" in extras else None
    return Conversation(messages, category, tools, origin), shape, columns


def _unwrap(row: Any, column: str | None) -> tuple[dict[str, Any], Columns]:
    """Descends to the object that holds the prompt: along a dotted column, or into a request's body."""
    if isinstance(row, str) or (isinstance(row, list) and row and is_turn(row[0])):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise BadRow("not a prompt", f'write {row!r:.60} as {{"prompt": "..."}}')
    rest = None
    if column is not None and column not in row and "." in column:
        column, rest = column.split(".", 1)
    keys = tuple(row)
    # "turns" may be a count, and "conversation" an id.
    if column is None and (scalars := [key for key in conversation_keys(keys) if not _is_list(row[key])]):
        keys = tuple(key for key in keys if key not in scalars)
        if not any(plain_name(key) in RANKS for key in keys):
            raise BadRow("not a list of messages", f"make {scalars[0]!r} one, or name the text with --column")
    columns = choose_columns(keys, column)
    inner = row[columns.prompt]
    is_envelope = rest is not None or (isinstance(inner, dict | str) and columns.prompt.lower() in ENVELOPES)
    if is_envelope and isinstance(inner, str) and inner.startswith('{"'):
        inner = parse_json(inner)
    if isinstance(inner, dict) and (is_envelope or column is not None):
        return _unwrap({key: row[key] for key in columns.companions.values()} | inner, rest)
    return row, columns


def _prompt(value: Any, columns: Columns) -> Any:
    """A list that a cell holds as text is unpacked; a prompt that only starts like one stays text."""
    if isinstance(value, str) and columns.is_conversation and _is_list(value):
        return _parse_list(value)
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        with suppress(BadRow):
            return _parse_list(value)
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _parse_list(text: str) -> Any:
    """A list in a cell: JSON, or Python's spelling of it, which is what pandas writes."""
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
    match value:
        case str():
            pass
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


def _category(value: Any) -> str | None:
    return ", ".join(map(_scalar, value if isinstance(value, list) else [value])).strip() or None


def _scalar(value: Any) -> str:
    """A label or an answer is optional, so one with a structure of its own does not spoil the prompt."""
    return "" if isinstance(value, dict | list) else to_text(value)


def _has_content(message: Message) -> bool:
    return not isinstance(message["content"], str) or bool(message["content"].strip())
