"""The simulated device raises where CUDA does, and only there. The tests of what works also run on a real GPU."""

import copy
import io
import subprocess
import sys

import pytest
import torch


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        output = function()
    return graph, output


def ones(*shape):
    return torch.ones(*shape, device="cuda")


MISMATCHES = {
    "add": lambda x: x + torch.ones(4),
    "mm": lambda x: x @ torch.ones(4, 4),
    "cat": lambda x: torch.cat([x, torch.ones(1, 4)]),
    "gather": lambda x: x.gather(0, torch.zeros(1, 4).long()),
    "a CPU tensor indexed by a CUDA one": lambda x: torch.ones(4)[x.long()],
    "embedding": lambda x: torch.nn.Embedding(4, 2)(x.long()),
    "generator": lambda x: torch.randn(2, device="cuda", generator=torch.Generator()),
    "numpy": lambda x: x.numpy(),
}
SYNCS = {
    "item": lambda x: x.sum().item(),
    "a mask": lambda x: x[x > 0],
    "setting indexed elements": lambda x: x.__setitem__(x[0].long(), 1),
}
COPIES = {
    "a list as index": lambda x: x[[0, 1]],
    "tolist": lambda x: x.tolist(),
    "a constant": lambda x: torch.tensor([1], device="cuda"),
    "setting one element": lambda x: x.__setitem__((0, 0), 1),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_device_mismatch_raises(name, faults):
    with pytest.raises((RuntimeError, TypeError), match=r"cpu|CPU"):
        MISMATCHES[name](ones(4, 4))
    faults.clear()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("name", SYNCS)
def test_a_sync_invalidates_a_capture(name, faults, monkeypatch):
    from cuda_sim.state import Device, device

    for field in ("stream", "allocating_to_pools", "generator_is_capturing"):  # which the failure leaves behind
        monkeypatch.setattr(device, field, getattr(Device(), field))
    x = ones(4, 4)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: SYNCS[name](x))
    assert "not permitted when stream is capturing" in faults.pop()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_to_or_from_the_host_is_refused_in_a_capture(name, faults):
    x = ones(4, 4)
    with pytest.raises(RuntimeError, match="Cannot copy between CPU and CUDA"):
        captured(lambda: COPIES[name](x))
    faults.clear()


@pytest.mark.simulated_gpu
def test_a_replay_over_freed_memory_raises(faults):
    weights = [ones(3)]
    graph, _ = captured(lambda: weights[0] * 2)
    weights.clear()
    with pytest.raises(RuntimeError, match="freed memory"):
        graph.replay()
    faults.clear()


@pytest.mark.simulated_gpu
def test_a_replay_over_a_freed_cublas_workspace_raises(faults, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "workspace_pool", None)
    x = ones(4, 4)
    first, second = captured(lambda: x @ x), captured(lambda: x @ x)
    del first
    with pytest.raises(RuntimeError, match="cuBLAS workspace"):
        second[0].replay()
    faults.clear()


@pytest.mark.simulated_gpu
def test_a_replay_spoils_the_outputs_of_its_pools_other_graphs():
    x = ones(2)
    first, output = captured(lambda: x + 1)
    second, _ = captured(lambda: x + 2, first.pool())
    first.replay()
    assert output.tolist() == [2, 2]
    second.replay()
    assert output.isnan().all()


@pytest.mark.simulated_gpu
def test_a_process_that_catches_a_fault_still_fails():
    program = "import torch\ntry: torch.ones(2, device='cuda') + torch.ones(2)\nexcept RuntimeError: pass"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and "same device" in done.stderr


def test_a_capture_changes_nothing_and_each_replay_does():
    counts = ones(2)
    with torch.inference_mode():
        graph, output = captured(lambda: torch.where(counts.add_(1) > 2, 7, counts) * torch.tensor(2.0))
        assert counts.tolist() == [1, 1]
        graph.replay()
        graph.replay()
    assert counts.tolist() == [3, 3] and output.tolist() == [14, 14]


def test_memory_is_counted_once_for_a_tensor_and_its_views():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    views = ones(1024).chunk(4)
    assert torch.cuda.memory_allocated() - before == 4096
    del views
    assert torch.cuda.memory_allocated() == before and torch.cuda.max_memory_allocated() - before == 4096


def test_autocast_follows_cudas_lists():
    with torch.autocast("cuda", torch.bfloat16):
        product = ones(4, 4) @ ones(4, 4)
        assert product.dtype == torch.bfloat16 and product.sum().dtype == product.softmax(-1).dtype == torch.float32


def test_a_model_trains_and_is_saved_as_on_the_cpu():
    on_cpu = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.RMSNorm(4), torch.nn.Linear(4, 1))
    on_gpu, x = copy.deepcopy(on_cpu).cuda(), torch.randn(3, 4)
    on_gpu(x.cuda()).sum().backward()
    on_cpu(x).sum().backward()
    for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
    torch.save(copy.deepcopy(on_gpu).state_dict(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["0.weight"].is_cuda
