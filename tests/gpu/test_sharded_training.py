"""ZeRO-3 and FSDP in bfloat16, on as many as two GPUs."""

import json
from pathlib import Path

import pytest
import torch
from helpers.launching import drive, needs_deepspeed, observations, tiny_job

pytestmark = pytest.mark.real_gpu


def losses(job):
    log = json.loads(Path(job["arguments"]["out"], "stages/draft/stage.json").read_text())["result"]["log"]
    return [entry["loss"] for entry in log if "loss" in entry]


@pytest.mark.parametrize("backend", [pytest.param("zero3", marks=needs_deepspeed), "fsdp"])
def test_it_trains_in_bfloat16_as_one_plain_process_does(models, tmp_path, backend):
    runtime = {"runtime": {"device": "cuda", "dtype": "bfloat16", "compile": False}}
    plain, wrapped = (
        [tiny_job(models, tmp_path, recipe, f"{recipe}-{name}", runtime) for recipe in ("eagle3", "distillspec")]
        for name in ("plain", backend)
    )
    drive(tmp_path, plain)
    drive(tmp_path, wrapped, backend, processes=min(2, torch.cuda.device_count()))
    for ours, theirs in zip(wrapped, plain, strict=True):
        assert observations(ours, 0)["wrapper"] == {"zero3": "DeepSpeedEngine", "fsdp": "FSDPTrainableParams"}[backend]
        assert losses(ours) == pytest.approx(losses(theirs), rel=0.05)
