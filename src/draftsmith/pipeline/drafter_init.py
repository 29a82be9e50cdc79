"""A run's drafter starts from random weights, a small model or a trained drafter. This checks which, and makes it."""

import json
import logging
from collections.abc import Callable
from itertools import chain

from torch import Tensor

from draftsmith.config.recipe import ENGINE_NAMES, Recipe
from draftsmith.drafters.families import FAMILIES
from draftsmith.drafters.families.mtp import MTP, SHIPPED, checkpoint_of
from draftsmith.drafters.record import RECORD_FILE, read_record
from draftsmith.drafters.trainable import DrafterInitArgs, TrainableDrafter
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.engine.policy import ADDED_DRAFTS, PolicySpec, chain_length, chain_policy, parse_schedule
from draftsmith.engine.speculative_config import speculative_config
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters import converter_for
from draftsmith.export.engine_support import DEFAULT_SPECULATIVE_TOKENS, EngineSupport
from draftsmith.export.loading import (
    CONFIG_FILE,
    attach_stored_parts,
    check_drafter,
    family_of,
    read_weights,
    required_file,
)
from draftsmith.export.saving import drop_acceptance_head
from draftsmith.export.tensors import share_target_weights
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.model_files import revision_of
from draftsmith.models.model_spec import ModelSpec

logger = logging.getLogger(__name__)


