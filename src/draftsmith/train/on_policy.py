"""On-policy data: the draft model, as it is now, rewrites the last response of some of a step's examples."""

from collections.abc import Collection
from dataclasses import dataclass

from draftsmith.config.recipe import SamplingParams
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.engine.engine import Engine
from draftsmith.engine.request import Request
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.models.language_model import LanguageModel
from draftsmith.utils.seeds import derive_seed, seeded_choice

_BATCH_SIZE = 128


@dataclass
class OnPolicy:
    draft: LanguageModel
    stop_ids: Collection[int]
    fraction: float
    max_new_tokens: int
    max_model_len: int  # the target's, which must read what the draft model writes
    seed: int
    group: ProcessGroup

    def __post_init__(self) -> None:
        # DistillSpec samples at temperature 1. One engine serves every step, so its CUDA graphs are captured once.
        config = autoregressive_config(SamplingParams(temperature=1))
        self.engine = Engine(self.draft, self.stop_ids, config, batch_size=_BATCH_SIZE)

    def rewrite(self, examples: list[Example], step: int) -> list[Example]:
        requests = {}
        for index, example in enumerate(examples):
            is_chosen = seeded_choice(self.fraction, self.seed, "on-policy", step, index)
            prompt_len = len(example.loss_mask) - example.loss_mask[::-1].index(False)
            if is_chosen and prompt_len < self.draft.max_model_len:
                max_new_tokens = min(self.max_new_tokens, self.max_model_len - prompt_len)
                seed = derive_seed(self.seed, "draft", step, index)
                requests[index] = Request(example.token_ids[:prompt_len], max_new_tokens, seed)
        outputs = self.group.map(list(requests.values()), self.engine.generate)
        examples = list(examples)
        for index, output in zip(requests, outputs, strict=True):
            prompt = output.request.prompt
            loss_mask = examples[index].loss_mask[: len(prompt)] + [True] * len(output.token_ids)
            token_ids = prompt + output.token_ids
            examples[index] = examples[index]._replace(token_ids=token_ids, loss_mask=loss_mask, location=None)
        return sorted(examples, key=lambda example: len(example.token_ids))
