"""Reads a source's conversations in order, and logs a summary of what was understood."""

import json
import logging
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.columns import Columns, list_names
from draftsmith.prompts.conversation import Conversation
from draftsmith.prompts.files import STDIN, find_prompt_files, is_hub_path, open_prompt_file
from draftsmith.prompts.formats import read_rows
from draftsmith.prompts.images import ImageResolver
from draftsmith.prompts.messages import to_template_kwargs
from draftsmith.prompts.request_logs import LoggedRequest, RequestLog
from draftsmith.prompts.rows import BadFile, BadRow, NotAGeneration, Rows, too_deep
from draftsmith.prompts.shapes import parse_row
from draftsmith.prompts.suites import suite_category, suite_name

logger = logging.getLogger(__name__)

MAX_UNUSED_COLUMNS = 20
_PRINTED_KEYS = {key: key for key in ("messages", "category", "tools", "raw")} | {
    "template_kwargs": "chat_template_kwargs"
}
_MAX_SAMPLING_VALUES = 1000  # A client may compute max_tokens afresh for each request.
_SAMPLING_RECIPE_KEYS = {"temperature": "temperature", "top_p": "top_p", "max_tokens": "max_new_tokens"}


@dataclass
class ReadSummary:
    """Rows that were read are counted by their shape and columns, and skipped rows by the reason."""

    read: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    first_errors: dict[str, str] = field(default_factory=dict)
    unused_columns: dict[str, None] = field(default_factory=dict)
    not_generations: Counter[str] = field(default_factory=Counter)
    sampling: dict[str, Counter[float]] = field(default_factory=lambda: defaultdict(Counter))

    def count_sampling(self, sampling: dict[str, float]) -> None:
        for name, value in sampling.items():
            if value in self.sampling[name] or len(self.sampling[name]) < _MAX_SAMPLING_VALUES:
                self.sampling[name][value] += 1

    def log(self, path: str) -> None:
        logger.info(f"Finished {path}. Rows read: {self.read.total():,}. Rows skipped: {self.skipped.total():,}.")
        for description, count in self.read.most_common():
            logger.info(f"  Read {count:,} as {description}.")
        if self.unused_columns:
            logger.info(f"  These columns were not used: {list_names(self.unused_columns)}.")
        for kind, count in self.not_generations.most_common():
            logger.info(f"  Left out {count:,} {kind}.")
        for name, counts in self.sampling.items():
            values = ", ".join(f"{value} in {count:,}" for value, count in counts.most_common(3))
            key = _SAMPLING_RECIPE_KEYS[name]
            logger.info(f"  The requests' {name} is {values}. Without a budget, a run takes corpus.{key} instead.")
        for reason, count in self.skipped.most_common():
            logger.warning(f"  Skipped {count:,} for the same reason as {self.first_errors[reason]}")


def read_prompts(
    source: PromptSource, summary: ReadSummary | None = None, with_images: bool = False, finds_requests: bool = True
) -> Iterator[Conversation]:
    """Yield the conversations in order, duplicates included, and log the summary at the end.

    `with_images` is for a target that takes images. Without it, image parts stay as they are, and are not read.
    Without `finds_requests`, the rows of a log are read as any others, which is what older runs began with.
    """
    summary = summary or ReadSummary()
    log = RequestLog() if finds_requests else None
    if suite := suite_name(source.path):
        source = PromptSource(path=source.path)  # The flags that say how to read a file are for the user's own.
    for path in find_prompt_files(source.path):
        name = f"{source.path}/{Path(path).name}" if suite else _display_name(path)
        resolver = ImageResolver(_image_folder(source, path), source.fetch_images) if with_images else None
        try:
            with open_prompt_file(path) as file:
                rows = read_rows(name, file, source, finds_requests)
                for each in _read_file(name, rows, source, summary, resolver, log):
                    yield replace(each, category=suite_category(suite, each.category)) if suite else each
        except BadFile as error:
            location = f"{name}:{error.location}" if error.location else name
            raise DraftsmithError(f"{location}: {error}") from None
        except OSError as error:
            raise DraftsmithError(f"{name}: The file cannot be read ({error.strerror or error}).") from None
    if not (summary.read or summary.skipped):
        kinds = "; ".join(f"{count:,} {kind}" for kind, count in summary.not_generations.most_common())
        raise DraftsmithError(f"{_display_name(source.path)}: The log holds no request for a generation, only {kinds}.")
    if not summary.read:
        raise DraftsmithError(f"Every row is broken. The first is {next(iter(summary.first_errors.values()))}")
    summary.log(_display_name(source.path))


