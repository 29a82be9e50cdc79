"""A run writes a corpus, trains each stage, and saves, measures and exports the drafter. Finished work is skipped."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from draftsmith.config.options import Goal
from draftsmith.config.recipe import Recipe
from draftsmith.corpus.builder import CorpusBuilder
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, Manifest
from draftsmith.distributed.placement import Placement
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.errors import DraftsmithError
from draftsmith.models.download import download_model
from draftsmith.models.hardware import choose_hardware, explained_out_of_memory
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.budget import Budget
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.extension import TRIAL_FOLDER, Extension, with_earlier_corpus
from draftsmith.pipeline.finalize import Finalizer
from draftsmith.pipeline.recipe_file import RECIPE_FILE, resolved_recipe_path, resolved_text, write_resolved_recipe
from draftsmith.pipeline.run_export import export_run
from draftsmith.pipeline.run_prompts import RunPrompts
from draftsmith.pipeline.run_record import RUN_FILE, RunRecord
from draftsmith.pipeline.run_sizes import RunSizes
from draftsmith.pipeline.served_target import ServedTarget
from draftsmith.pipeline.summary import RunSummary, log_corpus
from draftsmith.pipeline.training_data import open_training_data
from draftsmith.pipeline.training_stage import StageInputs, TrainingStage
from draftsmith.prompts.files import download as download_prompts
from draftsmith.sizing.devices import Devices
from draftsmith.utils.files import file_lock, run_lock

logger = logging.getLogger(__name__)

_SECONDS_TO_APPEAR = 90  # NFS remembers for up to a minute that a file was absent.


class Run:
    """The constructor reads the prompts and checks every input. It loads no weights, and writes nothing."""

    def __init__(
        self,
        recipe: Recipe,
        out: Path,
        goal: Goal,
        corpora: Sequence[Path] = (),
        group: ProcessGroup = SINGLE_PROCESS,
        part: ProcessGroup | None = None,
        record: RunRecord | None = None,
        planned_for: Devices | None = None,
        started: float | None = None,
        extension: Extension | None = None,
    ) -> None:
        """`group` is the processes of this launch, and `part` is this job's place in a job array for the corpus.

        `planned_for` is the hardware of a dry run, if that is not this machine's. A budget counts from `started`.
        """
        self._started = started or time.monotonic()
        self.recipe = recipe
        self.out = out
        self.goal = goal
        self.group = group
        self._part = part
        self._record = record
        self._check_arguments(corpora)
        self._recorded_at_start = self._recorded()
        runtime = recipe.runtime
        if goal == "download" or planned_for:  # A login node has no GPU.
            runtime = runtime.model_copy(update={"device": "cpu"})
        load_served = self._served_model if recipe.has_served_target else None
        self.placement = Placement(ModelSpec(recipe.target, choose_hardware(runtime)), group, load_served)
        self.spec = self.placement.spec
        for folder in (extension.folder, out) if extension else (out,):
            if (folder / "corpus" / MANIFEST).is_file():
                self.spec.keep_older_revision(Manifest.read(folder / "corpus" / MANIFEST).inputs.get("target"))
        self._prompts = RunPrompts(recipe, out, self.spec, not corpora, extension.corpus if extension else None)
        self.chat = self._prompts.chat
        kept = extension.kept_corpus(self.spec.revision, self.chat.digest) if extension else None
        spent_rows = extension.spent_rows if extension and kept else 0
        given = with_earlier_corpus(kept, list(map(Corpus, corpora)))
        self._sizes = RunSizes(
            self.spec, self._prompts, given, group.world_size, planned_for, extension if kept else None
        )
        if recipe.budget and record and not (record.is_sized or part or goal == "download"):
            # Rank 0 decides, since the devices' speeds are measured.
            recipe, record.is_sized = group.run_on_main(partial(self._sizes.sized, recipe, record.stated_keys, out))
            self.recipe = recipe
            record.recipe = recipe.recorded_values()
        self._prompts.select_for_training(recipe)
        # A server may write the corpus long before the target is loaded.
        if goal in ("drafter", "report") and not recipe.has_served_target:
            self.spec.check_quantization()
        if goal != "corpus":  # A corpus serves any drafter, so a run that stops there checks none.
            self._check_target_can_be_sharded()
            self.drafter_init = DrafterInit(recipe, self.spec, self._count_tokens)
            self.recipe = self.drafter_init.recipe
            if record:  # The architecture that an engine chose then stays if the run is given another engine.
                record.recipe["drafter"] = self.recipe.recorded_values()["drafter"]
        self._served = None
        if recipe.has_served_target:
            self._served = ServedTarget(
                self.recipe, self.spec, self.chat, None if goal == "corpus" else self.drafter_init
            )
        self._eval_prompts = self._prompts.evaluation() if goal in ("download", "report") else []
        # An online run is identified by the policy that was stated, as it was before engines limited policies.
        self._data = open_training_data(recipe, out, given, self._prompts, self.spec, kept, spent_rows)
        if self._served and self._data.is_ready and self.corpus and self.corpus.manifest.counts.get("images"):
            raise DraftsmithError("The corpus has images, for which a server gives no hidden states.")
        if goal != "corpus":
            self.finalizer = Finalizer(self.recipe, out, self.spec, self.chat, self.drafter_init, self._open_stages())

    @cached_property
    def corpus(self) -> Corpus | None:
        """Read this only once the corpus is written. An online recipe has none."""
        return Corpus(self._data.corpus_folder) if self._data.corpus_folder else None

    def plan(self) -> dict[str, Any]:
        return self._sizes.plan(self.recipe, self.drafter_init)

    def execute(self, dry_run: bool = False) -> None:
        self.group.barrier()  # Every rank has read the folder before any writes to it.
        self.group.run_on_main(partial(self._summarize, dry_run))
        if dry_run:
            return
        lock = run_lock(self.out, self._part.rank if self._part else None)
        with lock if self.group.is_main else nullcontext(), explained_out_of_memory():
            self.group.run_on_main(self._check_no_run_came_between)
            self.group.run_on_main(self._save_inputs)
            self._check_folder_is_shared()
            if self.goal == "download":
                self._download()
                return
            with self._served.in_use(self.out, self.group, self._part) if self._served else nullcontext():
                self._work()

    @cached_property
    def _budget(self) -> Budget:
        assert self.recipe.budget
        projection = self._sizes.projection(self.recipe, None if self.goal == "corpus" else self.drafter_init.info)
        return Budget(projection, self._sizes.seconds(self.recipe.budget), self._started, len(self._eval_prompts))

    def _begin_budget(self) -> None:
        if not (self._served or (self.goal == "corpus" and self.recipe.corpus.server)):  # Those load no layer.
            self._budget.leave_out(self._download_models)
        if builder := self._data.builder:
            create = None if self.goal == "corpus" else self.drafter_init.create
            load = self.placement.unsharded
            builder.count_prompts = lambda: self._budget.corpus_prompts(load(), self.chat, create)
            if builder.is_finished:
                self._budget.count_written_corpus(builder.manifest.budget_rows or self._data.num_examples)

    def _work(self) -> None:
        if self._part and self._record and self._sizes.leaves_corpus_to_training(self.recipe, self._record):
            return
        if self.recipe.budget and not self._part:
            self._begin_budget()
        if (merger := self._data.merger) and not (merger.is_finished or self._part):
            self.group.run_on_main(merger.run)
            merger.is_finished = True
        if self._data.builder and not self._data.builder.is_finished:
            self._write_corpus(self._data.builder)
        if not self._data.is_ready:
            return
        if self.corpus:
            log_corpus(self.corpus)
        if self.goal != "corpus":
            self._train_and_report()

    def _served_model(self) -> LanguageModel:
        assert self._served
        return self._served.model

    def _write_corpus(self, builder: CorpusBuilder) -> None:
        uses_server = bool(self.recipe.corpus.server)
        writers = self.group if uses_server else self.placement.inference_group
        if writers:
            if self.goal != "corpus" and (self._served or not uses_server):
                # A drafter that cannot be made then fails now, and not after hours of generation.
                self.drafter_init.create(self.placement.unsharded())
            connection = self._served.connection if self._served else None
            builder.run(self.placement.unsharded, self._hidden_state_cache(), self._part or writers, connection)
        self.group.barrier()
        if self._part and not builder.is_finished:
            logger.info("Part %d is written. The corpus is whole once every part is.", self._part.rank)
        else:
            builder.is_finished = True  # Another rank may have written the last shard.

    def _train_and_report(self) -> None:
        finalizer = self.finalizer
        placement = self.placement
        if not finalizer.is_saved:
            self._check_target_can_be_decoded()
            finalizer.train_and_save(self._stage_inputs())
            placement.end_training()
        if finalizer.changes_target:
            placement.release()  # This makes room for the fine-tuned target.
        self.group.run_on_main(partial(finalizer.write_datastore, self.corpus, self._hidden_state_cache()))
        self.group.run_on_main(lambda: finalizer.select_policy(placement.unsharded, self.corpus))
        if self.goal == "report" and placement.inference_group:
            heldout_from = self.recipe.corpus.prompts if self._prompts.is_heldout else []
            finalizer.report(
                placement.unsharded, self.corpus, self._eval_prompts, heldout_from, placement.inference_group
            )
        if self.recipe.engine != "draftsmith":
            self.group.run_on_main(partial(export_run, self.out, self.recipe.engine, self.spec))
        self.group.barrier()  # Rank 0 holds the lock for all.

    def _download(self) -> None:
        for source in [*self.recipe.corpus.prompts, *self.recipe.eval.prompts]:
            download_prompts(source.path)
        self._download_models()
        for stage in self.finalizer.stages.values():
            stage.fetch_text(self.chat)
        logger.info("Everything is downloaded. With the same HF_HOME, this run now works under HF_HUB_OFFLINE=1.")

    def _download_models(self) -> None:
        for name in filter(None, {self.spec.name, self.spec.base, self.recipe.draft}):
            download_model(name, self.recipe.runtime.allow_pickle)

    def _open_stages(self) -> dict[str, TrainingStage]:
        recipe = self.recipe
        inputs = {
            "target": self.spec.revision,
            "draft": self.drafter_init.revision,
            "corpus": self._data.fingerprint,
            "corpus.keep_states_gb": recipe.corpus.keep_states_gb,  # Cached hidden states are rounded.
            "seed": recipe.seed,
            "runtime.dtype": recipe.runtime.dtype,
            **{f"drafter.{key}": value for key, value in recipe.drafter.recorded_values().items()},
        }
        stages: dict[str, TrainingStage] = {}
        for name in recipe.stages:
            stages[name] = TrainingStage(self.out / "stages" / name, recipe, inputs, stages)
        return stages

    def _stage_inputs(self) -> StageInputs:
        target = self.placement.for_training()
        cache = self._hidden_state_cache()
        if cache and self.corpus and cache.fits(self.corpus.manifest.counts["tokens"]):
            cache.fill(self.corpus, target, self.group)
        else:
            cache = None
        create_drafter = partial(self.drafter_init.create, target)
        online = self._prompts.online
        return StageInputs(
            create_drafter,
            target,
            self.chat,
            self.corpus,
            cache,
            online,
            self.group,
            self.placement.is_sharded,
            budget_minutes=lambda name: self._budget.stage_minutes(name, target, self.chat),
        )

    def _hidden_state_cache(self) -> HiddenStateCache | None:
        folder = self._data.corpus_folder
        max_bytes = self.recipe.corpus.keep_states_gb * 1e9
        if not (folder and max_bytes) or self.goal == "corpus" or self.placement.is_sharded:
            return None
        return HiddenStateCache(folder, self.spec, self.drafter_init.info.aux_layer_ids, max_bytes)

    def _count_tokens(self) -> torch.Tensor:
        vocab_size = self.spec.config.vocab_size
        if self._data.is_ready and self.corpus:
            return torch.from_numpy(self.corpus.response_token_counts(vocab_size))
        return torch.zeros(vocab_size)

    def _summarize(self, dry_run: bool) -> None:
        data = self._data
        out = self.out.parent if self.out.name == TRIAL_FOLDER else self.out
        summary = RunSummary(self.recipe, out, self.placement, self._sizes.planned_for)
        if self._served:
            summary.add_server(self._served.command)
        if data.corpus_folder:
            summary.add_corpus(data, self._prompts.corpus)
        if self.goal != "corpus":
            info = self.drafter_init.info
            cache = self._hidden_state_cache()
            if cache and not self.finalizer.is_saved:
                summary.add_hidden_states(cache, data, self.corpus if data.is_ready else None)
            for stage in self.finalizer.stages.values():
                summary.add_stage(stage, data.most_examples, info.num_parameters - info.num_frozen)
            summary.add_drafter(self.drafter_init, self.finalizer.is_saved)
        if self.goal == "report":
            summary.add_report(len(self._eval_prompts), self._prompts)
        if self.goal in ("drafter", "report") and not self.finalizer.is_saved and (dry_run or self.recipe.budget):
            summary.add_estimate(self._sizes.estimate(self.recipe, info), info.num_parameters)
        summary.log_and_check_disk()

    def _save_inputs(self) -> None:
        # A run that stops at the corpus has not checked its training keys against the stages that are here.
        if self.goal != "corpus" or not (self.out / "stages").exists():
            with file_lock(self.out / RECIPE_FILE):
                write_resolved_recipe(self.out, self.recipe)
                if self._record:
                    self._record.write(self.out / RUN_FILE)
                if self._served and self.goal != "corpus":
                    self._served.write_command(self.out)
        self._prompts.save()

    def _check_arguments(self, corpora: Sequence[Path]) -> None:
        if self.out.is_dir() and any(self.out.glob("[!.]*")) and not (self.out / RECIPE_FILE).exists():
            raise DraftsmithError(f"{self.out} holds files that are not a run's. Pass a new or empty folder as --out.")
        if self.recipe.is_online and (corpora or self.goal == "corpus" or not self.recipe.corpus.prompts):
            raise DraftsmithError(
                "An online recipe has no corpus: it decodes your prompts as it trains. Pass --prompts FILE."
            )

    def _recorded(self) -> bytes | None:
        path = resolved_recipe_path(self.out)
        return path.read_bytes() if path.is_file() else None

    def _check_no_run_came_between(self) -> None:
        """The folder was read without its lock. The jobs of an array write one recipe, and check the manifest later."""
        if self._recorded() not in (self._recorded_at_start, self._part and resolved_text(self.recipe).encode()):
            raise DraftsmithError(
                f"Another run has written to {self.out} since this one began. "
                "Run the command again, or pass another --out."
            )

    def _check_target_can_be_sharded(self) -> None:
        for name, stage in self.recipe.stage_settings.items():
            if self.placement.is_sharded and (stage.online or stage.part == "drafter_and_target"):
                raise DraftsmithError(
                    f"stages.{name} {'decodes with' if stage.online else 'fine-tunes'} the target as it trains, so "
                    "the target cannot be sharded. If it fits each device, set runtime.shard_target=false."
                )

    def _check_target_can_be_decoded(self) -> None:
        """Fail before training if decoding follows it. Training itself needs only the target's own forward pass."""
        if not (self.placement.inference_group and (self.goal == "report" or self.drafter_init.searches_policy)):
            return
        target = self.placement.unsharded()
        try:
            target.backend  # noqa: B018
        except DraftsmithError as error:
            raise DraftsmithError(
                f"{error} The report and the search for a policy both decode. To train without them, use "
                "`draftsmith train` with a fixed policy, such as --set eval.policy=chain:4."
            ) from error

    def _check_folder_is_shared(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (self.out / RECIPE_FILE).exists():
            if time.monotonic() > deadline:
                raise DraftsmithError(
                    f"Process {self.group.rank} does not see {self.out}. Pass an --out that every machine shares."
                )
            time.sleep(1)
