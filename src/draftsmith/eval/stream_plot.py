"""Accepted length over an online stage's stream, beside the frozen drafter's on the same replies."""

from pathlib import Path
from typing import Any

import numpy as np

from draftsmith.formats.files import whole_or_absent


def plot_stream(log: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    steps = [entry for entry in log if "stream_rounds" in entry]
    window = max(1, len(steps) // 5)

    def recent(key: str) -> np.ndarray:
        return np.convolve([entry[key] for entry in steps], np.ones(window))[: len(steps)]

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, served = figure.subplots(), np.cumsum([entry["stream_prompts"] for entry in steps])
    for key, label, style in (("stream_rounds", "updated online", "-"), ("stream_frozen_rounds", "frozen", "--")):
        if key in steps[0]:
            axes.plot(served, recent("stream_tokens") / np.maximum(recent(key), 1), style, marker=".", label=label)
    axes.set(xlabel="Prompts decoded", ylabel=f"Accepted length, last {window * steps[0]['stream_prompts']} prompts")
    axes.legend()
    with whole_or_absent(path) as partial:
        figure.savefig(partial, format="png", dpi=120)
