"""benchmarks/gpu_check.py at its tiny size. Part 1 launches the main job's two commands, offline, as a user does."""

import argparse
import json
import subprocess
import sys
import time

import pytest
from helpers.launching import ROOT

pytestmark = pytest.mark.simulated_gpu  # on a real GPU, run the script itself


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu_check

    return gpu_check


def rows(folder, part):
    return {row["Check"]: row for row in json.loads((folder / "results.json").read_text())[str(part)]["figures"]}


@pytest.mark.parametrize(
    ("part", "checks"),
    [
        (1, ["eagle3: greedy responses are the target's", "adaspec: greedy responses are the target's"]),
        (2, ["A plain step, as a share of the roofline", "A whole EAGLE-3 round of 48 nodes, in plain steps"]),
        (3, ["The KL loss, over its own matmuls", "EAGLE-3 training, as a share of the matmul rate"]),
    ],
    ids=["runs", "decoding", "training"],
)
def test_a_part_passes_and_shows_no_simulated_time(part, checks, tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--shape=tiny", f"--part={part}", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + (tmp_path / f"part-{part}.log").read_text()[-6000:]
    found = rows(tmp_path, part)
    assert all(found[name]["Verdict"] == "passed" or found[name]["Result"] == "not measured" for name in checks)
    assert " ms |" not in done.stdout


def test_it_goes_on_past_a_hang_and_a_crash_and_keeps_the_traceback(gpu_check, tmp_path, monkeypatch):
    checks = [("training.beside_trl", 0), ("a.comparison", 0, True), ("training.missing", 99), ("training.kl_loss", 99)]
    monkeypatch.setitem(gpu_check.PARTS, 3, [gpu_check.Check(*check) for check in checks])
    assert not gpu_check.run_part(3, argparse.Namespace(out=tmp_path, shape="tiny"), time.monotonic())
    found = rows(tmp_path, 3)
    assert found["training.beside_trl"]["Result"].startswith("Stopped after")
    assert found["training.missing"]["Result"].startswith("AttributeError")
    assert [row["Verdict"] for row in found.values()][:4] == ["FAILED", "", "FAILED", ""]
    log = (tmp_path / "part-3.log").read_text()
    assert "Fatal Python error: Aborted" in log and "Traceback" in log


@pytest.mark.parametrize(
    ("shape", "verdicts"), [("8B", ["MISSES THE FLOOR", "meets the floor", "meets the goal"]), ("1B", ["", "", ""])]
)
def test_figures_are_judged_whichever_way_is_better_and_other_parts_are_kept(gpu_check, tmp_path, shape, verdicts):
    machine = {"device": "A double", "dtype": "bfloat16", "torch": "", "transformers": "", "shape": shape}
    for part, (floor, goal, values) in {2: (0.6, 0.8, (0.59, 0.6, 0.9)), 3: (1.2, 1.05, (1.3, 1.1, 1.05))}.items():
        results = gpu_check.Results(tmp_path, part)
        results.clear()
        results.describe(machine)
        for value in values:
            results.add(gpu_check.Figure(str(value), value, "{}", floor, goal))
    assert [[row["Verdict"] for row in rows(tmp_path, part).values()] for part in (2, 3)] == [verdicts] * 2
