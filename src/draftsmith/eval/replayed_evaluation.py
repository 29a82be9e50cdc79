"""Measures acceptance for a target that runs on a server. It answers each prompt once, and rounds are replayed."""

from collections.abc import Mapping
from functools import cached_property

from draftsmith.drafters.base import Drafter
from draftsmith.engine.replay import can_replay
from draftsmith.engine.speculative_config import SpeculativeConfig
from draftsmith.errors import DraftsmithError
from draftsmith.eval.evaluation import BASELINE, Candidate, Evaluation, Responses
from draftsmith.eval.timing import EngineTiming
from draftsmith.report.schema import Exactness


class ReplayedEvaluation(Evaluation):
    def time(self, candidates: Mapping[str, Candidate]) -> dict[str, EngineTiming]:
        return {BASELINE: EngineTiming(warm_up_seconds=0.0)}

    def decode(self, title: str, config: SpeculativeConfig, drafter: Drafter) -> Responses:
        if not can_replay(config, drafter):
            raise DraftsmithError(f"The policy {config.policy} cannot be replayed. Set eval.policy=chain:3.")
        return self.decode_or_replay({title: Candidate(config, drafter)}, self._responses)[title]

    def decode_baseline(self) -> Responses:
        return self._responses

    def exactness(self, candidate: Candidate, responses: Responses) -> Exactness:
        """The responses are the server's own, so no drafter had the chance to change them."""
        return Exactness(checked=0, identical=0, ties=0, mismatches=0, differences=[])

    @cached_property
    def _responses(self) -> Responses:
        return super().decode_baseline()
