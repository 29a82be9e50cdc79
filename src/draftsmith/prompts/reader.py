"""The one reader: a source's conversations in order, and a summary of what was understood."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.columns import Columns, list_names
from draftsmith.prompts.containers import read_rows
from draftsmith.prompts.conversation import Conversation
from draftsmith.prompts.files import open_files
from draftsmith.prompts.rows import BadFile, BadRow, Rows, too_deep
from draftsmith.prompts.shapes import to_conversation

logger = logging.getLogger(__name__)
MAX_UNUSED_KEPT = 20


@dataclass
class Summary:
    """What one source held."""

    shapes: Counter[tuple[str, str]] = field(default_factory=Counter)
    unused: dict[str, None] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)

    def log(self, path: str) -> None:
        logger.info(f"{path}: rows read: {self.shapes.total():,}; skipped: {self.skipped.total():,}")
        for (shape, columns), count in self.shapes.most_common():
            logger.info(f"  {count:,} as {shape}: {columns}")
        if self.unused:
            logger.info(f"  columns not used: {list_names(self.unused)}")
        for reason, count in self.skipped.most_common():
            logger.warning(f"  {count:,} skipped for {reason}; the first is {self.first_skipped[reason]}")


def read_prompts(source: PromptSource, summary: Summary | None = None) -> Iterator[Conversation]:
    """Streams the conversations in order, duplicates kept, and logs the summary at the end."""
    summary = summary or Summary()
    for name, opened in open_files(source.path):
        try:
            with opened as file:
                yield from _read_file(name, read_rows(name, file, source), source, summary)
        except BadFile as error:
            raise error.within(name) from None
        except OSError as error:
            raise DraftsmithError(f"{name}: cannot be read: {error.strerror or error}") from None
    if not summary.shapes:
        raise DraftsmithError(f"every row is broken; the first is {next(iter(summary.first_skipped.values()))}")
    summary.log(source.path)


def _read_file(name: str, rows: Rows, source: PromptSource, summary: Summary) -> Iterator[Conversation]:
    place: int | str | None = None
    first: Columns | None = None
    for place, row in rows:
        origin = f"{name}:{place}"
        try:
            if isinstance(row, BadRow):
                raise row
            conversation, shape, columns = to_conversation(row, source.column, origin)
            first = first or columns
            # An Alpaca row that lost its instruction must not pass its input off as the prompt.
            if columns is not first and columns.prompt in (*first.unused, first.companions.get("context")):
                raise BadRow("no prompt", f"add {first.prompt!r}, which earlier rows have")
        except BadFile as error:
            raise BadFile(str(error), place) from None
        except RecursionError:
            raise BadFile(str(too_deep()), place) from None
        except BadRow as error:
            if not source.skip_bad_rows:
                raise BadFile(f"{error}. To leave such rows out, pass --skip-bad-rows", place) from None
            summary.skipped[error.reason] += 1
            summary.first_skipped.setdefault(error.reason, f"{origin}: {error}")
        else:
            summary.shapes[shape, columns.description] += 1
            if columns.unused and len(summary.unused) < MAX_UNUSED_KEPT:
                summary.unused.update(dict.fromkeys(columns.unused))
            yield conversation
    if place is None:
        raise BadFile("it holds no rows: add prompts, or leave the file out")


def print_prompts(source: PromptSource) -> None:
    """Writes a JSON line for each conversation to standard output, as UTF-8 whatever the locale."""
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for conversation in read_prompts(source):
        line = encode({key: value for key, value in vars(conversation).items() if value and key != "origin"})
        # JSON allows these raw, but many readers of lines would split on them.
        line = line.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
        sys.stdout.buffer.write(line.encode() + b"\n")
    sys.stdout.buffer.flush()
