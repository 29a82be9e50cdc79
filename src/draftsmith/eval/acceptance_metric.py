"""Computes a report's acceptance figures from any engine's rounds, as a metric of Hugging Face's `evaluate`.

evaluate.load(draftsmith.ACCEPTANCE_METRIC).compute(accepted=[[2, 0], [4]], drafted=[[4, 4], [4]])
"""

from dataclasses import replace
from typing import Any

import datasets
import evaluate

from draftsmith.engine.request import Request, RequestOutput, RoundStats
from draftsmith.errors import DraftsmithError
from draftsmith.eval.statistics import acceptance_figures, by_position, count_prompt, rounds_of

_INPUTS = """
Args:
    accepted: for each response, the number of drafts that each round accepted.
    drafted: for each response, the length of each round's chain, or the depth of the tree's branch that was followed.
    new_tokens: each response's length, if it may end inside a round. The default is one more than its rounds emitted.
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
        if new_tokens is None:
            new_tokens = [1 + len(counts) + sum(counts) for counts in accepted]
        if len(new_tokens) != len(accepted):
            raise DraftsmithError(f"new_tokens has {len(new_tokens)} lengths, for {len(accepted)} responses.")
        outputs = [_as_output(index, accepted[index], drafted[index]) for index in range(len(accepted))]
        counts = [replace(count_prompt([output]), new_tokens=new_tokens[output.index]) for output in outputs]
        positions = [position.to_dict() for position in by_position(rounds_of(outputs))]
        return acceptance_figures(counts).to_dict() | {"by_position": positions}


def _as_output(index: int, accepted: list[int], drafted: list[int]) -> RequestOutput:
    rounds = [
        RoundStats(num_accepted, min(num_accepted + 1, num_drafted), num_drafted, last_node=0)
        for num_accepted, num_drafted in zip(accepted, drafted, strict=False)
    ]
    if len(accepted) != len(drafted) or not all(0 <= stats.num_accepted <= stats.num_drafted for stats in rounds):
        raise DraftsmithError(f"Response {index}: give each round both counts, with 0 <= accepted <= drafted.")
    return RequestOutput(index, Request([], max_new_tokens=1), rounds=rounds)
