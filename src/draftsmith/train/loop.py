"""The one trainer: a thin `transformers.Trainer` over our batches, loss and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from draftsmith.corpus.shards import Example
from draftsmith.distributed.data_parallel import TrainableParams, configure_backend, launched_backend
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.engine.sampling import derive_seed
from draftsmith.errors import DraftsmithError
from draftsmith.models.hardware import tf32_matmuls
from draftsmith.train import checkpoints
from draftsmith.train.checkpoints import CheckpointRecord
from draftsmith.train.dataset import CorpusDataset, collate, micro_batch_rows, own_micro_batches, passes_per_step
from draftsmith.train.on_policy import OnPolicy
from draftsmith.train.online_dataset import OnlineDataset
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.task import Task
from draftsmith.utils import signals
from draftsmith.utils.files import atomic_write, partial_name
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 5


def _arguments(folder: Path, task: Task, steps: int, seed: int, team: ProcessGroup) -> TrainingArguments:
    settings, device = task.settings, task.target.hardware.device
    arguments = TrainingArguments(
        output_dir=str(folder),
        run_name=f"{folder.parent.parent.name}/{folder.name}",
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=micro_batch_rows(settings, team),
        gradient_accumulation_steps=passes_per_step(settings, team),
        learning_rate=settings.learning_rate,
        max_grad_norm=settings.max_grad_norm,
        lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else settings.schedule,
        warmup_steps=int(settings.warmup * steps),
        use_cpu=device.type == "cpu",
        ddp_find_unused_parameters=False,
        logging_steps=settings.log_steps,
        save_steps=settings.save_steps,
        report_to=settings.trackers,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ignore_data_skip=True,  # a step's rows follow from its number
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would wrap the drafter in DataParallel
    # Otherwise it would take the first GPU, and the precision that the launcher's config names.
    vars(arguments).update(_setup_devices=device, mixed_precision="no")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    configure_backend(arguments, device, sum(weight.numel() for weight in task.parameters() if weight.requires_grad))
    return arguments


class DistillationTrainer(Trainer):
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        folder: Path,
        task: Task,
        feed: CorpusDataset | OnlineDataset,
        on_policy: OnPolicy | None,
        steps: int,
        seed: int,
        team: ProcessGroup,
    ) -> None:
        self.weights = TrainableParams(task)
        super().__init__(self.weights, _arguments(folder, task, steps, seed, team))
        self.remove_callback(PrinterCallback)
        # Where a step is one pass on each rank, DDP's buckets then hold the only copy of the gradients.
        self.accelerator.ddp_handler.gradient_as_bucket_view = True
        self.folder, self.task, self.settings, self.team = folder, task, task.settings, team
        self.feed, self.on_policy, self.backend = feed, on_policy, launched_backend()
        self.totals = CheckpointRecord()
        self._heldout = feed.heldout()
        self._rows: list[Example] = []
        self._failures: list[list[Example]] = []
        self._step_began = 0.0
        self._signals: list[int] = []
        self._stop_signal = 0

    def fit(self, checkpoint: Path | None) -> None:
        """Trains from `checkpoint`, or from the start, to the last step."""
        done = int(checkpoint.name.rpartition("-")[2]) if checkpoint else 0
        if checkpoint:
            logger.info("Going on from %s.", checkpoint)
            checkpoints.load_weights(self.task.drafter, checkpoint)
            self.totals = CheckpointRecord.read(checkpoint / checkpoints.RECORD)
        with (
            progress(f"Training {self.folder.name}", self.args.max_steps, done) as advance,
            signals.defer_signals() as self._signals,
            tf32_matmuls(self.task.target.hardware),
        ):
            self.add_callback(_Watcher(self, advance))
            self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if late := max(self.team.all_gather_object(max(self._signals, default=0))):
            signals.stop(late)
        self.weights.hand_back()
        self.accelerator.free_memory()

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        self.optimizer = Optimizer(self.task.drafter, self.settings)
        return self.optimizer

    def get_train_dataloader(self) -> DataLoader:
        """Only counts: `get_batch_samples` forms a whole step at once."""
        return DataLoader(range(self.args.max_steps * self.args.gradient_accumulation_steps))  # type: ignore[arg-type]

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, int]:
        step, seed = self.state.global_step, self.args.seed
        self._step_began = time.perf_counter()
        torch.manual_seed(derive_seed(seed, "step", step) + self.team.rank)
        self._rows = rows = self._next_rows(step)
        self.totals.tokens += sum(len(row.token_ids) for row in rows)
        seeds = [derive_seed(seed, "row", step, row) for row in range(len(rows))]
        depth = {"first_depth_only": step < self.settings.unroll_after * self.args.max_steps}
        micro_batches = [batch | depth for batch in own_micro_batches(rows, seeds, self.settings, self.team)]
        return micro_batches, sum(sum(row.reply_mask) for row in rows)

    def _next_rows(self, step: int) -> list[Example]:
        if not (decoder := self.feed if isinstance(self.feed, OnlineDataset) else self.on_policy):
            return self.feed.rows(step)
        if self.backend != "replicas":  # gathered weights lie somewhere else each time
            decoder.engine.release()
        self.task.eval()
        with self.weights.gathered():
            rows = self.feed.rows(step)
            return self.on_policy.rewrite(rows, step) if self.on_policy else rows

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """With nothing to learn there is no pass, since DeepSpeed would step inside it."""
        if not num_items_in_batch:
            return torch.zeros((), device=self.args.device)
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Every reply token of the step weighs the same, however it is split. The processes' gradients are averaged."""
        return model(**inputs) * self.team.world_size / num_items_in_batch

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | float:
        has_lessons = any(any(row.reply_mask) for row in self._rows)
        if not has_lessons and self.settings.online:  # every draft was accepted
            return 0.0
        # DeepSpeed has already stepped, or skipped the step.
        is_skipped = not has_lessons or getattr(self.optimizer, "step_was_skipped", False)
        norm = math.nan if is_skipped else super()._clip_grad_norm(model)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if math.isfinite(norm):
            self._failures.clear()
            return norm
        model.zero_grad()  # the optimizer passes over a weight that has no gradient
        self.totals.skipped_steps += 1
        self._failures.append(self._rows)
        logger.warning("Step %d has no finite gradient, and is skipped.", self.state.global_step + 1)
        if len(self._failures) == min(_FAILURES_IN_A_ROW, self.args.max_steps):
            keys = sorted({row.prompt_key for rows in self._failures for row in rows})
            raise DraftsmithError(
                f"{len(self._failures)} steps in a row had no finite gradient, on the corpus rows with "
                f"prompt_key {', '.join(map(str, keys[:8]))}{', ...' * (len(keys) > 8)}. Checkpoints are kept. "
                "Look at those rows, lower train.learning_rate, or set runtime.dtype=float32."
            )
        return norm

    def finish_step(self) -> None:
        self.totals.seconds += time.perf_counter() - self._step_began
        if self.accelerator.optimizer_step_was_skipped and self.lr_scheduler:
            self.lr_scheduler.step()  # the Trainer holds it back, but only where DeepSpeed did the skipping
        if self.feed.facts:
            self._log_aside(dict(self.feed.facts))
        step = self.state.global_step
        if step % self.settings.eval_steps == 0 or step == self.args.max_steps:
            self.log_heldout()
        received = torch.tensor(max(self._signals, default=0))
        if self.team.world_size > 1:
            torch.distributed.all_reduce(received, torch.distributed.ReduceOp.MAX)
        self._stop_signal = int(received)
        self.control.should_save |= bool(self._stop_signal)

    def log_heldout(self) -> None:
        """Every process scores the same few rows, in step: a sharded target needs them all."""
        if not (rows := self._heldout):
            return
        size = self.settings.micro_batch_rows
        batches = (self._prepare_inputs(collate(rows[first : first + size])) for first in range(0, len(rows), size))
        with self.weights.gathered(), self.task.autocast():
            figures = self.task.eval().summarise(batches)
        self._log_aside({f"eval_{name}": value for name, value in figures.items()})
        listed = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in figures.items())
        logger.info("Step %d, held out: %s.", self.state.global_step, listed)

    def _log_aside(self, figures: dict[str, float]) -> None:
        pending = self.control.should_log  # `log` clears it, and the step's own loss would go unlogged
        self.log(figures)
        self.control.should_log = pending

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """The weights are stored whole. Each process adds its part of the rest before the folder takes its name."""
        team, path = self.team, self.folder / f"checkpoint-{self.state.global_step}"
        with atomic_write(path) if team.is_main else nullcontext(partial_name(path)) as partial:
            with self.weights.gathered():
                team.run_on_main(lambda: checkpoints.save_weights(self.task.drafter, partial))
            self._save_optimizer_and_scheduler(str(partial))
            self._save_rng_state(str(partial))
            team.barrier()
            if team.is_main:
                self.state.save_to_json(str(partial / "trainer_state.json"))
                stated = {
                    "checksums": checkpoints.checksums(partial),
                    "backend": self.backend,
                    "processes": team.world_size,
                }
                self.totals.model_copy(update=stated).write(partial / checkpoints.RECORD)
        team.run_on_main(lambda: checkpoints.drop_old_checkpoints(self.folder))
        if self._stop_signal:
            signals.stop(self._stop_signal)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """`fit` has loaded the weights, before they were wrapped."""

    def _load_callback_state(self) -> None:
        """Our callback has no state, and the intervals are the recipe's, which may have changed."""
        self.state.compute_steps(self.args, self.args.max_steps)


class _Watcher(TrainerCallback):
    def __init__(self, trainer: DistillationTrainer, advance: Callable[[int], None]) -> None:
        self.trainer, self.advance = trainer, advance

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.trainer.state.global_step == 0:
            self.trainer.log_heldout()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.trainer.finish_step()
        self.advance(1)
