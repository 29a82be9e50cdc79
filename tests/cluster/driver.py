"""Runs many jobs in one launch, since starting the processes takes far longer than a tiny run.

driver.py JOBS.json     each process writes what it saw of each job to FACTS-rank.json, beside the job's folder
"""

import json
import os
import sys
from pathlib import Path

import torch

import draftsmith
from draftsmith.corpus import builder as build
from draftsmith.distributed.placement import Placement
from draftsmith.engine.engine import Engine
from draftsmith.eval import evaluation as measure
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.loop import DistillationTrainer

RANK = int(os.environ.get("RANK", 0))
facts, job = {}, {}


def spy(owner, name, note):
    original = getattr(owner, name)

    def noted(*arguments, **keywords):
        note(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, noted)


def local_size(weight):
    return weight.to_local().numel() if hasattr(weight, "to_local") else weight.numel()


def note_step(trainer):
    facts["wrapper"] = type(trainer.model_wrapped).__name__
    facts["type"], facts["processes"] = trainer.accelerator.distributed_type.value, trainer.accelerator.num_processes
    facts["bucket_views"] = getattr(trainer.model_wrapped, "gradient_as_bucket_view", None)
    facts["held_weights"] = sum(map(local_size, trainer.weights.parameters()))
    facts["held_target"] = sum(map(local_size, trainer.task.target.model.parameters()))
    facts.setdefault("steps", []).append(trainer.state.global_step)
    if trainer.state.global_step == job.get("signal_at") and int(os.environ["WORLD_SIZE"]) - 1 == RANK:
        os.kill(os.getpid(), job["signal"])


def note_decoding(engine, requests):
    weights = [*engine.target.model.parameters(), *(engine.drafter.parameters() if engine.drafter else ())]
    assert all(0 < local_size(weight) == weight.numel() for weight in weights), "decoding on sharded weights"


def poisoned(forward):
    def maybe(task, **batch):
        spoils = len(facts.get("steps", ())) + 1 == job.get("poison_at") and job["poison_rank"] == RANK
        return forward(task, **batch) * (torch.nan if spoils else 1)

    return maybe


spy(DistillationTrainer, "finish_step", note_step)
spy(Engine, "stream", note_decoding)
spy(build, "write_shard", lambda path, *_: facts.setdefault("shards", []).append(path.name))
spy(measure, "time_engines", lambda *_: facts.update(timed=True))
spy(measure, "stream_answers", lambda engine, chat, prompts, *_: facts.update(last_decoded=len(prompts)))
DistillationTask.forward = poisoned(DistillationTask.forward)
fits = Placement._fits
Placement._fits = lambda self: fits(self) and not job.get("too_large")

for job in json.loads(Path(sys.argv[1]).read_text()):
    facts = {}
    draftsmith.run(job["recipe"], **job["arguments"])
    Path(f"{job['arguments']['out']}.{RANK}.json").write_text(json.dumps(facts))
