"""Two real processes, under each of the shipped launch configs, compared with one process without a launcher."""

import json
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from helpers.launching import BACKENDS, drive, needs_deepspeed, observations, tiny_job
from safetensors.torch import load_file

from draftsmith.config.loader import load_recipe
from draftsmith.drafters.families import FAMILIES

RECIPES = [
    "adaspec",
    "medusa2",
    "hydra++",
    "kangaroo",
    "eagle3",
    "dflash",
    "dspark",
    "dflash2",
    "mtp",
    "fastdraft",
    "specdec++",
    "online",
]
SHARDED = {"runtime.shard_target": True}
VARIANTS = {
    "on-policy": ("distillspec", {"train.on_policy": 0.5, "train.gradient_checkpointing": True}, {}),
    "lora": ("distillspec", {"drafter.lora": {"rank": 2}}, {}),
    "sharded-target": ("eagle3", SHARDED | {"corpus.keep_states_gb": 0}, {}),
    "too-large": ("adaspec", {}, {"too_large": True}),
    "not-finite": ("distillspec", {}, {"poison_at": 2}),
}
NAMES = [*RECIPES, *VARIANTS]
WRAPPERS = {
    "ddp": ("MULTI_CPU", "DistributedDataParallel"),
    "zero2": ("DEEPSPEED", "DeepSpeedEngine"),
    "zero3": ("DEEPSPEED", "DeepSpeedEngine"),
    "fsdp": ("FSDP", "FSDPTrainableParams"),
}


def run_all(models, folder, backend):
    jobs = {recipe: tiny_job(models, folder, recipe) for recipe in RECIPES}
    for name, (recipe, overrides, extras) in VARIANTS.items():
        jobs[name] = tiny_job(models, folder, recipe, name, overrides, poison_rank=1 if backend else 0, **extras)
    drive(folder, list(jobs.values()), backend)
    return jobs


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    return run_all(models, tmp_path_factory.mktemp("alone"), None)


@pytest.fixture(scope="module", params=BACKENDS)
def launched(request, models, tmp_path_factory):
    return request.param, run_all(models, tmp_path_factory.mktemp(request.param), request.param)


def folder(job):
    return Path(job["arguments"]["out"])


def report(job):
    return json.loads((folder(job) / "report/report.json").read_text())


def logged(result, metric):
    return [entry[metric] for entry in result["log"] if metric in entry]


def tensors(job, pattern):
    files = sorted(folder(job).glob(pattern))
    assert files
    return {str(path.relative_to(folder(job))): load_file(path) for path in files}


def test_the_recipes_cover_every_family():
    assert {load_recipe(recipe, {}).drafter.family for recipe in RECIPES} >= set(FAMILIES)


@pytest.mark.parametrize("name", NAMES)
def test_two_processes_train_and_report_as_one_does(alone, launched, name):
    backend, jobs = launched
    ours = jobs[name]
    theirs = alone[name]
    for rank in (0, 1):
        seen = observations(ours, rank)
        assert (seen["processes"], seen["type"], seen["wrapper"]) == (2, *WRAPPERS[backend])
        assert seen["bucket_views"] or backend != "ddp"
    for stage, result in report(theirs)["training"].items():
        mine = report(ours)["training"][stage]
        assert (mine["tokens"], mine["skipped_steps"]) == (result["tokens"], int(name == "not-finite"))
        for metric in ("loss", "grad_norm", "eval_loss", "stream_rounds"):
            expected = logged(result, metric)
            found = logged(mine, metric)
            if name == "not-finite" and metric == "grad_norm":
                del expected[1], found[1]
            assert found == pytest.approx(expected, rel=2e-4), metric
    trained = "stages/*/checkpoint-4/model.safetensors"
    # A step moves a weight by up to 1e-3. Adam magnifies the rounding of a gradient that is almost zero.
    torch.testing.assert_close(tensors(ours, trained), tensors(theirs, trained), atol=5e-5, rtol=0)
    exported = "drafter/**/*.safetensors"
    torch.testing.assert_close(tensors(ours, exported), tensors(theirs, exported), atol=5e-5, rtol=1e-3)
    assert report(ours)["by_prompt"] == report(theirs)["by_prompt"]
    assert report(ours)["rivals"]["lookup"]["by_prompt"] == report(theirs)["rivals"]["lookup"]["by_prompt"]
    assert report(ours)["lossless"]["identical"] == 5


