"""Writes and reads a report: HTML and Markdown for people, JSON for programs, and CSV with a row for each prompt."""

import csv
import io
import json
import logging
from dataclasses import asdict
from pathlib import Path

from pydantic import ValidationError

from draftsmith.engine.policy import PolicySpec
from draftsmith.errors import DraftsmithError
from draftsmith.report.charts import speed_chart, training_charts
from draftsmith.report.schema import FORMAT_VERSION, Report, Sample, Versioned
from draftsmith.report.text import conditions, engine_name, for_serving, methodology, training_gain, verdict
from draftsmith.utils.files import check_format_version, set_aside, write_text
from draftsmith.utils.sequences import interleaved_indices
from draftsmith.utils.templates import as_cell, render

logger = logging.getLogger(__name__)

_NUM_SAMPLES = 6


def write_report(folder: Path, report: Report) -> Report:
    """Return the report as it is stored. Only the CSV file holds all of its samples, and the others keep a few."""
    stored = report.model_copy(update={"samples": _samples_across_categories(report)})
    templates = Path(__file__).parent
    content = {
        "report": stored.model_dump(),
        "conditions": conditions(stored),
        "verdict": [*verdict(stored), *for_serving(stored), *training_gain(stored)],
        "engine": engine_name(stored),
        "methodology": methodology(stored),
    }
    charts = {
        "speed_chart": speed_chart(report.by_batch_size) if report.by_batch_size else None,
        "training_charts": {name: training_charts(stage.log) for name, stage in report.training.items()},
    }
    files = {
        "report.md": render(templates / "report.md.jinja", **content, parse_policy=PolicySpec.parse),
        "report.html": render(templates / "report.html.jinja", **content, **charts),
        "report.csv": _csv(report),
        "report.json": json.dumps(stored.to_dict(), indent=1) + "\n",  # last, since it marks the report as complete
    }
    if replace_report(folder, files) and not report.samples:
        logger.warning("Earlier reports in %s may still hold prompts and responses.", folder)
    return stored


def replace_report(folder: Path, files: dict[str, str]) -> bool:
    """Write the files, and return whether an earlier report had to be set aside."""
    if earlier := set_aside(folder, [f"report.{suffix}" for suffix in ("md", "html", "csv", "json")]):
        logger.info("The report that was in %s is now in %s.", folder, earlier)
    for name, text in files.items():
        write_text(folder / name, text)
    return bool(earlier)


def find_report(location: str | Path) -> Path | None:
    """The location may be report.json itself, its folder, or the folder of its run."""
    paths = [Path(location), Path(location, "report.json"), Path(location, "report", "report.json")]
    return next((path for path in paths if path.is_file()), None)


def read_report(location: str | Path) -> Report:
    path = find_report(location) or Path(location)
    refusal = f"{location} is missing, damaged or no report"
    hint = "Make one with `draftsmith eval`."
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DraftsmithError(f"{refusal}: it cannot be read as JSON. {hint}") from error
    try:
        check_format_version(path, Versioned.model_validate(content).format_version, FORMAT_VERSION)
        if "by_concurrency" in content:
            raise DraftsmithError(f"{location} measured a server. Give a report of `draftsmith eval` without --server.")
        return Report.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "its content"
        raise DraftsmithError(f"{refusal} ({key}: {fault['msg']}). {hint}") from error


def _samples_across_categories(report: Report) -> list[Sample]:
    categories = [counts.category for counts in report.by_prompt[: len(report.samples)]]
    return [report.samples[index] for index in interleaved_indices(categories)[:_NUM_SAMPLES]]


def _csv(report: Report) -> str:
    rows = [asdict(counts) for counts in report.by_prompt]
    for row in rows:
        del row["prompt_key"]  # a spreadsheet would round its 19 digits
    for row, sample in zip(rows, report.samples, strict=False):
        row["prompt"] = sample.prompt
        row["reply"] = "".join(text for _, text in sample.pieces)
    file = io.StringIO()
    # Without quotes, a spreadsheet that splits at semicolons would begin a cell in the middle of a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0])
    writer.writerows(map(as_cell, row.values()) for row in rows)
    return "\ufeff" + file.getvalue()  # Excel recognises UTF-8 by this mark
