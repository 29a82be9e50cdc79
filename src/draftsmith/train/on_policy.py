"""On-policy data: the draft, as it is now, rewrites the last reply of some of a step's rows."""

from collections.abc import Collection
from dataclasses import dataclass

from draftsmith.config.recipe import SamplingParams
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.engine.engine import Engine, Request
from draftsmith.engine.sampling import derive_seed
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.models.language_model import LanguageModel

_BATCH_SIZE = 128


@dataclass
class OnPolicy:
    draft: LanguageModel
    stop_ids: Collection[int]
    share: float
    max_new_tokens: int
    context: int  # the target's, which must read what the draft writes
    seed: int
    team: ProcessGroup

    def __post_init__(self) -> None:
        # DistillSpec samples at temperature 1. One engine serves every step, so its graphs are captured once.
        strategy = autoregressive_config(SamplingParams(temperature=1))
        self.engine = Engine(self.draft, self.stop_ids, strategy, batch_size=_BATCH_SIZE)

    def rewrite(self, rows: list[Example], step: int) -> list[Example]:
        requests = {}
        for index, row in enumerate(rows):
            start = _last_reply_start(row)
            if derive_seed(self.seed, "on-policy", step, index) < self.share * 2**63 and start < self.draft.context:
                limit = min(self.max_new_tokens, self.context - start)
                requests[index] = Request(row.token_ids[:start], limit, derive_seed(self.seed, "draft", step, index))
        rows = list(rows)
        for index, reply in zip(requests, self.team.map(list(requests.values()), self.engine.generate), strict=True):
            prompt, row = reply.request.prompt, rows[index]
            mask = row.reply_mask[: len(prompt)] + [True] * len(reply.token_ids)
            rows[index] = row._replace(token_ids=prompt + reply.token_ids, reply_mask=mask, states=None)
        return sorted(rows, key=lambda row: len(row.token_ids))


def _last_reply_start(row: Example) -> int:
    return len(row.reply_mask) - row.reply_mask[::-1].index(False)
