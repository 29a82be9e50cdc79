"""Training checkpoints: their files, and which of them a stage can resume from.

The folder `checkpoint-STEP` holds:

    model.safetensors     the drafter's trainable parameters, whole under every backend
    optimizer.pt          the optimizer's state under DDP; FSDP writes optimizer_0/ and ZeRO global_stepN/ instead
    scheduler.pt          the position in the learning-rate schedule
    trainer_state.json    the step and the log
    checkpoint.json       a `CheckpointRecord`

No random state is stored, because every step seeds torch from its own number. Format version 1 had transformers'
`Trainer` add more files and keys to these, and nothing reads those.
"""

import json
import logging
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate.utils import load_fsdp_optimizer, save_fsdp_optimizer
from pydantic import Field
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from draftsmith.distributed.data_parallel import BACKEND_NAMES, Backend, DataParallel
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError
from draftsmith.utils.files import NewerFormatError, Record, atomic_write, file_checksum, partial_name

logger = logging.getLogger(__name__)

NUM_KEPT = 2  # The newest checkpoint, and one to fall back on.
# A parameter's float32 value and AdamW's two moments. ZeRO adds copies of its own.
BYTES_PER_PARAMETER = {"replicas": 12, "zero2": 20, "zero3": 16, "fsdp": 12}

_PREFIX = "checkpoint-"
_WEIGHTS = "model.safetensors"
_OPTIMIZER = "optimizer.pt"
_SCHEDULER = "scheduler.pt"
_LOG = "trainer_state.json"
_RECORD = "checkpoint.json"


@dataclass
class TrainingState:
    """How far a stage has come. The state of its last checkpoint is the stage's result."""

    steps: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)


class CheckpointRecord(Record):
    format_version: int = 2
    checksums: dict[str, int] = Field(default_factory=dict)  # The CRC-32 of every other file.
    backend: Backend = "replicas"
    processes: int = 1
    tokens: int = 0
    skipped_steps: int = 0
    seconds: float = 0


def checkpoint_path(stage: Path, step: int) -> Path:
    return stage / f"{_PREFIX}{step}"


def checkpoints_bytes(num_parameters: int) -> int:
    """Return the most that a stage's checkpoints take without sharding, which is while a new one is written."""
    return (NUM_KEPT + 1) * BYTES_PER_PARAMETER["replicas"] * num_parameters


def list_checkpoints(stage: Path) -> list[Path]:
    """Return the checkpoints in a stage's folder, newest first."""
    suffixes = [path.name.removeprefix(_PREFIX) for path in stage.glob(f"{_PREFIX}*")]
    steps = [int(suffix) for suffix in suffixes if suffix.isdigit()]
    return [checkpoint_path(stage, step) for step in sorted(steps, reverse=True)]


def latest_intact_checkpoint(stage: Path) -> Path | None:
    """Damaged checkpoints after it are renamed, so that training can write their steps again."""
    for checkpoint in list_checkpoints(stage):
        if _is_intact(checkpoint):
            return checkpoint
        logger.warning("%s is damaged, so training resumes from before it.", checkpoint)
        renamed = checkpoint.with_name(f"damaged-{checkpoint.name}")
        shutil.rmtree(renamed, ignore_errors=True)
        checkpoint.rename(renamed)
    return None


def check_can_resume(checkpoint: Path, backend: Backend, world_size: int) -> None:
    """Each backend has its own layout for the optimizer's state. Only ZeRO's depends on the world size too."""
    stored = CheckpointRecord.read(checkpoint / _RECORD)
    if stored.backend != backend:
        names = BACKEND_NAMES | {"replicas": "DDP or one process"}
        reason = f"its optimizer state is in the layout of {names[stored.backend]}, not of {names[backend]}"
    elif backend.startswith("zero") and stored.processes != world_size:
        reason = f"DeepSpeed split its optimizer state over {stored.processes} processes, and this run has {world_size}"
    else:
        return
    raise DraftsmithError(f"Cannot resume from {checkpoint}: {reason}. Launch it as before, or pass another --out.")


