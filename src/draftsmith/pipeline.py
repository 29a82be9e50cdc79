"""A run: corpus, training stages, export and report, in order. Running it again skips what is done."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Literal

import yaml

from draftsmith.config import Recipe
from draftsmith.corpus.build import CorpusBuild
from draftsmith.corpus.reader import Corpus
from draftsmith.decode.strategy import PolicySpec, choose_strategy
from draftsmith.decode.turns import first_history
from draftsmith.drafters import FAMILIES
from draftsmith.drafters.base import TrainedDrafter
from draftsmith.errors import DraftsmithError
from draftsmith.eval.measure import Evaluation, evaluation_prompts
from draftsmith.eval.report import read_report, write_report
from draftsmith.formats.drafter import RECORD, DrafterRecord, load_drafter, save_drafter
from draftsmith.formats.files import fingerprint, refuse_if_stale, sole_writer, write_text
from draftsmith.plan import Plan
from draftsmith.prompts import select_prompts
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.hardware import choose_hardware, explained_out_of_memory
from draftsmith.target.model import LanguageModel
from draftsmith.train.stages import Stage

logger = logging.getLogger(__name__)

Goal = Literal["corpus", "drafter", "report"]


class Run:
    """Making one reads the prompts, checks every input and the folder, and loads no weights."""

    def __init__(self, recipe: Recipe, out: Path, goal: Goal, corpus: Path | None = None) -> None:
        self.recipe, self.out, self.goal = recipe, out, goal
        self._check_settings()
        self.eval_prompts, excluded = evaluation_prompts(recipe.eval, recipe.seed)
        prompts = None
        if recipe.corpus.prompts and not corpus:
            prompts = select_prompts(recipe.corpus.prompts, recipe.corpus.rows, recipe.seed, excluded)

        self.hardware = choose_hardware(recipe.runtime)
        self.checkpoint = Checkpoint(recipe.target, self.hardware)
        self.chat = Chat(self.checkpoint, recipe.template)
        self.draft = self._choose_draft() if goal != "corpus" else None
        for prompt in self.eval_prompts if goal == "report" else ():
            self.chat.check_fits(prompt, first_history(prompt))

        self.corpus_folder = Corpus(corpus).folder if corpus else out / "corpus"
        self.build = None
        if corpus:
            self._check_borrowed_corpus()
            manifest, self.rows = self.corpus.manifest, len(self.corpus)
        else:
            self.build = CorpusBuild(self.corpus_folder, recipe, self.checkpoint, self.chat, prompts, excluded)
            manifest, self.rows = self.build.manifest, recipe.corpus.rows if prompts is None else len(prompts)
        self.stages: dict[str, Stage] = {}
        if goal != "corpus":
            self._open_stages(fingerprint(manifest.inputs | {"excluded": manifest.excluded}))

    def execute(self, dry_run: bool = False) -> None:
        self._state_plan()
        if dry_run:
            return
        with sole_writer(self.out), explained_out_of_memory():
            self._write_recipe()
            if self.build and not self.build.is_finished:
                if self.goal != "corpus":
                    self._create_drafter()  # so that a draft which cannot be trained fails now, not hours on
                self.build.run(lambda: self.target)
            logger.info("The corpus is in %s.", self.corpus.folder)
            if self.goal != "corpus":
                self._train_and_export()
            if self.goal == "report":
                self._report()

    @cached_property
    def target(self) -> LanguageModel:
        return LanguageModel.load(self.checkpoint)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.corpus_folder)

    def _check_settings(self) -> None:
        if self.recipe.drafter.family not in FAMILIES:
            raise DraftsmithError(
                f"drafter.family is {self.recipe.drafter.family!r}. Use one of: {', '.join(FAMILIES)}."
            )
        if self.recipe.eval.policy:
            choose_strategy(
                PolicySpec.parse(self.recipe.eval.policy), FAMILIES[self.recipe.drafter.family], self.recipe.eval
            )
        if self.out.is_dir() and any(self.out.glob("[!.]*")) and not (self.out / "recipe.yaml").exists():
            raise DraftsmithError(f"{self.out} holds files that are not a run's. Pass a new or empty folder as --out.")

    def _choose_draft(self) -> Checkpoint | None:
        if not self.recipe.draft:
            if FAMILIES[self.recipe.drafter.family].starts_from_draft:
                raise DraftsmithError("This recipe distils a small model, and names none. Pass --draft MODEL.")
            return None
        draft = Checkpoint(self.recipe.draft, self.hardware)
        if not self.checkpoint.shares_tokenizer(draft):
            raise DraftsmithError(
                f"The draft {draft.name} and the target {self.checkpoint.name} have different tokenizers. "
                "Pass --draft with a small model of the target's own family."
            )
        return draft

    def _check_borrowed_corpus(self) -> None:
        inputs = self.corpus.manifest.inputs
        for name, ours in (("tokenizer", self.checkpoint.tokenizer_digest), ("template", self.chat.digest)):
            if inputs[name] != ours:
                raise DraftsmithError(
                    f"The corpus in {self.corpus_folder} was written with another {name} than this run's. "
                    "Leave out --corpus to write a new one."
                )
        if inputs["target"] != self.checkpoint.revision:
            logger.warning(
                "%s wrote that corpus, not this target, so it serves as a fixed set.", self.corpus.manifest.target
            )
        if self.recipe.corpus.prompts:
            logger.warning("--corpus is given, so the prompts for a new corpus are not read.")

    def _open_stages(self, corpus: str) -> None:
        recipe = self.recipe
        inputs = {
            "target": self.checkpoint.revision,
            "draft": self.draft and self.draft.revision,
            "corpus": corpus,
            "seed": recipe.seed,
            "runtime.dtype": recipe.runtime.dtype,
            **{f"drafter.{key}": value for key, value in recipe.drafter.model_dump().items()},
        }
        for name in recipe.stages:
            reference = self.stages.get(recipe.stage(name).reference or "")
            self.stages[name] = Stage(self.out / "stages" / name, recipe, inputs, reference)
        self.last_stage = self.stages[name]
        self.fingerprint = fingerprint(self.last_stage.record.inputs)
        self.is_exported = (self.out / "drafter").exists()
        if self.is_exported:
            stored = DrafterRecord.read(self.out / "drafter" / RECORD).fingerprint
            refuse_if_stale(self.out / "drafter", {"fingerprint": stored}, {"fingerprint": self.fingerprint})

    def _state_plan(self) -> None:
        plan = Plan(self.recipe, self.out, self.hardware)
        plan.add_corpus(self.rows, self.corpus_folder, is_finished=not self.build or self.build.is_finished)
        if self.goal != "corpus":
            parameters = self.draft.parameter_count if self.draft else 0
            for stage in self.stages.values():
                plan.add_stage(stage, self.rows, parameters)
            plan.add_export(parameters, self.is_exported)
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

    def _create_drafter(self) -> TrainedDrafter:
        return FAMILIES[self.recipe.drafter.family].create(self.target, self.recipe.drafter, self.draft)

    def _train_and_export(self) -> None:
        recipe, folder = self.recipe, self.out / "drafter"
        record = DrafterRecord(
            family=recipe.drafter.family,
            target=str(Path(recipe.target).resolve()) if Path(recipe.target).is_dir() else recipe.target,
            target_revision=self.checkpoint.revision,
            template=recipe.template,
            policy=recipe.eval.policy,
            recipe=recipe.name,
            fingerprint=self.fingerprint,
        )
        if self.is_exported:
            record.write(folder / RECORD)  # the policy, or the target's place, may have changed
        else:
            drafter = self.last_stage.trained(self._create_drafter, self.target, self.checkpoint, self.corpus)
            policy = PolicySpec.parse(recipe.eval.policy or drafter.default_policy(on_gpu=False))
            save_drafter(drafter, folder, record, self.checkpoint, int(policy.size) if policy.kind == "chain" else 4)
        logger.info("The drafter is in %s.", folder)

    def _report(self) -> None:
        recipe, folder = self.recipe, self.out / "report"
        seen = self.corpus.holds({prompt.key for prompt in self.eval_prompts})
        if not (prompts := [prompt for prompt in self.eval_prompts if prompt.key not in seen]):
            raise DraftsmithError("Every evaluation prompt is in the corpus. Pass other --eval-prompts.")
        if seen:
            logger.warning("%d evaluation prompts are in the corpus, so the report leaves them out.", len(seen))
        inputs = {
            "drafter": self.fingerprint,
            "prompts": [(prompt.messages, prompt.tools, prompt.category) for prompt in prompts],
            "eval": recipe.eval.model_dump(exclude={"prompts"}),
            "runtime": recipe.runtime.model_dump() | self.hardware.describe(),
        }
        if (read_report(folder) or {}).get("fingerprint") != fingerprint(inputs):
            # What is measured is the export, read back as a user would.
            drafter = load_drafter(str(self.out / "drafter"), self.target)
            rivals = {"undistilled": load_drafter(self.draft.name, self.target)} if self.draft else {}
            content = {
                "target": recipe.target,
                "drafter": recipe.name,
                **Evaluation(self.target, self.chat, prompts, recipe.eval, recipe.seed).measure(drafter, rivals),
                "corpus": self.corpus.manifest.counts,
                "training": {name: stage.record.result for name, stage in self.stages.items() if stage.record.result},
                "fingerprint": fingerprint(inputs),
            }
            write_report(folder, content)
        logger.info("The report is in %s.", folder / "report.md")
