"""Which column of a row holds what, judged by the columns' names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from draftsmith.prompts.rows import BadFile, BadRow

CONVERSATIONS = ("messages", "conversations", "conversation", "turns", "dialog", "dialogue", "contents")
ENVELOPES = ("body", "request", "request_body")
# Likeliest first; names of one rank are equally likely.
PROMPT_RANKS = (
    CONVERSATIONS,
    ("prompt", "instruction", "question", "query", "problem", "user_prompt", "user_message", "user_input"),
    ("prompts", "questions", "queries", "prompt_text", "question_text"),
    ENVELOPES,
    ("input", "inputs", "text", "message", "content"),
    ("user", "human"),
    ("history", "chosen"),
)
RANKS = {name: rank for rank, names in enumerate(PROMPT_RANKS) for name in names}
# Within each, the first name present wins.
COMPANIONS = {
    "system": ("system", "system_prompt", "system_message", "instructions"),
    "history": ("history",),
    "context": ("input", "context"),
    "answer": (
        *("response", "output", "completion", "solution", "canonical_solution"),
        *("answer", "assistant", "chosen"),
    ),
    "tools": ("tools", "functions"),
    "category": ("category",),
}


@dataclass(frozen=True)
class Columns:
    """The row's own keys for the prompt and for each companion that it has."""

    prompt: str
    companions: dict[str, str]
    unused: tuple[str, ...]
    is_conversation: bool

    def without(self, part: str) -> "Columns":
        companions = dict(self.companions)
        return replace(self, unused=(*self.unused, companions.pop(part)), companions=companions)

    @cached_property
    def description(self) -> str:
        parts = {"prompt": self.prompt, **self.companions}
        return ", ".join(f"{part} from {key!r}" for part, key in parts.items())


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff:").lower())


def list_names(names: Iterable[str]) -> str:
    shown = [f"{name!r:.40}" for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "none"


@lru_cache(maxsize=256)
def conversation_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if plain_name(key) in CONVERSATIONS]


@lru_cache(maxsize=256)
def choose_columns(keys: tuple[str, ...], column: str | None) -> Columns:
    names = {key: plain_name(key) for key in keys}
    if column is not None:
        found = [column] if column in keys else [key for key in keys if names[key] == plain_name(column)]
    elif ranks := [RANKS[name] for name in names.values() if name in RANKS]:
        found = [key for key in keys if RANKS.get(names[key]) == min(ranks)]
    else:
        found = []
    if not found:
        reason = "no prompt column" if column is None else f"no column {column!r}"
        raise BadRow(reason, f"the row has {list_names(keys)}; add the prompt, or name it with --column")
    if len(found) > 1:
        raise BadFile(f"{list_names(found)} are equally likely to hold the prompt: choose with --column")
    prompt = found[0]
    others = {name: key for key, name in names.items() if key != prompt}
    if column is None and names[prompt] in ("content", "text", "message") and "role" in others:
        raise BadFile(
            'each row is a single message: gather each conversation\'s into a "messages" list, '
            f"or read every one as a prompt with --column {prompt}"
        )
    companions = {}
    for part, spellings in COMPANIONS.items():
        takes_part = part != "context" or RANKS.get(names[prompt], 0) > 0
        if takes_part and (present := [others[name] for name in spellings if name in others]):
            companions[part] = present[0]
    unused = tuple(key for key in keys if key != prompt and key not in companions.values())
    if column is None and names[prompt] == "user" and unused and "answer" not in companions:
        mend = f"{prompt!r} may be an account; choose among {list_names(keys)} with --column"
        raise BadRow("no prompt column", mend)
    return Columns(prompt, companions, unused, names[prompt] in (*CONVERSATIONS, "history"))
