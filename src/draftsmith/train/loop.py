"""The training loop of one stage. A step's data and random numbers follow from the seed and the step's number."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import get_scheduler

from draftsmith.corpus.shards import Example
from draftsmith.distributed.data_parallel import DataParallel, TrainableParams
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError
from draftsmith.models.hardware import tf32_matmuls
from draftsmith.train import checkpoints
from draftsmith.train.dataset import (
    Dataset,
    ExamplesUnavailableError,
    MicroBatch,
    micro_batches,
    micro_batches_per_step,
)
from draftsmith.train.on_policy import OnPolicy
from draftsmith.train.online_dataset import OnlineDataset
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.task import Task
from draftsmith.train.trackers import Trackers
from draftsmith.utils import signals
from draftsmith.utils.progress import progress
from draftsmith.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 5
_MAX_KEYS_NAMED = 8
_DIVERGED_FACTOR = 10  # over the first loss
_MIN_EVALUATIONS = 8  # enough to show a trend


def trainable_params(task: Task) -> TrainableParams:
    target_lora = task.drafter.target_lora
    return TrainableParams([task, target_lora.model.model] if target_lora else [task])


def summed_loss(task: Task, micro_batch: MicroBatch, first_depth_only: bool) -> Tensor:
    batch = task.make_step_batch(micro_batch)
    task.train()
    with task.target.hardware.autocast():
        return task(batch, first_depth_only)


class TrainingLoop:
    """Trains from `checkpoint`, or from the start, up to `num_steps`. Every rank of `group` runs the same loop."""

    def __init__(
        self,
        folder: Path,
        task: Task,
        dataset: Dataset,
        on_policy: OnPolicy | None,
        num_steps: int,
        seed: int,
        group: ProcessGroup,
        checkpoint: Path | None,
    ) -> None:
        self.folder = folder
        self.task = task
        self.settings = task.settings
        self.dataset = dataset
        self.on_policy = on_policy
        self.num_steps = num_steps
        self.seed = seed
        self.group = group
        self.state = checkpoints.TrainingState()
        self._heldout = dataset.heldout()
        self._status = ""
        self._last_examples: list[Example] = []
        self._unlogged_losses: list[Tensor] = []
        self._consecutive_skips: list[list[Example]] = []
        task.pop_depth_losses()  # A time budget may have timed steps on it.

        if checkpoint:
            logger.info("Resuming from %s.", checkpoint)
            self.state = checkpoints.load_state(checkpoint)
            checkpoints.load_weights(task.drafter, checkpoint)
        self._saved_steps = self.state.steps
        settings = task.settings
        params = trainable_params(task)
        # The trackers come first, because their `TrainingArguments` would reset Accelerate's state.
        self.trackers = Trackers(folder, task, num_steps, seed, group)
        optimizer = Optimizer(task.drafter, settings)
        accumulation_steps = micro_batches_per_step(settings, group)
        device = task.target.hardware.device
        self.parallel = DataParallel(params, optimizer, device, accumulation_steps, settings.max_grad_norm)
        schedule = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
        self.scheduler = get_scheduler(schedule, self.parallel.optimizer, int(settings.warmup * num_steps), num_steps)
        if checkpoint:
            checkpoints.load_optimizer(self.parallel, self.scheduler, checkpoint)

    def run(self) -> None:
        with (
            progress(f"Training {self.folder.name}", self.num_steps, self.state.steps) as advance,
            signals.defer_signals() as received_signals,
            tf32_matmuls(self.task.target.hardware),
        ):
            self.trackers.notify("on_train_begin", self.state.steps)
            if self.state.steps == 0:
                torch.manual_seed(self.seed)
                self.evaluate()
            while self.state.steps < self.num_steps:
                try:
                    step_metrics = self.train_step()
                except ExamplesUnavailableError:
                    self._prepare_to_exit()
                    raise
                self.finish_step(step_metrics)
                advance(1, self._status)
                stop_signal = self._signal_to_any_rank(received_signals)
                if stop_signal:
                    self._prepare_to_exit()
                    signals.stop(stop_signal)
                if self._is_due(self.settings.save_steps):
                    self.save_checkpoint()
            self.trackers.notify("on_train_end", self.state.steps)
        stop_signal = self._signal_to_any_rank(received_signals)  # One may have come during the last save.
        if stop_signal:
            signals.stop(stop_signal)
        self.parallel.unwrap()

    def train_step(self) -> dict[str, float]:
        """Take one optimizer step, and return its gradient norm and learning rate."""
        started = time.perf_counter()
        torch.manual_seed(derive_seed(self.seed, "step", self.state.steps) + self.group.rank)
        examples = self._next_examples()
        num_tokens = sum(sum(example.loss_mask) for example in examples)
        grad_norm = 0.0
        if num_tokens:
            self._last_examples = examples
            loss = self._forward_backward(examples, num_tokens)
            grad_norm = self.parallel.clip_gradients()
            if math.isfinite(grad_norm):
                self._unlogged_losses.append(loss)
                self._consecutive_skips.clear()
            else:
                self._count_skipped_step(examples, "no finite gradient")
        elif not self.settings.online:  # Online, an empty loss mask means that every draft was accepted.
            self._count_skipped_step(examples, "no response tokens to train on")
        learning_rate = self.scheduler.get_last_lr()[0]
        self.parallel.optimizer_step()
        self.scheduler.step()
        self.state.steps += 1
        self.state.tokens += sum(len(example.token_ids) for example in examples)
        self.state.seconds += time.perf_counter() - started
        return {"grad_norm": grad_norm, "learning_rate": learning_rate}

    def finish_step(self, step_metrics: dict[str, float]) -> None:
        """Evaluate and log, if either is due."""
        if self.dataset.metrics:
            self._log(self.dataset.metrics)
        if self._is_due(self._eval_interval if self._heldout else self.num_steps):
            self.evaluate()
        self.trackers.notify("on_step_end", self.state.steps)
        if self._is_due(self.settings.log_steps):
            if self._unlogged_losses:  # A step that was skipped has no loss.
                local_loss = float(torch.stack(self._unlogged_losses).mean())
                step_metrics = {
                    "loss": sum(self.group.all_gather_object(local_loss)),
                    **self._depth_losses(),
                    **step_metrics,
                }
                self._unlogged_losses.clear()
                self._status = f"loss {step_metrics['loss']:.3f}"
            self._log(step_metrics)

    def evaluate(self) -> None:
        """Every rank scores all held-out examples, because a sharded target needs all ranks in each forward pass."""
        is_last_step = self.state.steps == self.num_steps
        if not (self._heldout or (is_last_step and self._last_examples)):
            return
        with self.parallel.gathered(), self.task.target.hardware.autocast():
            metrics = self.task.eval().evaluate(self._heldout or self._last_examples)
        self._check_not_diverged(metrics["loss"], is_last_step)
        if not self._heldout:
            return
        self._log({f"eval_{name}": value for name, value in metrics.items()})
        listed = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())
        logger.info("At step %d, the held-out examples give %s.", self.state.steps, listed)

    def save_checkpoint(self) -> None:
        drafter = self.task.drafter
        checkpoints.save_checkpoint(self.folder, drafter, self.parallel, self.scheduler, self.state, self.group)
        self._saved_steps = self.state.steps
        self.trackers.notify("on_save", self.state.steps)

    def _prepare_to_exit(self) -> None:
        self.dataset.stop()
        self.group.barrier()  # The first rank to exit ends the others.
        if self.state.steps > self._saved_steps:
            self.save_checkpoint()

    @property
    def _eval_interval(self) -> int:
        """A short stage is evaluated more often than `eval_steps`, as far as that adds only a tenth to its time."""
        affordable = 3 * len(self._heldout) / self.settings.batch_rows  # a forward pass costs a third of a step
        return min(self.settings.eval_steps, math.ceil(max(self.num_steps / _MIN_EVALUATIONS, affordable)))

    def _depth_losses(self) -> dict[str, float]:
        """Return the mean loss of a token at each depth, without the depth's weight."""
        by_rank = self.group.all_gather_object(self.task.pop_depth_losses())
        means = {}
        for depth in sorted({depth for totals in by_rank for depth in totals}):
            losses, counts = zip(*(totals[depth] for totals in by_rank if depth in totals), strict=True)
            if sum(counts):
                means[f"loss_depth_{depth + 1}"] = sum(losses) / sum(counts)
        return means

    def _check_not_diverged(self, loss: float, is_last_step: bool) -> None:
        """A finite loss may still recover, so only the last one counts."""
        losses = [entry[key] for entry in self.state.log for key in ("eval_loss", "loss") if key in entry]
        first = losses[0] if losses else math.inf
        has_exploded = is_last_step and loss > _DIVERGED_FACTOR * max(first, 1.0)
        if self.state.steps and not math.isnan(first) and (has_exploded or not math.isfinite(loss)):
            raise DraftsmithError(
                f"Training has diverged: after step {self.state.steps} the loss is {loss:.3g}. Lower "
                f"train.learning_rate, and delete {self.folder}, since any checkpoints there have the old value."
            )

    def _next_examples(self) -> list[Example]:
        step = self.state.steps
        rollout = self.dataset if isinstance(self.dataset, OnlineDataset) else self.on_policy
        if not rollout:
            return self.dataset.examples(step)
        # These examples are decoded with the drafter as it is now, which needs its whole parameters.
        if self.parallel.is_sharded:
            rollout.engine.release()  # Its CUDA graphs hold addresses, and gathered parameters move.
        self.task.eval()
        with self.parallel.gathered():
            examples = self.dataset.examples(step)
            return self.on_policy.rewrite(examples, step) if self.on_policy else examples

    def _forward_backward(self, examples: list[Example], num_tokens: int) -> Tensor:
        """Accumulate the gradients of this rank's micro-batches, and return its part of the step's mean loss."""
        step = self.state.steps
        seeds = [derive_seed(self.seed, "row", step, index) for index in range(len(examples))]
        first_depth_only = step < self.settings.unroll_after * self.num_steps
        batches = micro_batches(examples, seeds, self.settings, self.group)
        losses = []
        for count, micro_batch in enumerate(batches, start=1):
            compute_loss = partial(summed_loss, self.task, micro_batch, first_depth_only)
            losses.append(self.parallel.forward_backward(compute_loss, num_tokens, is_last=count == len(batches)))
        return torch.stack(losses).sum()

    def _count_skipped_step(self, examples: list[Example], fault: str) -> None:
        logger.warning("Step %d has %s, so it is skipped.", self.state.steps + 1, fault)
        self.state.skipped_steps += 1
        skips = self._consecutive_skips
        skips.append(examples)
        if len(skips) < min(MAX_CONSECUTIVE_SKIPS, self.num_steps):
            return
        keys = sorted({example.prompt_key for skipped in skips for example in skipped})
        named = ", ".join(map(str, keys[:_MAX_KEYS_NAMED]))
        if len(keys) > _MAX_KEYS_NAMED:
            named += " and others"
        raise DraftsmithError(
            f"{len(skips)} consecutive steps had {fault}, on the corpus examples with prompt_key {named}. "
            "Look at those examples. If the gradients overflow, lower train.learning_rate or set "
            f"runtime.dtype=float32, and delete {self.folder}, since its checkpoints have the old values."
        )

    def _log(self, metrics: Mapping[str, float]) -> None:
        # In stored logs, "epoch" is the fraction of the stage's steps that are done.
        metrics = {**metrics, "epoch": self.state.steps / self.num_steps}
        self.state.log.append(metrics | {"step": self.state.steps})
        self.trackers.notify("on_log", self.state.steps, logs=metrics)

    def _is_due(self, interval: int) -> bool:
        return self.state.steps % interval == 0 or self.state.steps == self.num_steps

    def _signal_to_any_rank(self, received_signals: Sequence[int]) -> int:
        """Return the number of a signal that some rank has received, or 0, so that all stop after the same step."""
        return max(self.group.all_gather_object(max(received_signals, default=0)))
