"""What a run hands over once its stages are trained: the exported drafter, its policy and card, and the report."""

import logging
import shlex
from pathlib import Path
from typing import Any

import torch

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.reader import Corpus
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.base import DEFAULT_CHAIN
from draftsmith.engine.speculative_config import PolicySpec
from draftsmith.errors import DraftsmithError
from draftsmith.eval.evaluation import Baseline, Evaluation
from draftsmith.export.loading import RECORD, DrafterRecord, load_drafter, load_target, save_drafter, weights_digest
from draftsmith.export.model_card import write_card
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.execution import Execution
from draftsmith.models.language_model import LanguageModel, Loader
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.training_stage import StageInputs, TrainingStage
from draftsmith.prompts import Conversation
from draftsmith.report.files import read_report, write_report
from draftsmith.train.dataset import CorpusDataset
from draftsmith.tune.calibration import CalibrationSet
from draftsmith.utils.files import fingerprint, refuse_if_stale

logger = logging.getLogger(__name__)


class Finalizer:
    """Making one refuses an export of other inputs. What is tuned and measured is the export, read back."""

    def __init__(
        self,
        recipe: Recipe,
        out: Path,
        checkpoint: ModelSpec,
        chat: ChatTokenizer,
        start: DrafterInit,
        stages: dict[str, TrainingStage],
    ) -> None:
        self.recipe, self.out, self.checkpoint, self.chat = recipe, out, checkpoint, chat
        self.start, self.stages, self.folder = start, stages, out / "drafter"
        self._last = stages[list(stages)[-1]]
        self._fingerprint = fingerprint(self._last.record.inputs)
        self._adapted: LanguageModel | None = None
        self.is_exported = self.folder.exists()
        if self.is_exported:
            refuse_if_stale(self.folder, {"fingerprint": self._record.fingerprint}, {"fingerprint": self._fingerprint})

    def export(self, materials: StageInputs) -> None:
        drafter = self._last.trained(materials)
        logs = [entry for stage in self.stages.values() for entry in (stage.record.result or {}).get("log", ())]
        changes = [
            {"divergence": entry["eval_target_divergence"], "agreement": entry["eval_target_agreement"]}
            for entry in logs
            if "eval_target_divergence" in entry
        ]
        record = DrafterRecord(
            family=drafter.family,
            target=self.checkpoint.location,
            target_revision=self.checkpoint.revision,
            target_shape=self.checkpoint.shape,
            template=self.recipe.template,
            policy=None,
            recipe=self.recipe.name,
            fingerprint=self._fingerprint,
            target_change=[{}, *changes][-1] if drafter.tuned_target else None,
        )
        policy = PolicySpec.parse(self.recipe.eval.policy) if self.recipe.eval.policy else None
        depth = int(policy.size) if policy and policy.kind == "chain" else DEFAULT_CHAIN
        materials.team.run_on_main(lambda: save_drafter(drafter, self.folder, record, self.checkpoint, depth))

    def settle_policy(self, load_original: Loader, corpus: Corpus | None) -> None:
        """Stores the recipe's policy with the drafter, or else the fastest of its candidates. Rivals get theirs too."""
        settings, record, groups = self.recipe.eval, self._record, self._candidates
        inputs = (
            settings.model_dump(exclude={"prompts", "rows", "timed_rows", "batch_sizes", "keep_text"})
            | self.checkpoint.hardware.describe()
        )
        if not any(len(group) > 1 or "searched" in "".join(group) for group in groups.values()):
            record.tuning = None
        elif not record.tuning or record.tuning["fingerprint"] != fingerprint(inputs) or record.tuning.get("fallbacks"):
            target = self._target(load_original)
            drafter = load_drafter(str(self.folder), target)
            trial = CalibrationSet(target, self.chat, settings, self._heldout_prompts(corpus), settings.tuning_rows)
            chosen, speeds = {}, dict[str, float]()
            with Execution().record() as execution:
                for name, group in groups.items():
                    policies = [trial.strategy(drafter, policy).name for policy in group]
                    speeds |= (found := trial.speeds(drafter, policies) if len(group) > 1 else {})
                    chosen[name] = max(found, key=found.__getitem__, default=policies[0])
            record.tuning = {
                "fingerprint": fingerprint(inputs),
                "chosen": chosen,
                "tokens_per_second": speeds,
                "fallbacks": list(execution.fallbacks),
            }
        inherited = self.start.record.policy if self.start.record else None
        record.policy, record.target = self._chosen(record).get("drafter", inherited), self.checkpoint.location
        record.write(self.folder / RECORD)
        write_card(self.folder, record, self.checkpoint)
        logger.info("The drafter is in %s%s.", self.folder, f", with the policy {record.policy}" * bool(record.policy))

    def report(
        self, load_original: Loader, corpus: Corpus | None, eval_prompts: list[Conversation], team: ProcessGroup
    ) -> None:
        recipe, folder, record = self.recipe, self.out / "report", self._record
        seen = corpus.holds({prompt.key for prompt in eval_prompts}) if corpus else set()
        if not (prompts := [prompt for prompt in eval_prompts if prompt.key not in seen]):
            raise DraftsmithError("Every evaluation prompt is in the corpus. Pass other --eval-prompts.")
        if seen:
            logger.warning("%d evaluation prompts are in the corpus, so the report leaves them out.", len(seen))
        inputs = {
            "drafter": weights_digest(str(self.folder)),
            "policies": self._chosen(record),
            "prompts": [(prompt.messages, prompt.tools, prompt.category) for prompt in prompts],
            "eval": recipe.eval.model_dump(exclude={"prompts"}),
            "runtime": recipe.runtime.model_dump() | self.checkpoint.hardware.describe(),
        }
        if team.run_on_main(lambda: _fingerprint_of_report(folder) != fingerprint(inputs)):
            target = self._target(load_original)
            drafter = load_drafter(str(self.folder), target)
            rivals = {
                name: Baseline(drafter, policy) for name, policy in self._chosen(record).items() if name != "drafter"
            }
            if any(stage.settings.part != "acceptance_head" for stage in self.stages.values()):
                torch.manual_seed(recipe.seed)
                before = load_drafter(recipe.draft, target) if recipe.draft else self.start.create(target).eval()
                rivals[self.start.name] = Baseline(before, is_timed=bool(recipe.draft))
            settings = recipe.eval.model_copy(update={"policy": record.policy})
            training = {name: stage.record.result for name, stage in self.stages.items() if stage.record.result}
            content = {
                "target": recipe.target,
                "target_revision": self.checkpoint.revision,
                "drafter": recipe.name,
                "drafter_weights": inputs["drafter"],
                "target_change": record.target_change,
                "prompts_in_corpus": 0,
                **Evaluation(target, self.chat, prompts, settings, recipe.seed, team).measure(drafter, rivals),
                "command": shlex.join(["draftsmith", "run", *self._flags(corpus)]),
                "corpus": corpus and corpus.manifest.counts,
                "training": training,
                "tuning": record.tuning,
                "fingerprint": fingerprint(inputs),
            }
            if team.is_main:
                write_report(folder, content)
        logger.info("The report is in %s.", folder / "report.html")

    @property
    def changes_target(self) -> bool:
        return self._record.target_change is not None

    @property
    def _record(self) -> DrafterRecord:
        return DrafterRecord.read(self.folder / RECORD)

    def _flags(self, corpus: Corpus | None) -> list[str]:
        """Those that repeat the run, in a folder of its own."""
        borrowed = ["--corpus", str(corpus.folder)] if corpus and corpus.folder != self.out / "corpus" else []
        return ["--recipe", str(self.out / "recipe.yaml"), *borrowed, "--out", f"{self.out}-again"]

    @property
    def _candidates(self) -> dict[str, list[str]]:
        """The policies of the drafter, if the recipe has any for it, and of each rival."""
        groups = {"drafter": self.recipe.eval.policies, **self.recipe.eval.rivals}
        return {name: group for name, group in groups.items() if group}

    def _chosen(self, record: DrafterRecord) -> dict[str, str]:
        return record.tuning["chosen"] if record.tuning else {name: one[0] for name, one in self._candidates.items()}

    def _target(self, load_original: Loader) -> LanguageModel:
        if not self.changes_target:
            return load_original()
        self._adapted = self._adapted or load_target(self.checkpoint, str(self.folder))
        return self._adapted

    def _heldout_prompts(self, corpus: Corpus | None) -> list[list[int]]:
        settings = self._last.settings
        rows = (
            CorpusDataset(corpus, settings.batch_rows, settings.heldout_rows, self.recipe.seed).heldout()
            if corpus
            else []
        )
        rows.sort(key=lambda row: row.prompt_key)  # a digest, so this shuffles them
        return [row.token_ids[: row.reply_mask.index(True)] for row in rows]


def _fingerprint_of_report(folder: Path) -> str | None:
    """None where it must be measured again. After a fallback that is so, since the cause may have been fixed."""

    def unless_it_fell_back(report: dict[str, Any]) -> str | None:
        return None if report["fallbacks"] or (report["tuning"] or {}).get("fallbacks") else report["fingerprint"]

    try:
        return read_report(folder, unless_it_fell_back)
    except DraftsmithError:  # whatever is there is set aside when the new one is written
        return None
