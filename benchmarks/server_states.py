"""Training on a server's hidden states: the trainer's idle time, memory and disk, and its weights.

The server is the test double of vLLM, which runs the real target. It is timed on states that it has computed before.

python benchmarks/server_states.py --prompts gsm8k_train.jsonl
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from common.engines import SMOLLM2_135M
from common.figures import print_table
from safetensors.torch import load_file

DOUBLE = Path(__file__).parents[1] / "tests/helpers/vllm_double.py"
LATENCY = 0.5  # seconds for each request, which is longer than a training step
# In bfloat16, torch keeps a oneDNN kernel for each of the last 1,024 matmul shapes. That fills over a gigabyte during
# the first few hundred steps, with or without a server, and would hide a leak.
SMALL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}


class Runs:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.storage = args.out / "shared"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def command(self, name: str, *keys: str, step: str = "train", is_served: bool = True) -> list[str]:
        words = ["-m", "draftsmith", step, "--recipe", "eagle3", "--target", self.args.target, "--threads", "1"]
        server = {"url": f"http://127.0.0.1:{self.port}", "shared_storage_path": str(self.storage)}
        shared = ["corpus.keep_states_gb=0", "eval.policy=chain:3", "train.epochs=1", "train.heldout_rows=8"]
        shared += [f"corpus.server={json.dumps(server)}"] * is_served
        settings = [key if key.startswith("--") else f"--set={key}" for key in (*shared, *keys)]
        return [sys.executable, *words, "--out", str(self.args.out / name), *settings]

    def run(self, name: str, *keys: str, is_served: bool = True) -> tuple[int, int]:
        """Return the trainer's peak memory, and the most bytes that were in the shared folder."""
        memory = disk = 0
        with psutil.Popen(self.command(name, *keys, is_served=is_served), env=os.environ | SMALL_CACHES) as process:
            while process.poll() is None:
                with suppress(OSError, psutil.Error):
                    memory = max(memory, process.memory_info().rss)
                    disk = max(disk, sum(path.stat().st_size for path in self.storage.iterdir()))
                time.sleep(0.01)
        assert process.returncode == 0 and not [*self.storage.iterdir()]
        return memory, disk

    @contextmanager
    def server(self, *flags: str) -> Iterator[None]:
        printed = subprocess.run([*self.command("dry"), "--dry-run"], capture_output=True, text=True, check=True).stderr
        command = shlex.split(next(line for line in printed.splitlines() if line.startswith("vllm serve")))
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen([sys.executable, DOUBLE, *command[1:], *flags], env=environment) as process:
            try:
                yield
            finally:
                process.terminate()

    def result(self, name: str) -> dict:
        return json.loads((self.args.out / name / "stages/draft/stage.json").read_text())["result"]

    def weights(self, name: str) -> torch.Tensor:
        checkpoint = self.args.out / name / f"stages/draft/checkpoint-{self.result(name)['steps']}"
        return torch.cat([each.flatten() for _, each in sorted(load_file(checkpoint / "model.safetensors").items())])


def waiting(runs: Runs) -> None:
    args = runs.args
    rows = []
    with runs.server("--dtype", "bfloat16", "--remember", "--latency", str(LATENCY)):
        for size, concurrencies in ((args.rows, (2, 16)), (10 * args.rows, (16,))):
            # Filling a cache asks for every example once, and from then on the double remembers it.
            corpus = [f"--prompts={args.prompts}", f"corpus.rows={size}", "corpus.given_answers=1"]
            runs.run(f"corpus-{size}", *corpus, "corpus.keep_states_gb=9", "train.max_steps=1", "drafter.wired=false")
            for concurrency in concurrencies:
                name = f"timed-{size}-{concurrency}"
                keys = [f"--corpus={args.out}/corpus-{size}", f"corpus.server.concurrency={concurrency}"]
                memory, disk = runs.run(name, *keys, "drafter.wired=false", "train.unroll_after=0")
                result = runs.result(name)
                step = f"{result['seconds'] / result['steps']:.2f} s"
                idle = f"{result['server']['idle_fraction']:.1%}"
                rows.append(
                    [f"{result['tokens']:,}", concurrency, step, idle, f"{memory / 1e9:.2f}", f"{disk / 1e6:.0f}"]
                )
    print(f"{args.target}, EAGLE-3, one epoch in steps of 2 examples; each request takes {LATENCY} s")
    print_table(["Tokens", "Requests in flight", "A step", "Idle", "Peak memory, GB", "Peak shared folder, MB"], rows)


def equality(runs: Runs) -> None:
    keys = ["--dtype=float32", "train.max_steps=30", "drafter.wired=false"]
    corpus = f"--corpus={runs.args.out}/served"
    with runs.server():
        runs.run("served", *keys, f"--prompts={runs.args.prompts}", "corpus.rows=24", "corpus.max_new_tokens=32")
    runs.run("live", *keys, corpus, is_served=False)
    runs.run("untrained", *keys, corpus, "train.max_steps=1", "train.learning_rate=1e-12", is_served=False)
    served, live, untrained = map(runs.weights, ("served", "live", "untrained"))
    ratio = (served - live).norm() / (live - untrained).norm()
    print(f"After 30 steps in float32, the weights differ from the live target's by {ratio:.1e} of their change.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", required=True, help="a file with answers")
    parser.add_argument("--target", default=SMOLLM2_135M)
    parser.add_argument("--rows", type=int, default=150, help="the prompts of the smaller corpus")
    parser.add_argument("--out", type=Path, default=Path("runs/server-states"))
    runs = Runs(parser.parse_args())
    waiting(runs)
    equality(runs)


if __name__ == "__main__":
    main()
