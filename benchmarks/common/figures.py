"""Takes timings, and prints figures."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

from draftsmith.models.hardware import Hardware
from draftsmith.utils.timer import seconds_of


def alternate(
    works: Mapping[str, Callable[[], object]], device: torch.device, repeats: int, warm_ups: int = 3
) -> dict[str, float]:
    """Return the median seconds of each. They take turns, so that drift hits all alike."""
    rounds = [{name: seconds_of(work, device) for name, work in works.items()} for _ in range(warm_ups + repeats)]
    return {name: statistics.median(times[name] for times in rounds[warm_ups:]) for name in works}


def print_heading(hardware: Hardware, subject: str) -> None:
    print(f"{subject}; " + "{device}, {dtype}, {threads} threads, torch {torch}".format(**hardware.describe()))


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")


def with_interval(figures: object, name: str, sign: str = "") -> str:
    """`figures` is a part of a report, as a model or as a dict."""
    values = dict(figures)
    figure = f"{values[name]:{sign}.2f}"
    if not values[f"{name}_ci"]:
        return figure
    low, high = values[f"{name}_ci"]
    return f"{figure} [{low:{sign}.2f}, {high:{sign}.2f}]"
