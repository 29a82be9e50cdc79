"""The end of a run: it saves the trained drafter, selects its policy, and writes its model card and report."""

import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.base import DEFAULT_CHAIN, Drafter
from draftsmith.drafters.datastore import DATASTORE_FILE
from draftsmith.drafters.families.mtp import SHIPPED
from draftsmith.drafters.record import RECORD_FILE, DrafterRecord, check_weights
from draftsmith.engine.policy import PolicySpec
from draftsmith.errors import DraftsmithError
from draftsmith.eval.evaluation import Evaluation, prompt_contents
from draftsmith.eval.replayed_evaluation import ReplayedEvaluation
from draftsmith.eval.scaling import project_doubling
from draftsmith.export import loading
from draftsmith.export.model_card import write_card
from draftsmith.export.saving import save_drafter
from draftsmith.models.chat_tokenizer import ChatTokenizer, TokenizedPrompt
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.lm_head import LMHead
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.measurement import Rival, identify, measure
from draftsmith.pipeline.recipe_file import resolved_recipe_path
from draftsmith.pipeline.training_stage import StageInputs, TrainingStage
from draftsmith.prompts import Conversation, PromptSource
from draftsmith.prompts.suites import pinned
from draftsmith.report.files import read_report, write_report
from draftsmith.report.schema import StageResult, Tuning
from draftsmith.runtime.execution import Execution
from draftsmith.train.datastore_fit import build_datastore
from draftsmith.tuning.calibration import CalibrationSet
from draftsmith.tuning.policy_search import PolicyChooser
from draftsmith.utils.files import fingerprint, go_on_hint, refuse_if_stale

logger = logging.getLogger(__name__)

_NO_EFFECT_ON_POLICY = {"prompts", "rows", "timed_rows", "batch_sizes", "keep_text"}


