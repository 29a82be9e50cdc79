"""The report's line charts, as SVG to set into its page, which gives them their colours.

They hold only numbers and our own labels, so the page need not escape them.
"""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Line = tuple[Sequence[float], Sequence[float]]

# Stand-ins, since matplotlib takes only real colours.
_INK, _SERIES = "#010101", ("#020202", "#030303", "#040404")
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def speed_chart(by_batch_size: Sequence[Mapping[str, Any]]) -> str:
    sizes = [row["batch_size"] for row in by_batch_size]
    keys = {"With the drafter": "tokens_per_second", "Plain": "baseline_tokens_per_second"}
    lines = {name: (range(len(sizes)), [row[key] for row in by_batch_size]) for name, key in keys.items()}
    return _chart(lines, "Batch size", "Tokens a second, projected", ticks=sizes)


def training_charts(log: Sequence[Mapping[str, Any]]) -> list[str]:
    def line(key: str) -> Line:
        entries = [entry for entry in log if np.isfinite(entry.get(key, np.nan))]
        return [entry["step"] for entry in entries], [entry[key] for entry in entries]

    curves = {
        "Loss, over all depths": {"Training": line("loss")},
        "Held-out first draft accepted": {"Greedy": line("eval_agreement"), "Sampled": line("eval_acceptance")},
        "Held-out loss": {"Held out": line("eval_loss")} if not line("eval_agreement")[0] else {},
    }
    charts = [_chart(lines, "Step", name) for name, lines in curves.items() if any(x for x, _ in lines.values())]
    if steps := [entry for entry in log if "stream_rounds" in entry]:
        charts.append(_stream_chart(steps))
    return charts


def _stream_chart(steps: Sequence[Mapping[str, Any]]) -> str:
    """Accepted length over an online stage's stream, beside the frozen drafter's on the same replies."""

    def recent(key: str) -> np.ndarray:
        return np.convolve([entry[key] for entry in steps], np.ones(max(1, len(steps) // 5)))[: len(steps)]

    served = np.cumsum([entry["stream_prompts"] for entry in steps]).tolist()
    keys = {"Updated online": "stream_rounds", "Frozen": "stream_frozen_rounds"}
    lines = {
        name: (served, (recent("stream_tokens") / np.maximum(recent(key), 1)).tolist())
        for name, key in keys.items()
        if key in steps[0]
    }
    return _chart(lines, "Prompts decoded", "Recent accepted length")


def _chart(lines: Mapping[str, Line], across: str, up: str, ticks: Sequence[int] = ()) -> str:
    from matplotlib import rc_context  # slow to import
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        figure = Figure(figsize=(4, 2.7))
        axes = figure.add_axes((0.16, 0.18, 0.81, 0.76))
        for (name, (x, y)), colour, style in zip(lines.items(), _SERIES, ("-", "--", ":"), strict=False):
            axes.plot(x, y, style, color=colour, marker="o" if len(x) < 12 else "", markersize=4, label=name)
        axes.set(xlabel=across, ylabel=up, ylim=(0, None))
        if ticks:
            axes.set_xticks(range(len(ticks)), list(map(str, ticks)))
        if len(lines) > 1:
            axes.legend()
        figure.savefig(drawn := io.StringIO(), format="svg", transparent=True)
    svg = re.sub(r"(?s)^.*?<svg|<metadata>.*?</metadata>|<style.*?</style>", "", drawn.getvalue())
    svg = svg.replace(_INK, "currentColor")
    for number, colour in enumerate(_SERIES):
        svg = svg.replace(colour, f"var(--series-{number})")
    # Each chart would define its markers under the same ids, which a page may have only once.
    svg = re.sub(r' id="(?![mp][0-9a-f]{10}")[^"]*"', "", svg)
    return f'<svg role="img" aria-label="{up} against {across.lower()}"{svg}'
