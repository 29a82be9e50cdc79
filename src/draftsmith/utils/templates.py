"""Templates, in which whatever came from a user stays text."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined


def render(template: Path, **content: Any) -> str:
    """HTML escapes every value by itself. Markdown needs the `text` filter."""
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True, autoescape=".html" in template.suffixes
    )
    environment.filters |= {"text": _as_text, "figure": figure, "zip": zip}
    return environment.from_string(template.read_text(encoding="utf-8")).render(**content)


def figure(figures: dict[str, Any], name: str, unit: str = "", digits: int = 2) -> str:
    """With its interval, if it has one."""
    if (value := figures.get(name)) is None:
        return "-"
    interval = figures.get(f"{name}_ci")
    return f"{value:.{digits}f}{unit}" + (f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else "")


def as_cell(value: object) -> object:
    """For CSV: a spreadsheet would run text that begins like a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", value)
        else value
    )


def _as_text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#!~$]", lambda match: "\\" + match[0], " ".join(str(value).split()))
