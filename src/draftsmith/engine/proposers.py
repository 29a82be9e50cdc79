"""Proposers build a tree from a drafter's predictions. Each is written once, for every drafter and batch size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import DrafterState, DraftOutput
from draftsmith.drafters.families.lookup import LookupState
from draftsmith.drafters.tree import Tree
from draftsmith.engine.policy import TreePath
from draftsmith.engine.proposal import DraftSampling, Proposal, StepContext
from draftsmith.engine.sampling import normalize, probs_from_logits, sample
from draftsmith.models.tensors import argsort_true_first, batched_index

# Beside a drafter's own tokens, a lookup draft less likely than this seldom pays for its place in the target's pass.
_MIN_LOOKUP_PROB = 0.15


class Proposer(ABC):
    depth: int
    draft_sampling: DraftSampling = DraftSampling.RANKED
    is_chain = False
    stops_early = False  # it looks at the drafts to decide how far to go, so a round is not one CUDA graph

    @property
    @abstractmethod
    def max_nodes(self) -> int:
        """Return the most nodes, with the root, that the target or the drafter runs in a round."""

    @abstractmethod
    def propose(self, state: DrafterState, context: StepContext) -> Proposal: ...


@dataclass
class ChainProposer(Proposer):
    """The proposal is one chain, or several that are sampled independently (SpecTr)."""

    depth: int
    draft_sampling: DraftSampling = DraftSampling.RANKED
    num_chains: int = 1
    confidence: float = 0.0  # the chain ends after a step whose likeliest token is less likely than this
    risk: float = 1.0  # the chain ends once the acceptance head puts the probability of a rejection over this
    acceptance_head: AcceptanceHead | None = None
    min_path_prob: float = 0.0  # a ranked chain ends before a draft that would leave it less likely than this

    def __post_init__(self) -> None:
        self.is_chain = self.num_chains == 1
        self.stops_early = self.confidence > 0 or self.acceptance_head is not None

    @property
    def max_nodes(self) -> int:
        return 1 + self.num_chains * self.depth

    def propose(self, state: DrafterState, context: StepContext) -> Proposal:
        tree = context.root()
        head = self.acceptance_head
        draft_probs: dict[int, Tensor] = {}
        acceptance_probs = tree.token_ids[:, :0].float()
        is_active = tree.valid
        path_logprob: Tensor | float = 0.0
        for depth in range(self.depth):
            num_new_nodes = min(self.num_chains, tree.size)
            output = state.draft(context.batch, tree, num_new_nodes, depth)
            if self.draft_sampling is DraftSampling.RANKED:
                best = output.topk(1)
                token_ids = best.token_ids[..., 0]
                path_logprob = best.logprobs[..., 0] + path_logprob
                is_active = is_active & (path_logprob > _log(self.min_path_prob))
                if context.can_skip(is_active):
                    break
            else:
                probs = _draft_probs(output, context)
                draft_probs |= dict(enumerate(probs.unbind(1), tree.size - num_new_nodes))
                token_ids = sample(probs.expand(-1, self.num_chains, -1), context.rng.for_drafts(self.num_chains))
            parents = torch.arange(tree.size - num_new_nodes, tree.size, device=token_ids.device)
            tree = tree.grow(token_ids, parents.expand_as(token_ids), is_active.expand_as(token_ids))
            if self.confidence:
                is_active = is_active & (output.topk(1).logprobs[..., 0] >= math.log(self.confidence))
            if head and (depth or head.looks_ahead):  # the root is accepted already
                assert output.hidden_states is not None
                acceptance_probs = torch.cat([acceptance_probs, head.acceptance_prob(output.hidden_states)], 1)
                is_active = is_active & (1 - acceptance_probs.prod(1, keepdim=True) <= self.risk)
            if self.stops_early and context.can_skip(is_active):
                break
        reached_depth = (tree.size - 1) // self.num_chains
        return Proposal(tree, reached_depth, self.draft_sampling, draft_probs, acceptance_probs if head else None)


class _Level(NamedTuple):
    """How a fixed tree grows by one depth."""

    inner_nodes: Tensor  # those that have children, down to this depth; the drafter runs no others
    frontier: list[int]  # those among them that lie at this depth
    top_k: int
    candidates: Tensor  # each new node's index among the frontier's top-k tokens
    parents: Tensor


class FixedTreeProposer(Proposer):
    """The tree has the same shape in every round. Sampled siblings are drawn without replacement, and stay in order."""

    def __init__(self, paths: Iterable[TreePath], draft_sampling: DraftSampling = DraftSampling.RANKED) -> None:
        self.paths = sorted({(), *paths}, key=lambda path: (len(path), path))
        self.depth = len(self.paths[-1])
        self.draft_sampling = draft_sampling
        self._levels: dict[torch.device, list[_Level]] = {}

    @property
    def max_nodes(self) -> int:
        return len(self.paths)

    def propose(self, state: DrafterState, context: StepContext) -> Proposal:
        tree = context.root()
        draft_probs: dict[int, Tensor] = {}
        batch_size = len(tree.token_ids)
        device = tree.token_ids.device
        if device not in self._levels:
            self._levels[device] = [self._level(depth, device) for depth in range(self.depth)]
        for depth, level in enumerate(self._levels[device]):
            inner_tree = tree.subtree(level.inner_nodes.expand(batch_size, -1))
            output = state.draft(context.batch, inner_tree, len(level.frontier), depth)
            if self.draft_sampling is DraftSampling.RANKED:
                token_ids, logprobs = output.topk(level.top_k)
                valid = logprobs > -torch.inf
            else:
                probs = _draft_probs(output, context)
                draft_probs |= dict(zip(level.frontier, probs.unbind(1), strict=True))
                token_ids, valid = _sample_without_replacement(probs, level.top_k, context)
            parents = level.parents.expand(batch_size, -1)
            tree = tree.grow(token_ids.flatten(1)[:, level.candidates], parents, valid.flatten(1)[:, level.candidates])
        return Proposal(tree, self.depth, self.draft_sampling, draft_probs)

    def _level(self, depth: int, device: torch.device) -> _Level:
        node_of = {path: node for node, path in enumerate(self.paths)}
        inner_nodes = sorted({node_of[path[:-1]] for path in self.paths if 0 < len(path) <= depth + 1})
        frontier = [node for node in inner_nodes if len(self.paths[node]) == depth]
        children = [path for path in self.paths if len(path) == depth + 1]
        top_k = 1 + max(path[-1] for path in children)
        candidates = [frontier.index(node_of[path[:-1]]) * top_k + path[-1] for path in children]
        return _Level(
            inner_nodes=torch.tensor(inner_nodes, device=device),
            frontier=frontier,
            top_k=top_k,
            candidates=torch.tensor(candidates, device=device),
            parents=torch.tensor([node_of[path[:-1]] for path in children], device=device),
        )


@dataclass
class DynamicTreeProposer(Proposer):
    """EAGLE-2's tree expands the `top_k` likeliest nodes of each depth, and keeps the `num_drafts` likeliest of all.

    Nodes are pruned by their own scores, so this tree can only be ranked, never sampled.
    """

    num_drafts: int
    depth: int
    top_k: int
    confidence: float = 0.0  # a path less likely than this is not verified

    def __post_init__(self) -> None:
        self.stops_early = self.confidence > 0

    @property
    def max_nodes(self) -> int:
        return 1 + max(self.num_drafts, self.top_k * (self.depth - 1))

    def propose(self, state: DrafterState, context: StepContext) -> Proposal:
        tree = context.root()
        min_score = _log(self.confidence)
        scores = torch.zeros_like(tree.token_ids, dtype=torch.float32)  # the log-probability of each node's path
        frontier = torch.zeros_like(tree.parents)
        expanded = frontier
        for depth in range(self.depth):
            output = state.draft(context.batch, tree.subtree(expanded) if depth else tree, frontier.shape[1], depth)
            token_ids, logprobs = output.topk(self.top_k)
            candidate_scores = (scores.gather(1, frontier)[..., None] + logprobs.clamp(max=0)).flatten(1)
            new_scores, chosen = candidate_scores.topk(min(self.num_drafts, candidate_scores.shape[1]))
            first_new = tree.size
            parents = frontier.gather(1, chosen // self.top_k)
            tree = tree.grow(token_ids.flatten(1).gather(1, chosen), parents, new_scores > min_score)
            scores = torch.cat([scores, new_scores], 1)
            if depth + 1 == self.depth:
                break
            # A child never outscores its parent, so only a node that would itself be kept can add one.
            cutoff = scores.topk(self.num_drafts + 1).values[:, -1] if tree.size > self.num_drafts else min_score
            if context.can_skip((new_scores[:, 0] > cutoff) & (new_scores[:, 0] > min_score)):
                break
            frontier = torch.arange(first_new, min(first_new + self.top_k, tree.size), device=scores.device)
            frontier = frontier.expand(len(scores), -1)
            expanded = torch.cat([expanded, frontier], 1)
        # The stable sort gives a tie to the shallower node, which keeps the result connected.
        kept = scores.argsort(dim=1, descending=True, stable=True)[:, : self.num_drafts + 1]
        return Proposal(_without_padding(tree.subtree(kept.sort().values), context), self.depth, self.draft_sampling)


@dataclass
class DySpecProposer(Proposer):
    """DySpec (arXiv 2410.11744) adds each node where verification is likeliest to get to it.

    The place is chosen before the token is drawn, and no node is dropped, so the tree may be sampled.
    """

    num_drafts: int
    depth: int
    draft_sampling: DraftSampling = DraftSampling.RANKED

    @property
    def max_nodes(self) -> int:
        return 1 + self.num_drafts

    def propose(self, state: DrafterState, context: StepContext) -> Proposal:
        tree = context.root()
        draft_probs: dict[int, Tensor] = {}
        sequences = torch.arange(len(tree.token_ids), device=tree.token_ids.device)
        # For each node, this is the probability that its next child would be tried.
        reach_probs = torch.zeros(len(sequences), self.max_nodes, device=sequences.device)
        reach_probs[:, 0] = 1.0
        for newest in range(self.num_drafts):
            draft_probs[newest] = _draft_probs(state.draft(context.batch, tree, 1, None), context)[:, 0]
            if newest == 0:  # for each node, the distribution of the tokens that are not yet its children
                undrawn_probs = draft_probs[0].new_zeros(len(sequences), self.num_drafts, draft_probs[0].shape[-1])
            undrawn_probs[:, newest] = draft_probs[newest]
            reach_prob, parent = reach_probs.max(-1)
            probs = undrawn_probs[sequences, parent]
            if self.draft_sampling is DraftSampling.RANKED:
                token = probs.argmax(-1)
            else:
                token = sample(probs, context.rng.for_drafts(1)[:, 0])
            tree = tree.grow(token[:, None], parent[:, None], reach_prob[:, None] > 0)
            reach_probs[:, newest + 1] = reach_prob * batched_index(probs, token) * (tree.depths[:, -1] < self.depth)
            probs = probs.scatter(1, token[:, None], 0.0)
            reach_probs[sequences, parent] = reach_prob * probs.sum(-1)
            undrawn_probs[sequences, parent] = normalize(probs)
        return Proposal(tree, self.depth, self.draft_sampling, draft_probs)


class LookupMergeProposer(Proposer):
    """Prompt lookup's chain is added to a ranked proposal, and shares the nodes that both have (as in RASD)."""

    def __init__(self, inner: Proposer, length: int) -> None:
        assert inner.draft_sampling is DraftSampling.RANKED
        self.inner = inner
        self.depth = max(inner.depth, length)
        self.stops_early = inner.stops_early
        self._lookup = ChainProposer(length, min_path_prob=_MIN_LOOKUP_PROB)

    @property
    def max_nodes(self) -> int:
        return self.inner.max_nodes + self._lookup.depth

    def propose(self, state: DrafterState, context: StepContext) -> Proposal:
        tree = self.inner.propose(state, context).tree
        chain = self._lookup.propose(LookupState(), context).tree
        parent = torch.zeros_like(chain.parents[:, :1])
        for depth in range(1, chain.size):
            token = chain.token_ids[:, depth, None]
            is_same = tree.valid & (tree.depths == depth) & (tree.parents == parent) & (tree.token_ids == token)
            is_shared = is_same.any(-1, keepdim=True)
            tree = tree.grow(token, parent, chain.valid[:, depth, None] & ~is_shared)
            parent = torch.where(is_shared, is_same.byte().argmax(-1, keepdim=True), tree.size - 1)
        return Proposal(_without_padding(tree, context), self.depth, self.draft_sampling)


