"""The shipped sbatch files, on a real SLURM of two nodes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers import tiny
from helpers.launching import ROOT

pytestmark = [
    pytest.mark.skipif(not (shutil.which("slurmctld") and shutil.which("munged")), reason="SLURM is not installed"),
    pytest.mark.skipif(Path("/etc/passwd").stat().st_uid != os.geteuid(), reason="SLURM's daemons need root"),
]


@pytest.fixture(scope="module")
def slurm():
    """Yield a function that runs a command on the cluster. munge refuses pytest's folder, which is too private."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([ROOT / "tests/cluster/start_slurm.sh", folder], **pipes) as cluster:
            assert cluster.stdout.readline() == "2 idle\n"
            # Jobs must find Python by --env, and not by this process's PATH.
            variables = {"SLURM_CONF": f"{folder}/slurm.conf", "DRAFTSMITH_MASTER": "127.0.0.1", "PATH": os.defpath}

            def run(*command):
                done = subprocess.run(
                    list(map(str, command)), env=os.environ | variables, capture_output=True, text=True
                )
                assert not done.returncode, done.stderr
                return done.stdout

            yield run


@pytest.fixture
def submit(slurm, models, tmp_path):
    """The checkout, the inputs and the run folder all have spaces in their paths."""
    project = tmp_path / "my project"
    project.mkdir()
    for name in ("slurm", "recipes", "data", "train", "eval"):
        shutil.copytree(ROOT / name, project / name)
    (project / "my env.sh").write_text(f'export PATH="{Path(sys.executable).parent}:$PATH"\n')
    prompts = tiny.write_rows(project / "my prompts.jsonl", [{"prompt": f"q{n}"} for n in range(30)])
    target = shutil.copytree(models["target"], project / "my target")
    out = project / "my run 100%"
    keys = "corpus.max_new_tokens=12 corpus.shard_rows=8 train.save_steps=20 eval.max_new_tokens=8 eval.rows=4"

    def submitted(*options, steps, run_flags=()):
        flags = ["--recipe", "eagle3", "--target", target, "--prompts", prompts, "--dtype", "float32", *run_flags]
        flags += [
            f"--set={key}"
            for key in [*keys.split(), "eval.timed_rows=2", "eval.batch_sizes=[]", f"train.max_steps={steps}"]
        ]
        given = ["--out", out, "--env", project / "my env.sh", "--partition", "spare", "--gpus", 0, "--cpus", 1]
        printed = slurm(project / "slurm/submit.sh", *given, *options, "--", *flags)
        return dict(line.split() for line in printed.splitlines())

    submitted.out = out
    submitted.prompts = prompts
    return submitted


def logs(out):
    return "\n".join(f"{path.name}:\n{path.read_text()[-3000:]}" for path in sorted(out.glob("logs/*")))


def wait_until(condition, slurm, out):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline and (slurm("squeue", "--noheader") or condition()), logs(out)
        time.sleep(0.3)


def newest_checkpoint(out):
    return max((int(path.name.split("-")[1]) for path in out.glob("stages/draft/checkpoint-*")), default=0)


