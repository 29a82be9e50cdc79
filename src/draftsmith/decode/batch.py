"""The rows being decoded, as tensors, and the two things that happen to them: a prefill and a round."""

from dataclasses import replace

import torch
from torch import Tensor

from draftsmith.decode.proposal import Choice, Proposal, Round
from draftsmith.decode.sampling import Dice
from draftsmith.decode.strategy import Strategy, plain_strategy
from draftsmith.drafters.base import Context, Drafter, Guesses, Reading, Session
from draftsmith.drafters.tree import Tree, pick
from draftsmith.target.cache import Cache
from draftsmith.target.graphs import Graphs
from draftsmith.target.model import LanguageModel, causal

PREFILL_TOKENS = 1024  # read in one pass, over all rows


class _NoDrafter(Session):
    def guess(self, context: Context, tree: Tree, width: int) -> Guesses:
        raise AssertionError("plain decoding proposes nothing")


class Batch:
    """Live rows always fill the first places, so every pass works on a view of the caches."""

    def __init__(
        self, target: LanguageModel, drafter: Drafter | None, strategy: Strategy, rows: int, capacity: int
    ) -> None:
        self.target, self.strategy, self.rows, self.capacity = target, strategy, rows, capacity
        self.graphs = Graphs(target.hardware.graphs)
        self.session = drafter.session(rows, capacity, self.graphs) if drafter else _NoDrafter()
        self._feature_layers = drafter.feature_layers if drafter else ()
        self._cache = Cache(target.shapes, rows, capacity)
        self._history = torch.zeros(rows, capacity, dtype=torch.long, device=target.device)
        # Rows past the live ones pad a bucket. They are decoded like any other, and kept at length 0.
        self._lengths, self._seeds, self._is_live = (torch.zeros_like(self._history[:, 0]) for _ in range(3))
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
        for begin in range(shared, longest, PREFILL_TOKENS):
            end = min(begin + PREFILL_TOKENS, longest)
            start, count = torch.full_like(lengths, begin), lengths.clamp(max=end) - begin
            ancestors = causal(len(prompts), end - begin, history.device)
            hidden, features = self.target.step(
                self._cache, rows, end, history[:, begin:end], start, ancestors, self._feature_layers
            )
            if end == longest:
                round = self._begin(rows, end, lengths - 1, self.static)
                logits = self.target.logits(pick(hidden, count - 1))[:, None]
                verify = plain_strategy(round.sampling).verify
                _, roots = verify(Proposal(round.root(), 0, Choice.RANKED), logits, round)
                history.scatter_(1, lengths[:, None], roots[:, None])
            tokens = history[:, begin : end + 1]
            self.session.read(Reading(rows, end + 1, start, count, tokens, hidden, features, is_prompt=True))
        return roots.tolist()

    def round(self, rows: int, span: int) -> list[list[int]]:
        """For each row: drafts accepted, judged and proposed, the last accepted node, then the new tokens."""
        policy, live = self.strategy.policy, slice(0, rows)

        def propose(static: bool) -> tuple[Proposal, Round]:
            round = self._begin(live, span, self._lengths[live].clone(), static)
            return policy.propose(self.session, round), round

        if not (self.static and policy.stops_early):
            (outcome,) = self.graphs.run((rows, span), lambda: self._verify(*propose(self.static)))
            return outcome.tolist()

        # Drafting syncs with the host to see when to stop. All that follows it is still one graph.
        drafted, _ = propose(static=False)

        def verify(*tensors: Tensor) -> tuple[Tensor]:
            distributions = dict(zip(drafted.distributions, tensors[4:], strict=True))
            round = self._begin(live, span, self._lengths[live].clone(), static=True)
            return self._verify(Proposal(Tree(*tensors[:4]), drafted.depth, drafted.choice, distributions), round)

        inputs = *vars(drafted.tree).values(), *drafted.distributions.values()
        return self.graphs.run((rows, span, drafted.depth), verify, *inputs)[0].tolist()

    def release(self, row: int, last: int, length: int) -> None:
        """Frees `row`, and fills the gap with the `last` live row, which holds `length` tokens."""
        if row != last:
            self._copy(last, row, length)
            for state in (self._history, self._lengths, self._seeds):
                state[row] = state[last]
        self._lengths[last] = self._is_live[last] = 0

    def clear(self) -> None:
        self._lengths.zero_()
        self._is_live.zero_()

    def _copy(self, source: int, destination: int, length: int) -> None:
        self._cache.copy(source, destination, length)
        self.session.copy(source, destination, length)

    def _begin(self, rows: slice, span: int, lengths: Tensor, static: bool) -> Round:
        context = Context(rows, self._history[rows, :span], lengths)
        return Round(context, self.strategy.sampling, Dice(self._seeds[rows], lengths), static)

    def _verify(self, proposal: Proposal, round: Round) -> tuple[Tensor]:
        """One target pass over the proposal; then the target and the drafter keep the accepted path."""
        tree, context, is_chain = proposal.tree, round.context, self.strategy.policy.is_chain
        rows, span, start = context.rows, context.span, context.lengths
        hidden, features = self.target.step(
            self._cache, rows, span, tree.tokens, start, tree.ancestors, self._feature_layers, compiled=True
        )
        logits = self.target.logits(hidden)
        node, follower = self.strategy.verify(proposal, logits, round)
        self.session.observe(replace(tree, live=tree.live & self._is_live[rows, None].bool()), logits)

        path, count = tree.path_to(node, proposal.depth + 1)
        if not round.static:
            path = path[:, : int(count.max())]
        if not is_chain:  # a chain's accepted nodes already lie in order
            self._cache.keep_path(rows, start, path)
        tokens = torch.cat([tree.tokens.gather(1, path), follower[:, None]], 1)
        tokens.scatter_(1, count[:, None], follower[:, None])
        context.history.scatter_(1, start[:, None] + torch.arange(tokens.shape[1], device=path.device), tokens)
        self._lengths[rows] = (start + count) * self._is_live[rows]
        states = pick(hidden, path), pick(features, path)
        self.session.read(Reading(rows, span, start, count, tokens, *states, is_own_chain=is_chain))

        drafts = tree.live[:, 1:]
        rejected = (drafts & (tree.parents[:, 1:] == node[:, None])).any(-1)
        counts = torch.stack([count - 1, count - 1 + rejected, drafts.sum(-1), node], 1)
        return (torch.cat([counts, tokens[:, 1:]], 1),)