def _log(probability: float) -> float:
    return math.log(probability) if probability else -math.inf


def _draft_probs(output: DraftOutput, context: StepContext) -> Tensor:
    """Under greedy decoding, a proposer that needs probabilities takes the drafter's at temperature 1."""
    probs = output.scores.softmax(-1) if context.sampling.greedy else probs_from_logits(output.scores, context.sampling)
    return output.draft_vocab.to_target(probs) if output.draft_vocab else probs


def _sample_without_replacement(probs: Tensor, count: int, context: StepContext) -> tuple[Tensor, Tensor]:
    """Return `count` tokens for each of `probs` [batch, nodes, vocab], and whether any mass was left for each."""
    token_ids = []
    valid = []
    for _ in range(count):
        valid.append(probs.sum(-1) > 0)
        token_ids.append(sample(probs, context.rng.for_drafts(probs.shape[1])))
        probs = probs.scatter(-1, token_ids[-1][..., None], 0.0)
    return torch.stack(token_ids, -1), torch.stack(valid, -1)


def _without_padding(tree: Tree, context: StepContext) -> Tree:
    """The target pays for every node, so drop the padding that no sequence needs."""
    needed = tree.size if context.static_shapes else int(tree.valid.sum(1).max())
    return tree if needed == tree.size else tree.subtree(argsort_true_first(tree.valid)[:, :needed])
