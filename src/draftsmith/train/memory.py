"""The memory that training takes, for `plan`: measured on a GPU, and counted from the parameters on a CPU."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.base import TrainableDrafter
from draftsmith.models.language_model import LanguageModel
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.time_budget import Rehearsal

_STATE_BYTES = 16  # for each parameter: its float32 value, its gradient and AdamW's two moments
_BUCKET_BYTES = 4  # DDP's buckets, which lie beside the gradients while those accumulate


class TrainingMemory(NamedTuple):
    """Bytes on each device, the target's weights included."""

    one_process: int
    ddp: int


def training_memory(
    target: LanguageModel, create: Callable[[], TrainableDrafter], settings: TrainSettings, longest: Example
) -> TrainingMemory:
    """On a GPU, the peak of a step on copies of `longest`. A CPU keeps no such count, so activations are left out."""
    on_gpu = target.device.type == "cuda"
    gc.collect()  # what is freed later would be taken off the peak
    held_before = torch.cuda.memory_allocated(target.device) if on_gpu else 0
    drafter = create()
    if settings.gradient_checkpointing:
        drafter.checkpoint_activations()
    parameters = sum(weight.numel() for weight in drafter.parameters() if weight.requires_grad)
    needed = _STATE_BYTES * parameters
    if on_gpu:
        # The peak comes once the optimizer has its state, and one micro-batch has left its gradients for the next.
        rows = [longest] * min(settings.batch_rows, 2 * settings.micro_batch_rows)
        rehearsal = Rehearsal(DistillationTask(drafter, target, settings.model_copy(update={"batch_rows": len(rows)})))
        rehearsal.step(rows[:1])
        torch.cuda.reset_peak_memory_stats(target.device)
        rehearsal.step(rows)
        needed = torch.cuda.max_memory_allocated(target.device) - held_before
    # Where the target is spread, the drafter shares a device with only some of its layers.
    needed += sum(weight.nbytes for weight in target.model.parameters() if weight.device == target.device)
    return TrainingMemory(needed, needed + _BUCKET_BYTES * parameters)
