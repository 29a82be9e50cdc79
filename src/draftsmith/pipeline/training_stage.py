"""A training stage of a recipe. Its folder records its inputs and, once it is done, its result."""

import gc
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import get_available_reporting_integrations

from draftsmith.config.recipe import BY_BUDGET, LoraSettings, Recipe
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.hidden_states import CachedSource, HiddenStateSource, ServerSource, source_for
from draftsmith.corpus.plain_text import check_text, pack_text, text_files
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST
from draftsmith.distributed.data_parallel import launched_backend
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.target_lora import TargetLoRA
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.engine.engine import Engine
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation
from draftsmith.runtime.execution import Execution
from draftsmith.train import checkpoints
from draftsmith.train.acceptance_head_task import AcceptanceHeadTask
from draftsmith.train.dataset import CorpusDataset, Dataset, heldout_count
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.loop import TrainingLoop
from draftsmith.train.on_policy import OnPolicy
from draftsmith.train.online_dataset import OnlineDataset
from draftsmith.train.prefetch import PrefetchingDataset
from draftsmith.train.task import Task, require_decoder
from draftsmith.train.time_budget import steps_within
from draftsmith.tuning.calibration import resolve_policy
from draftsmith.utils.files import Record, digest_files, go_on_hint, refuse_if_stale

logger = logging.getLogger(__name__)

_NO_EFFECT_ON_WEIGHTS = frozenset({"save_steps", "log_steps", "eval_steps", "trackers", "gradient_checkpointing"})
_TEXT_INPUTS = ("target", "train.text", "train.text_column", "train.text_tokens", "train.text_row_tokens")
_ACCEPTANCE_HEAD_BLOCKS = 3


class StageRecord(Record):
    inputs: dict[str, Any]
    budget_steps: int | None = None  # the number of steps that `train.minutes` allowed, measured once
    corpus_counts: dict[str, int] | None = None  # Under a time budget, the same inputs can give another corpus.
    result: dict[str, Any] | None = None


@dataclass(frozen=True)
class StageInputs:
    """What a run gives its stages."""

    create_drafter: Callable[[], TrainableDrafter]
    target: EmbeddingsAndHead  # A stage that cannot do with the cache needs a whole `LanguageModel`.
    chat: ChatTokenizer
    corpus: Corpus | None
    cache: HiddenStateCache | None  # It holds the whole corpus.
    online_prompts: Sequence[Conversation]
    group: ProcessGroup
    is_target_sharded: bool = False
    budget_minutes: Callable[[str], float] | None = None  # gives a stage's share of the run's budget, by its name


