"""The report on disk: a page and Markdown for people, JSON for programs, and a sheet with a row for each prompt."""

import csv
import io
import itertools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from draftsmith.errors import DraftsmithError
from draftsmith.export.loading import describe_change
from draftsmith.models.execution import in_words
from draftsmith.report.charts import speed_chart, training_charts
from draftsmith.utils.files import NewerFormatError, write_text
from draftsmith.utils.templates import as_cell, figure, render

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

FORMAT_VERSION = 1
_FILES = ("report.md", "report.html", "report.csv", "report.json")  # the last one says that the report is whole
_SAMPLES = 6
# For reports that were written without these keys.
_DEFAULTS = {
    "prompts_in_corpus": 0,
    **dict.fromkeys(("execution", "baseline_execution", "unfair_speedup", "fallbacks")),
}


def write_report(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    """The sheet gets every one of the content's samples, and the rest a few, spread over the categories."""
    by_category: dict[str, list[dict[str, Any]]] = {}
    for counts, sample in zip(content["by_prompt"], content["samples"], strict=False):
        by_category.setdefault(counts["category"], []).append(sample)
    few = [sample for hand in itertools.zip_longest(*by_category.values()) for sample in hand if sample][:_SAMPLES]
    report = json.loads(stored := json.dumps({"format_version": FORMAT_VERSION, **content, "samples": few}, indent=1))
    shown = {"report": report, "verdict": verdict(report), "method": _method(report)}
    here, charts = Path(__file__).parent, {"speed_chart": speed_chart, "training_charts": training_charts}
    pages = render(here / "report.md.jinja", **shown), render(here / "report.html.jinja", **shown, **charts)
    if (folder / "report.json").exists():
        _set_aside(folder)
        if not report["samples"]:
            logger.warning("Earlier reports in %s may still hold prompts and replies.", folder)
    for name, text in zip(_FILES, [*pages, _sheet(content), stored + "\n"], strict=True):
        write_text(folder / name, text)
    return report


def find_report(place: str | Path) -> Path | None:
    """`place` may be the file, its folder, or its run."""
    paths = Path(place), Path(place, "report.json"), Path(place, "report", "report.json")
    return next((path for path in paths if path.is_file()), None)


def read_report(place: str | Path, extract: Callable[[dict[str, Any]], Result]) -> Result:
    """What `extract` takes from a report. If that lacks anything that it reads, the file is refused."""
    try:
        report = json.loads((find_report(place) or Path(place)).read_bytes())
        if report["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(f"{place} has a newer format than this Draftsmith reads. Upgrade it.")
        return extract(_DEFAULTS | report)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DraftsmithError(f"{place} is missing, damaged or no report. Make one with `draftsmith eval`.") from error


def verdict(report: dict[str, Any]) -> list[str]:
    """How much is accepted, how fast it is, and whether the output is unchanged."""
    overall, lossless = report["overall"], report["lossless"]
    length = figure(overall, "accepted_length")
    accepted = f"Accepted length: {length} tokens a round, on {overall['prompts']} prompts."
    if seen := report["prompts_in_corpus"]:
        accepted += f" The drafter's corpus holds {seen} of them, which flatters it."

    speed = "Speed: not timed."
    if overall["speedup"] is not None:
        reading = "too few timings to tell it from"
        if overall["speedup_ci"]:
            low, high = overall["speedup_ci"]
            reading = "faster than" if low > 1 else "a slowdown from" if high < 1 else "within noise of"
        elif overall["speedup"] < 1:
            reading = "a slowdown, on few timings, from"
        speed = (
            f"Speed: {figure(overall, 'speedup', 'x')}, {reading} plain decoding "
            f"({overall['tokens_per_second']:.1f} against {overall['baseline_tokens_per_second']:.1f} tokens a second, "
            f"{overall['timed_prompts']} timed)."
        )
        if report["unfair_speedup"]:
            speed += f" NOT A FAIR COMPARISON: {report['unfair_speedup']}."
        elif report["execution"] and report["execution"]["fallbacks"]:
            speed += f" After a failure both engines ran {in_words(report['execution'])}, which changes the speedup."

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


def _method(report: dict[str, Any]) -> list[str]:
    """All that is needed to repeat and to read it."""
    settings, weights = report["settings"], report["drafter_weights"]
    decoding = "up to {max_new_tokens} new tokens, temperature {temperature}, top-p {top_p}, top-k {top_k}, seed {seed}"
    warm_ups = (figure(report, name, " s", 1) for name in ("warm_up_seconds", "baseline_warm_up_seconds"))
    return [
        f"Target: {report['target']}, at revision {report['target_revision']}.",
        f"Drafter: {report['family']}" + f", with weights of digest {weights}" * bool(weights) + ".",
        f"Policy: {report['policy_table'] or report['policy']}, with the {report['verifier']} verifier.",
        f"Prompts: {', '.join(report['prompts'])}, of digest {report['prompts_digest']}.",
        f"Decoding: {decoding.format(**settings)}. "
        f"Prompts in a timed batch: {report['timings'][0]['prompts'] if report['timings'] else 'none'}.",
        "Hardware: {device}, {dtype}, {threads} threads, torch {torch}.".format(**report["hardware"]),
        "Versions: Draftsmith {draftsmith}, transformers {transformers}.".format(**report["versions"]),
        "Warm-up and compilation, left out of the timing: {} with the drafter, {} without.".format(*warm_ups),
        *_execution_lines(report),
        *(f"{name.replace('_', ' ').capitalize()}: {meaning}" for name, meaning in report["definitions"].items()),
    ]


def _execution_lines(report: dict[str, Any]) -> list[str]:
    """What each timed engine ran with, and every failure after which something ran eagerly."""
    engines = {"the baseline": report["baseline_execution"], "the drafter": report["execution"]}
    engines |= {name: rival["execution"] for name, rival in report["rivals"].items()}
    timed = [f"{name} ran {in_words(execution)}" for name, execution in engines.items() if execution]
    lines = [f"Timed engines: {'; '.join(timed)}."] if timed else []
    lines += [f"Fallback while measuring: {message}" for message in report["fallbacks"]]
    tuning = report.get("tuning") or {}
    lines += [f"Fallback while choosing the policy: {message}" for message in tuning.get("fallbacks", ())]
    for name, stage in report.get("training", {}).items():
        lines += [f"Fallback in the stage {name}: {message}" for message in stage.get("fallbacks", ())]
    return lines


def _sheet(content: dict[str, Any]) -> str:
    # A spreadsheet would round a key of 19 digits.
    rows = [{name: value for name, value in counts.items() if name != "prompt_key"} for counts in content["by_prompt"]]
    for row, sample in zip(rows, content["samples"], strict=False):
        row |= {"prompt": sample["prompt"], "reply": "".join(text for _, text in sample["pieces"])}
    sheet = io.StringIO()
    # Quoted, or a spreadsheet that splits at semicolons would begin a cell in the middle of a text.
    csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC).writerows([rows[0], *(map(as_cell, r.values()) for r in rows)])
    return "\ufeff" + sheet.getvalue()  # by which Excel knows UTF-8


def _set_aside(folder: Path) -> None:
    earlier = next(path for count in itertools.count(1) if not (path := folder / f"earlier-{count}").exists())
    earlier.mkdir()
    for name in _FILES:
        if (folder / name).exists():
            (folder / name).rename(earlier / name)
    logger.info("The report that was in %s is now in %s.", folder, earlier)