class DrafterInit:
    """The constructor checks the recipe against the drafter's family and the target, before the target is loaded.

    Afterwards, `recipe` has an architecture and policies that its engine runs.
    """

    def __init__(self, recipe: Recipe, spec: ModelSpec, token_counts: Callable[[], Tensor]) -> None:
        self.recipe = recipe
        self.draft = recipe.draft
        self.record = read_record(self.draft) if self.draft else None
        self.has_other_tokenizer = False
        self.family = self._choose_family()
        self._drop_stale_acceptance_head()
        self.revision = self._checked_revision(self.draft, spec) if self.draft else None
        self._check_options()
        self._check_stages()
        self._check_policies()
        self._fit_architecture_to_engine(spec)
        self._args = DrafterInitArgs(self.recipe.drafter, spec, self.draft, token_counts, self._read_weights(spec))
        self.info = self.family.info(self._args)
        changes_target = "drafter_and_target" in recipe.trained_parts
        self.support = EngineSupport(self.family, self.info.config, spec, changes_target)
        if recipe.engine != "draftsmith":
            self._check_engine()
            self._fit_policies_to_engine()

    @property
    def name(self) -> str:
        """Return what a report calls the drafter before this run's training."""
        if self.record or self._args.weights:
            return "frozen"
        if self.family is MTP and checkpoint_of(self._args.target).has_known_head:
            return SHIPPED
        return "undistilled" if self.draft and not self.has_other_tokenizer else "untrained"

    @property
    def searches_policy(self) -> bool:
        """Return whether choosing the drafter's policy, or a rival's, takes decoding."""
        return any(len(group) > 1 or group[0].kind == "searched" for group in self._policy_groups() if group)

    @property
    def uses_datastore(self) -> bool:
        inherited = parse_schedule(self.record.policy).values() if self.record and self.record.policy else ()
        policies = [*chain.from_iterable(self._policy_groups()), *(() if self.recipe.eval.policies else inherited)]
        return any(policy and "suffix" in policy.options for policy in policies)

    def create(self, target: EmbeddingsAndHead) -> TrainableDrafter:
        drafter = self.family.create(target, self._args)
        if self.draft and self.record:
            attach_stored_parts(drafter, self.draft, self.record, target)
        return drafter

    def _choose_family(self) -> type[TrainableDrafter]:
        stated = self.recipe.drafter.family
        if stated and stated not in FAMILIES:
            raise DraftsmithError(f"drafter.family is {stated!r}. Use one of: {', '.join(FAMILIES)}.")
        given = family_of(self.draft) if self.draft else FAMILIES["standalone"]
        family = FAMILIES[stated] if stated else given
        if self.draft and family is not given and (family.needs_hidden_states or given.needs_hidden_states):
            raise DraftsmithError(
                f"--draft {self.draft} is of the family {given.family}, and this recipe trains {family.family}. "
                f"Leave out --draft, or give a trained {family.family} drafter to start from."
            )
        return family

    def _drop_stale_acceptance_head(self) -> None:
        head_stays_valid = self.family.has_confidence_head or self.recipe.trained_parts == {"acceptance_head"}
        if self.record and self.record.has_acceptance_head and not head_stays_valid:
            logger.warning(
                "The acceptance head of %s is left out, since training changes the hidden states that it reads.",
                self.draft,
            )
            drop_acceptance_head(self.record)

    def _checked_revision(self, draft: str, spec: ModelSpec) -> str:
        if self.record and self.record.target_change is not None:
            raise DraftsmithError(f"--draft {draft} comes with an adapter for its target, so no run can start from it.")
        if self.record and self.record.format == "gguf" and not self.family.needs_hidden_states:
            raise DraftsmithError(f"--draft {draft} is a GGUF file. Export it with --format draftsmith, and give that.")
        if self.record or self.family.needs_hidden_states:
            check_drafter(draft, spec)
            return revision_of(required_file(draft, RECORD_FILE if self.record else CONFIG_FILE).parent)
        draft_spec = ModelSpec(draft, spec.hardware)
        if not spec.shares_tokenizer(draft_spec):
            if self.recipe.trained_parts == {"acceptance_head"} or self.recipe.is_online:
                raise DraftsmithError(
                    f"The draft {draft} and the target {spec.name} have different tokenizers. "
                    "Distil it first (--recipe distillspec), which gives it the target's."
                )
            logger.warning("%s has another tokenizer, so it gets the target's, and needs longer training.", draft)
            self.has_other_tokenizer = True
        return draft_spec.revision

    def _read_weights(self, spec: ModelSpec) -> DrafterWeights | None:
        if not (self.draft and self.family.needs_hidden_states):
            return None
        weights = read_weights(self.draft, spec.config, self.recipe.runtime.allow_pickle)
        if self.record and self.record.format == "draftsmith":
            return weights
        return share_target_weights(weights, spec.load_embeddings_and_head())

    def _fit_architecture_to_engine(self, spec: ModelSpec) -> None:
        engine = self.recipe.engine
        settings = self.recipe.drafter
        # Older releases recorded no `fc_norm`, and trained a draft vocabulary that transformers then ignored.
        is_older_run = engine == "transformers" and "fc_norm" not in settings.model_fields_set
        changes = converter_for(self.family).recipe_changes(engine, settings, spec)
        if changes and not (self.draft or is_older_run):
            listed = ", ".join(f"drafter.{key}={json.dumps(value)}" for key, value in changes.items())
            logger.info("For %s, the drafter has %s.", ENGINE_NAMES[engine], listed)
            self.recipe = self.recipe.model_copy(update={"drafter": settings.model_copy(update=changes)})

    def _check_engine(self) -> None:
        engine = self.recipe.engine
        self.support.check(engine)
        if reason := self.support.missing_hidden_states(engine):
            raise DraftsmithError(
                f"{reason} Train a draft model (--recipe distillspec), or name no engine if your version does."
            )
        if "acceptance_head" in self.recipe.trained_parts:
            raise DraftsmithError(
                f"engine is {engine}, and only the format draftsmith holds an acceptance head. Remove its stage."
            )
        if caveat := self.support.converter.caveat(engine, self.info.config):
            logger.warning("%s", caveat)

    def _fit_policies_to_engine(self) -> None:
        """A fixed chain stays, and any other policy becomes a chain of the depth that it states, or the usual one."""
        settings = self.recipe.eval
        lengths = [
            chain_length(spec.without(*ADDED_DRAFTS)) or spec.option("depth", DEFAULT_SPECULATIVE_TOKENS)
            for spec in map(PolicySpec.parse, settings.policies)
        ]
        if self.support.fixed_length or not lengths:
            lengths = [self.support.serving(self.recipe.engine).length]
        chains = [chain_policy(length, settings.greedy) for length in sorted(set(lengths))]
        if chains != settings.policies:
            engine = ENGINE_NAMES[self.recipe.engine]
            logger.info("%s drafts a chain, so the policy is %s.", engine, " or ".join(chains))
            keys = {"policy": chains[0]} if len(chains) == 1 else {"candidates": chains}
            self.recipe = self.recipe.model_copy(update={"eval": settings.model_copy(update=keys)})

    def _check_options(self) -> None:
        stated = set(self.recipe.drafter.model_dump(exclude={"family"}, exclude_none=True))
        if "drafter_and_target" in self.recipe.trained_parts:
            stated -= {"lora"}  # It sizes the target's adapter.
        if unsupported := stated - self.family.options:
            raise DraftsmithError(
                f"drafter.{min(unsupported)} does not apply to the family {self.family.family}, which takes "
                f"{', '.join(sorted(self.family.options))}. Remove it."
            )
        if self.family is MTP:
            stated -= {"depth", "train_experts"}
        if self.draft and stated - {"lora"} - (set() if self.family.needs_hidden_states else {"vocab_size"}):
            logger.info("The drafter keeps the sizes of %s, so the recipe's are not used.", self.draft)

    def _check_stages(self) -> None:
        family = self.family

        def refusal(key: str, reason: str) -> DraftsmithError:
            return DraftsmithError(f"train.{key}: the family {family.family} {reason}. Remove that key.")

        for stage in self.recipe.stage_settings.values():
            if stage.part == "drafter_and_target" and self.recipe.runtime.device == "spread":
                raise DraftsmithError("Fine-tuning the target needs it on one device. Leave out --device spread.")
            if stage.on_policy and family.needs_hidden_states:
                raise refusal("on_policy", "cannot generate without its target")
            if stage.text and family.needs_hidden_states:
                raise refusal("text", "needs its target's hidden states, so it cannot train on plain text")
            if stage.part == "drafter_and_target" and not family.needs_hidden_states:
                raise refusal("part", "does not read its target, so it gains nothing from fine-tuning it")
            if stage.part == "acceptance_head" and not family.is_autoregressive:
                raise refusal("part", "has no hidden state for each draft token, which an acceptance head needs")

    def _check_policies(self) -> None:
        will_have_acceptance_head = (
            self.family.has_confidence_head
            or (self.record and self.record.has_acceptance_head)
            or "acceptance_head" in self.recipe.trained_parts
        )
        for policy in chain.from_iterable(self._policy_groups()):
            checked = policy.without("risk") if will_have_acceptance_head else policy
            speculative_config(checked, self.family, self.recipe.eval)

    def _policy_groups(self) -> list[list[PolicySpec]]:
        settings = self.recipe.eval
        return [list(map(PolicySpec.parse, group)) for group in (settings.policies, *settings.rivals.values())]
