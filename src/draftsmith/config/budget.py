"""A time budget as users write it."""

import math
import re

from draftsmith.errors import DraftsmithError

DEFAULT = "auto"
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,6}(?:\.\d{1,6})?) *(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)? *"


def budget_seconds(text: str, on_gpu: bool = False) -> float:
    if text == DEFAULT:
        return 3600 if on_gpu else 600
    parts = re.findall(_PART, text.lower()) if re.fullmatch(f" *(?:{_PART})+", text.lower()) else []
    if seconds := sum(float(number) * _UNITS[unit] for number, unit in parts):
        return seconds
    raise DraftsmithError(f"Cannot read the budget {text!r}. Write it like 90s, 20m, 2h, 1h30m or 1.5d.")


def as_budget(seconds: float) -> str:
    """Round up to a figure that a user would type."""
    if seconds <= 90:
        return f"{math.ceil(seconds)}s"
    return f"{math.ceil(seconds / 60)}m" if seconds <= 5400 else f"{math.ceil(seconds / 360) / 10:g}h"
