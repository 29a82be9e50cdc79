"""When one rank fails, no other is left hanging."""

import os
import socket
import subprocess
import sys

import pytest
from helpers.launching import ROOT, command, tiny_job

# Rank 1 fails, while rank 0 waits for the corpus or for gradients.
SCRIPT = """
import os, sys, time
from draftsmith import DraftsmithError
from draftsmith import cli
from draftsmith.corpus.responses import ResponseGenerator
from draftsmith.train.distillation import DistillationTask

def fail(*_, **__):
    raise {error}
if os.environ["RANK"] == "1":
    {place} = fail
try:
    cli.main("run")
finally:
    if os.environ["RANK"] == "1":
        time.sleep(20)  # Then only its message can end rank 0, and not a closed connection.
"""


def flags(models, tmp_path):
    arguments = tiny_job(models, tmp_path, "distillspec")["arguments"]
    names = ["--recipe", "distillspec", "--target", models["target"], "--draft", models["draft"], "--device", "cpu"]
    keys = ["corpus.shard_rows=6", "corpus.max_new_tokens=6", "eval.max_new_tokens=4", "eval.rows=3", "corpus.rows=96"]
    paths = ["--prompts", str(tmp_path / "prompts.jsonl"), "--out", arguments["out"]]
    return [*names, *paths, *(f"--set={key}" for key in keys)]


@pytest.mark.parametrize(
    ("place", "error", "status", "message"),
    [
        ("ResponseGenerator.generate", "DraftsmithError('The disk is full.')", 2, "Process 1 error: The disk is full."),
        ("DistillationTask.forward", "RuntimeError('a bug')", 1, "RuntimeError: a bug"),
    ],
)
def test_a_failure_ends_the_others_with_its_message_though_no_launcher_watches(
    models, tmp_path, place, error, status, message
):
    script = tmp_path / "failing.py"
    script.write_text(SCRIPT.format(place=place, error=error))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    first, second = (
        subprocess.Popen(
            [sys.executable, script, *flags(models, tmp_path)],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": "0"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        assert message in first.communicate(timeout=300)[1]
        assert first.returncode == status and second.poll() is None
    finally:
        first.kill()
        second.kill()


def test_the_launch_scripts_run_under_two_processes_and_print_once(models, tmp_path):
    run = command("ddp", 2, ROOT / "train/distill.py", *flags(models, tmp_path))
    done = subprocess.run(run, capture_output=True, text=True, check=True, timeout=600)
    assert done.stdout.count("Try it") == done.stderr.count("2 processes, under DDP") == 1
    options = ["--drafter", tmp_path / "distillspec/drafter", "--out", tmp_path / "again", "--max-new-tokens", 4]
    benchmark = command("ddp", 2, ROOT / "eval/benchmark.py", *options, "--rows", 3, "--device", "cpu")
    done = subprocess.run(benchmark, capture_output=True, text=True, check=True, timeout=600)
    assert done.stdout.count("3 of 3") == 1


def test_no_thread_of_gloo_outlives_the_interpreter(tmp_path):
    """One that did would now and then abort a process whose work was done."""
    script = tmp_path / "script.py"
    script.write_text(
        "import atexit, pathlib\n"
        "from draftsmith.distributed.process_group import launched_process_group\n"
        "def has_threads():\n"
        "    names = [path.read_text().strip() for path in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "    print('pt_gloo_runloop' in names, flush=True)\n"
        "atexit.register(has_threads)\n"
        "with launched_process_group(on_gpus=False):\n"
        "    has_threads()\n"
    )
    done = subprocess.run(command("ddp", 2, script), capture_output=True, text=True, timeout=300, check=True)
    assert (done.stdout.count("True"), done.stdout.count("False")) == (2, 2)
