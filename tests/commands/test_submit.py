"""slurm/submit.sh on a login node without a GPU. sbatch is a test double here, and tests/cluster has the real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.launching import ROOT


@pytest.fixture
def submit(models, tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/jobs"\necho 7\n')
    sbatch.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def submitted(*options):
        """Return the script's outcome, and the words of each job."""
        (tmp_path / "jobs").write_text("")
        run = ["--recipe", "medusa", "--target", models["target"], "--device", "cuda"]
        command = [ROOT / "slurm/submit.sh", "--out", tmp_path / "run", *options, "--", *run]
        done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        return done, [line.split() for line in (tmp_path / "jobs").read_text().splitlines()]

    return submitted


@pytest.mark.parametrize(
    ("options", "decoding", "training"),
    [
        ([], ["--gpus-per-node=1", "--mem=32G"], ["--gpus-per-node=8", "--mem=256G"]),
        (
            ["--gpu-type", "h100", "--mem", "1T"],
            ["--gpus-per-node=h100:1", "--mem=1T"],
            ["--gpus-per-node=h100:8", "--mem=1T"],
        ),
        (["--mem", "default"], ["--gpus-per-node=1"], ["--gpus-per-node=8"]),
    ],
)
def test_jobs_ask_for_memory_and_a_type_of_gpu(submit, options, decoding, training):
    done, jobs = submit("--gpus", "8", *options)
    asked = [[word for word in job if word.startswith(("--gpus", "--mem"))] for job in jobs]
    assert asked == [decoding, training, decoding], done.stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--mem", "lots"],
        ["--gpu-type", "a b"],
        ["--server", "--max-model-len '8"],
        ["--server-env", "nowhere.sh"],
        *(["--setting", setting] for setting in ("--batch-size 'x", "--batch-size many", "--bach 1", "--policy bush")),
    ],
    ids=" ".join,
)
def test_a_mistake_is_refused_before_anything_is_queued(submit, options):
    done, jobs = submit(*options)
    assert (done.returncode, jobs) == (2, []) and f"error: {options[0]}" in done.stderr
