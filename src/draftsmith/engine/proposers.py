"""The shapes a proposal can take. Each is written once, for every drafter and any batch size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import DrafterState, DraftOutput
from draftsmith.drafters.families.lookup import LookupSession
from draftsmith.drafters.tree import Tree, argsort_true_first, batched_index
from draftsmith.engine.proposal import DraftSampling, Proposal, StepContext
from draftsmith.engine.sampling import normalised, probs_from_logits, sample

Path = tuple[int, ...]  # a node, as the rank taken at each level

# Beside a drafter's own guesses, a lookup draft less likely than this seldom pays for its place in the pass.
_LEAST_LOOKUP_CHANCE = 0.15


class Proposer(ABC):
    depth: int
    choice: DraftSampling = DraftSampling.RANKED
    is_chain = False
    stops_early = False  # it looks at the drafts to decide how far to go, so a round is not one graph

    @property
    @abstractmethod
    def slots(self) -> int:
        """The most nodes, root included, that the target or the drafter reads in a round."""

    @abstractmethod
    def propose(self, session: DrafterState, round: StepContext) -> Proposal: ...


@dataclass
class ChainProposer(Proposer):
    """One chain, or several sampled independently (SpecTr).

    A chain ends with its first unconfident token, or once the `head` puts the chance of a rejection over `risk`.
    """

    depth: int
    choice: DraftSampling = DraftSampling.RANKED
    count: int = 1
    confidence: float = 0.0
    risk: float = 1.0
    head: AcceptanceHead | None = None
    least_chance: float = 0.0  # a ranked chain ends before a draft that would leave it less likely than this

    def __post_init__(self) -> None:
        self.is_chain, self.stops_early = self.count == 1, self.confidence > 0 or self.head is not None

    @property
    def slots(self) -> int:
        return 1 + self.count * self.depth

    def propose(self, session: DrafterState, round: StepContext) -> Proposal:
        tree = round.root()
        distributions: dict[int, Tensor] = {}
        going, forecasts = tree.live, tree.tokens[:, :0].float()
        path: Tensor | float = 0.0
        floor = math.log(self.least_chance) if self.least_chance else -math.inf
        for depth in range(self.depth):
            width = min(self.count, tree.size)
            guesses = session.guess(round.context, tree, width, depth)
            if self.choice is DraftSampling.RANKED:
                tokens, scores = (best[..., 0] for best in guesses.best(1))
                path = scores + path
                going = going & (path > floor)
                if round.none(going):
                    break
            else:
                drafts = _draft_distribution(guesses, round)
                distributions |= dict(enumerate(drafts.unbind(1), tree.size - width))
                tokens = sample(drafts.expand(-1, self.count, -1), round.dice.for_drafts(self.count))
            parents = torch.arange(tree.size - width, tree.size, device=tokens.device)
            tree = tree.grow(tokens, parents.expand_as(tokens), going.expand_as(tokens))
            if self.confidence:
                going = going & (guesses.best(1)[1][..., 0] >= math.log(self.confidence))
            if self.head and (depth or self.head.looks_ahead):  # the root needs no forecast
                assert guesses.states is not None
                forecasts = torch.cat([forecasts, self.head.chance(guesses.states)], 1)
                going = going & (1 - forecasts.prod(1, keepdim=True) <= self.risk)
            if self.stops_early and round.none(going):
                break
        levels = (tree.size - 1) // self.count
        return Proposal(tree, levels, self.choice, distributions, forecasts if self.head else None)


class FixedTreeProposer(Proposer):
    """The same shape every round. Sampled siblings are drawn without replacement, and stay in that order."""

    def __init__(self, paths: Iterable[Path], choice: DraftSampling = DraftSampling.RANKED) -> None:
        self.paths = sorted({(), *paths}, key=lambda path: (len(path), path))
        self.depth, self.choice = len(self.paths[-1]), choice
        self._plans: dict[torch.device, list[_Level]] = {}

    @property
    def slots(self) -> int:
        return len(self.paths)

    def propose(self, session: DrafterState, round: StepContext) -> Proposal:
        tree = round.root()
        distributions: dict[int, Tensor] = {}
        rows, device = len(tree.tokens), tree.tokens.device
        if device not in self._plans:
            self._plans[device] = [self._plan(depth, device) for depth in range(self.depth)]
        for depth, level in enumerate(self._plans[device]):
            # The drafter reads only the nodes that have children.
            inner = tree.take(level.inner.expand(rows, -1))
            guesses = session.guess(round.context, inner, len(level.frontier), depth)
            if self.choice is DraftSampling.RANKED:
                tokens, scores = guesses.best(level.ranks)
                live = scores > -torch.inf
            else:
                drafts = _draft_distribution(guesses, round)
                distributions |= dict(zip(level.frontier, drafts.unbind(1), strict=True))
                tokens, live = _draw_distinct(drafts, level.ranks, round)
            tokens, live = tokens.flatten(1)[:, level.places], live.flatten(1)[:, level.places]
            tree = tree.grow(tokens, level.parents.expand(rows, -1), live)
        return Proposal(tree, self.depth, self.choice, distributions)

    def _plan(self, depth: int, device: torch.device) -> "_Level":
        index = {path: number for number, path in enumerate(self.paths)}
        inner = sorted({index[path[:-1]] for path in self.paths if 0 < len(path) <= depth + 1})
        frontier = [node for node in inner if len(self.paths[node]) == depth]
        children = [(index[path[:-1]], path[-1]) for path in self.paths if len(path) == depth + 1]
        ranks = 1 + max(rank for _, rank in children)
        places = [frontier.index(parent) * ranks + rank for parent, rank in children]
        parents = [parent for parent, _ in children]
        return _Level(frontier, ranks, *(torch.tensor(x, device=device) for x in (inner, places, parents)))


@dataclass(frozen=True)
class _Level:
    frontier: list[int]
    ranks: int
    inner: Tensor
    places: Tensor  # of each child, among the frontier's guesses
    parents: Tensor


@dataclass
class DynamicTreeProposer(Proposer):
    """EAGLE-2: expands the likeliest `width` nodes of each level, then keeps the likeliest `nodes` of all.

    Nodes are pruned by their own scores, so this tree can only be ranked, never sampled.
    """

    nodes: int
    depth: int
    width: int
    confidence: float = 0.0  # the least probability of a path worth verifying

    def __post_init__(self) -> None:
        self.stops_early = self.confidence > 0

    @property
    def slots(self) -> int:
        return 1 + max(self.nodes, self.width * (self.depth - 1))

    def propose(self, session: DrafterState, round: StepContext) -> Proposal:
        tree = round.root()
        floor = math.log(self.confidence) if self.confidence else -math.inf
        scores = torch.zeros_like(tree.tokens, dtype=torch.float32)
        expanded = frontier = torch.zeros_like(tree.parents)
        for depth in range(self.depth):
            guesses = session.guess(round.context, tree.take(expanded) if depth else tree, frontier.shape[1], depth)
            tokens, steps = guesses.best(self.width)
            paths = (scores.gather(1, frontier)[..., None] + steps.clamp(max=0)).flatten(1)
            best, places = paths.topk(min(self.nodes, paths.shape[1]))
            first, parents = tree.size, frontier.gather(1, places // self.width)
            tree = tree.grow(tokens.flatten(1).gather(1, places), parents, best > floor)
            scores = torch.cat([scores, best], 1)
            if depth + 1 == self.depth:
                break
            # A child never outscores its parent, so only a node that is itself in the running can add one.
            bar = scores.topk(self.nodes + 1).values[:, -1] if tree.size > self.nodes else floor
            if round.none((best[:, 0] > bar) & (best[:, 0] > floor)):
                break
            frontier = torch.arange(first, min(first + self.width, tree.size), device=best.device)
            frontier = frontier.expand(len(best), -1)
            expanded = torch.cat([expanded, frontier], 1)
        # The stable sort gives a tie to the shallower node, which keeps the result connected.
        kept = scores.argsort(dim=1, descending=True, stable=True)[:, : self.nodes + 1]
        return Proposal(_without_padding(tree.take(kept.sort().values), round), self.depth, self.choice)


@dataclass
class DySpecProposer(Proposer):
    """DySpec (arXiv 2410.11744): each new node fills the empty slot likeliest to be reached.

    A slot is chosen before its token is drawn and no node is dropped, so the tree may be sampled.
    """

    nodes: int
    depth: int
    choice: DraftSampling = DraftSampling.RANKED

    @property
    def slots(self) -> int:
        return 1 + self.nodes

    def propose(self, session: DrafterState, round: StepContext) -> Proposal:
        tree = round.root()
        distributions: dict[int, Tensor] = {}
        rows = torch.arange(len(tree.tokens), device=tree.tokens.device)
        # Every node has one open slot, for its next child: what is left to draw, and the chance it is tried.
        reach = torch.zeros(len(rows), self.slots, device=rows.device)
        reach[:, 0] = 1.0
        for newest in range(self.nodes):
            draft = _draft_distribution(session.guess(round.context, tree, 1, None), round)[:, 0]
            if newest == 0:
                undrawn = draft.new_zeros(len(rows), self.nodes, draft.shape[-1])
            distributions[newest] = undrawn[:, newest] = draft
            value, parent = reach.max(-1)
            left = undrawn[rows, parent]
            ranked = self.choice is DraftSampling.RANKED
            token = left.argmax(-1) if ranked else sample(left, round.dice.for_drafts(1)[:, 0])
            tree = tree.grow(token[:, None], parent[:, None], value[:, None] > 0)
            reach[:, newest + 1] = value * batched_index(left, token) * (tree.depths[:, -1] < self.depth)
            left = left.scatter(1, token[:, None], 0.0)
            reach[rows, parent], undrawn[rows, parent] = value * left.sum(-1), normalised(left)
        return Proposal(tree, self.depth, self.choice, distributions)


@dataclass
class LookupGraftProposer(Proposer):
    """Grafts lookup's chain onto a ranked proposal, sharing the nodes they have in common (as in RASD)."""

    inner: Proposer
    length: int
    _session: DrafterState = field(default_factory=LookupSession)

    def __post_init__(self) -> None:
        assert self.inner.choice is DraftSampling.RANKED
        self.depth, self.stops_early = max(self.inner.depth, self.length), self.inner.stops_early

    @property
    def slots(self) -> int:
        return self.inner.slots + self.length

    def propose(self, session: DrafterState, round: StepContext) -> Proposal:
        tree = self.inner.propose(session, round).tree
        chain = ChainProposer(self.length, least_chance=_LEAST_LOOKUP_CHANCE).propose(self._session, round).tree
        node = torch.zeros_like(chain.parents[:, :1])
        for index in range(1, chain.size):
            token, live = chain.tokens[:, index, None], chain.live[:, index, None]
            twins = tree.live & (tree.depths == index) & (tree.parents == node) & (tree.tokens == token)
            shared = twins.any(-1, keepdim=True)
            tree = tree.grow(token, node, live & ~shared)
            node = torch.where(shared, twins.byte().argmax(-1, keepdim=True), tree.size - 1)
        return Proposal(_without_padding(tree, round), self.depth, self.choice)


def _draft_distribution(guesses: DraftOutput, round: StepContext) -> Tensor:
    """Under greedy decoding a policy that needs probabilities takes the drafter's own."""
    drafts = guesses.scores.softmax(-1) if round.sampling.greedy else probs_from_logits(guesses.scores, round.sampling)
    return guesses.vocabulary.widen(drafts) if guesses.vocabulary else drafts


def _draw_distinct(drafts: Tensor, count: int, round: StepContext) -> tuple[Tensor, Tensor]:
    """`count` draws without replacement from [rows, width, vocab], and whether any mass was left for each."""
    tokens, live = [], []
    for _ in range(count):
        live.append(drafts.sum(-1) > 0)
        tokens.append(sample(drafts, round.dice.for_drafts(drafts.shape[1])))
        drafts = drafts.scatter(-1, tokens[-1][..., None], 0.0)
    return torch.stack(tokens, -1), torch.stack(live, -1)


def _without_padding(tree: Tree, round: StepContext) -> Tree:
    """The target pays for every column, so drop those that no row needs."""
    if round.static or (needed := int(tree.live.sum(1).max())) == tree.size:
        return tree
    return tree.take(argsort_true_first(tree.live)[:, :needed])