def save_checkpoint(
    stage: Path,
    drafter: nn.Module,
    parallel: DataParallel,
    scheduler: LRScheduler,
    state: TrainingState,
    group: ProcessGroup,
) -> None:
    """Every rank must call this. The folder gets its name only once all of them have written their files."""
    checkpoint = checkpoint_path(stage, state.steps)
    with atomic_write(checkpoint) if group.is_main else nullcontext(partial_name(checkpoint)) as folder:
        with parallel.gathered():
            group.run_on_main(lambda: _save_weights(drafter, folder))
        _save_optimizer(parallel, folder)
        group.barrier()
        if group.is_main:
            torch.save(scheduler.state_dict(), folder / _SCHEDULER)
            log = {"global_step": state.steps, "log_history": state.log}
            (folder / _LOG).write_text(json.dumps(log, indent=2, sort_keys=True))
            CheckpointRecord(
                checksums=_checksums(folder),
                backend=parallel.backend,
                processes=group.world_size,
                tokens=state.tokens,
                skipped_steps=state.skipped_steps,
                seconds=state.seconds,
            ).write(folder / _RECORD)
    group.run_on_main(lambda: _remove_old_checkpoints(stage))


def load_state(checkpoint: Path) -> TrainingState:
    stored = json.loads((checkpoint / _LOG).read_text())
    record = CheckpointRecord.read(checkpoint / _RECORD)
    return TrainingState(
        stored["global_step"], record.tokens, record.skipped_steps, record.seconds, stored["log_history"]
    )


def load_weights(drafter: nn.Module, checkpoint: Path) -> None:
    """Call this before the drafter's parameters are wrapped, while they are whole."""
    stored = load_file(checkpoint / _WEIGHTS)
    parameters = _trainable_parameters(drafter)
    if stored.keys() != parameters.keys():
        raise DraftsmithError(f"{checkpoint} does not hold this drafter's weights. Pass another --out.")
    for name, parameter in parameters.items():
        parameter.copy_(stored[name])


def load_optimizer(parallel: DataParallel, scheduler: LRScheduler, checkpoint: Path) -> None:
    accelerator = parallel.accelerator
    if parallel.is_deepspeed:
        loaded_path, _ = parallel.model.load_checkpoint(str(checkpoint))
        if not loaded_path:
            raise DraftsmithError(f"DeepSpeed cannot read {checkpoint}. Delete it to resume from the one before.")
    elif parallel.backend == "fsdp":
        plugin = accelerator.state.fsdp_plugin
        load_fsdp_optimizer(plugin, accelerator, parallel.optimizer, parallel.model, str(checkpoint))
    else:
        parallel.optimizer.load_state_dict(torch.load(checkpoint / _OPTIMIZER, map_location="cpu", weights_only=True))
    scheduler.load_state_dict(torch.load(checkpoint / _SCHEDULER, weights_only=True))


def _save_optimizer(parallel: DataParallel, folder: Path) -> None:
    accelerator = parallel.accelerator
    if parallel.is_deepspeed:
        parallel.model.save_checkpoint(str(folder))
    elif parallel.backend == "fsdp":
        save_fsdp_optimizer(accelerator.state.fsdp_plugin, accelerator, parallel.optimizer, parallel.model, str(folder))
    elif accelerator.is_main_process:
        torch.save(parallel.optimizer.state_dict(), folder / _OPTIMIZER)


def _save_weights(drafter: nn.Module, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: parameter.contiguous() for name, parameter in _trainable_parameters(drafter).items()}
    save_file(weights, folder / _WEIGHTS)


def _trainable_parameters(drafter: nn.Module) -> dict[str, torch.Tensor]:
    """The keys are the stored names, in which the target's LoRA is `tuned_target`."""
    return {
        name.replace("target_lora.", "tuned_target."): parameter.detach()
        for name, parameter in drafter.named_parameters()
        if parameter.requires_grad
    }


def _is_intact(checkpoint: Path) -> bool:
    try:
        return CheckpointRecord.read(checkpoint / _RECORD).checksums.items() <= _checksums(checkpoint).items()
    except NewerFormatError:
        raise
    except DraftsmithError:
        return False


def _checksums(folder: Path) -> dict[str, int]:
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != _RECORD]
    return {path.relative_to(folder).as_posix(): file_checksum(path) for path in files}


def _remove_old_checkpoints(stage: Path) -> None:
    for checkpoint in list_checkpoints(stage)[NUM_KEPT:]:
        shutil.rmtree(checkpoint)