def _display_name(path: str) -> str:
    """A file's name may have bytes that are not UTF-8, which neither a log nor a conversation's origin could store."""
    return "standard input" if path == STDIN else path.encode(errors="backslashreplace").decode()


def _image_folder(source: PromptSource, path: str) -> Path | None:
    """Standard input and pipes lie in no folder, so their paths start at the working one."""
    if is_hub_path(source.path):
        return None
    return Path(path).parent if path != "/dev/stdin" and Path(path).is_file() else Path()


def _read_file(
    name: str,
    rows: Rows,
    source: PromptSource,
    summary: ReadSummary,
    resolver: ImageResolver | None,
    log: RequestLog | None,
) -> Iterator[Conversation]:
    location: int | str | None = None
    first: Columns | None = None
    for location, row in rows:
        origin = f"{name}:{location}"
        try:
            if isinstance(row, BadRow):
                raise row
            requests = log.requests_in(row, source.column) if log else None
            if requests:
                parsed = [_parse_request(request, source.column, origin) for request in requests]
                summary.count_sampling(requests[0].sampling)
            else:
                conversation, shape, columns = parse_row(row, source.column, origin)
                if log and "chat_template_kwargs" in columns.unused and "chat_template_kwargs" in row:
                    conversation = replace(
                        conversation, template_kwargs=to_template_kwargs(row["chat_template_kwargs"])
                    )
                    columns = columns.using("chat_template_kwargs")
                parsed = [(conversation, shape, columns)]
                first = first or columns
                # An Alpaca row that lost its instruction must not pass its input off as the prompt.
                if columns is not first and columns.prompt in (*first.unused, first.companions.get("context")):
                    raise BadRow("The row has no prompt", f"Add {first.prompt!r}, which earlier rows have.")
            if resolver:
                parsed = [(resolver(conversation), shape, columns) for conversation, shape, columns in parsed]
        except BadFile as error:
            raise BadFile(str(error), location) from None
        except RecursionError:
            raise BadFile(str(too_deep()), location) from None
        except NotAGeneration as error:
            summary.not_generations[error.reason] += 1
        except BadRow as error:
            if not source.skip_bad_rows:
                raise BadFile(f"{error} To leave such rows out, pass --skip-bad-rows.", location) from None
            summary.skipped[error.reason] += 1
            summary.first_errors.setdefault(error.reason, f"{origin}: {error}")
        else:
            for conversation, shape, columns in parsed:
                summary.read[f"{shape}, with {columns.description}"] += 1
                if columns.unused and len(summary.unused_columns) < MAX_UNUSED_COLUMNS:
                    summary.unused_columns.update(dict.fromkeys(columns.unused))
                yield conversation
    if location is None:
        raise BadFile("The file holds no rows. Add prompts, or leave it out.")


def _parse_request(request: LoggedRequest, column: str | None, origin: str) -> tuple[Conversation, str, Columns]:
    conversation, shape, columns = parse_row(request.row, column, origin)
    kwargs = to_template_kwargs(request.template_kwargs)
    conversation = replace(conversation, template_kwargs=kwargs, raw=request.raw, is_request=True)
    return conversation, "completion requests, which take no chat template" if request.raw else shape, columns


def print_prompts(source: PromptSource) -> None:
    """Write each conversation to standard output as a line of JSON, in UTF-8 whatever the locale."""
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for conversation in read_prompts(source):
        line = encode({name: value for key, name in _PRINTED_KEYS.items() if (value := getattr(conversation, key))})
        # JSON allows these characters unescaped, but a terminal would obey some, and many line readers split on others.
        line = re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)
        sys.stdout.buffer.write(line.encode() + b"\n")
    sys.stdout.buffer.flush()
