"""The memory that training takes, for `plan`: measured on a GPU, and counted from the parameters on a CPU."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.models.language_model import LanguageModel
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.time_budget import DummyRun

_STATE_BYTES = 16  # Each parameter has a float32 value, a gradient and AdamW's two moments.
_BUCKET_BYTES = 4  # DDP's buckets lie beside the gradients while those accumulate.


class TrainingMemory(NamedTuple):
    """The bytes needed on each device, including the target's weights."""

    one_process: int
    ddp: int


def training_memory(
    target: LanguageModel, create_drafter: Callable[[], TrainableDrafter], settings: TrainSettings, longest: Example
) -> TrainingMemory:
    """On a GPU, measure a step on copies of `longest`. A CPU tracks no peak, so there activations are left out."""
    device = target.device
    on_gpu = device.type == "cuda"
    gc.collect()  # Garbage that was freed during the step would be subtracted from its peak.
    allocated_before = torch.cuda.memory_allocated(device) if on_gpu else 0
    drafter = create_drafter()
    if settings.gradient_checkpointing:
        drafter.gradient_checkpointing_enable()
    num_parameters = sum(parameter.numel() for parameter in drafter.parameters() if parameter.requires_grad)
    needed = _STATE_BYTES * num_parameters
    if on_gpu:
        # The peak comes once the optimizer has its state, and one micro-batch has left its gradients for the next.
        batch_size = min(settings.batch_rows, 2 * settings.micro_batch_rows)
        dummy_run = DummyRun(DistillationTask(drafter, target, settings.model_copy(update={"batch_rows": batch_size})))
        dummy_run.step([longest])
        torch.cuda.reset_peak_memory_stats(device)
        dummy_run.step([longest] * batch_size)
        needed = torch.cuda.max_memory_allocated(device) - allocated_before
    # If the target is spread over several GPUs, only some of its layers share a device with the drafter.
    needed += sum(parameter.nbytes for parameter in target.model.parameters() if parameter.device == device)
    return TrainingMemory(needed, needed + _BUCKET_BYTES * num_parameters)
