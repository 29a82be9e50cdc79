"""The reports' acceptance figures as a metric of Hugging Face's `evaluate`, for rounds that any engine counted.

evaluate.load(draftsmith.ACCEPTANCE_METRIC).compute(accepted=[[2, 0], [4]], drafted=[[4, 4], [4]])
"""

from typing import Any

import datasets
import evaluate

from draftsmith.errors import DraftsmithError
from draftsmith.eval.statistics import PromptCounts, RoundStats, acceptance_figures, by_position

_INPUTS = """
Args:
    accepted: for each reply, the drafts that were accepted in each round.
    drafted: for each reply, the length of each round's chain, or the depth of the tree's branch that was followed.
    new_tokens: each reply's length, if it may end inside a round. By default, one more than its rounds emitted.
Returns:
    accepted_length with its 95% interval, acceptance_rate, wasted_drafts, by_position, and the raw counts.
"""


class Acceptance(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        rounds = datasets.List(datasets.Value("int64"))
        features = datasets.Features({"accepted": rounds, "drafted": rounds})
        return evaluate.MetricInfo(description=__doc__, citation="", inputs_description=_INPUTS, features=features)

    def _compute(
        self, accepted: list[list[int]], drafted: list[list[int]], new_tokens: list[int] | None = None
    ) -> dict[str, Any]:
        lengths = [1 + len(kept) + sum(kept) for kept in accepted] if new_tokens is None else new_tokens
        if len(lengths) != len(accepted):
            raise DraftsmithError(f"new_tokens has {len(lengths)} lengths, for {len(accepted)} replies.")
        replies = []
        for number, (kept, offered) in enumerate(zip(accepted, drafted, strict=True)):
            pairs = list(zip(kept, offered, strict=False))
            if len(kept) != len(offered) or not all(0 <= some <= every for some, every in pairs):
                raise DraftsmithError(f"Reply {number}: give each round both counts, with 0 <= accepted <= drafted.")
            replies.append([RoundStats(some, min(some + 1, every), every, 0) for some, every in pairs])
        counts = [PromptCounts.of_rounds(0, "", 1, *reply) for reply in zip(lengths, replies, strict=True)]
        return acceptance_figures(counts) | {"by_position": by_position([one for rounds in replies for one in rounds])}
