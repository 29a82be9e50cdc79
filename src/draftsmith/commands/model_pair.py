"""A target and a drafter that a command was given by name."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from draftsmith.config.options import MeasureOptions
from draftsmith.config.recipe import DecodingSettings, RuntimeSettings, TemplateSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.families.suffix import Suffix
from draftsmith.drafters.record import describe_template, read_record
from draftsmith.engine.prompt_check import PromptCheck
from draftsmith.engine.speculative_config import SpeculativeConfig
from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.export.loading import check_drafter, load_target, recorded_target
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.measurement import identify
from draftsmith.pipeline.recipe_file import RECIPE_FILE
from draftsmith.prompts import Conversation
from draftsmith.report.schema import Identity
from draftsmith.tuning.calibration import resolve_policy

logger = logging.getLogger(__name__)


class ModelPair:
    """The constructor checks that the two fit each other, and loads none of the target's weights."""

    def __init__(self, target: str | None, drafter: str | None, runtime: RuntimeSettings) -> None:
        self.drafter_name = drafter or ""
        self.record = read_record(drafter) if drafter else None
        hardware = choose_hardware(runtime)
        if target:
            self.spec = ModelSpec(target, hardware)
        elif self.record and self.record.target:
            self.spec = recorded_target(self.drafter_name, self.record, hardware)
        else:
            raise DraftsmithError("Pass --target MODEL. It can be left out only for a drafter that records its own.")
        self.chat = ChatTokenizer(self.spec, self.record.template if self.record else TemplateSettings())
        if drafter:
            check_drafter(drafter, self.spec)
        if self.record and self.record.template_keys:
            settings = self.record.template.model_dump(exclude_defaults=True)
            logger.warning("%s They are %.300r.", describe_template(self.record.template_keys), settings)

    @property
    def tuning_hardware(self) -> dict[str, str | int]:
        """Describe the hardware as far as it decides which policy is best."""
        hardware = self.spec.hardware
        keys = ("device", "dtype", "threads") if hardware.device.type == "cpu" else ("device", "dtype")
        return {key: hardware.describe()[key] for key in keys}

    def all_prompts(self, options: MeasureOptions) -> Sequence[Conversation]:
        return evaluation_prompts(options.prompts, options.seed, self.spec.takes_images)

    def evaluation_prompts(self, options: MeasureOptions) -> list[Conversation]:
        """Return a seeded sample of `options.rows` prompts, of which the target can take each."""
        return PromptCheck(self.chat, options.prompts).keep(self.all_prompts(options)[: options.rows])

    def load_target(self) -> LanguageModel:
        return load_target(self.spec, self.drafter_name) if self.drafter_name else LanguageModel.load(self.spec)

    def tuned_policy(self, settings: DecodingSettings) -> str | None:
        """Return what `tune` stored with the drafter for this hardware, and for greedy or sampled decoding."""
        stored = [tuned for tuned in self.record.tuned if tuned.is_for("draftsmith")] if self.record else []
        for tuned in stored:
            if tuned.holds_for(self.tuning_hardware, settings.greedy):
                return tuned.policy
        if stored and not settings.policy:
            logger.info("%s was tuned for other hardware or sampling. See `draftsmith tune`.", self.drafter_name)
        return None

    def speculative_config(
        self, drafter: Drafter, target: LanguageModel, settings: DecodingSettings
    ) -> SpeculativeConfig:
        """Use the policy in the settings, or else the tuned one, or else the drafter's own."""
        settings = settings.model_copy(update={"policy": settings.policy or self.tuned_policy(settings)})
        return resolve_policy(drafter, settings, target, self.chat)

    def identify(self, prompts: Sequence[Conversation]) -> Identity:
        in_corpus = self.keys_in_corpus(prompts)
        count = sum(prompt.key in in_corpus for prompt in prompts)
        if count:
            logger.warning(
                "The corpus of %s holds %d of these prompts, which inflates its figures.", self.drafter_name, count
            )
        identity = identify(self.spec, self.drafter_name, prompts_in_corpus=count)
        if self.record and self.record.template_keys:
            identity.template_keys = self.record.template_keys
        return identity

    def keys_in_corpus(self, prompts: Sequence[Conversation]) -> set[int]:
        """A drafter does not record its corpus, so this works only while the drafter is in its run's folder."""
        location = self.drafter_name.removeprefix(f"{Suffix.family}:")
        folder = Path(location).resolve()
        is_in_run = folder.name == "drafter" and folder.with_name(RECIPE_FILE).exists()
        if location != self.drafter_name or (self.record and is_in_run):
            with suppress(DraftsmithError):
                return Corpus(folder.parent if is_in_run else folder).find_prompts(prompts)
        return set()
