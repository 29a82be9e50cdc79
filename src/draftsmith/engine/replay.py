"""Rounds without the target: a drafter proposes, and a reply that the target wrote earlier is the judge.

Ranked drafts are accepted exactly where they spell the reply. So this gives the engine's own counts, for greedy
decoding and for `verifier=match`, at the cost of drafting alone.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine, Request, RequestOutput
from draftsmith.engine.model_runner import ModelRunner
from draftsmith.engine.proposal import DraftSampling, Proposal, StepContext
from draftsmith.engine.speculative_config import SpeculativeConfig
from draftsmith.engine.verifiers import Verifier, longest_match
from draftsmith.models.language_model import LanguageModel


def can_replay(strategy: SpeculativeConfig, drafter: Drafter) -> bool:
    return strategy.policy.choice is DraftSampling.RANKED and not (
        strategy.is_lossy or strategy.table or drafter.observes
    )


class TargetTrace:
    """Replies, with the target's states for them at `layers`. One pass over each serves every replay."""

    @classmethod
    def for_drafters(
        cls, target: LanguageModel, replies: Sequence[RequestOutput], drafters: Iterable[Drafter]
    ) -> "TargetTrace":
        readers = [drafter for drafter in drafters if drafter.reads_target]
        return cls(target, replies, {layer for one in readers for layer in one.feature_layers} if readers else None)

    @torch.no_grad()
    def __init__(self, target: LanguageModel, replies: Sequence[RequestOutput], layers: Collection[int] | None) -> None:
        """With None for `layers`, the target is not run at all."""
        # A request's seed is its place here, which is how a row finds its text wherever the engine moves it.
        self.requests = [Request(reply.request.prompt, len(reply.token_ids), n) for n, reply in enumerate(replies)]
        rows = [torch.tensor(reply.request.prompt + reply.token_ids, device=target.device) for reply in replies]
        states = (
            (row.new_zeros(1, len(row), 0),) * 2 if layers is None else target.read(row[None], sorted(layers))
            for row in rows
        )
        hidden, features = zip(*states, strict=True)
        layers = layers or ()
        self.tokens = pad_sequence(rows, batch_first=True)
        self.hidden = pad_sequence([row[0] for row in hidden], batch_first=True)
        joined = pad_sequence([row[0] for row in features], batch_first=True)
        self.features = dict(zip(sorted(layers), joined.tensor_split(max(len(layers), 1), -1), strict=False))


class ReplayEngine(Engine):
    def __init__(
        self,
        target: LanguageModel,
        transcript: TargetTrace,
        strategy: SpeculativeConfig,
        drafter: Drafter,
        batch_size: int = 1,
    ) -> None:
        assert can_replay(strategy, drafter)
        super().__init__(target, (), strategy, drafter, batch_size)
        self.transcript = transcript

    def run(self) -> list[RequestOutput]:
        return self.generate(self.transcript.requests)

    def _new_batch(self, rows: int, capacity: int) -> ModelRunner:
        batch = _ReplayedBatch(self.target, self.drafter, self.strategy, rows, capacity)
        batch.transcript = self.transcript
        return batch


class _ReplayedBatch(ModelRunner):
    """A node is given the states of the reply at its position. They are right wherever it is accepted."""

    transcript: TargetTrace

    def _step(
        self, rows: slice, span: int, tokens: Tensor, start: Tensor, ancestors: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if self._shared_layers and not options.get("resume"):  # the drafter reads their cache
            self.target.step(self._cache, rows, span, tokens, start, ancestors, until=self._shared_layers)
        places = self._places(rows, start[:, None] + ancestors.sum(-1) - 1)
        hidden = self.transcript.hidden[places]
        features = [self.transcript.features[layer][places] for layer in self._feature_layers]
        return hidden, torch.cat([hidden[..., :0], *features], -1)

    def _judge(
        self, verify: Verifier, proposal: Proposal, hidden: Tensor, round: StepContext, observe: bool
    ) -> tuple[Tensor, Tensor]:
        following = round.context.lengths[:, None] + proposal.tree.depths + 1
        return longest_match(proposal.tree, self.transcript.tokens[self._places(round.context.rows, following)])

    def _places(self, rows: slice, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._seeds[rows, None], positions.clamp(max=self.transcript.tokens.shape[1] - 1)
