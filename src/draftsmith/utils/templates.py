"""Renders templates in which whatever came from a user stays text."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from draftsmith.utils.terminal import printable


def render(template: Path, **content: Any) -> str:
    """An HTML template escapes every value by itself. A Markdown template must apply the `text` filter."""
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True, autoescape=".html" in template.suffixes
    )
    environment.filters |= {"text": _escape_markdown, "sentence": _escape_sentence, "figure": figure, "zip": zip}
    return printable(environment.from_string(template.read_text(encoding="utf-8")).render(**content))


def figure(figures: dict[str, Any], name: str, unit: str = "", digits: int = 2) -> str:
    """Format the figure `name`, followed by its confidence interval if it has one."""
    value = figures.get(name)
    if value is None:
        return "-"
    text = f"{value:.{digits}f}{unit}"
    interval = figures.get(f"{name}_ci")
    return f"{text} [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else text


def as_cell(value: object) -> object:
    """Escape a CSV cell that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", value)
    value = printable(value) if isinstance(value, str) else value
    return f"'{value}" if is_formula else value


def _escape_sentence(value: object) -> str:
    """Escape all but the brackets of a confidence interval, which can make no link."""
    return re.sub(r"\\\[([\d., -]+)\\\](?=[ ,.]|$)", r"[\1]", _escape_markdown(value))


def _escape_markdown(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#!~$]", lambda match: "\\" + match[0], " ".join(str(value).split()))
