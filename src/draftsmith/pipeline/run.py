"""A run: corpus, training stages, export and report, in order. Running it again skips what is done."""

import itertools
import logging
import time
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import torch
import yaml

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.builder import CorpusBuilder
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.hidden_states import fill_states
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Manifest
from draftsmith.distributed.placement import Placement
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.download import download_model
from draftsmith.models.hardware import choose_hardware, explained_out_of_memory
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.finalize import Finalizer
from draftsmith.pipeline.summary import RunSummary
from draftsmith.pipeline.training_stage import StageInputs, TrainingStage
from draftsmith.prompts import Conversation, read_prompts, select_prompts
from draftsmith.prompts.files import download as download_prompts
from draftsmith.utils.files import file_lock, fingerprint, run_lock, write_text

logger = logging.getLogger(__name__)

Goal = Literal["download", "corpus", "drafter", "report"]

_SECONDS_TO_APPEAR = 90  # NFS remembers for up to a minute that a file was absent


class Run:
    """Making one reads the prompts, checks every input and the folder, and loads no weights."""

    def __init__(
        self,
        recipe: Recipe,
        out: Path,
        goal: Goal,
        corpus: Path | None = None,
        team: ProcessGroup = SINGLE_PROCESS,
        part: ProcessGroup | None = None,
    ) -> None:
        """`team` is the processes of this launch, and `part` this job's place among those that write the corpus."""
        self.recipe, self.out, self.goal, self.team, self.part = recipe, out, goal, team, part
        if out.is_dir() and any(out.glob("[!.]*")) and not (out / "recipe.yaml").exists():
            raise DraftsmithError(f"{out} holds files that are not a run's. Pass a new or empty folder as --out.")
        self.eval_prompts, excluded = evaluation_prompts(recipe.eval, recipe.seed)
        self.stream = self._read_stream(excluded, corpus) if recipe.is_online else []
        prompts = None
        if recipe.corpus.prompts and not (corpus or self.stream):
            prompts = select_prompts(recipe.corpus.prompts, recipe.corpus.rows, recipe.seed, excluded)

        self.hardware = choose_hardware(recipe.runtime)
        self.checkpoint = ModelSpec(recipe.target, self.hardware)
        self.chat = ChatTokenizer(self.checkpoint, recipe.template)
        self.placement = Placement(self.checkpoint, team)
        self.checkpoint = self.placement.spec
        if self.placement.is_sharded and goal != "corpus":
            self._check_target_can_be_sharded()
        # A corpus that is written alone serves any drafter, so none is checked, and no states are kept for one.
        self.start = DrafterInit(recipe, self.checkpoint, self._count_tokens) if goal != "corpus" else None
        for prompt in self.stream + (self.eval_prompts if goal == "report" else []):
            self.chat.check_fits(prompt, first_prompt_messages(prompt))

        borrowed = Corpus(corpus) if corpus else None
        self.corpus_folder = borrowed.folder if borrowed else out / "corpus"
        self.build = None
        if self.stream:
            sampling = recipe.corpus.model_dump(include={"temperature", "top_p", "top_k", "max_new_tokens"})
            asked = [(prompt.messages, prompt.tools) for prompt in self.stream]
            lessons = {"prompts": asked, "template": self.chat.digest, "policy": recipe.eval.policy, **sampling}
            self.rows = len(self.stream)
        else:
            if borrowed:
                self._check_borrowed_corpus(manifest := borrowed.manifest)
            else:
                self.build = CorpusBuilder(self.corpus_folder, recipe, self.checkpoint, self.chat, prompts, excluded)
                manifest = self.build.manifest
            lessons = manifest.inputs | {"excluded": manifest.excluded}
            self.rows = sum(manifest.shard_sizes or ()) or (recipe.corpus.rows if prompts is None else len(prompts))
        if self.start:
            stages = self._open_stages(self.start, fingerprint(lessons))
            self.outcome = Finalizer(recipe, out, self.checkpoint, self.chat, self.start, stages)

    def execute(self, dry_run: bool = False) -> None:
        self.team.barrier()  # all have looked at the folder before any writes to it
        self.team.run_on_main(self._state_plan)
        if dry_run:
            return
        lock = run_lock(self.out, self.part.rank if self.part else None)
        with lock if self.team.is_main else nullcontext(), explained_out_of_memory():
            self.team.run_on_main(self._write_recipe)
            self._check_folder_is_shared()
            if self.goal == "download":
                self._download()
            elif self._complete_corpus() and self.goal != "corpus":
                self._train_and_report()

    def _complete_corpus(self) -> bool:
        """Whether it is whole now. Other parts of it may still be to come."""
        build, is_served = self.build, bool(self.recipe.corpus.server)
        if build and not build.is_finished:
            if writers := self.team if is_served else self.placement.inference_group:
                if self.start and not is_served:  # so that a drafter which cannot be made fails now, not hours on
                    self.start.create(self.placement.unsharded())
                build.run(self.placement.unsharded, self._kept_states(), self.part or writers)
            self.team.barrier()
            if self.part and not build.is_finished:
                logger.info("Part %d is written. The corpus is whole once every part is.", self.part.rank)
                return False
            build.is_finished = True  # whichever process wrote the last shard
        if self.corpus:
            counts = ", ".join(f"{key} {count:,}" for key, count in self.corpus.manifest.counts.items())
            logger.info("The corpus is in %s: %s.", self.corpus.folder, counts)
        return True

    def _train_and_report(self) -> None:
        outcome, placement = self.outcome, self.placement
        if not outcome.is_exported:
            outcome.export(self._materials())
            placement.end_training()
        if outcome.changes_target:
            placement.release()  # to make room for the adapted one
        self.team.run_on_main(lambda: outcome.settle_policy(placement.unsharded, self.corpus))
        if self.goal == "report" and placement.inference_group:
            outcome.report(placement.unsharded, self.corpus, self.eval_prompts, placement.inference_group)
        self.team.barrier()  # the first holds the lock for all

    def _download(self) -> None:
        """All that the run would fetch later, for machines without internet."""
        for source in [*self.recipe.corpus.prompts, *self.recipe.eval.prompts]:
            download_prompts(source.path)
        for name in filter(None, {self.checkpoint.name, self.checkpoint.base, self.recipe.draft}):
            download_model(name, self.recipe.runtime.allow_pickle)
        for stage in self.outcome.stages.values():
            stage.fetch_text(self.chat)
        logger.info("All is downloaded. With the same HF_HOME, this run now works under HF_HUB_OFFLINE=1.")

    def _check_folder_is_shared(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (self.out / "recipe.yaml").exists():
            if time.monotonic() > deadline:
                raise DraftsmithError(
                    f"Process {self.team.rank} does not see {self.out}. Pass an --out that every machine shares."
                )
            time.sleep(1)

    def _check_target_can_be_sharded(self) -> None:
        for name in self.recipe.stages:
            stage = self.recipe.stage(name)
            if stage.online or stage.part == "drafter_and_target":
                raise DraftsmithError(
                    f"stages.{name} {'decodes with' if stage.online else 'tunes'} the target as it trains, so the "
                    "target cannot be sharded. If it fits each device, set runtime.shard_target=false."
                )

    @cached_property
    def corpus(self) -> Corpus | None:
        return None if self.stream else Corpus(self.corpus_folder)

    def _read_stream(self, excluded: set[int], corpus: Path | None) -> list[Conversation]:
        """In the order of the files, repeats included: that is the traffic."""
        settings = self.recipe.corpus
        if corpus or self.goal == "corpus" or not settings.prompts:
            raise DraftsmithError(
                "An online recipe has no corpus: it decodes your prompts as it trains. Pass --prompts FILE."
            )
        every = (prompt for source in settings.prompts for prompt in read_prompts(source))
        if not (stream := list(itertools.islice((p for p in every if p.key not in excluded), settings.rows))):
            raise DraftsmithError("No prompts are left once the evaluation prompts are set aside. Add others.")
        return stream

    def _check_borrowed_corpus(self, manifest: Manifest) -> None:
        for name, ours in (("tokenizer", self.checkpoint.tokenizer_digest), ("template", self.chat.digest)):
            if manifest.inputs.get(name) != ours:
                raise DraftsmithError(
                    f"The corpus in {self.corpus_folder} was written with another {name} than this run's. "
                    "Leave out --corpus to write a new one."
                )
        if manifest.inputs["target"] != self.checkpoint.revision:
            logger.warning("%s wrote that corpus, not this target, so it serves as a fixed set.", manifest.target)
        if self.recipe.corpus.prompts:
            logger.warning("--corpus is given, so the prompts for a new corpus are not read.")

    def _open_stages(self, start: DrafterInit, corpus: str) -> dict[str, TrainingStage]:
        recipe = self.recipe
        inputs = {
            "target": self.checkpoint.revision,
            "draft": start.revision,
            "corpus": corpus,
            "corpus.keep_states_gb": recipe.corpus.keep_states_gb,  # kept states are rounded
            "seed": recipe.seed,
            "runtime.dtype": recipe.runtime.dtype,
            **{f"drafter.{key}": value for key, value in recipe.drafter.model_dump().items()},
        }
        stages: dict[str, TrainingStage] = {}
        for name in recipe.stages:
            stages[name] = TrainingStage(self.out / "stages" / name, recipe, inputs, stages)
        return stages

    def _kept_states(self) -> HiddenStateCache | None:
        if self.stream or self.placement.is_sharded or not (self.start and self.recipe.corpus.keep_states_gb):
            return None
        layers, limit = self.start.outline.feature_layers, self.recipe.corpus.keep_states_gb * 1e9
        return HiddenStateCache(self.corpus_folder, self.checkpoint, layers, limit)

    def _materials(self) -> StageInputs:
        assert self.start
        states, target = self._kept_states(), self.placement.for_training()
        if states and self.corpus and states.fits(self.corpus.manifest.counts["tokens"]):
            fill_states(self.corpus, states, target, self.team)
        else:
            states = None
        return StageInputs(
            partial(self.start.create, target), target, self.chat, self.corpus, states, self.stream, self.team
        )

    def _count_tokens(self) -> torch.Tensor:
        size = self.checkpoint.config.vocab_size
        if not (corpus := None if self.build and not self.build.is_finished else self.corpus):
            return torch.zeros(size)
        return torch.from_numpy(corpus.reply_token_counts(size))

    def _state_plan(self) -> None:
        plan = RunSummary(self.recipe, self.out, self.hardware, self.placement)
        is_written = not self.build or self.build.is_finished
        if not self.stream:
            plan.add_corpus(self.rows, self.corpus_folder, is_written)
        if self.start:
            if (states := self._kept_states()) and not self.outcome.is_exported:
                plan.add_states(states, self.rows, self.corpus if is_written else None)
            for stage in self.outcome.stages.values():
                plan.add_stage(stage, self.rows, self.start.outline.parameters)
            plan.add_export(self.start, self.outcome.is_exported)
        if self.goal == "report":
            plan.add_report(len(self.eval_prompts))
        plan.state()

    def _write_recipe(self) -> None:
        if self.goal == "corpus" and (self.out / "stages").exists():
            return  # its training keys were not checked against the stages that are here
        # Stages keep only their own keys, so that the file is a recipe which repeats this run.
        stages = {name: stage.model_dump(exclude_unset=True) for name, stage in self.recipe.stages.items()}
        resolved = self.recipe.model_dump() | {"stages": stages}
        with file_lock(path := self.out / "recipe.yaml"):
            write_text(path, yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))