def test_zero3_and_fsdp_really_partition_the_drafter(alone, launched):
    backend, jobs = launched
    whole = observations(alone["eagle3"], 0)["held_weights"]
    held = observations(jobs["eagle3"], 1)["held_weights"]
    assert held == {"ddp": whole, "zero2": whole, "zero3": 0, "fsdp": whole // 2}[backend]


def test_the_target_is_sharded_when_asked_or_too_large_and_otherwise_whole(alone, launched):
    _, jobs = launched
    whole = observations(alone["eagle3"], 0)["held_target"]
    embeddings_head_and_norm = 2 * 100 * 32 + 32
    halved = (whole + embeddings_head_and_norm) // 2
    held = [observations(jobs[name], 1)["held_target"] for name in ("eagle3", "sharded-target", "too-large")]
    assert held == [whole, halved, halved]
    # Only one rank on a machine decodes.
    assert not observations(jobs["too-large"], 1).keys() & {"shards", "last_decoded"}


def test_each_rank_writes_and_decodes_its_part_and_only_rank_0_times(alone, launched):
    job = launched[1]["adaspec"]
    first = observations(job, 0)
    second = observations(job, 1)
    assert first["shards"] == ["shard-00000.parquet", "shard-00002.parquet"]
    assert second["shards"] == ["shard-00001.parquet", "shard-00003.parquet"]
    for name in first["shards"] + second["shards"]:
        assert pq.read_table(folder(job) / "corpus" / name) == pq.read_table(folder(alone["adaspec"]) / "corpus" / name)
    assert (first["last_decoded"], second["last_decoded"], report(job)["processes"]) == (3, 2, 2)
    assert first["timed"] and "timed" not in second


def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_to_the_same_weights(launched, models, tmp_path):
    backend, jobs = launched
    job = tiny_job(models, tmp_path, "dspark", signal_at=1, signal=signal.SIGUSR1)
    stopped = drive(tmp_path, [job], backend, check=False)
    assert "exitcode  : 75" in stopped.stderr and "Run the same command again" in stopped.stderr
    assert [path.name for path in folder(job).glob("stages/draft/checkpoint-*")] == ["checkpoint-1"]
    drive(tmp_path, [job], backend)
    assert observations(job, 1)["steps"] == [2, 3, 4]
    trained = "stages/*/checkpoint-4/model.safetensors"
    torch.testing.assert_close(tensors(job, trained), tensors(jobs["dspark"], trained), atol=0, rtol=0)


@pytest.mark.parametrize(("backend", "again"), [("ddp", None), ("fsdp", "fsdp")])
def test_it_resumes_at_another_world_size(alone, models, tmp_path, backend, again):
    job = tiny_job(models, tmp_path, "eagle3", signal_at=2, signal=signal.SIGTERM)
    drive(tmp_path, [job], backend, check=False)
    drive(tmp_path, [job], again, processes=3)
    assert (observations(job, 0)["steps"], observations(job, 0)["processes"]) == ([3, 4], 3 if again else 1)
    trained = "stages/*/checkpoint-4/model.safetensors"
    torch.testing.assert_close(tensors(job, trained), tensors(alone["eagle3"], trained), atol=5e-5, rtol=0)


@needs_deepspeed
def test_zero_refuses_another_world_size_or_another_backend_and_keeps_the_work(models, tmp_path):
    job = tiny_job(models, tmp_path, "medusa", signal_at=2, signal=signal.SIGTERM)
    drive(tmp_path, [job], "zero3", check=False)
    assert "over 2 processes, and this run has 1" in drive(tmp_path, [job], "zero3", 1, check=False).stderr
    assert "layout of ZeRO-3, not of DDP or one process" in drive(tmp_path, [job], check=False).stderr
    assert (folder(job) / "stages/draft/checkpoint-2/model.safetensors").exists()