def test_corpus_training_and_benchmark_reach_a_report_through_the_time_limit_and_a_preemption(slurm, submit):
    out = submit.out
    quick = f"--max-new-tokens 6 --rows 3 --timed-rows 1 --batch-sizes '' --prompts '{submit.prompts}'"
    settings = ["--setting", quick, "--setting", f"{quick} --batch-size 2"]
    jobs = submit("--parts", 2, "--nodes", 2, *settings, steps=300)
    wait_until(lambda: newest_checkpoint(out), slurm, out)
    slurm("scancel", "--batch", "--signal=USR1", jobs["train"])  # as SLURM does before the time limit
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", jobs["train"]), slurm, out)
    stopped_at = newest_checkpoint(out)
    wait_until(lambda: newest_checkpoint(out) > stopped_at, slurm, out)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: not slurm("squeue", "--noheader"), slurm, out)

    assert re.search("JobState=COMPLETED.*Restarts=2", slurm("scontrol", "show", "job", jobs["train"]), re.S), logs(out)
    log = (out / f"logs/train-{jobs['train']}.log").read_text()
    assert log.count("Stopped by SIGTERM") >= 2 and log.count("Requeueing job") == 1
    assert f"Resuming from {out}/stages/draft/checkpoint-{stopped_at}." in log
    assert "25 examples, already in" in log  # The array wrote all of it, and five prompts are held out.
    report = json.loads((out / "report/report.json").read_text())
    assert (report["processes"], report["lossless"]["identical"], report["corpus"]["rows"]) == (2, 4, 25)
    logged = [entry["step"] for entry in report["training"]["draft"]["log"] if "loss" in entry]
    assert logged == list(range(10, 301, 10))
    benchmarks = [json.loads((out / f"benchmark/{task}/report.json").read_text()) for task in (0, 1)]
    assert [(one["settings"]["batch_size"], one["prompts"]) for one in benchmarks] == [
        (size, [submit.prompts]) for size in (1, 2)
    ]


def test_with_a_budget_the_training_job_sizes_and_writes_the_corpus(slurm, submit):
    out = submit.out
    quick = "--max-new-tokens 6 --rows 2 --timed-rows 0"
    budget = ["--budget=5m", "--set=corpus.more_prompts=false", "--set=eval.policy=chain:2"]
    submit("--parts", 1, "--setting", quick, steps=4, run_flags=budget)
    wait_until(lambda: not slurm("squeue", "--noheader"), slurm, out)
    assert "the job that trains will write it" in logs(out) and json.loads((out / "run.json").read_text())["is_sized"]
    assert json.loads((out / "report/report.json").read_text())["corpus"]["rows"] == 25, logs(out)


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, submit):
    out = submit.out
    jobs = submit("--parts", 1, "--mem", "3G", steps=100_000)
    wait_until(lambda: newest_checkpoint(out), slurm, out)
    assert "MinMemoryNode=3G" in slurm("scontrol", "show", "job", jobs["train"])
    slurm("scancel", jobs["train"])
    wait_until(lambda: not slurm("squeue", "--noheader"), slurm, out)
    assert re.search("JobState=CANCELLED.*Restarts=0", slurm("scontrol", "show", "job", jobs["train"]), re.S)
    assert "Stopped by SIGTERM" in logs(out)


def test_a_server_runs_beside_the_training_job_and_ends_with_it(slurm, submit, tmp_path):
    """`vllm` is the test double, which demands the job's key."""
    vllm = tmp_path / "vllm's bin/vllm"
    vllm.parent.mkdir()
    note = f'echo "$$ $SLURMD_NODENAME $VLLM_API_KEY" > "{tmp_path}/server"'
    vllm.write_text(f'#!/bin/sh\n{note}\nexec "{sys.executable}" "{ROOT}/tests/helpers/vllm_double.py" "$@"\n')
    vllm.chmod(0o755)
    (tmp_path / "vllm.sh").write_text(f'export PATH="{vllm.parent}:$PATH"\n')
    out = submit.out
    jobs = submit("--server", "--max-model-len '256'", "--server-env", tmp_path / "vllm.sh", steps=4)
    wait_until(lambda: not slurm("squeue", "--noheader"), slurm, out)

    job = slurm("scontrol", "show", "job", jobs.pop("train"))
    assert "JobState=COMPLETED" in job and not jobs, logs(out)
    process, node, key = (tmp_path / "server").read_text().split()
    assert f"BatchHost={node}" not in job and not psutil.pid_exists(int(process))
    assert "context has 256 tokens" in logs(out) and key not in logs(out)
    assert json.loads((out / "report/report.json").read_text())["overall"]["rounds"]
    assert not [*(out / "hidden-states").iterdir()]
