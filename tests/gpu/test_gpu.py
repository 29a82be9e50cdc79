"""What only a GPU can show. Random weights; skipped without one."""

import json

import pytest
import tiny
import torch
from accelerate import dispatch_model

import draftsmith
from draftsmith.config import Sampling
from draftsmith.decode.engine import Request
from draftsmith.drafters.lookup import Lookup
from draftsmith.drafters.recycling import Recycling
from draftsmith.target.head import Head
from draftsmith.train.loss import States, distillation_loss
from draftsmith.train.objectives import forward_kl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

REQUESTS = [
    Request(prompt, 20 + 3 * seed, seed) for seed, prompt in enumerate(tiny.ragged_prompts((2, 9, 4, 250, 5, 3, 8)))
]


def decode(name, kind, policy, sampling, **runtime):
    stock = tiny.architecture(name).cuda()
    target = tiny.wrap(stock, device="cuda", **runtime)
    draft = tiny.standalone(tiny.noisy_copy(stock), device="cuda", **runtime)
    drafter = {"lookup": Lookup(), "recycling": Recycling(target), "draft": draft}.get(kind)
    return [reply.token_ids for reply in tiny.engine(target, drafter, policy, sampling, 6).generate(REQUESTS)]


@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(temperature=0.8, top_p=0.9)], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("kind", "policy"),
    [(None, None), ("lookup", "chain:3"), ("recycling", "tree:5"), *(("draft", p) for p in tiny.POLICIES)],
)
def test_graphed_rounds_emit_the_tokens_of_eager_ones(kind, policy, sampling, monkeypatch, caplog):
    eager, replays, replay = decode("gemma2", kind, policy, sampling, graphs=False), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    assert decode("gemma2", kind, policy, sampling, compile=False) == eager
    assert replays and "capture failed" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3-moe", "gemma3", "gpt2"])
def test_compiled_and_graphed_output_is_transformers(name):
    stock = tiny.architecture(name).cuda()
    expected = [tiny.stock_greedy(stock, request.prompt, request.max_new_tokens) for request in REQUESTS]
    assert decode(name, "draft", "tree:12", tiny.GREEDY) == expected


def test_the_compiled_loss_gives_the_cpus_gradients():
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in ((300, 16), (500, 16), (300, 24), (500, 24))]

    def gradients(device):
        hidden, weight, *teacher = (tensor.to(device, copy=True).requires_grad_() for tensor in tensors)
        labels = torch.zeros(300, dtype=torch.long, device=device)
        total, _ = distillation_loss(
            States(hidden, Head(weight)), States(teacher[0], Head(teacher[1])), labels, forward_kl
        )
        return [gradient.cpu() for gradient in torch.autograd.grad(total, (hidden, weight))]

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_whole_run(job, dtype):
    run = draftsmith.run("adaspec", **job(runtime__device="cuda", runtime__dtype=dtype, train__on_policy=0.5))
    report = json.loads((run / "report/report.json").read_text())
    assert report["hardware"]["device"] == torch.cuda.get_device_name()
    assert report["lossless"]["mismatches"] == 0


@pytest.mark.parametrize("recipe", ["medusa", "medusa2", "hydra++", "kangaroo", "eagle3", "dflash", "dspark"])
def test_each_grown_family_trains_and_decodes_in_graphs(job, recipe, caplog):
    run = draftsmith.run(recipe, **job(draft=None, runtime__device="cuda", runtime__dtype="auto"))
    report = json.loads((run / "report/report.json").read_text())
    assert report["lossless"]["mismatches"] == 0 and "capture failed" not in caplog.text


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_target_spread_over_two_gpus():
    stock = tiny.model().cuda()
    expected = [tiny.stock_greedy(stock, request.prompt, request.max_new_tokens) for request in REQUESTS]
    drafter = tiny.standalone(tiny.noisy_copy(stock), device="spread")
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    dispatch_model(stock, first | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1))
    replies = tiny.engine(tiny.wrap(stock, device="spread"), drafter, "tree:6", batch_size=3).generate(REQUESTS)
    assert [reply.token_ids for reply in replies] == expected