class Finalizer:
    """The constructor refuses a drafter of other inputs. What is tuned and measured is the saved one, read back."""

    def __init__(
        self,
        recipe: Recipe,
        out: Path,
        spec: ModelSpec,
        chat: ChatTokenizer,
        drafter_init: DrafterInit,
        stages: dict[str, TrainingStage],
    ) -> None:
        self.recipe = recipe
        self.out = out
        self.spec = spec
        self.chat = chat
        self.drafter_init = drafter_init
        self.stages = stages
        self.folder = out / "drafter"
        self.is_saved = self.folder.exists()
        self._last_stage = list(stages.values())[-1]
        self._fingerprint = fingerprint(self._last_stage.record.inputs)
        self._adapted_target: LanguageModel | None = None
        # These are the candidate policies of the drafter, if the recipe has any for it, and of each rival.
        candidates = {"drafter": recipe.eval.policies, **recipe.eval.rivals}
        self._candidates = {name: policies for name, policies in candidates.items() if policies}
        if self.is_saved:
            key = "the recipe, the corpus or the target"
            refuse_if_stale(self.folder, {key: self._record.fingerprint}, {key: self._fingerprint}, go_on_hint(out))
            check_weights(str(self.folder), self._record)

    @property
    def changes_target(self) -> bool:
        return self._record.target_change is not None

    def train_and_save(self, inputs: StageInputs) -> None:
        """Train whatever is missing, and save the drafter."""
        drafter = self._last_stage.run(inputs)
        record = DrafterRecord(
            family=drafter.family,
            target=self.spec.location,
            target_revision=self.spec.revision,
            target_shape=self.spec.signature,
            template=self.recipe.template,
            policy=None,
            recipe=self.recipe.name,
            fingerprint=self._fingerprint,
            target_change=self._target_change() if drafter.target_lora else None,
        )
        policy = PolicySpec.parse(self.recipe.eval.policy) if self.recipe.eval.policy else None
        depth = int(policy.size) if policy and policy.kind == "chain" else DEFAULT_CHAIN
        inputs.group.run_on_main(lambda: save_drafter(drafter, self.folder, record, self.spec, depth))

    def write_datastore(self, corpus: Corpus | None, cache: HiddenStateCache | None) -> None:
        """Give the drafter a datastore if a policy drafts from one. A cache adds the target's probabilities."""
        path = self.folder / DATASTORE_FILE
        if not (corpus and self.drafter_init.uses_datastore) or (path.exists() and self._record.has_datastore):
            return
        is_cached = cache and all(map(cache.has, range(len(corpus.shard_sizes))))
        lm_head = LMHead.of(self.spec.load_embeddings_and_head().to(self.spec.hardware.dtype))
        dataset = self._last_stage.corpus_dataset(corpus)
        build_datastore(dataset, lm_head, self.spec.hardware.device, cache.read if cache and is_cached else None).write(
            path
        )
        self._record.model_copy(update={"has_datastore": True}).write(self.folder / RECORD_FILE)
        logger.info("%s holds the corpus's text. `export` and `publish` leave it out.", path)

    def select_policy(self, load_target: Callable[[], LanguageModel], corpus: Corpus | None) -> None:
        """Store the recipe's policy with the drafter, or else the fastest of its candidates. Rivals get theirs too."""
        record = self._record
        digest = fingerprint(
            self.recipe.eval.recorded_values(exclude=_NO_EFFECT_ON_POLICY)
            | self.spec.hardware.describe()
            | ({"replayed": True} if self.recipe.has_served_target else {})
        )
        if not self.drafter_init.searches_policy:
            record.tuning = None
        elif not record.tuning or record.tuning["fingerprint"] != digest or record.tuning.get("fallbacks"):
            record.tuning = self._tune(self._target(load_target), corpus, digest).to_dict()
        inherited = self.drafter_init.record.policy if self.drafter_init.record else None
        record.policy = self._chosen_policies(record).get("drafter", inherited)
        record.target = self.spec.location
        record.tuned = self._record.tuned  # `draftsmith tune` may have stored a policy in the meantime.
        record.write(self.folder / RECORD_FILE)
        write_card(self.folder, record, self.spec)
        logger.info(
            "The drafter is in %s%s.", self.folder, f", with the policy {record.policy}" if record.policy else ""
        )

    def report(
        self,
        load_target: Callable[[], LanguageModel],
        corpus: Corpus | None,
        eval_prompts: list[Conversation],
        heldout_from: Sequence[PromptSource],
        group: ProcessGroup,
    ) -> None:
        """Write the report, unless the folder holds one of the same inputs."""
        recipe = self.recipe
        record = self._record
        folder = self.out / "report"
        prompts = _without_corpus_prompts(eval_prompts, corpus)
        identity = identify(self.spec, str(self.folder), label=recipe.name, engine=recipe.engine)
        inputs: dict[str, object] = {
            "drafter": identity.drafter_weights,
            "policies": self._chosen_policies(record),
            "prompts": prompt_contents(prompts),
            "eval": recipe.eval.recorded_values(exclude={"prompts"}),
            "runtime": recipe.runtime.recorded_values() | self.spec.hardware.describe(),
        }
        if recipe.has_served_target:
            inputs["replayed"] = True
        if recipe.engine != "draftsmith":
            inputs["engine"] = [recipe.engine, identity.served_chain]
        if not group.run_on_main(lambda: _is_up_to_date(folder, fingerprint(inputs))):
            target = self._target(load_target)
            drafter = loading.load_drafter(str(self.folder), target)
            settings = recipe.eval.model_copy(update={"policy": record.policy})
            evaluation_class = ReplayedEvaluation if recipe.has_served_target else Evaluation
            evaluation = evaluation_class(target, self.chat, prompts, settings, recipe.seed, group)
            report = measure(evaluation, identity, drafter, self._rivals(drafter, target))
            report.command = self._command_to_repeat(corpus)
            if heldout_from:
                report.prompts = [pinned(source.path) for source in heldout_from]
                report.prompts_are_heldout = True
            report.corpus = corpus.manifest.counts if corpus else None
            report.training = self._stage_results()
            report.tuning = Tuning.model_validate(record.tuning) if record.tuning else None
            report.scaling = project_doubling(report)
            report.fingerprint = fingerprint(inputs)
            if group.is_main:
                write_report(folder, report)
        logger.info("The report is in %s.", folder / "report.html")

    @property
    def _record(self) -> DrafterRecord:
        return DrafterRecord.read(self.folder / RECORD_FILE)

    def _stage_results(self) -> dict[str, StageResult]:
        results = {name: stage.record.result for name, stage in self.stages.items()}
        return {name: StageResult.model_validate(result) for name, result in results.items() if result}

    def _target_change(self) -> dict[str, float]:
        """Return the last held-out figures of the adapted target, if there are any."""
        log = [entry for result in self._stage_results().values() for entry in result.log]
        for entry in reversed(log):
            if "eval_target_divergence" in entry:
                return {"divergence": entry["eval_target_divergence"], "agreement": entry["eval_target_agreement"]}
        return {}

    def _target(self, load_original: Callable[[], LanguageModel]) -> LanguageModel:
        if not self.changes_target:
            return load_original()
        self._adapted_target = self._adapted_target or loading.load_target(self.spec, str(self.folder))
        return self._adapted_target

    def _tune(self, target: LanguageModel, corpus: Corpus | None, digest: str) -> Tuning:
        settings = self.recipe.eval
        drafter = loading.load_drafter(str(self.folder), target)
        prompts = self._heldout_prompts(corpus) if corpus else []
        calibration = CalibrationSet(target, self.chat, settings, prompts, settings.tuning_rows)
        chooser = PolicyChooser(calibration, drafter, settings.batch_size)
        chosen = {}
        with Execution().record() as execution:
            for name, candidates in self._candidates.items():
                policies = [calibration.config(drafter, candidate).policy for candidate in candidates]
                is_timed = len(policies) > 1 and not target.backend.slow_reason
                chosen[name] = chooser.choose(policies) if is_timed else policies[0]
        fallbacks = list(execution.fallbacks)
        return Tuning(fingerprint=digest, chosen=chosen, tokens_per_second=chooser.speeds, fallbacks=fallbacks)

    def _heldout_prompts(self, corpus: Corpus) -> list[TokenizedPrompt]:
        examples = self._last_stage.corpus_dataset(corpus).heldout()
        examples.sort(key=lambda example: example.prompt_key)  # the key is a digest, so this shuffles them
        return [_first_prompt(example) for example in examples]

    def _chosen_policies(self, record: DrafterRecord) -> dict[str, str]:
        if record.tuning:
            return record.tuning["chosen"]
        return {name: policies[0] for name, policies in self._candidates.items()}

    def _rivals(self, drafter: Drafter, target: LanguageModel) -> dict[str, Rival]:
        """Return the drafter under each of the recipe's rival policies, and as it was before training."""
        recipe = self.recipe
        policies = self._chosen_policies(self._record)
        rivals = {name: Rival(drafter, policy) for name, policy in policies.items() if name != "drafter"}
        if recipe.trained_parts != {"acceptance_head"} and self.drafter_init.name != SHIPPED:  # Each report has it.
            torch.manual_seed(recipe.seed)
            if recipe.draft and not self.drafter_init.has_other_tokenizer:
                start = Rival(loading.load_drafter(recipe.draft, target))
            else:
                start = Rival(self.drafter_init.create(target).eval(), is_timed=False)
            start.drafter.datastore = drafter.datastore  # so that the two differ by training alone
            rivals[self.drafter_init.name] = start
        return rivals

    def _command_to_repeat(self, corpus: Corpus | None) -> str:
        words = ["draftsmith", "run", "--recipe", str(resolved_recipe_path(self.out))]
        if corpus and (corpus.folder != self.out / "corpus" or corpus.parts):
            words += ["--corpus", str(corpus.folder)]
        return shlex.join([*words, "--out", f"{self.out}-again"])


def _first_prompt(example: Example) -> TokenizedPrompt:
    """The prompt must hold all of the example's images, so with those it may take in several turns."""
    prompt_len = example.loss_mask.index(True, example.images.end if example.images else 0)
    return TokenizedPrompt(example.token_ids[:prompt_len], example.images)


def _without_corpus_prompts(prompts: list[Conversation], corpus: Corpus | None) -> list[Conversation]:
    in_corpus = corpus.find_prompts(prompts) if corpus else set()
    unseen = [prompt for prompt in prompts if prompt.key not in in_corpus]
    if not unseen:
        raise DraftsmithError("Every evaluation prompt is in the corpus. Pass other --eval-prompts.")
    if in_corpus:
        logger.warning("%d evaluation prompts are in the corpus, so the report leaves them out.", len(in_corpus))
    return unseen


def _is_up_to_date(folder: Path, digest: str) -> bool:
    try:
        report = read_report(folder)
    except DraftsmithError:  # whatever is there is set aside when the new report is written
        return False
    # After a fallback it is measured again, since the cause may have been fixed.
    fell_back = report.fallbacks or (report.tuning and report.tuning.fallbacks)
    return report.fingerprint == digest and not fell_back
