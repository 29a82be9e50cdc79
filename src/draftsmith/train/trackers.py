"""Experiment trackers, such as TensorBoard and Weights & Biases, through transformers' callbacks for them."""

from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.train.dataset import micro_batch_size, micro_batches_per_step
from draftsmith.train.task import Task
from draftsmith.utils import launcher


class Trackers:
    """Sends the events of one training stage to the trackers that `train.trackers` names."""

    def __init__(self, folder: Path, task: Task, num_steps: int, seed: int, group: ProcessGroup) -> None:
        settings = task.settings
        self._model = task
        self._callbacks = [callback() for callback in get_reporting_integration_callbacks(settings.trackers)]
        self._state = TrainerState(
            max_steps=num_steps, is_world_process_zero=group.is_main, is_local_process_zero=launcher.local_rank() == 0
        )
        if self._callbacks:
            # The trackers take their folder and their run's name from these, and record the rest as its config.
            self._arguments = TrainingArguments(
                output_dir=str(folder),
                run_name=f"{folder.parent.parent.name}/{folder.name}",
                report_to=settings.trackers,
                seed=seed,
                max_steps=num_steps,
                learning_rate=settings.learning_rate,
                lr_scheduler_type=settings.schedule,
                warmup_steps=int(settings.warmup * num_steps),
                weight_decay=settings.weight_decay,
                max_grad_norm=settings.max_grad_norm,
                per_device_train_batch_size=micro_batch_size(settings, group),
                gradient_accumulation_steps=micro_batches_per_step(settings, group),
                logging_steps=settings.log_steps,
                save_steps=settings.save_steps,
                use_cpu=task.target.device.type == "cpu",
            )
        self.notify("on_init_end", 0)

    def notify(self, event: str, step: int, **details: Any) -> None:
        """`event` names a method of `transformers.TrainerCallback`."""
        self._state.global_step = step
        self._state.epoch = step / self._state.max_steps
        for callback in self._callbacks:
            getattr(callback, event)(self._arguments, self._state, TrainerControl(), model=self._model, **details)
