"""Several drafters' reports as one ranking, with paired intervals. Only like is compared with like."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from draftsmith.errors import DraftsmithError
from draftsmith.eval.statistics import PromptCounts, Timing, length_gain, speed_ratio
from draftsmith.models.execution import in_words
from draftsmith.utils.files import write_text
from draftsmith.utils.templates import render

_SETTINGS = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "batch_size")
_FIGURES = ("family", "policy", "lossy", "prompts_in_corpus", "execution", "unfair_speedup", "overall", "by_category")


def comparable(report: dict[str, Any]) -> dict[str, Any]:
    """Reads all that a comparison will, so that a damaged report fails under its own name."""
    comparison_text(compare_reports({"it": report, "itself": report}))
    return report


def compare_reports(reports: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    (first, model), *others = reports.items()
    for name, report in others:
        ours, theirs = _conditions(model), _conditions(report)
        if differing := [key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]]:
            raise DraftsmithError(
                f"{first} and {name} cannot be compared: they differ in {', '.join(sorted(differing))}. "
                "Give `draftsmith compare` the drafters instead, and it measures them alike."
            )
    are_timed = all(report["timings"] for report in reports.values())
    figure = "speedup" if are_timed else "accepted_length"
    ranked = sorted(reports, key=lambda name: -(reports[name]["overall"][figure] or 0))
    return {
        "format_version": 1,
        **{key: model[key] for key in ("target", "prompts", "settings", "hardware")},
        "drafters": {name: {key: reports[name][key] for key in _FIGURES} for name in ranked},
        "pairs": [
            {"first": a, "second": b, **_difference(reports[a], reports[b], are_timed)}
            for a, b in itertools.combinations(ranked, 2)
        ],
    }


def comparison_text(comparison: dict[str, Any]) -> str:
    return render(Path(__file__).with_name("comparison.md.jinja"), **comparison)


def write_comparison(folder: Path, comparison: dict[str, Any]) -> None:
    write_text(folder / "comparison.md", comparison_text(comparison))
    write_text(folder / "comparison.json", json.dumps(comparison, indent=1) + "\n")


def _conditions(report: dict[str, Any]) -> dict[str, Any]:
    conditions = {
        "prompts": [report["prompts_digest"], [prompt["prompt_key"] for prompt in report["by_prompt"]]],
        # A drafter that brings an adapter has a target of its own.
        "target": [report["target_revision"], report["target_change"] is not None and report["drafter_weights"]],
        "dtype": report["hardware"]["dtype"],
        **{name: report["settings"][name] for name in _SETTINGS},
    }
    if timings := report["timings"]:
        conditions["timed prompts"] = [(timing["category"], timing["prompts"]) for timing in timings]
        conditions["hardware"] = report["hardware"]
        if baseline := report["baseline_execution"]:
            conditions["what the baseline ran with"] = in_words(baseline)
    return conditions


def _difference(a: dict[str, Any], b: dict[str, Any], are_timed: bool) -> dict[str, Any]:
    figures = length_gain(*([PromptCounts(**prompt) for prompt in report["by_prompt"]] for report in (a, b)))
    figures["length"] = _reading(figures["accepted_length_gain_ci"], 0, "longer", "shorter")
    if are_timed:
        sides = ([Timing(**t) for t in report[key]] for report in (a, b) for key in ("timings", "baseline_timings"))
        figures |= speed_ratio(*sides)
        figures["speed"] = _reading(figures["speed_ratio_ci"], 1, "faster", "slower")
    return figures


def _reading(interval: list[float] | None, even: float, above: str, below: str) -> str:
    if not interval:
        return "too few prompts to tell"
    return above if interval[0] > even else below if interval[1] < even else "within noise"
