"""vLLM's own code loads the exports, given the command that `export` prints. `make test-engines` runs this."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import exported, mtp_targets, tiny
from helpers.exported import DEPTH, REDUCED

import draftsmith
from draftsmith.config.recipe import ServerSettings
from draftsmith.corpus.served_model import server_command
from draftsmith.models.model_spec import ModelSpec

INSTALLED = Path(sys.prefix, "engines")
BESIDE_VLLM = [Path(sys.prefix, "apart/torchvision"), Path(__file__).parents[1]]
ANCHOR = 30
SPECULATORS_EAGLE = {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True, "rms_norm_eps": 0.01}
PAPER_EAGLE = {"fc_norm": False, "norm_output": False, "own_embeddings": True}
MIXED_WINDOWS = {"sliding_window": 64, "sliding_layers": (0,), "causal_layers": (0,)}  # the probe has no window

# The family, the format, the target's architecture and the drafter's settings.
CASES = {
    **{
        f"{family}-{format}-{name}": (family, format, "llama", drafter_settings)
        for family in ("eagle3", "dflash", "dspark")
        for format in ("vllm", "speculators")
        for name, drafter_settings in (("reduced", REDUCED | {"layers": 2}), ("whole", {}))
    },
    **{f"eagle3-{rope}": ("eagle3", "vllm", rope, {}) for rope in ("llama-linear", "llama-llama3", "llama-yarn")},
    "eagle3-own-head": ("eagle3", "vllm", "qwen3", REDUCED | {"train_head": True, "key_value_heads": 4}),
    "eagle3-repeated-layer": ("eagle3", "vllm", "llama", {"feature_layers": [0, 3, 3]}),
    "eagle3-as-speculators-trains": ("eagle3", "vllm", "llama", {"foreign": SPECULATORS_EAGLE}),
    "eagle3-as-in-the-paper": ("eagle3", "vllm", "llama", {"foreign": PAPER_EAGLE}),
    "eagle3-qwen3-layer": ("eagle3", "vllm", "llama", {"foreign": {"qk_norm": True}}),
    "dflash-own-head": ("dflash", "vllm", "llama-yarn", {"train_head": True}),
    "dflash-mixed-windows": ("dflash", "vllm", "llama", {"layers": 2, "foreign": MIXED_WINDOWS}),
    "dflash-causal": ("dflash", "vllm", "llama", {"layers": 2, "foreign": {"causal_layers": (0, 1)}}),
    "dflash-from-anchor": ("dflash", "vllm", "llama", {"layers": 1, "foreign": {"sample_from_anchor": True}}),
    **{
        f"dspark-after-anchor-{format}": (
            "dspark",
            format,
            "llama",
            {"layers": 1, "foreign": {"sample_from_anchor": False}},
        )
        for format in ("vllm", "speculators")
    },
    **{f"dflash2-{format}": ("dflash2", format, "llama", {"layers": 2}) for format in ("vllm", "speculators")},
    "eagle3-window": ("eagle3", "vllm", "llama", {"sliding_window": 16, "rope_theta": 1e9}),
    "standalone": ("standalone", "vllm", "llama-llama3", {}),
    "medusa": ("medusa", "vllm", "llama", {"layers": 2}),
    "medusa-reduced": ("medusa", "vllm", "llama", REDUCED),
    "medusa-shared-head": ("medusa", "vllm", "llama", REDUCED | {"train_head": False}),
    **{f"mtp-{name}": ("mtp", "vllm", name, {}) for name in mtp_targets.TARGETS},
}


def job(folder, family, format, architecture, drafter_settings):
    if family == "mtp":
        # vLLM gives MiMo-V2 a window that is one token shorter than in transformers and SGLang, so it is out of reach.
        window = {"sliding_window_size": 98} if architecture == "mimo-v2" else {}
        target = mtp_targets.save(folder / "target", architecture, **window)
    else:
        target = exported.target(folder / "target", architecture, head_dim=32)
    source = exported.drafter(folder / "drafter", target, family, **drafter_settings)
    options = {"format": format, "out": folder / "export", "threads": 1, "trust_remote_code": True}
    command = shlex.split(draftsmith.export_drafter(source, **options))
    served = str(folder / "export") if family == "mtp" else target
    assert command[:4] == ["vllm", "serve", served, "--speculative-config"]
    model = exported.loaded(target)
    batch = exported.training_batch(model, range(model.config.num_hidden_layers))
    return {
        "target": served,
        "speculative_config": json.loads(command[4]),
        "layer_inputs": batch.hidden_states.aux[0].split(model.hidden_size, -1),
        "last_hidden_state": batch.hidden_states.last[0],
        "token_ids": batch.token_ids[0],
        "anchor": ANCHOR,
    }


def extraction_job(folder):
    spec = ModelSpec(exported.target(folder / "target"), tiny.hardware())
    settings = ServerSettings(url="http://localhost:8000", shared_storage_path=folder / "states")
    command = shlex.split(server_command(spec, settings, [4, 1]))
    flags = {key: command[command.index(f"--{key}-config") + 1] for key in ("speculative", "kv-transfer")}
    return {
        "target": command[2],
        **{f"{key.replace('-', '_')}_config": json.loads(text) for key, text in flags.items()},
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """vLLM is slow to import, so each version takes all its cases at once."""
    folder = tmp_path_factory.mktemp("vllm")
    found = {}
    jobs = {name: job(folder / name, *case) for name, case in CASES.items()}
    jobs["lacks-a-tensor"] = job(folder / "lacks-a-tensor", *CASES["eagle3-vllm-reduced"])
    exported.edit_tensors(folder / "lacks-a-tensor/export", "norm.weight", "d2t")
    jobs["extraction"] = extraction_job(folder / "extraction")
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CACHE_ROOT": str(INSTALLED / "vllm-cache")}
    settings["VLLM_MLA_DISABLE"] = "1"  # Latent attention then expands its keys, and needs no kernel of its own.
    for installs in (["vllm"], ["vllm-medusa", "vllm"]):
        torch.save({k: v for k, v in jobs.items() if ("medusa" in k) == ("vllm-medusa" in installs)}, folder / "jobs")
        path = os.pathsep.join(map(str, [*(INSTALLED / install for install in installs), *BESIDE_VLLM]))
        command = [sys.executable, Path(__file__).with_name("vllm_probe.py"), folder / "jobs", folder / "results"]
        subprocess.run(command, env=os.environ | settings | {"PYTHONPATH": path}, check=True, timeout=900)
        found |= torch.load(folder / "results")
    return folder, found


def test_the_list_of_targets_without_hidden_states_is_vllms():
    script = "import json, no_hidden_states; print(json.dumps(no_hidden_states.vllm_support()))"
    path = os.pathsep.join([str(INSTALLED / "vllm"), str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=900)
    support = json.loads(output.splitlines()[-1])
    listed = json.loads(Path(draftsmith.__file__).with_name("export").joinpath("no_hidden_states.json").read_text())
    assert support["LlamaForCausalLM"] and not support["GPT2LMHeadModel"]
    assert support == {name: name not in listed["vllm"] for name in support}


@pytest.mark.parametrize("name", CASES)
def test_it_loads_every_parameter_and_gives_our_logits(results, name):
    root, by_case = results
    folder = root / name
    result = by_case[name]
    assert "error" not in result, result["error"]
    assert result["unset"] == []
    ours = exported.logits(folder / "drafter", str(folder / "target"))[:DEPTH, ANCHOR]
    theirs = result["logits"]
    if "medusa" in name:  # its LM heads are whole, and tokens outside the draft vocabulary must never win
        assert theirs.argmax(-1).tolist() == ours.argmax(-1).tolist()
        theirs = theirs.where(ours.isfinite(), ours)
    else:
        if "dflash2" in name:  # it scores only its candidates
            ours = ours.where(ours >= ours.topk(16).values[:, -1:], -torch.inf)
        assert result["draft_max_model_len"] == result["target_max_model_len"]
    exported.assert_same(theirs, ours)


def test_a_missing_tensor_would_be_seen(results):
    _, by_case = results
    assert sorted(by_case["lacks-a-tensor"]["unset"]) == ["draft_id_to_target_id", "model.norm.weight"]


def test_it_parses_the_command_for_a_server_of_hidden_states(results):
    root, by_case = results
    expected = {"layer_ids": [1, 4, 6], "connector": "ExampleHiddenStatesConnector"}
    assert by_case["extraction"] == expected | {"folder": str(root / "extraction/states")}
