"""The model card. It quotes a report only for the very weights, and the very target, that the report measured."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import BUILT_IN
from draftsmith.export.engines import EngineSupport
from draftsmith.export.loading import DrafterRecord, Measured, describe_change, read_record, weights_digest
from draftsmith.models.model_spec import ModelSpec, find_file
from draftsmith.report.files import read_report, verdict
from draftsmith.utils.files import write_text
from draftsmith.utils.templates import render

_FIGURES = {
    "accepted_length": "Accepted length",
    "acceptance_rate": "Acceptance rate",
    "speedup": "Speedup",
    "tokens_per_second": "Tokens per second",
}


def write_card(folder: Path, record: DrafterRecord, target: ModelSpec) -> None:
    """For a folder on this machine."""
    write_text(folder / "README.md", card(folder, record, target, record.export.measured if record.export else None))


def card(folder: Path, record: DrafterRecord, target: ModelSpec, measured: Measured | None, repo: str = "") -> str:
    servable, name, here = EngineSupport.of(str(folder), record, target), record.target or "TARGET", repo or "."
    uses = []
    for format in servable.formats:
        steps, drafter = [], here
        if format not in (record.format, "draftsmith"):
            drafter = f"drafter-{format}" if repo else f"../drafter-{format}"
            steps = ["draftsmith", "export", here, "--target", name, "--format", format, "--out", drafter]
        elif format == "gguf" and repo:
            steps, drafter = ["hf", "download", repo, "--local-dir", "drafter"], "drafter"
        commands = [shlex.join(steps)] * bool(steps) + [servable.command(format, name, drafter)]
        uses.append({"format": format, "commands": "\n".join(commands), "caveat": servable.caveat(format)})
    uses.sort(key=lambda use: use["format"] != record.format)
    return render(
        Path(__file__).with_name("card.md.jinja"),
        metadata=repo and _metadata(record, servable.kind, measured, repo),
        licence=repo and _licence(target),
        record=record,
        change=None if record.target_change is None else describe_change(record.target_change),
        measured=measured,
        uses=uses,
    )


def find_measured(drafter: str, target_revision: str, given: Path | None = None) -> Measured | None:
    """From the report that is given, or that of the drafter's run, or else the one that its export was made with."""
    record, digest = read_record(drafter), weights_digest(drafter)
    export = record.export if record and record.export and record.export.weights == digest else None
    weights = {digest, export and export.source_weights} - {None}

    def quote(report: dict[str, Any]) -> Measured:
        if report["drafter_weights"] not in weights or report["target_revision"] != target_revision:
            raise DraftsmithError(
                f"The card cannot quote {given}: it measured other weights or another target. "
                "Make a report with `draftsmith eval`."
            )
        return _summary(report)

    if given:
        return read_report(given, quote)
    if Path(drafter).is_dir():
        with suppress(DraftsmithError):
            return read_report(Path(drafter).resolve().parent / "report", quote)
    return export.measured if record and export and record.target_revision == target_revision else None


def _summary(report: dict[str, Any]) -> Measured:
    overall, settings, is_built_in = report["overall"], report["settings"], report["prompts"] == [BUILT_IN]
    decoding = "temperature {temperature}, top-p {top_p}, top-k {top_k}" if settings["temperature"] else "greedy"
    stages = (report.get("training") or {}).values()
    conditions = {
        "Prompts": "Draftsmith's built-in, model-written" if is_built_in else "The publisher's own",
        "Policy": report["policy"],
        "Decoding": f"{decoding}, batch {{batch_size}}, up to {{max_new_tokens}} new tokens".format(**settings),
        "Hardware": "{device}, {dtype}, {threads} thread(s), torch {torch}".format(**report["hardware"]),
        "Draftsmith": report["versions"]["draftsmith"],
        "Training": "; ".join("{steps:,} steps on {tokens:,} tokens".format(**stage) for stage in stages),
    }
    return Measured(
        verdict=verdict(report),
        figures={name: round(overall[name], 3) for name in _FIGURES if overall[name] is not None},
        conditions={name: value for name, value in conditions.items() if value},
    )


def _metadata(record: DrafterRecord, kind: str, measured: Measured | None, repo: str) -> str:
    figures, prompts = (measured.figures, measured.conditions["Prompts"]) if measured else ({}, "")
    subject = "text-generation", "draftsmith-report", f"{prompts} prompts"
    results = [
        EvalResult(*subject, name, value, metric_name=f"{_FIGURES[name]} in Draftsmith's loop")
        for name, value in figures.items()
    ]
    return ModelCardData(
        base_model=record.target or None,
        library_name=record.format,
        tags=["speculative-decoding", "draftsmith", kind],
        model_name=repo.partition("/")[2],
        eval_results=results or None,
    ).to_yaml()


def _licence(target: ModelSpec) -> str:
    """As the target's own card states it."""
    try:
        page = path.read_text(encoding="utf-8-sig") if (path := find_file(target.name, "README.md")) else ""
        stated = yaml.safe_load(re.split(r"(?m)^---\s*$", page)[1])
        return str(stated.get("license_name") or stated["license"])
    except (OSError, ValueError, LookupError, AttributeError, yaml.YAMLError):
        return "not found in the target's card"
