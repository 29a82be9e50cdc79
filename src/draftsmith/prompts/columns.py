"""Decides from the names of a row's columns which one holds the prompt, the answer and so on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from draftsmith.prompts.rows import BadFile, BadRow

CONVERSATIONS = ("messages", "conversations", "conversation", "turns", "dialog", "dialogue", "contents")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user_prompt", "user_message", "user_input")
ENVELOPES = ("body", "request", "request_body")
# The likeliest names for the prompt column come first. Names of one rank are equally likely.
PROMPT_RANKS = (
    CONVERSATIONS,
    PROMPTS,
    ("prompts", "questions", "queries", "prompt_text", "question_text"),
    ENVELOPES,
    ("input", "inputs", "text", "message", "content"),
    ("user", "human"),
    ("history", "chosen"),
)
RANKS = {name: rank for rank, names in enumerate(PROMPT_RANKS) for name in names}
# Companions are the columns that are read beside the prompt. For each, the first name that the row has wins.
COMPANIONS = {
    "system": ("system", "system_prompt", "system_message", "instructions"),
    "history": ("history",),
    "context": ("input", "context"),
    "answer": ("response", "output", "completion", "solution", "canonical_solution", "answer", "assistant", "chosen"),
    "tools": ("tools", "functions"),
    "category": ("category",),
}


@dataclass(frozen=True)
class Columns:
    """The fields hold the row's own keys for the prompt and for each companion that it has."""

    prompt: str
    companions: dict[str, str]
    unused: tuple[str, ...]
    is_conversation: bool

    def without(self, part: str) -> "Columns":
        companions = dict(self.companions)
        key = companions.pop(part)
        return replace(self, unused=(*self.unused, key), companions=companions)

    def using(self, key: str) -> "Columns":
        return replace(self, unused=tuple(other for other in self.unused if other != key))

    @cached_property
    def description(self) -> str:
        parts = {"prompt": self.prompt, **self.companions}
        return ", ".join(f"the {part} from {key!r}" for part, key in parts.items())


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff:").lower())


def list_names(names: Iterable[str]) -> str:
    shown = [f"{name!r:.40}" for name in names]
    if len(shown) > 12:
        shown[12:] = ["..."]
    return ", ".join(shown) or "none"


@lru_cache(maxsize=256)
def conversation_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if normalize_name(key) in CONVERSATIONS]


@lru_cache(maxsize=256)
def choose_columns(keys: tuple[str, ...], column: str | None) -> Columns:
    names = {key: normalize_name(key) for key in keys}
    if column is not None:
        found = [column] if column in keys else [key for key in keys if names[key] == normalize_name(column)]
    else:
        best_rank = min((RANKS[name] for name in names.values() if name in RANKS), default=-1)
        found = [key for key in keys if RANKS.get(names[key]) == best_rank]
    if not found:
        reason = "The row has no prompt column" if column is None else f"The row has no column {column!r}"
        raise BadRow(reason, f"Its columns are {list_names(keys)}. Add the prompt, or name it with --column.")
    if len(found) > 1:
        raise BadFile(f"The columns {list_names(found)} are equally likely to hold the prompt. Choose with --column.")
    prompt = found[0]
    others = {name: key for key, name in names.items() if key != prompt}
    if column is None and names[prompt] in ("content", "text", "message") and "role" in others:
        raise BadFile(
            'Each row is a single message. Gather the messages of each conversation into a "messages" list, '
            f"or read every one as a prompt with --column {prompt}."
        )
    companions = {}
    for part, spellings in COMPANIONS.items():
        present = [others[name] for name in spellings if name in others]
        if present:
            companions[part] = present[0]
    # Context belongs to a prompt that is text. Beside a column of unknown meaning, it may be anything.
    if names[prompt] in CONVERSATIONS or names[prompt] not in RANKS:
        companions.pop("context", None)
    unused = tuple(key for key in keys if key != prompt and key not in companions.values())
    if column is None and names[prompt] == "user" and unused and "answer" not in companions:
        hint = f"{prompt!r} may be an account, so choose among {list_names(keys)} with --column."
        raise BadRow("The row has no prompt column", hint)
    return Columns(prompt, companions, unused, is_conversation=names[prompt] in (*CONVERSATIONS, "history"))
