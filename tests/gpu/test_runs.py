"""Whole runs on a GPU, on tiny random models. A new recipe or command is covered as soon as it exists."""

import json
import shlex
import signal

import pytest
import torch
import typer
from helpers import mtp_targets, tiny, vision, vllm_double
from helpers.run_folder import result
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import draftsmith
from draftsmith.cli.app import app, main
from draftsmith.commands import plan as planning
from draftsmith.config.loader import built_in_recipes, load_recipe
from draftsmith.drafters.families import FAMILIES
from draftsmith.tuning.policy_search import PolicyChooser

RECIPES = [name for name in built_in_recipes() if not name.startswith("large/")]  # test_memory.py has the others
COMMANDS = typer.main.get_command(app).commands


def check_report(run):
    report = json.loads((run / "report/report.json").read_text())
    assert report["hardware"]["device"] == torch.cuda.get_device_name()
    assert report["lossless"]["checked"] and not report["lossless"]["mismatches"]
    expected = {"cuda_graphs": True, "torch_compile": True, "triton_attention": True, "fallbacks": []}
    expected |= {"cpu_graphs": False, "cpu_kernels": False}
    assert report["execution"] == report["baseline_execution"] == expected
    assert not any(stage["skipped_steps"] for stage in report["training"].values())


def test_every_family_has_a_recipe():
    assert {load_recipe(name, {}).drafter.family for name in RECIPES} >= set(FAMILIES)


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=pytest.mark.slow) if name == "quickstart" else name for name in RECIPES]
)
def test_a_whole_run(gpu_job, recipe):
    check_report(draftsmith.run(recipe, **gpu_job(recipe)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_whole_run_on_policy_and_sampled(gpu_job, dtype):
    keys = {"runtime.dtype": dtype, "train.on_policy": 0.5, "eval.temperature": 0.8, "eval.batch_sizes": [2]}
    check_report(draftsmith.run("distillspec", **gpu_job("distillspec", overrides=keys)))


@pytest.mark.parametrize(("name", "train_experts"), [("qwen3-next", True), ("deepseek-v3", False), ("mimo-v2", None)])
def test_a_whole_run_on_the_targets_own_mtp_head(gpu_job, tmp_path, name, train_experts):
    target = mtp_targets.save(tmp_path / "target", name, torch.bfloat16)
    keys = {"drafter.train_experts": train_experts, "engine": "vllm"}
    report = json.loads(
        (draftsmith.run("mtp", **gpu_job("mtp", target=target, overrides=keys)) / "report/report.json").read_text()
    )
    assert report["rivals"]["shipped"]["execution"]["cuda_graphs"] and report["execution"]["cuda_graphs"]
    assert not (report["lossless"]["mismatches"] or report["fallbacks"] or report["training"]["draft"]["skipped_steps"])


def test_a_whole_run_on_a_servers_hidden_states(gpu_job, tmp_path):
    with vllm_double.listening() as double:
        keys = {"corpus.server": {"url": double.url, "shared_storage_path": tmp_path / "states", "retries": 1}}
        arguments = gpu_job("eagle3", overrides=keys | {"corpus.keep_states_gb": 0})
        script = (draftsmith.download("eagle3", **arguments) / "serve-hidden-states.sh").read_text()
        double.start(shlex.split(script, comments=True)[2:-1])
        report = json.loads((draftsmith.run("eagle3", **arguments) / "report/report.json").read_text())
    assert report["hardware"]["device"] == torch.cuda.get_device_name() and report["overall"]["rounds"]
    assert not report["training"]["draft"]["skipped_steps"]


def test_a_whole_run_with_images(gpu_job, tmp_path):
    """Gemma 3 has both a sliding window and a mask of its own for images."""
    vision.save("gemma3", tmp_path / "gemma3")
    rows = [{"messages": vision.asking(vision.data_uri(vision.picture(seed)))} for seed in range(12)]
    files = {"prompts": tiny.write_rows(tmp_path / "images.jsonl", rows)}
    files["eval_prompts"] = tiny.write_rows(tmp_path / "other-images.jsonl", rows[:2])
    job = gpu_job("eagle3", target=tmp_path / "gemma3", overrides={"runtime.dtype": "float32"}, **files)
    check_report(draftsmith.run("eagle3", **job))


def test_a_stopped_run_goes_on_to_the_same_weights(gpu_job, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    whole = draftsmith.train_drafter("eagle3", **gpu_job("eagle3", out=tmp_path / "whole"))
    stop_after_a_step = register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    with stop_after_a_step, pytest.raises(SystemExit, match="75"):
        draftsmith.run("eagle3", **gpu_job("eagle3"))
    run = draftsmith.run("eagle3", **gpu_job("eagle3"))
    check_report(run)
    assert "checkpoint-1" in caplog.text and result(run)["tokens"] == result(whole)["tokens"]
    ours, theirs = (load_file(folder / "stages/draft/checkpoint-3/model.safetensors") for folder in (run, whole))
    # A real GPU's backward pass adds in no fixed order. A step that was lost or redone would move a weight by 1e-3.
    assert max((ours[name] - theirs[name]).abs().mean() for name in theirs) < 1e-4


def test_plan_keeps_a_family_whose_longest_sequences_do_not_fit(gpu_job, monkeypatch):
    def too_large(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(planning, "training_memory", too_large)
    monkeypatch.setattr(planning, "FAMILIES", {"medusa": FAMILIES["medusa"]})
    monkeypatch.setattr(planning, "built_in_recipes", lambda: ["medusa"])
    monkeypatch.setattr(PolicyChooser, "search", lambda chooser: chooser.choose(["chain:1"]))
    job = gpu_job("medusa")
    plan = draftsmith.plan(job["target"], prompts=job["prompts"], rows=1, max_new_tokens=4, batch_sizes=[1])
    assert "does not fit at 64 tokens" in planning.plan_text(plan)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command(name, gpu_job, wide_heads, tmp_path, monkeypatch, capsys):
    """Each parameter is filled by its name."""
    parameters = {parameter.name: parameter for parameter in COMMANDS[name].params}
    job = gpu_job("eagle3")
    drafter = tmp_path / "run/drafter"
    if parameters.keys() & {"drafter", "drafters", "folder"}:
        draftsmith.train_drafter("eagle3", **job)
    values = {
        **dict.fromkeys(("drafter", "folder"), (drafter,)),
        **dict.fromkeys(("prompts", "path"), (job["eval_prompts" if "drafter" in parameters else "prompts"],)),
        "drafters": [drafter, "lookup"],
        "target": [wide_heads["target"]],
        "recipe": ["eagle3"],
        "overrides": [f"{key}={json.dumps(value)}" for key, value in job["overrides"].items()],
        "eval_prompts": [job["eval_prompts"]],
        "out": [tmp_path / "out"],
        "format": ["vllm"],
        "repo": ["owner/name"],
        "rows": [2],
        "timed_rows": [2],
        "batch_sizes": [1],
        "max_new_tokens": [6],
    }
    words = ["--dry-run"] if "repo" in parameters else []
    for key, parameter in parameters.items():
        assert key in values or not parameter.required, f"give {key} a value above"
        flag = parameter.opts[:1] if parameter.param_type_name == "option" else []
        words += [word for value in values.get(key, ()) for word in (*flag, str(value))]
    monkeypatch.setattr("sys.argv", ["draftsmith", name, *words])
    with pytest.raises(SystemExit) as ended:
        main()
    errors = capsys.readouterr().err
    assert ended.value.code == 0 and "is left out" not in errors, errors
