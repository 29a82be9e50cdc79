"""The rows being decoded, as tensors, and the two things that happen to them: a prefill and a round."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftsmith.drafters.base import (
    AcceptedTokens,
    CacheConfig,
    DecodeBatch,
    Drafter,
    DrafterState,
    DraftOutput,
    Silent,
)
from draftsmith.drafters.tree import Tree, batched_index
from draftsmith.engine.cuda_graphs import CUDAGraphRunner
from draftsmith.engine.proposal import DraftSampling, Proposal, StepContext
from draftsmith.engine.sampling import CounterRNG
from draftsmith.engine.speculative_config import SpeculativeConfig, autoregressive_config
from draftsmith.engine.verifiers import Verifier
from draftsmith.models.buckets import kv_len_bucket, length_bucket
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import LanguageModel, causal_mask

PREFILL_TOKENS = 1024  # read in one pass, over all rows


class _GraphedSession(DrafterState):
    """Makes each guess a graph of its own, for policies that look at it before they go on."""

    def __init__(self, session: DrafterState, graphs: CUDAGraphRunner) -> None:
        self.session, self.graphs = session, graphs

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        def run(lengths: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            # A replay skips this assignment, and loses nothing: a session's guesses always have the same fields.
            self._sample = self.session.guess(replace(context, lengths=lengths), Tree(*tensors), width, depth)
            return tuple(value for value in vars(self._sample).values() if isinstance(value, Tensor))

        outputs = self.graphs.run(("guess", context.span, width, depth), run, context.lengths, *vars(tree).values())
        names = [name for name, value in vars(self._sample).items() if isinstance(value, Tensor)]
        fields: dict[str, Any] = dict(zip(names, outputs, strict=True))
        return replace(self._sample, **fields)


class ModelRunner:
    """Live rows always fill the first places, so every pass works on a view of the caches."""

    def __init__(
        self, target: LanguageModel, drafter: Drafter | None, strategy: SpeculativeConfig, rows: int, capacity: int
    ) -> None:
        self.target, self.sampling, self.rows, self.capacity = target, strategy.sampling, rows, capacity
        self.graphs = CUDAGraphRunner(target.hardware.graphs)
        self._feature_layers = drafter.feature_layers if drafter else ()
        self._shared_layers = drafter.shared_layers if drafter else 0
        self._observes = bool(drafter and drafter.observes)
        self._cache = KVCache(target.shapes, rows, capacity)
        self.session = (
            drafter.session(CacheConfig(rows, capacity, strategy.slots, self._cache)) if drafter else Silent()
        )
        self._graphed_session = _GraphedSession(self.session, self.graphs) if self.graphs.enabled else self.session
        self._history = torch.zeros(rows, capacity, dtype=torch.long, device=target.device)
        # Rows past the live ones pad a bucket. They are decoded like any other, and kept at length 0.
        self._lengths, self._seeds, self._is_live = (torch.zeros_like(self._history[:, 0]) for _ in range(3))
        # A drafter that reads only tokens may be a whole model, so it rests while nothing is drafted, and catches up.
        self._may_rest, self._is_resting = bool(drafter and not drafter.reads_target), False
        self._rested_from = torch.zeros_like(self._lengths)
        self.static = target.hardware.static

    def prefill(self, first: int, prompts: list[list[int]], seeds: list[int], shared: int) -> list[int]:
        """Reads prompts into the places from `first`, and returns each one's first new token.

        Their first `shared` tokens are copied from row 0. A prompt that needs several chunks must come alone.
        """
        rows, longest = slice(first, first + len(prompts)), max(map(len, prompts))
        assert len(prompts) == 1 or longest - shared <= PREFILL_TOKENS
        history, lengths = self._history[rows], self._lengths[rows]
        history[:, :longest] = torch.tensor([prompt + [0] * (longest - len(prompt)) for prompt in prompts])
        lengths.copy_(torch.tensor([len(prompt) for prompt in prompts]))
        self._seeds[rows], self._is_live[rows] = torch.tensor(seeds), 1
        for row in range(rows.start, rows.stop) if shared else ():
            self._copy(0, row, shared)
        for begin, end, span in self._chunks(shared, longest):
            start, count = torch.full_like(lengths, begin), lengths.clamp(max=end) - begin
            ancestors = causal_mask(len(prompts), end - begin, history.device)
            hidden, features = self._step(rows, span, history[:, begin:end], start, ancestors)
            if end >= longest:
                round = self._begin(rows, end, lengths - 1, self.static)
                verify = autoregressive_config(round.sampling).verify
                last = batched_index(hidden, count[:, None] - 1)
                _, roots = self._judge(
                    verify, Proposal(round.root(), 0, DraftSampling.RANKED), last, round, observe=False
                )
                history.scatter_(1, lengths[:, None], roots[:, None])
            tokens = history[:, begin : end + 1]
            self.session.read(AcceptedTokens(rows, span, start, count, tokens, hidden, features, is_prompt=True))
        self._rested_from[rows] = lengths
        return roots.tolist()

    def padded_length(self, tokens: int) -> int:
        """How many tokens a prefill of this many reads."""
        return length_bucket(tokens) if self.static else tokens

    def round(self, strategy: SpeculativeConfig, rows: int, span: int) -> Iterator[tuple[list[int], list[float]]]:
        """For each row, its outcome and any acceptance head's forecasts.

        An outcome is the drafts accepted, judged and proposed, the last accepted node, then the new tokens.
        """
        policy, live, key = strategy.policy, slice(0, rows), (strategy.name, rows, span)
        self._rest(self._may_rest and not policy.depth)

        def propose(session: DrafterState, static: bool) -> tuple[Proposal, StepContext]:
            round = self._begin(live, span, self._lengths[live].clone(), static)
            return policy.propose(session, round), round

        if not policy.stops_early:
            (outcome,) = self.graphs.run(key, lambda: self._verify(strategy, *propose(self.session, self.static)))
            return zip(outcome.tolist(), itertools.repeat([]))

        # Drafting syncs with the host to see when to stop. All that follows it is still one graph.
        drafted, _ = propose(self._graphed_session, static=False)

        def verify(*tensors: Tensor) -> tuple[Tensor]:
            distributions = dict(zip(drafted.distributions, tensors[4:], strict=True))
            round = self._begin(live, span, self._lengths[live].clone(), self.static)
            return self._verify(
                strategy, Proposal(Tree(*tensors[:4]), drafted.depth, drafted.choice, distributions), round
            )

        inputs = *vars(drafted.tree).values(), *drafted.distributions.values()
        (outcome,) = self.graphs.run((*key, drafted.depth), verify, *inputs)
        forecasts = [[]] * rows if drafted.forecasts is None else drafted.forecasts.tolist()
        return zip(outcome.tolist(), forecasts, strict=True)

    def release(self, row: int, last: int, length: int) -> None:
        """Frees `row`, and fills the gap with the `last` live row, which holds `length` tokens."""
        if row != last:
            self._copy(last, row, length)
            for state in (self._history, self._lengths, self._seeds, self._rested_from):
                state[row] = state[last]
        self._lengths[last] = self._is_live[last] = 0

    def clear(self) -> None:
        self._lengths.zero_()
        self._is_live.zero_()

    def _rest(self, rests: bool) -> None:
        if rests and not self._is_resting:
            self._rested_from.copy_(self._lengths)
        elif self._is_resting and not rests:
            for row, (first, length) in enumerate(zip(self._rested_from.tolist(), self._lengths.tolist(), strict=True)):
                rows = slice(row, row + 1)
                for begin, end, span in self._chunks(first, length):
                    start = torch.full_like(self._lengths[rows], begin)
                    count = torch.full_like(start, min(end, length) - begin)
                    tokens, no_states = self._history[rows, begin : end + 1], start.new_zeros(1, end - begin, 0)
                    self.session.read(
                        AcceptedTokens(rows, span, start, count, tokens, no_states, no_states, is_prompt=True)
                    )
        self._is_resting = rests

    def _chunks(self, first: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Yields the begin, end and span of each chunk of a prefill. Padding may take the last one past `length`."""
        for begin in range(first, length, PREFILL_TOKENS):
            # A drafter also reads the token after the chunk, which needs one more slot.
            end = min(begin + self.padded_length(min(PREFILL_TOKENS, length - begin)), self.capacity - 1)
            yield begin, end, min(kv_len_bucket(end + 1), self.capacity) if self.static else end + 1

    def _copy(self, source: int, destination: int, length: int) -> None:
        self._cache.copy(source, destination, length)
        self.session.copy(source, destination, length)

    def _begin(self, rows: slice, span: int, lengths: Tensor, static: bool) -> StepContext:
        context = DecodeBatch(rows, self._history[rows, :span], lengths)
        return StepContext(context, self.sampling, CounterRNG(self._seeds[rows], lengths), static)

    def _step(
        self, rows: slice, span: int, tokens: Tensor, start: Tensor, ancestors: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        return self.target.step(self._cache, rows, span, tokens, start, ancestors, self._feature_layers, **options)

    def _judge(
        self, verify: Verifier, proposal: Proposal, hidden: Tensor, round: StepContext, observe: bool
    ) -> tuple[Tensor, Tensor]:
        tree, logits = proposal.tree, self.target.logits(hidden)
        if observe:
            self.session.observe(replace(tree, live=tree.live & self._is_live[round.context.rows, None].bool()), logits)
        return verify(proposal, logits, round)

    def _verify(self, strategy: SpeculativeConfig, proposal: Proposal, round: StepContext) -> tuple[Tensor]:
        """One target pass over the proposal; then the target and the drafter keep the accepted path."""
        tree, context, is_chain = proposal.tree, round.context, strategy.policy.is_chain
        rows, span, start = context.rows, context.span, context.lengths
        resume = None
        if self._shared_layers and is_chain:
            resume = self._shared_layers, self.session.shared_states(context, tree)
        hidden, features = self._step(rows, span, tree.tokens, start, tree.ancestors, compiled=True, resume=resume)
        node, follower = self._judge(strategy.verify, proposal, hidden, round, observe=self._observes)

        path, count = tree.path_to(node, proposal.depth + 1)
        if not round.static:
            path = path[:, : int(count.max())]
        if not is_chain:  # a chain's accepted nodes already lie in order
            self._cache.keep_path(rows, start, path)
        tokens = torch.cat([tree.tokens.gather(1, path), follower[:, None]], 1)
        tokens.scatter_(1, count[:, None], follower[:, None])
        context.history.scatter_(1, start[:, None] + torch.arange(tokens.shape[1], device=path.device), tokens)
        self._lengths[rows] = (start + count) * self._is_live[rows]
        if not self._is_resting:
            states = batched_index(hidden, path), batched_index(features, path)
            self.session.read(AcceptedTokens(rows, span, start, count, tokens, *states, is_own_chain=is_chain))

        drafts = tree.live[:, 1:]
        rejected = (drafts & (tree.parents[:, 1:] == node[:, None])).any(-1)
        counts = torch.stack([count - 1, count - 1 + rejected, drafts.sum(-1), node], 1)
        return (torch.cat([counts, tokens[:, 1:]], 1),)