class TrainingStage:
    """The constructor refuses a folder that holds other work, and writes nothing."""

    def __init__(
        self, folder: Path, recipe: Recipe, inputs: dict[str, Any], earlier: dict[str, "TrainingStage"]
    ) -> None:
        self.folder = folder
        self.recipe = recipe
        self.settings = recipe.stage(folder.name)
        self.reference = earlier.get(self.settings.reference or "")
        self.start_from = earlier.get(self.settings.start_from or "")
        self.record: StageRecord = StageRecord(inputs=inputs | self._own_inputs())
        self._record_path = folder / "stage.json"
        self._is_text_packed = False
        self._server_use: dict[str, Any] = {}

        has_checkpoints = bool(checkpoints.list_checkpoints(folder))
        stored = StageRecord.read(self._record_path) if has_checkpoints or self._record_path.exists() else None
        if stored and (has_checkpoints or stored.result):
            names = {"target": f"the weights of {recipe.target}", "draft": f"the weights of {recipe.draft}"}
            refuse_if_stale(
                folder,
                stored.inputs,
                dict.fromkeys(stored.inputs) | self.record.inputs,
                go_on_hint(folder.parents[1]),
                names,
            )
        if stored and all(stored.inputs.get(key) == self.record.inputs.get(key) for key in _TEXT_INPUTS):
            self._is_text_packed = (folder / "text" / MANIFEST).exists()  # A download packs it before a run is sized.
        if stored and stored.inputs == self.record.inputs:
            self.record = stored
        elif self.settings.text and not self._is_text_packed:
            check_text(self.settings)
        self._check_environment()

    def planned_steps(self, num_examples: int) -> int:
        """Return an upper bound. A time budget or a short text may allow fewer steps."""
        settings = self.settings
        if settings.text:
            num_examples = math.ceil(settings.text_tokens / settings.text_row_tokens)
        if not settings.online:
            num_examples -= heldout_count(num_examples, settings.heldout_rows)
        return self._num_steps(math.ceil(num_examples / settings.batch_rows))

    def corpus_dataset(self, corpus: Corpus) -> CorpusDataset:
        settings = self.settings
        responses = "all" if settings.text else settings.responses
        return CorpusDataset(corpus, settings.batch_rows, settings.heldout_rows, self.recipe.seed, responses)

    def fetch_text(self, chat: ChatTokenizer) -> None:
        """Pack the stage's plain text, if it has any, so that training needs no network."""
        if self.settings.text and not self._is_text_packed:
            pack_text(self.folder / "text", self.settings, chat.tokenizer, chat.tokenizer.eos_token or "\n\n")
            self._write_record()
            self._is_text_packed = True

    def run(self, inputs: StageInputs) -> TrainableDrafter:
        """Return the drafter as this stage leaves it. Whatever is missing is trained first, earlier stages included."""
        counts = inputs.corpus.manifest.counts if inputs.corpus else {}
        if self.record.corpus_counts and checkpoints.list_checkpoints(self.folder):
            refuse_if_stale(self.folder, self.record.corpus_counts, {key: counts[key] for key in ("rows", "tokens")})
        self.record.corpus_counts = counts
        drafter = self._initial_drafter(inputs)
        dataset = self._dataset(drafter, inputs)
        latest = inputs.group.run_on_main(lambda: checkpoints.latest_intact_checkpoint(self.folder))
        execution = Execution()
        if latest and latest == self._final_checkpoint(dataset):
            checkpoints.load_weights(drafter, latest)
        else:
            stance = "force_eager" if self.recipe.runtime.compile is False else "default"
            with torch.compiler.set_stance(stance), execution.record():
                self._train(drafter, dataset, inputs, latest)
            gc.collect()  # Reference cycles in the backends hold the optimizer's state.
        if not self.record.result:
            self.record.result = asdict(checkpoints.load_state(self._final_checkpoint(dataset))) | self._server_use
            self.record.result["fallbacks"] = execution.fallbacks_of_all(inputs.group.all_gather_object)
            inputs.group.run_on_main(self._write_record)
        return drafter.eval()

    def _own_inputs(self) -> dict[str, Any]:
        # How a step is split changes its gradient only where tokens are selected in each micro-batch.
        ignored = _NO_EFFECT_ON_WEIGHTS if self.reference else _NO_EFFECT_ON_WEIGHTS | {"micro_batch_rows"}
        inputs = {f"train.{key}": value for key, value in self.settings.recorded_values(exclude=ignored).items()}
        inputs["reference's inputs"] = self.reference.record.inputs if self.reference else None
        inputs["earlier stage's inputs"] = self.start_from.record.inputs if self.start_from else None
        if self.settings.text and (files := text_files(self.settings.text)):
            inputs["train.text"] = digest_files(files)
        return inputs

    def _check_environment(self) -> None:
        if self.settings.optimizer == "muon" and launched_backend() != "replicas":
            raise DraftsmithError(
                "train.optimizer: Muon needs whole matrices, which ZeRO and FSDP split. Launch with ddp.yaml."
            )
        if missing := set(self.settings.trackers) - set(get_available_reporting_integrations()):
            raise DraftsmithError(
                f"train.trackers: {min(missing)} is not installed, or is no tracker. Install or remove it."
            )

    def _initial_drafter(self, inputs: StageInputs) -> TrainableDrafter:
        """Only the part that this stage trains requires gradients."""
        torch.manual_seed(self.recipe.seed)
        drafter = self.start_from.run(inputs) if self.start_from else inputs.create_drafter()
        torch.manual_seed(self.recipe.seed)  # The earlier stage may or may not have been trained just now.
        if self.settings.part == "drafter_and_target" and not drafter.target_lora:
            lora = self.recipe.drafter.lora or LoraSettings()
            drafter.target_lora = TargetLoRA(require_decoder(inputs.target), lora)
        if self.settings.part == "acceptance_head":
            drafter.requires_grad_(False)
            drafter.acceptance_head = AcceptanceHead(
                drafter.output_size,
                _ACCEPTANCE_HEAD_BLOCKS,
                looks_ahead=False,
                rejection_weight=self.settings.rejection_weight,
            ).to(inputs.target.device)
        return drafter

    def _dataset(self, drafter: TrainableDrafter, inputs: StageInputs) -> Dataset:
        settings = self.settings
        recipe = self.recipe
        chat = inputs.chat
        if settings.online:
            target = require_decoder(inputs.target)
            frozen = self._initial_drafter(inputs).eval()
            sampling = recipe.corpus.model_dump(include={"temperature", "top_p", "top_k"})
            config = resolve_policy(frozen, recipe.eval.model_copy(update=sampling), target, chat)
            engine = Engine(target, chat.stop_ids, config, drafter, settings.batch_rows)
            max_new_tokens = recipe.corpus.max_new_tokens
            return OnlineDataset(engine, frozen, chat, inputs.online_prompts, max_new_tokens, recipe.seed, inputs.group)
        corpus = inputs.corpus
        if settings.text:
            inputs.group.run_on_main(lambda: self.fetch_text(chat))
            corpus = Corpus(self.folder / "text")
        assert corpus
        return self.corpus_dataset(corpus)

    def _task(self, drafter: TrainableDrafter, dataset: Dataset, inputs: StageInputs) -> Task:
        target = inputs.target
        live = None
        if isinstance(target, LanguageModel):  # The ranks of a sharded target must all run the same passes.
            live = source_for(target, drafter.aux_layer_ids, None if inputs.is_target_sharded else inputs.corpus)
        source: HiddenStateSource | None = live
        if isinstance(dataset, OnlineDataset):
            source = CachedSource(dataset.hidden_states, target.hardware.dtype, fallback=live)
        elif inputs.cache and not drafter.target_lora:  # The cache's rounding would pass for LoRA's change.
            source = CachedSource(inputs.cache.read, target.hardware.dtype, fallback=live)
        if self.settings.part == "acceptance_head":
            return AcceptanceHeadTask(drafter, target, self.settings, source)
        reference = self.reference.run(inputs) if self.reference else None
        token_counts = None
        if self.settings.vocab_size and inputs.corpus:
            token_counts = torch.from_numpy(inputs.corpus.response_token_counts(target.vocab_size))
        return DistillationTask(drafter, target, self.settings, source, reference, token_counts)

    def _on_policy(self, drafter: TrainableDrafter, inputs: StageInputs) -> OnPolicy | None:
        if not self.settings.on_policy:
            return None
        assert isinstance(drafter, DraftModel) and inputs.corpus
        return OnPolicy(
            draft=drafter.language_model,
            stop_ids=inputs.chat.stop_ids,
            fraction=self.settings.on_policy,
            max_new_tokens=inputs.corpus.manifest.inputs["corpus.max_new_tokens"],
            max_model_len=require_decoder(inputs.target).max_model_len,  # No cache holds the new responses.
            seed=self.recipe.seed,
            group=inputs.group,
        )

    def _train(self, drafter: TrainableDrafter, dataset: Dataset, inputs: StageInputs, checkpoint: Path | None) -> None:
        settings = self.settings
        group = inputs.group
        if checkpoint:
            checkpoints.check_can_resume(checkpoint, launched_backend(), group.world_size)
        task = self._task(drafter, dataset, inputs)
        server = task.source if isinstance(task.source, ServerSource) and not settings.text else None
        if server:
            dataset = PrefetchingDataset(dataset, server, settings, group)
        if settings.gradient_checkpointing:
            drafter.gradient_checkpointing_enable()
            if drafter.target_lora:
                drafter.target_lora.gradient_checkpointing_enable()
        if settings.minutes and not (settings.max_steps or self.record.budget_steps):
            minutes = settings.minutes
            if minutes == BY_BUDGET:
                assert inputs.budget_minutes
                minutes = group.run_on_main(partial(inputs.budget_minutes, self.folder.name))
            self.record.budget_steps = steps_within(minutes, task, dataset, group)
        self.record.result = None
        group.run_on_main(self._write_record)
        num_steps = self._num_steps(dataset.steps_per_epoch)
        on_policy = self._on_policy(drafter, inputs)
        loop = TrainingLoop(self.folder, task, dataset, on_policy, num_steps, self.recipe.seed, group, checkpoint)
        started = time.perf_counter()
        if server:
            server.seconds_waited = 0  # A time budget may have timed steps on it.
        loop.run()
        if server:
            self._note_server_use(server, time.perf_counter() - started, group)

    def _note_server_use(self, server: ServerSource, seconds: float, group: ProcessGroup) -> None:
        server.prefetch([])
        idle_fraction = max(group.all_gather_object(server.seconds_waited / seconds))
        bad_files = sum(group.all_gather_object(server.target.connection.faults.total()))
        self._server_use = {"server": {"idle_fraction": idle_fraction, "bad_files": bad_files}}
        logger.info("Training waited for the server's hidden states %.0f%% of the time.", 100 * idle_fraction)

    def _num_steps(self, steps_per_epoch: int) -> int:
        by_epochs = math.ceil(self.settings.epochs * steps_per_epoch)
        return self.settings.max_steps or min(by_epochs, self.record.budget_steps or by_epochs)

    def _final_checkpoint(self, dataset: Dataset) -> Path:
        return checkpoints.checkpoint_path(self.folder, self._num_steps(dataset.steps_per_epoch))

    def _write_record(self) -> None:
        self.record.write(self._record_path)
