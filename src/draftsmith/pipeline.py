"""A run: corpus, training stages, export and report, in order. Running it again skips what is done."""

import itertools
import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import torch
import yaml

from draftsmith.config import Recipe
from draftsmith.corpus.build import CorpusBuild
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.states import fill_states
from draftsmith.decode.turns import first_history
from draftsmith.errors import DraftsmithError
from draftsmith.eval.measure import evaluation_prompts
from draftsmith.formats.corpus import Manifest
from draftsmith.formats.files import fingerprint, sole_writer, write_text
from draftsmith.formats.states import KeptStates
from draftsmith.outcome import Outcome
from draftsmith.plan import Plan
from draftsmith.prompts import Conversation, read_prompts, select_prompts
from draftsmith.starting_point import StartingPoint
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.hardware import choose_hardware, explained_out_of_memory
from draftsmith.target.model import LanguageModel
from draftsmith.train.stages import Materials, Stage

logger = logging.getLogger(__name__)

Goal = Literal["corpus", "drafter", "report"]


class Run:
    """Making one reads the prompts, checks every input and the folder, and loads no weights."""

    def __init__(self, recipe: Recipe, out: Path, goal: Goal, corpus: Path | None = None) -> None:
        self.recipe, self.out, self.goal = recipe, out, goal
        if out.is_dir() and any(out.glob("[!.]*")) and not (out / "recipe.yaml").exists():
            raise DraftsmithError(f"{out} holds files that are not a run's. Pass a new or empty folder as --out.")
        self.eval_prompts, excluded = evaluation_prompts(recipe.eval, recipe.seed)
        self.stream = self._read_stream(excluded, corpus) if recipe.is_online else []
        prompts = None
        if recipe.corpus.prompts and not (corpus or self.stream):
            prompts = select_prompts(recipe.corpus.prompts, recipe.corpus.rows, recipe.seed, excluded)

        self.hardware = choose_hardware(recipe.runtime)
        self.checkpoint = Checkpoint(recipe.target, self.hardware)
        self.chat = Chat(self.checkpoint, recipe.template)
        # A corpus that is written alone serves any drafter, so none is checked, and no states are kept for one.
        self.start = StartingPoint(recipe, self.checkpoint, self._count_tokens) if goal != "corpus" else None
        for prompt in self.stream + (self.eval_prompts if goal == "report" else []):
            self.chat.check_fits(prompt, first_history(prompt))

        self.corpus_folder = Corpus(corpus).folder if corpus else out / "corpus"
        self.build = None
        if self.stream:
            sampling = recipe.corpus.model_dump(include={"temperature", "top_p", "top_k", "max_new_tokens"})
            asked = [(prompt.messages, prompt.tools) for prompt in self.stream]
            lessons = {"prompts": asked, "template": self.chat.digest, "policy": recipe.eval.policy, **sampling}
            self.rows = len(self.stream)
        else:
            if corpus:
                self._check_borrowed_corpus(manifest := Corpus(corpus).manifest)
            else:
                self.build = CorpusBuild(self.corpus_folder, recipe, self.checkpoint, self.chat, prompts, excluded)
                manifest = self.build.manifest
            lessons = manifest.inputs | {"excluded": manifest.excluded}
            self.rows = sum(manifest.shard_sizes or ()) or (recipe.corpus.rows if prompts is None else len(prompts))
        if self.start:
            stages = self._open_stages(self.start, fingerprint(lessons))
            self.outcome = Outcome(recipe, out, self.checkpoint, self.chat, self.start, stages)

    def execute(self, dry_run: bool = False) -> None:
        self._state_plan()
        if dry_run:
            return
        with sole_writer(self.out), explained_out_of_memory():
            self._write_recipe()
            if self.build and not self.build.is_finished:
                if self.start:
                    self.start.create(self.target)  # so that a drafter which cannot be made fails now, not hours on
                self.build.run(lambda: self.target, self._kept_states())
            if self.corpus:
                logger.info("The corpus is in %s.", self.corpus.folder)
            if self.goal == "corpus":
                return
            if not self.outcome.is_exported:
                self.outcome.export(self._materials())
            if self.outcome.changes_target:
                vars(self).pop("target", None)  # to make room for the adapted one
            self.outcome.settle_policy(lambda: self.target, self.corpus)
            if self.goal == "report":
                self.outcome.report(lambda: self.target, self.corpus, self.eval_prompts)

    @cached_property
    def target(self) -> LanguageModel:
        return LanguageModel.load(self.checkpoint)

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

    def _open_stages(self, start: StartingPoint, corpus: str) -> dict[str, Stage]:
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
        stages: dict[str, Stage] = {}
        for name in recipe.stages:
            stages[name] = Stage(self.out / "stages" / name, recipe, inputs, stages)
        return stages

    def _kept_states(self) -> KeptStates | None:
        if self.stream or not (self.start and self.recipe.corpus.keep_states_gb):
            return None
        layers, limit = self.start.outline.feature_layers, self.recipe.corpus.keep_states_gb * 1e9
        return KeptStates(self.corpus_folder, self.checkpoint, layers, limit)

    def _materials(self) -> Materials:
        assert self.start
        states = self._kept_states()
        if states and self.corpus and states.fits(self.corpus.manifest.counts["tokens"]):
            fill_states(self.corpus, states, self.target)
        else:
            states = None
        return Materials(
            partial(self.start.create, self.target), self.target, self.chat, self.corpus, states, self.stream
        )

    def _count_tokens(self) -> torch.Tensor:
        size = self.checkpoint.config.vocab_size
        if not (corpus := None if self.build and not self.build.is_finished else self.corpus):
            return torch.zeros(size)
        return torch.from_numpy(corpus.reply_token_counts(size))

    def _state_plan(self) -> None:
        plan = Plan(self.recipe, self.out, self.hardware)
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
        write_text(self.out / "recipe.yaml", yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))
