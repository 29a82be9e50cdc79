"""A recipe's training stages, each in a folder that records its inputs and, once done, its result."""

import gc
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import get_available_reporting_integrations

from draftsmith.config import Recipe, TrainSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.drafters.base import TrainedDrafter
from draftsmith.drafters.standalone import Standalone
from draftsmith.errors import DraftsmithError
from draftsmith.formats.files import Record, refuse_if_stale
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.model import LanguageModel
from draftsmith.train.batches import Batches, heldout_count
from draftsmith.train.checkpoints import RECORD, CheckpointRecord, checkpoints, load_weights, newest_whole_checkpoint
from draftsmith.train.distillation import Distillation
from draftsmith.train.on_policy import OnPolicy
from draftsmith.train.trainer import DistillationTrainer, training_arguments

_NO_EFFECT_ON_WEIGHTS = {"save_steps", "log_steps", "eval_steps", "trackers", "gradient_checkpointing"}


class StageRecord(Record):
    inputs: dict[str, Any]
    result: dict[str, Any] | None = None


class Stage:
    """Making one refuses a folder that holds other work, and writes nothing."""

    def __init__(self, folder: Path, recipe: Recipe, inputs: dict[str, Any], reference: "Stage | None") -> None:
        self.folder, self.recipe, self.reference = folder, recipe, reference
        self.settings = recipe.stage(folder.name)
        # The split of a step changes its gradient only where tokens are selected within each part.
        stated = self.settings.model_dump(
            exclude=_NO_EFFECT_ON_WEIGHTS | (set() if reference else {"micro_batch_rows"})
        )
        inputs = inputs | {f"train.{key}": value for key, value in stated.items()}
        if reference:
            inputs["reference's inputs"] = reference.record.inputs
        self.record: StageRecord = StageRecord(inputs=inputs)
        self._path = folder / "stage.json"
        if checkpoints(folder) or (self._path.exists() and StageRecord.read(self._path).result):
            stored = StageRecord.read(self._path)
            refuse_if_stale(folder, stored.inputs, inputs)
            self.record = stored
        if absent := set(self.settings.trackers) - set(get_available_reporting_integrations()):
            raise DraftsmithError(
                f"train.trackers: {min(absent)} is not installed, or is no tracker. Install or remove it."
            )

    def planned_steps(self, rows: int) -> int:
        trained_on = rows - heldout_count(rows, self.settings.heldout_rows)
        return _steps(self.settings, math.ceil(trained_on / self.settings.batch_rows))

    def trained(
        self, create: Callable[[], TrainedDrafter], target: LanguageModel, checkpoint: Checkpoint, corpus: Corpus
    ) -> TrainedDrafter:
        """The drafter as this stage leaves it. Trains whatever is missing, the reference included."""
        settings, seed = self.settings, self.recipe.seed
        batches = Batches(corpus, settings.batch_rows, settings.heldout_rows, seed)
        steps = _steps(settings, batches.steps_per_epoch)
        last = newest_whole_checkpoint(self.folder)
        is_done = last is not None and last.name == f"checkpoint-{steps}"
        reference = (
            self.reference.trained(create, target, checkpoint, corpus) if self.reference and not is_done else None
        )
        torch.manual_seed(seed)
        drafter = create()
        if last and is_done:
            load_weights(drafter, last)
        else:
            if settings.gradient_checkpointing:
                drafter.checkpoint_activations()
            self.record.result = None
            self.record.write(self._path)
            arguments = training_arguments(self.folder, settings, steps, target.hardware, seed)
            on_policy = self._on_policy(drafter, target, checkpoint, corpus) if settings.on_policy else None
            distillation = Distillation(drafter, target, settings, reference)
            with torch.compiler.set_stance("force_eager" if self.recipe.runtime.compile is False else "default"):
                DistillationTrainer(distillation, arguments, settings, batches, on_policy).fit()
            gc.collect()  # the trainer is in a cycle with its callback, and holds the optimizer's state
        if not self.record.result:
            self.record.result = _result(self.folder / f"checkpoint-{steps}")
            self.record.write(self._path)
        return drafter.eval()

    def _on_policy(
        self, drafter: TrainedDrafter, target: LanguageModel, checkpoint: Checkpoint, corpus: Corpus
    ) -> OnPolicy:
        if not isinstance(drafter, Standalone):
            raise DraftsmithError(f"train.on_policy: a {drafter.family} drafter cannot write alone. Set it to 0.")
        limit = corpus.manifest.inputs["corpus.max_new_tokens"]
        return OnPolicy(
            drafter.draft, checkpoint.stop_ids, self.settings.on_policy, limit, target.context, self.recipe.seed
        )


def _steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    return settings.max_steps or math.ceil(settings.epochs * steps_per_epoch)


def _result(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    totals = CheckpointRecord.read(checkpoint / RECORD).model_dump(include={"tokens", "skipped_steps", "seconds"})
    return {"steps": state["global_step"], **totals, "log": state["log_history"]}
