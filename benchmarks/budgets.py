"""Times whole runs against their budgets, and sets what a doubled budget gained beside its projection.

    python benchmarks/budgets.py 8m 16m
    taskset -c 0 python benchmarks/budgets.py 30m

Each run is the command `draftsmith run --target TARGET --budget TIME`, in a process of its own.
"""

import argparse
import itertools
import subprocess
import sys
import time
from pathlib import Path

from common.engines import SMOLLM2_135M
from common.figures import print_table, with_interval

import draftsmith
from draftsmith.config.budget import budget_seconds
from draftsmith.models.download import download_model
from draftsmith.report.files import read_report


def timed_run(target: str, budget: str, out: Path, flags: list[str]) -> list[object]:
    assert not out.exists(), f"{out} exists, and a run that resumes says nothing about its budget."
    began = time.monotonic()
    command = [sys.executable, "-m", "draftsmith", "run", "--target", target, "--budget", budget, "--out", out]
    subprocess.run([*command, *flags], check=True, stdout=sys.stderr)
    seconds = time.monotonic() - began
    report = read_report(out)
    taken = f"{seconds // 60:.0f}m{seconds % 60:02.0f}s ({seconds / budget_seconds(budget) - 1:+.0%})"
    steps = sum(stage.steps for stage in report.training.values())
    speedup = with_interval(report.overall, "speedup")
    return [budget, report.hardware.threads, taken, f"{report.corpus['conversations']:,}", f"{steps:,}", speedup]


def doubling(shorter: Path, longer: Path) -> list[object]:
    """Both drafters are measured as the shorter run's was, since its projection is for that policy."""
    report = read_report(shorter)
    options = {"policy": report.policy, "max_new_tokens": report.settings.max_new_tokens, "timed_rows": 0}
    before, after = (
        draftsmith.evaluate(drafter=run / "drafter", out=run / "doubling", **options)["overall"]["accepted_length"]
        for run in (shorter, longer)
    )
    projected = with_interval(report.scaling, "doubling_gain", "+")
    return [f"{shorter.name} to {longer.name}", f"`{report.policy}`", f"{before:.2f}", f"{after:.2f}", projected]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("budgets", nargs="+")
    parser.add_argument("--target", default=SMOLLM2_135M)
    parser.add_argument("--engine", default="draftsmith")
    parser.add_argument("--out", type=Path, default=Path("runs/budgets"))
    args = parser.parse_args()
    download_model(args.target, allow_pickle=False)
    rows = [timed_run(args.target, budget, args.out / budget, ["--engine", args.engine]) for budget in args.budgets]
    print_table(["Budget", "Cores", "Time taken", "Prompts", "Steps", "Speedup"], rows)
    pairs = [(a, b) for a, b in itertools.permutations(args.budgets, 2) if budget_seconds(b) == 2 * budget_seconds(a)]
    if rows := [doubling(args.out / a, args.out / b) for a, b in pairs]:
        print_table(["Budgets", "Policy", "Accepted length", "When doubled", "Projected gain"], rows)


if __name__ == "__main__":
    main()
