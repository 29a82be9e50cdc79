"""Exports in vLLM's own code, from the very command that `export` prints. `make test-engines` runs this."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import exported
import pytest
import torch
from exported import DEPTH, REDUCED

import draftsmith

INSTALLED, ANCHOR = Path(sys.prefix, "engines"), 30
SPECULATORS_EAGLE = {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True, "rms_norm_eps": 0.01}
PAPER_EAGLE = {"fc_norm": False, "norm_output": False, "own_embeddings": True}

# The family, the format, the target's architecture and the drafter's sizes.
CASES = {
    **{
        f"{family}-{format}-{name}": (family, format, "llama", sizes)
        for family in ("eagle3", "dflash", "dspark")
        for format in ("vllm", "speculators")
        for name, sizes in (("reduced", REDUCED | {"layers": 2}), ("whole", {}))
    },
    **{f"eagle3-{rope}": ("eagle3", "vllm", rope, {}) for rope in ("llama-linear", "llama-llama3", "llama-yarn")},
    "eagle3-own-head": ("eagle3", "vllm", "qwen3", REDUCED | {"train_head": True, "key_value_heads": 4}),
    "eagle3-repeated-layer": ("eagle3", "vllm", "llama", {"feature_layers": [0, 3, 3]}),
    "eagle3-as-speculators-trains": ("eagle3", "vllm", "llama", {"foreign": SPECULATORS_EAGLE}),
    "eagle3-as-in-the-paper": ("eagle3", "vllm", "llama", {"foreign": PAPER_EAGLE}),
    "eagle3-qwen3-layer": ("eagle3", "vllm", "llama", {"foreign": {"qk_norm": True}}),
    "dflash-own-head": ("dflash", "vllm", "llama-yarn", {"train_head": True}),
    "standalone": ("standalone", "vllm", "llama-llama3", {}),
    "medusa": ("medusa", "vllm", "llama", {"layers": 2}),
    "medusa-reduced": ("medusa", "vllm", "llama", REDUCED),
    "medusa-borrowed-head": ("medusa", "vllm", "llama", REDUCED | {"train_head": False}),
}


def job(folder, family, format, architecture, sizes):
    target = exported.target(folder / "target", architecture, head_dim=32)
    source = exported.drafter(folder / "drafter", target, family, **sizes)
    command = shlex.split(draftsmith.export_drafter(source, format=format, out=folder / "export", threads=1))
    assert command[:4] == ["vllm", "serve", target, "--speculative-config"]
    text = exported.text(exported.loaded(target), range(6))
    inputs = {"states": text.features[0].chunk(6, -1), "hidden": text.hidden[0], "tokens": text.tokens[0]}
    return {"target": target, "speculative": json.loads(command[4]), "anchor": ANCHOR, **inputs}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """vLLM is slow to import, so each version takes all its cases at once."""
    folder, found = tmp_path_factory.mktemp("vllm"), {}
    jobs = {name: job(folder / name, *case) for name, case in CASES.items()}
    jobs["lacks-a-tensor"] = job(folder / "lacks-a-tensor", *CASES["eagle3-vllm-reduced"])
    exported.edit_tensors(folder / "lacks-a-tensor/export", "norm.weight", "d2t")
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CACHE_ROOT": str(INSTALLED / "vllm-cache")}
    for places in (["vllm"], ["vllm-medusa", "vllm"]):
        torch.save({k: v for k, v in jobs.items() if ("medusa" in k) == ("vllm-medusa" in places)}, folder / "jobs")
        path = os.pathsep.join(str(INSTALLED / place) for place in places)
        command = [sys.executable, Path(__file__).with_name("vllm_probe.py"), folder / "jobs", folder / "results"]
        subprocess.run(command, env=os.environ | settings | {"PYTHONPATH": path}, check=True, timeout=900)
        found |= torch.load(folder / "results")
    return folder, found


@pytest.mark.parametrize("name", CASES)
def test_it_loads_every_parameter_and_gives_our_logits(results, name):
    folder, result = results[0] / name, results[1][name]
    assert "error" not in result, result["error"]
    assert result["unset"] == []
    ours, theirs = exported.logits(folder / "drafter", str(folder / "target"))[:DEPTH, ANCHOR], result["logits"]
    if "medusa" in name:  # its heads are whole, with rows that never win for the tokens outside our vocabulary
        assert theirs.argmax(-1).tolist() == ours.argmax(-1).tolist()
        theirs = theirs.where(ours.isfinite(), ours)
    else:
        assert result["contexts"][0] == result["contexts"][1]
    exported.assert_same(theirs, ours)


def test_a_missing_tensor_would_be_seen(results):
    assert sorted(results[1]["lacks-a-tensor"]["unset"]) == ["draft_id_to_target_id", "model.norm.weight"]
