"""Real launches of two processes, for the tests in cluster/ and gpu/."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from draftsmith.config.loader import load_recipe
from draftsmith.drafters.families import FAMILIES
from helpers import tiny

ROOT = Path(__file__).parents[2]
DRIVER = ROOT / "tests/cluster/driver.py"

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed")
BACKENDS = ["ddp", pytest.param("zero2", marks=needs_deepspeed), pytest.param("zero3", marks=needs_deepspeed), "fsdp"]


def command(backend, processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", "--config_file", ROOT / f"recipes/accelerate/{backend}.yaml"]
    options = ["--num_processes", processes, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return list(map(str, [sys.executable, *launch, *options, *arguments]))


def drive(folder, jobs, backend=None, processes=2, check=True):
    """Run the jobs through tests/cluster/driver.py. Without a backend, it runs in one process with no launcher."""
    listing = folder / "jobs.json"
    listing.write_text(json.dumps(jobs))
    started = command(backend, processes, DRIVER, listing) if backend else [sys.executable, DRIVER, listing]
    done = subprocess.run(started, capture_output=True, text=True, timeout=900, env=os.environ)
    assert not (check and done.returncode), done.stderr[-6000:]
    return done


def observations(job, rank):
    return json.loads(Path(f"{job['arguments']['out']}.{rank}.json").read_text())


def tiny_job(models, folder, recipe, name=None, overrides=None, **extras):
    """A step has five examples in micro-batches of two, so two ranks get unequal work, and one empty micro-batch."""
    rows = [{"prompt": f"q{n}" + "?" * (n * 5 % 17), "text": f"text {n} " * 9} for n in range(23)]
    prompts = tiny.write_rows(folder / "prompts.jsonl", rows)
    held_out = tiny.write_rows(folder / "eval.jsonl", [{"prompt": f"e{n}", "category": "ab"[n % 2]} for n in range(5)])
    known = load_recipe(recipe, {})
    keys = {
        "runtime": {"device": "cpu", "dtype": "float32", "threads": 1},
        "corpus": {
            "prompts": prompts,
            "max_new_tokens": 14,
            "shard_rows": 6,
            "keep_states_gb": known.corpus.keep_states_gb,
        },
        "eval": {"prompts": held_out, "max_new_tokens": 8, "timed_rows": 2, "batch_sizes": [], "policy": "chain:2"},
    }
    sizes = {"vocab_size": 80, "width": 64, "mlp_width": 48, "markov_rank": 4}
    options = FAMILIES[known.drafter.family or "standalone"].options
    keys |= {f"drafter.{key}": size for key, size in sizes.items() if key in options}
    steps = {"max_steps": 4, "batch_rows": 5, "micro_batch_rows": 2, "log_steps": 1, "save_steps": 2, "eval_steps": 2}
    for stage in known.stages:
        text = {"text": prompts, "text_row_tokens": 16} if known.stage(stage).text else {}
        keys |= {f"stages.{stage}.{key}": value for key, value in (steps | text | {"learning_rate": 1e-3}).items()}
    arguments = {
        "target": models["target"],
        "draft": known.draft and models["draft"],
        "out": str(folder / (name or recipe)),
        "overrides": keys | (overrides or {}),
    }
    return {"recipe": recipe, "arguments": arguments, **extras}
