"""The one trainer: a thin `transformers.Trainer` over our batches, loss and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from draftsmith.config import TrainSettings
from draftsmith.decode.sampling import derive_seed
from draftsmith.errors import DraftsmithError
from draftsmith.formats.corpus import Row
from draftsmith.formats.files import whole_or_absent
from draftsmith.progress import progress
from draftsmith.target.hardware import Hardware
from draftsmith.train import checkpoints
from draftsmith.train.batches import Batches, collate
from draftsmith.train.checkpoints import CheckpointRecord
from draftsmith.train.on_policy import OnPolicy
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.stream import Stream
from draftsmith.train.task import Task

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 5


def training_arguments(
    folder: Path, settings: TrainSettings, steps: int, hardware: Hardware, seed: int
) -> TrainingArguments:
    arguments = TrainingArguments(
        output_dir=str(folder),
        run_name=f"{folder.parent.parent.name}/{folder.name}",
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=settings.micro_batch_rows,
        gradient_accumulation_steps=math.ceil(settings.batch_rows / settings.micro_batch_rows),
        learning_rate=settings.learning_rate,
        max_grad_norm=settings.max_grad_norm,
        lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else settings.schedule,
        warmup_steps=int(settings.warmup * steps),
        use_cpu=hardware.device.type == "cpu",
        bf16=hardware.dtype == torch.bfloat16,
        logging_steps=settings.log_steps,
        save_steps=settings.save_steps,
        report_to=settings.trackers,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ignore_data_skip=True,  # a step's rows follow from its number
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would wrap the drafter in DataParallel
    # Otherwise it would take the first GPU, and the precision that the launcher's config names.
    vars(arguments).update(_setup_devices=hardware.device, mixed_precision="bf16" if arguments.bf16 else "no")
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)
    return arguments


class DistillationTrainer(Trainer):
    loss_is_scaled_for_ga = True

    def __init__(
        self, task: Task, arguments: TrainingArguments, feed: Batches | Stream, on_policy: OnPolicy | None
    ) -> None:
        super().__init__(task, arguments, optimizers=(Optimizer(task.drafter, task.settings), None))
        self.remove_callback(PrinterCallback)
        self.task, self.settings, self.feed, self.on_policy = task, task.settings, feed, on_policy
        self.folder = Path(str(arguments.output_dir))
        self.totals = CheckpointRecord(file_sizes={}, tokens=0, skipped_steps=0, seconds=0)
        self._heldout = feed.heldout()
        self._rows: list[Row] = []
        self._failures: list[list[Row]] = []
        self._step_began = 0.0

    def fit(self) -> None:
        """Trains from the newest whole checkpoint, if there is one, to the last step."""
        checkpoint = checkpoints.newest_whole_checkpoint(self.folder)
        done = int(checkpoint.name.rpartition("-")[2]) if checkpoint else 0
        if checkpoint:
            logger.info("Going on from %s.", checkpoint)
        with progress(f"Training {self.folder.name}", self.args.max_steps, done) as advance:
            self.add_callback(_Watcher(self, advance))
            self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)

    def get_train_dataloader(self) -> DataLoader:
        """Only counts: `get_batch_samples` forms a whole step at once."""
        return DataLoader(range(self.args.max_steps * self.args.gradient_accumulation_steps))  # type: ignore[arg-type]

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, int]:
        step, size = self.state.global_step, self.settings.micro_batch_rows
        self._step_began = time.perf_counter()
        torch.manual_seed(derive_seed(self.args.seed, "step", step))
        self.task.eval()  # the drafter may decode now
        rows = self.feed.rows(step)
        if self.on_policy:
            rows = self.on_policy.rewrite(rows, step)
        self._rows = rows
        self.totals.tokens += sum(len(row.token_ids) for row in rows)
        # An online step has a row for each turn, and so may have more than `batch_rows`.
        size = max(size, math.ceil(len(rows) / num_batches))
        seeds = [derive_seed(self.args.seed, "row", step, row) for row in range(len(rows))]
        depth = {"first_depth_only": step < self.settings.unroll_after * self.args.max_steps}
        parts = [slice(index * size, (index + 1) * size) for index in range(num_batches)]
        micro_batches = [collate(rows[part], seeds[part]) | depth for part in parts]
        return micro_batches, sum(sum(row.reply_mask) for row in rows)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Every reply token of the step weighs the same, however the step is split."""
        return model(**inputs) / max(num_items_in_batch, 1)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        norm = super()._clip_grad_norm(model)
        if math.isfinite(norm) and any(any(row.reply_mask) for row in self._rows):
            self._failures.clear()
            return norm
        model.zero_grad(set_to_none=True)  # the optimizer passes over a weight that has no gradient
        if self.settings.online and math.isfinite(norm):  # every draft was accepted
            return norm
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
        if self.feed.facts:
            self._log_aside(dict(self.feed.facts))
        step = self.state.global_step
        if step % self.settings.eval_steps == 0 or step == self.args.max_steps:
            self.log_heldout()

    def log_heldout(self) -> None:
        if not (rows := self._heldout):
            return
        size = self.settings.micro_batch_rows
        batches = (self._prepare_inputs(collate(rows[first : first + size])) for first in range(0, len(rows), size))
        with self.accelerator.autocast():
            figures = self.task.eval().summarise(batches)
        self._log_aside({f"eval_{name}": value for name, value in figures.items()})
        listed = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in figures.items())
        logger.info("Step %d, held out: %s.", self.state.global_step, listed)

    def _log_aside(self, figures: dict[str, float]) -> None:
        pending = self.control.should_log  # `log` clears it, and the step's own loss would go unlogged
        self.log(figures)
        self.control.should_log = pending

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with whole_or_absent(self.folder / f"checkpoint-{self.state.global_step}") as partial:
            checkpoints.save_weights(self.task.drafter, partial)
            self._save_optimizer_and_scheduler(str(partial))
            self._save_rng_state(str(partial))
            self.state.save_to_json(str(partial / "trainer_state.json"))
            self.totals.file_sizes = checkpoints.file_sizes(partial)
            self.totals.write(partial / checkpoints.RECORD)
        checkpoints.drop_old_checkpoints(self.folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        checkpoints.load_weights(self.task.drafter, Path(resume_from_checkpoint))
        self.totals = CheckpointRecord.read(Path(resume_from_checkpoint) / checkpoints.RECORD)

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
