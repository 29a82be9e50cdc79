"""Work and memory grow no faster than the job. These count tokens and bytes, and benchmarks/growth.py takes times."""

import json
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny
from helpers.memory import PeakMemory

import draftsmith
from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.responses import ResponseGenerator
from draftsmith.corpus.shards import Example
from draftsmith.engine.output_processor import OutputProcessor
from draftsmith.engine.request import Request, RequestOutput, RoundStats
from draftsmith.eval.exactness import check_exactness
from draftsmith.eval.samples import annotated_sample
from draftsmith.models import free_memory
from draftsmith.prompts import Conversation
from draftsmith.train.distillation import DistillationTask

CPU = torch.device("cpu")


def test_a_long_response_is_detokenized_once(endless_chat, monkeypatch):
    decoded = []
    decode = endless_chat.decode
    monkeypatch.setattr(endless_chat, "decode", lambda token_ids: decoded.append(len(token_ids)) or decode(token_ids))
    output = RequestOutput(0, Request([5], 2001), [40] * 2001, [RoundStats(1, 2, 2, 1)] * 1000, "length")
    sample = annotated_sample(endless_chat, Conversation([{"role": "user", "content": "a"}]), output)
    processor = OutputProcessor(SimpleNamespace(stream=lambda *_: [output]), endless_chat, ["never"])
    streamed = "".join(map(processor.new_text, processor.stream([])))
    assert "".join(text for _, text in sample.pieces) == streamed == "D" * 2001
    assert sum(decoded) < 7 * 2001


def test_the_exactness_check_holds_a_few_logits_at_a_time():
    model = tiny.model(vocab_size=20_000, max_position_embeddings=4096, num_attention_heads=2)
    target = tiny.wrap(model)
    token_ids = torch.randint(20_000, (2000,)).tolist()
    with torch.no_grad():
        expected = model(torch.tensor([[5, *token_ids]])).logits[0, :-1]
    with PeakMemory() as memory:
        result = check_exactness(target, [RequestOutput(0, Request([5], 2000), token_ids)])
    assert result.mismatches == 1 and memory.peak < expected.nbytes / 2
    torch.testing.assert_close(target.reference_logits([5, *token_ids[:-1]], 2000), expected)


def test_turns_that_extend_one_another_are_checked_in_one_pass():
    model = tiny.model()
    first = RequestOutput(0, Request([5, 6], 3), tiny.reference_greedy(model, [5, 6], 3))
    prompt = [5, 6, *first.token_ids, 7]
    right = tiny.reference_greedy(model, prompt, 3)
    second = RequestOutput(0, Request(prompt, 3), [*right[:2], right[2] + 1])
    passes = []
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    result = check_exactness(tiny.wrap(model), [first, second])
    assert (len(passes), result.identical, result.differences[0].reply, result.differences[0].position) == (1, 1, 1, 2)


def test_short_responses_to_long_prompts_attend_from_their_own_tokens_only(monkeypatch):
    target = tiny.wrap(tiny.model(max_position_embeddings=512))
    task = DistillationTask(tiny.feature_drafter("eagle3", target, depth=3), target, TrainSettings())
    examples = [Example(ids, [False] * (len(ids) - 6) + [True] * 6) for ids in tiny.ragged_prompts([8, 150, 400])]
    batch = task.make_batch(examples)
    attend = torch.nn.functional.scaled_dot_product_attention
    lengths = []
    spy = lambda query, *others, **options: lengths.append(query.shape[2]) or attend(query, *others, **options)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    losses = [scores.loss for scores in task.score(batch)]
    assert lengths == [10] * 3
    monkeypatch.setattr("draftsmith.drafters.unrolled._MAX_QUERY_PADDING", 1000)
    torch.testing.assert_close(losses, [scores.loss for scores in task.score(batch)])
    assert min(lengths[3:]) >= 400


@pytest.mark.parametrize("limit_kb", [100, 1000])
def test_hidden_states_stay_within_the_limit_and_the_printed_size(job, tmp_path, monkeypatch, caplog, limit_kb):
    """The responses alone would fit in 100 kB, and with their long prompts they do not."""
    caplog.set_level("INFO", "draftsmith")
    prompts = tiny.write_rows(tmp_path / "long.jsonl", [{"turns": [f"{n}" * 100, "and?"]} for n in range(10, 30)])
    held = []
    generate = ResponseGenerator.generate

    def measure(*arguments):
        for shard in generate(*arguments):
            held.append(sum(each.last.nbytes + each.aux.nbytes for each in shard.hidden_states))
            yield shard

    monkeypatch.setattr(ResponseGenerator, "generate", measure)
    keys = {"corpus.keep_states_gb": limit_kb / 1e6, "eval.policy": "chain:2"}
    run = draftsmith.train_drafter("medusa", **job(draft=None, prompts=prompts, overrides=keys))
    printed = 1000 * float(re.search(r"if they fit: up to ([\d.]+) kB", caplog.text)[1])
    kept = sum(path.stat().st_size for path in run.glob("corpus/states-*/*/*.safetensors"))
    assert max(*held, kept) <= printed <= 1000 * limit_kb
    assert bool(kept) == bool(held[0]) == (limit_kb == 1000)


@pytest.mark.parametrize(
    ("own_group", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/memory.current": 700, "job/memory.stat": "inactive_file 100"}),
        (
            "4:memory:/outside/the/container",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 600, "memory/memory.stat": "rss 1"},
        ),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, own_group, files):
    for name, content in (files | {"own": own_group, "job/step/memory.max": "max"}).items():
        write = tmp_path / name
        write.parent.mkdir(parents=True, exist_ok=True)
        write.write_text(f"{content}\n")
    monkeypatch.setattr(free_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(free_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert free_memory.free_memory(CPU) == 300


def test_slurms_limit_counts(monkeypatch):
    assert free_memory.free_memory(CPU) > 2**27
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "32")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert free_memory.free_memory(CPU) == 0  # This process has more than 64 MB already.


def test_a_cached_model_is_used_after_one_try_at_a_hub_that_never_answers(tmp_path):
    repository = tmp_path / "hub/models--a--b"
    tiny.save(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1"}
        command = [
            sys.executable,
            "-m",
            "draftsmith",
            "generate",
            "--target=a/b",
            "--prompt=a",
            "--device=cpu",
            "--json",
        ]
        done = subprocess.run(
            [*command, "--max-new-tokens=3"], env=environment, capture_output=True, text=True, timeout=90
        )
        assert len(json.loads(done.stdout)["token_ids"]) == 3 and "The Hub does not answer" in done.stderr
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
