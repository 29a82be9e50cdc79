"""A recipe's training stages, each in a folder that records its inputs and, once done, its result."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import get_available_reporting_integrations

from draftsmith.config.recipe import LoraSettings, Recipe
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.plain_text import check_text, pack_text, text_files
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST
from draftsmith.distributed.data_parallel import launched_backend
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import TrainableDrafter
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.target_lora import TargetLoRA
from draftsmith.engine.engine import Engine
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.execution import Execution
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation
from draftsmith.train.acceptance_head_task import AcceptanceHeadTask
from draftsmith.train.checkpoints import (
    check_can_resume,
    checkpoint_path,
    latest_intact_checkpoint,
    list_checkpoints,
    load_state,
    load_weights,
)
from draftsmith.train.dataset import CorpusDataset, heldout_count
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.loop import TrainingLoop
from draftsmith.train.on_policy import OnPolicy
from draftsmith.train.online_dataset import OnlineDataset
from draftsmith.train.task import Task
from draftsmith.train.time_budget import steps_within
from draftsmith.tune.calibration import strategy_for
from draftsmith.utils.files import Record, digest_files, refuse_if_stale

_NO_EFFECT_ON_WEIGHTS = {"save_steps", "log_steps", "eval_steps", "trackers", "gradient_checkpointing"}
_HEAD_BLOCKS = 3


class StageRecord(Record):
    inputs: dict[str, Any]
    budget_steps: int | None = None  # what `train.minutes` came to, measured once
    corpus_counts: dict[str, int] | None = None  # a time budget gives the same inputs another corpus each time
    result: dict[str, Any] | None = None


@dataclass(frozen=True)
class StageInputs:
    """What a run gives its stages."""

    create: Callable[[], TrainableDrafter]
    target: LanguageModel
    chat: ChatTokenizer
    corpus: Corpus | None
    states: HiddenStateCache | None
    stream: Sequence[Conversation]  # the prompts of an online stage
    team: ProcessGroup


class TrainingStage:
    """Making one refuses a folder that holds other work, and writes nothing."""

    def __init__(
        self, folder: Path, recipe: Recipe, inputs: dict[str, Any], earlier: dict[str, "TrainingStage"]
    ) -> None:
        self.folder, self.recipe = folder, recipe
        self.settings = settings = recipe.stage(folder.name)
        self.reference, self.start = earlier.get(settings.reference or ""), earlier.get(settings.start_from or "")
        # The split of a step changes its gradient only where tokens are selected within each part.
        stated = settings.model_dump(
            exclude=_NO_EFFECT_ON_WEIGHTS | (set() if self.reference else {"micro_batch_rows"})
        )
        inputs = inputs | {f"train.{key}": value for key, value in stated.items()}
        for role, stage in (("reference's inputs", self.reference), ("earlier stage's inputs", self.start)):
            inputs[role] = stage and stage.record.inputs
        if settings.text and (files := text_files(settings.text)):
            inputs["train.text"] = digest_files(files)
        self.record: StageRecord = StageRecord(inputs=inputs)
        self._path = folder / "stage.json"
        stored = StageRecord.read(self._path) if list_checkpoints(folder) or self._path.exists() else None
        if stored and (list_checkpoints(folder) or stored.result):
            refuse_if_stale(folder, stored.inputs, inputs)
        self._has_text = False
        if stored and stored.inputs == inputs:
            self.record, self._has_text = stored, (folder / "text" / MANIFEST).exists()
        elif settings.text:
            check_text(settings)
        if settings.optimizer == "muon" and launched_backend() != "replicas":
            raise DraftsmithError(
                "train.optimizer: Muon needs whole matrices, which ZeRO and FSDP split. Launch with ddp.yaml."
            )
        if absent := set(settings.trackers) - set(get_available_reporting_integrations()):
            raise DraftsmithError(
                f"train.trackers: {min(absent)} is not installed, or is no tracker. Install or remove it."
            )

    def planned_steps(self, rows: int) -> int:
        """At most: a time budget or a short text may allow fewer."""
        settings = self.settings
        rows = math.ceil(settings.text_tokens / settings.text_row_tokens) if settings.text else rows
        trained_on = rows if settings.online else rows - heldout_count(rows, settings.heldout_rows)
        return self._steps(math.ceil(trained_on / settings.batch_rows))

    def fetch_text(self, chat: ChatTokenizer) -> None:
        """Packs the stage's plain text, if it has any, so that training needs no network."""
        if self.settings.text and not self._has_text:
            pack_text(self.folder / "text", self.settings, chat.tokenizer, chat.tokenizer.eos_token or "\n\n")
            self._write_record()
            self._has_text = True

    def trained(self, materials: StageInputs) -> TrainableDrafter:
        """The drafter as this stage leaves it. Trains whatever is missing, earlier stages included."""
        counts = materials.corpus.manifest.counts if materials.corpus else {}
        if list_checkpoints(self.folder) and self.record.corpus_counts:
            stored, sizes = self.record.corpus_counts, {key: counts[key] for key in ("rows", "tokens")}
            refuse_if_stale(self.folder, stored, sizes)
        self.record.corpus_counts = counts
        drafter = self._initial(materials)
        feed = self._feed(drafter, materials)
        last = materials.team.run_on_main(lambda: latest_intact_checkpoint(self.folder))
        execution = Execution()
        if last and last == checkpoint_path(self.folder, self._steps(feed.steps_per_epoch)):
            load_weights(drafter, last)
        else:
            stance = "force_eager" if self.recipe.runtime.compile is False else "default"
            with torch.compiler.set_stance(stance), execution.record():
                self._train(drafter, feed, materials, last)
            gc.collect()  # Reference cycles in the backends hold the optimizer's state.
        if not self.record.result:
            self.record.result = asdict(load_state(checkpoint_path(self.folder, self._steps(feed.steps_per_epoch))))
            self.record.result["fallbacks"] = execution.fallbacks_of_all(materials.team)
            materials.team.run_on_main(self._write_record)
        return drafter.eval()

    def _initial(self, materials: StageInputs) -> TrainableDrafter:
        """With gradients on just the part that this stage trains."""
        torch.manual_seed(self.recipe.seed)
        drafter = self.start.trained(materials) if self.start else materials.create()
        torch.manual_seed(self.recipe.seed)  # however much of the earlier stage had to be trained just now
        if self.settings.part == "drafter_and_target" and not drafter.tuned_target:
            drafter.tuned_target = TargetLoRA(materials.target, self.recipe.drafter.lora or LoraSettings())
        if self.settings.part == "acceptance_head":
            head = AcceptanceHead(drafter.state_width, _HEAD_BLOCKS, False, self.settings.rejection_weight)
            drafter.requires_grad_(False).acceptance_head = head.to(materials.target.device)
        return drafter

    def _feed(self, drafter: TrainableDrafter, materials: StageInputs) -> CorpusDataset | OnlineDataset:
        settings, recipe, chat = self.settings, self.recipe, materials.chat
        if settings.online:
            decoding = recipe.eval.model_copy(
                update=recipe.corpus.model_dump(include={"temperature", "top_p", "top_k"})
            )
            frozen = self._initial(materials).eval()
            strategy = strategy_for(frozen, decoding, materials.target, chat)
            engine = Engine(materials.target, chat.stop_ids, strategy, drafter, settings.batch_rows)
            return OnlineDataset(engine, frozen, chat, materials.stream, recipe.corpus, recipe.seed, materials.team)
        corpus, states = materials.corpus, materials.states
        if settings.text:
            materials.team.run_on_main(lambda: self.fetch_text(chat))
            corpus, states = Corpus(self.folder / "text"), None
        assert corpus
        return CorpusDataset(corpus, settings.batch_rows, settings.heldout_rows, recipe.seed, states)

    def _train(
        self, drafter: TrainableDrafter, feed: CorpusDataset | OnlineDataset, materials: StageInputs, last: Path | None
    ) -> None:
        settings, target, team = self.settings, materials.target, materials.team
        if last:
            check_can_resume(last, launched_backend(), team.world_size)
        task: Task = AcceptanceHeadTask(drafter, target, settings)
        if settings.part != "acceptance_head":
            reference = self.reference.trained(materials) if self.reference else None
            task = DistillationTask(drafter, target, settings, reference)
        if settings.gradient_checkpointing:
            drafter.checkpoint_activations()
            if drafter.tuned_target:
                drafter.tuned_target.checkpoint_activations()
        if settings.minutes and not (settings.max_steps or self.record.budget_steps):
            self.record.budget_steps = steps_within(settings.minutes, task, feed, team)
        self.record.result = None
        team.run_on_main(self._write_record)
        steps, on_policy = self._steps(feed.steps_per_epoch), self._on_policy(drafter, materials)
        TrainingLoop(self.folder, task, feed, on_policy, steps, self.recipe.seed, team, last).run()

    def _write_record(self) -> None:
        self.record.write(self._path)

    def _steps(self, steps_per_epoch: int) -> int:
        by_epochs = math.ceil(self.settings.epochs * steps_per_epoch)
        return self.settings.max_steps or min(by_epochs, self.record.budget_steps or by_epochs)

    def _on_policy(self, drafter: TrainableDrafter, materials: StageInputs) -> OnPolicy | None:
        if not self.settings.on_policy:
            return None
        assert isinstance(drafter, DraftModel) and materials.corpus
        limit, context = materials.corpus.manifest.inputs["corpus.max_new_tokens"], materials.target.context
        share, seed = self.settings.on_policy, self.recipe.seed
        return OnPolicy(drafter.draft, materials.chat.stop_ids, share, limit, context, seed, materials.team)
