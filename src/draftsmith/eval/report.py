"""The report on disk: `report.json` for programs, `report.md` for people."""

import itertools
import json
import logging
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from draftsmith.formats.drafter import describe_change
from draftsmith.formats.files import write_text

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_report(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    report = {"format_version": FORMAT_VERSION, **content}
    page = render(Path(__file__).with_name("report.md.jinja"), report=report, verdict=verdict(report))
    if (folder / "report.json").exists():
        _set_aside(folder)
    write_text(folder / "report.md", page)
    # Last, because its presence says that the report is whole.
    write_text(folder / "report.json", json.dumps(report, indent=1) + "\n")
    return report


def read_report(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / "report.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def verdict(report: dict[str, Any]) -> list[str]:
    """How much is accepted, how fast it is, and whether the output is unchanged."""
    overall, lossless = report["overall"], report["lossless"]
    length = _figure(overall, "accepted_length")
    accepted = f"Accepted length: {length} tokens a round, on {overall['prompts']} prompts."

    speed = "Speed: not timed."
    if overall["speedup"] is not None:
        low, high = overall["speedup_ci"] or (overall["speedup"],) * 2
        reading = "faster than" if low > 1 else "a slowdown from" if high < 1 else "within noise of"
        speed = (
            f"Speed: {_figure(overall, 'speedup', 'x')}, {reading} plain decoding "
            f"({overall['tokens_per_second']:.1f} against {overall['baseline_tokens_per_second']:.1f} tokens a second, "
            f"{overall['timed_prompts']} timed)."
        )

    change = report.get("target_change")
    model = "plain" if change is None else "adapted"
    tally = f"{lossless['identical']} of {lossless['checked']} greedy replies are the {model} model's, token for token"
    is_exact = change is None and not report["lossy"]
    output = f"Output: unchanged. {tally}." if is_exact else f"{tally}."
    if lossless["mismatches"]:
        gap = max(difference["logit_gap"] for difference in lossless["differences"])
        output = f"Output: CHANGED in {lossless['mismatches']} replies, at logit gaps of up to {gap:.2g}. {tally}."
    elif lossless["ties"]:
        output = "Output: unchanged but for rounding. " * is_exact
        output += f"{tally}; the other {lossless['ties']} differ at half-precision ties."
    if change is not None:
        output = f"{describe_change(change)} {output}"
    if not report["lossy"]:
        return [accepted, speed, output]
    output = f"Typical acceptance changes the distribution of sampled replies. {output}"
    return [f"LOSSY. {sentence}" for sentence in (accepted, speed, output)]


def render(template: Path, **content: Any) -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _as_text, "figure": _figure}
    return environment.from_string(template.read_text(encoding="utf-8")).render(**content)


def _set_aside(folder: Path) -> None:
    earlier = next(path for count in itertools.count(1) if not (path := folder / f"earlier-{count}").exists())
    earlier.mkdir()
    for name in ("report.json", "report.md"):
        if (folder / name).exists():
            (folder / name).rename(earlier / name)
    logger.info("The report that was in %s is now in %s.", folder, earlier)


def _figure(figures: dict[str, Any], name: str, unit: str = "", digits: int = 2) -> str:
    if (value := figures.get(name)) is None:
        return "-"
    interval = figures.get(f"{name}_ci")
    return f"{value:.{digits}f}{unit}" + (f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else "")


def _as_text(value: object) -> str:
    """Names come from users' files, and must not become markup."""
    return re.sub(r"[\\`*_\[\]<>|&#!~$]", lambda match: "\\" + match[0], " ".join(str(value).split()))
