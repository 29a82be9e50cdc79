"""Runs many jobs in one launch, because starting the processes takes far longer than a tiny run.

    driver.py JOBS.json

Each rank writes what it observed of a job to OUT.RANK.json, beside the job's folder OUT.
"""

import json
import os
import sys
from pathlib import Path

import torch

import draftsmith
from draftsmith.corpus import builder
from draftsmith.distributed import placement
from draftsmith.engine.engine import Engine
from draftsmith.eval import evaluation
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.loop import TrainingLoop
from draftsmith.utils import launcher

job = {}
observations = {}


def spy(owner, name, observe):
    original = getattr(owner, name)

    def observed(*args, **kwargs):
        observe(*args)
        return original(*args, **kwargs)

    setattr(owner, name, observed)


def local_size(parameter):
    return parameter.to_local().numel() if hasattr(parameter, "to_local") else parameter.numel()


def observe_step(loop, metrics):
    parallel = loop.parallel
    observations["wrapper"] = type(parallel.model).__name__
    observations["type"] = parallel.accelerator.distributed_type.value
    observations["processes"] = parallel.accelerator.num_processes
    observations["bucket_views"] = getattr(parallel.model, "gradient_as_bucket_view", None)
    observations["held_weights"] = sum(map(local_size, parallel.params.parameters()))
    observations["held_target"] = sum(map(local_size, loop.task.target.model.parameters()))
    observations.setdefault("steps", []).append(loop.state.steps)
    is_last_rank = launcher.rank() == launcher.world_size() - 1
    if is_last_rank and loop.state.steps == job.get("signal_at"):
        os.kill(os.getpid(), job["signal"])


def check_weights_are_whole(engine, *_):
    parameters = list(engine.target.model.parameters())
    if engine.drafter:
        parameters += engine.drafter.parameters()
    assert all(0 < local_size(parameter) == parameter.numel() for parameter in parameters), "They are sharded."


def poisoned(forward):
    def forward_or_nan(*args, **kwargs):
        step = len(observations.get("steps", ())) + 1
        is_poisoned = step == job.get("poison_at") and launcher.rank() == job["poison_rank"]
        return forward(*args, **kwargs) * (torch.nan if is_poisoned else 1)

    return forward_or_nan


spy(TrainingLoop, "finish_step", observe_step)
spy(Engine, "add_request", check_weights_are_whole)
spy(builder, "write_shard", lambda path, *_: observations.setdefault("shards", []).append(path.name))
spy(evaluation, "time_engines", lambda *_: observations.update(timed=True))
spy(evaluation, "stream_responses", lambda engine, chat, prompts, *_: observations.update(last_decoded=len(prompts)))
DistillationTask.forward = poisoned(DistillationTask.forward)
really_fits = placement.fits_one_process
placement.fits_one_process = lambda spec: really_fits(spec) and not job.get("too_large")

for job in json.loads(Path(sys.argv[1]).read_text()):
    observations = {}
    draftsmith.run(job["recipe"], **job["arguments"])
    Path(f"{job['arguments']['out']}.{launcher.rank()}.json").write_text(json.dumps(observations))
