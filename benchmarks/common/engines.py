"""Loads a target, and makes engines for it."""

from collections.abc import Collection

from draftsmith.config.recipe import RuntimeSettings, SamplingParams, TemplateSettings
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.policy import PolicySpec
from draftsmith.engine.speculative_config import autoregressive_config, speculative_config
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GREEDY = SamplingParams()


def new_engine(
    target: LanguageModel,
    drafter: Drafter | None = None,
    policy: str | None = None,
    batch_size: int = 1,
    sampling: SamplingParams = GREEDY,
    stop_ids: Collection[int] = (),
) -> Engine:
    config = autoregressive_config(sampling)
    if drafter and policy:
        config = speculative_config(PolicySpec.parse(policy), drafter, sampling)
    return Engine(target, stop_ids, config, drafter, batch_size)


class PretrainedTarget:
    def __init__(self, name: str, **runtime: object) -> None:
        self.hardware = choose_hardware(RuntimeSettings.model_validate(runtime))
        self.spec = ModelSpec(name, self.hardware)
        self.chat = ChatTokenizer(self.spec, TemplateSettings())
        self.model = LanguageModel.load(self.spec)

    def encode(self, conversation: Conversation) -> list[int]:
        """Return the prompt of the first turn."""
        return self.chat.encode(conversation, first_prompt_messages(conversation)).token_ids

    def engine(
        self,
        drafter: Drafter | None = None,
        policy: str | None = None,
        batch_size: int = 1,
        sampling: SamplingParams = GREEDY,
    ) -> Engine:
        return new_engine(self.model, drafter, policy, batch_size, sampling, self.chat.stop_ids)
