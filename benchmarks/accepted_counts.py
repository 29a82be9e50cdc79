"""Count the drafts that another engine accepts from an export, and that Draftsmith accepts from the drafter itself.

    python benchmarks/accepted_counts.py runs/fastdraft/drafter transformers gguf

Decoding is greedy, on the CPU, with a chain of one length. The format `gguf` needs llama-server on PATH.
"""

import argparse
import json
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib import request

import torch
import transformers

import draftsmith
from draftsmith.config.recipe import RuntimeSettings, SamplingParams, TemplateSettings
from draftsmith.drafters.record import read_record
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.policy import PolicySpec
from draftsmith.engine.request import Request
from draftsmith.engine.speculative_config import speculative_config
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.export.engine_support import EngineSupport
from draftsmith.export.loading import load_drafter
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation


class Counts(NamedTuple):
    num_accepted: int
    responses: list[list[int]]
    baseline_responses: list[list[int]] | None = None  # the same engine's, without a drafter

    def __str__(self) -> str:
        return f"{self.num_accepted} of {sum(map(len, self.responses))} tokens were accepted drafts"


class EngineComparison:
    """Each engine decodes the same prompts with the same drafter."""

    def __init__(self, drafter: str, conversations: list[Conversation], max_new_tokens: int) -> None:
        record = read_record(drafter)
        self.drafter = drafter
        self.max_new_tokens = max_new_tokens
        self.spec = ModelSpec(record.target, choose_hardware(RuntimeSettings(device="cpu", dtype="float32")))
        self.target = LanguageModel.load(self.spec)
        self.support = EngineSupport.of(drafter, record, self.spec)
        self.policy = f"chain:{self.support.num_speculative_tokens}"
        chat = ChatTokenizer(self.spec, TemplateSettings())
        self.prompts = [chat.encode(each, first_prompt_messages(each)).token_ids for each in conversations]

    def in_draftsmith(self) -> Counts:
        drafter = load_drafter(self.drafter, self.target)
        config = speculative_config(PolicySpec.parse(self.policy), drafter, SamplingParams())
        engine = Engine(self.target, self.spec.stop_ids, config, drafter, batch_size=len(self.prompts))
        outputs = engine.generate([Request(prompt, self.max_new_tokens) for prompt in self.prompts])
        num_accepted = sum(stats.num_accepted for output in outputs for stats in output.rounds)
        return Counts(num_accepted, [output.token_ids for output in outputs])

    def in_engine(self, format: str) -> Counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "drafter")
            command = draftsmith.export_drafter(self.drafter, format=format, out=folder)
            return self._in_llama_cpp(command, Path(scratch)) if format == "gguf" else self._in_transformers(folder)

    def _in_transformers(self, folder: Path) -> Counts:
        model = self.target.model
        converter = self.support.converter
        assistant = getattr(transformers, converter.transformers_class).from_pretrained(folder, dtype=model.dtype)
        if assistant.can_generate():
            assistant.generation_config.assistant_confidence_threshold = 0  # or it would cut chains short
        stop_ids = sorted(self.spec.stop_ids)
        greedy = {"do_sample": False, "max_new_tokens": self.max_new_tokens, "eos_token_id": stop_ids}

        def generate(**options) -> list[list[int]]:
            outputs = [model.generate(torch.tensor([prompt]), **greedy, **options)[0] for prompt in self.prompts]
            return [output[len(prompt) :].tolist() for prompt, output in zip(self.prompts, outputs, strict=True)]

        forward_passes = []
        with model.register_forward_hook(lambda *_: forward_passes.append(1)):
            responses = generate(assistant_model=assistant, speculation_type=converter.transformers_speculation_type)
        # Each forward pass of the target gives one bonus token, and all other tokens are accepted drafts.
        return Counts(sum(map(len, responses)) - len(forward_passes), responses, generate())

    def _in_llama_cpp(self, command: str, scratch: Path) -> Counts:
        draftsmith.export_drafter(self.spec.name, format="gguf", out=scratch / "target", target=self.spec.name)
        target_file = str(scratch / "target/model.gguf")
        words = [target_file if word == "target.gguf" else word for word in shlex.split(command)]
        drafted = self._complete([*words, "--spec-draft-p-min", "0"])
        baseline = self._complete(["llama-server", "-m", target_file])
        num_accepted = sum(completion["timings"].get("draft_n_accepted", 0) for completion in drafted)
        return Counts(num_accepted, [each["tokens"] for each in drafted], [each["tokens"] for each in baseline])

    def _complete(self, command: list[str]) -> list[dict]:
        """Start llama-server on a free loopback port, and return its completion of each prompt."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        threads = torch.get_num_threads()
        flags = f"--offline --host 127.0.0.1 --port {port} -t {threads} -td {threads} -c 512 --verbosity 1".split()
        options = {"n_predict": self.max_new_tokens, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL) as server:
            try:
                _wait_until_healthy(server, port)
                return [_call(port, "completion", {"prompt": prompt, **options}) for prompt in self.prompts]
            finally:
                server.kill()


def _call(port: int, route: str, body: dict | None = None) -> dict:
    opener = request.build_opener(request.ProxyHandler({}))
    data = json.dumps(body).encode() if body else None
    with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=600) as response:
        return json.load(response)


def _wait_until_healthy(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            _call(port, "health")
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError("llama-server did not start.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("formats", nargs="+", choices=["transformers", "gguf"])
    parser.add_argument("--rows", type=int, default=8, help="The number of built-in prompts.")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    conversations = evaluation_prompts()[: args.rows]
    comparison = EngineComparison(args.drafter, conversations, args.max_new_tokens)
    ours = comparison.in_draftsmith()
    print(f"draftsmith, {comparison.policy}: {ours}.")
    for format in args.formats:
        theirs = comparison.in_engine(format)
        like_baseline = sum(a == b for a, b in zip(theirs.responses, theirs.baseline_responses, strict=True))
        like_ours = sum(a == b for a, b in zip(theirs.responses, ours.responses, strict=True))
        print(
            f"{format}: {theirs}. Of {len(theirs.responses)} responses, {like_baseline} equal that engine's without a "
            f"drafter, and {like_ours} equal Draftsmith's."
        )


if __name__ == "__main__":
    main()
