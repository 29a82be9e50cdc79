"""The rules that judge a proposal. All but `typical` leave the target's distribution exactly as it is.

A verifier takes the target's logits at every node, [rows, nodes, vocab], and returns for each row the last
accepted node and the token that follows it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from draftsmith.drafters.tree import Tree, batched_index
from draftsmith.engine.proposal import DraftSampling, Proposal, StepContext
from draftsmith.engine.sampling import normalised, probs_from_logits, sample

Verifier = Callable[[Proposal, Tensor, StepContext], tuple[Tensor, Tensor]]

_TYPICAL_CAP, _TYPICAL_SHARE = 0.09, 0.3  # the paper's epsilon and delta


def greedy(proposal: Proposal, logits: Tensor, round: StepContext) -> tuple[Tensor, Tensor]:
    return longest_match(proposal.tree, logits.max(-1).indices)


def longest_match(tree: Tree, best: Tensor) -> tuple[Tensor, Tensor]:
    """`best` [rows, nodes] is the token that must follow each node."""
    wrong = ~tree.live | (tree.tokens != best.gather(1, tree.parents))
    accepted = ~(tree.ancestors[..., 1:] & wrong[:, None, 1:]).any(-1)
    node = (tree.depths * accepted).argmax(-1)
    return node, batched_index(best, node)


def sample_and_match(proposal: Proposal, logits: Tensor, round: StepContext) -> tuple[Tensor, Tensor]:
    """Draws from the target, and goes on while the draw is in the tree. Exact for any tree.

    It uses plain decoding's random numbers, so it emits the very tokens that plain decoding would.
    """
    tree, uniforms = proposal.tree, round.dice.for_target(proposal.depth + 1)
    node = token = torch.zeros_like(tree.parents[:, 0])
    walking = torch.ones_like(tree.live[:, 0])
    is_child = tree.live & (tree.depths > 0)
    for uniform in uniforms.unbind(1):
        drawn = sample(probs_from_logits(batched_index(logits, node), round.sampling), uniform)
        token = torch.where(walking, drawn, token)
        matches = is_child & (tree.parents == node[:, None]) & (tree.tokens == token[:, None])
        walking = walking & matches.any(-1)
        if round.none(walking):
            break
        node = torch.where(walking, matches.byte().argmax(-1), node)
    return node, token


def recursive_rejection(proposal: Proposal, logits: Tensor, round: StepContext) -> tuple[Tensor, Tensor]:
    """Tries siblings in the order they were drawn (RSD, arXiv 2402.14160). On a chain, the standard rule."""
    tree, uniforms = proposal.tree, round.dice.for_verifier(proposal.tree.size)
    node = torch.zeros_like(tree.parents[:, 0])
    target = probs_from_logits(logits[:, 0], round.sampling)
    draft = proposal.distributions[0]
    for child in range(1, tree.size):
        tried = tree.live[:, child] & (tree.parents[:, child] == node)
        if round.none(tried):
            continue
        token = tree.tokens[:, child]
        accepted = tried & (uniforms[:, child] * batched_index(draft, token) < batched_index(target, token))
        rejected = (tried & ~accepted)[:, None]
        target = torch.where(rejected, residual(target, draft), target)
        draft = torch.where(rejected, normalised(draft.scatter(1, token[:, None], 0.0)), draft)
        node = torch.where(accepted, child, node)
        target = torch.where(accepted[:, None], probs_from_logits(logits[:, child], round.sampling), target)
        draft = torch.where(accepted[:, None], proposal.distributions.get(child, draft), draft)
    return node, sample(target, uniforms[:, 0])


def block(proposal: Proposal, logits: Tensor, round: StepContext) -> tuple[Tensor, Tensor]:
    """Judges a chain as a whole, so a likely token can redeem an unlikely one before it (arXiv 2403.10444)."""
    tree, uniforms = proposal.tree, round.dice.for_verifier(proposal.tree.size)
    node = torch.zeros_like(tree.parents[:, 0])
    weight = torch.ones_like(logits[:, 0, :1])
    follower = logits[:, 0]
    for index in range(tree.size):
        target = probs_from_logits(logits[:, index], round.sampling)
        chance, following, next_weight = weight, target, weight
        if index + 1 < tree.size:
            draft, token = proposal.distributions[index], tree.tokens[:, index + 1, None]
            continues = tree.live[:, index + 1, None]
            mass = (weight * target - draft).clamp(min=0).sum(-1, keepdim=True)
            chance = torch.where(continues, (mass / (mass + (1 - weight))).nan_to_num(1.0), weight)
            following = torch.where(continues, residual(weight * target, draft), target)
            next_weight = (weight * target.gather(1, token) / draft.gather(1, token)).clamp(max=1)
        # The longest prefix that passes wins, whatever failed before it. The empty one always passes.
        passes = (tree.live[:, index] & (uniforms[:, index] < chance[:, 0])) | (index == 0)
        node = torch.where(passes, index, node)
        follower = torch.where(passes[:, None], following, follower)
        weight = next_weight
    return node, sample(follower, uniforms[:, 0])


def k_seq(proposal: Proposal, logits: Tensor, round: StepContext) -> tuple[Tensor, Tensor]:
    """SpecTr's rule for independent chains (arXiv 2310.15141), whose nodes are laid out level by level."""
    tree = proposal.tree
    chains = (tree.size - 1) // proposal.depth
    node = torch.zeros_like(tree.parents[:, 0])
    agreeing = torch.ones_like(tree.live[:, :chains])  # the chains that spell the text accepted so far
    target = probs_from_logits(logits[:, 0], round.sampling)
    draft = proposal.distributions[0]
    for first in range(1, tree.size, chains):
        tokens, walking = tree.tokens[:, first : first + chains], agreeing.any(-1)
        if round.none(walking):
            break
        damping, leftover = _k_seq_terms(target, draft, agreeing.sum(-1, keepdim=True).clamp(min=1))
        thresholds = round.dice.for_verifier(chains) * damping * draft.gather(1, tokens)
        passes = agreeing & (thresholds < target.gather(1, tokens))
        accepted, winner = passes.any(-1), passes.byte().argmax(-1)
        agreeing = agreeing & accepted[:, None] & (tokens == batched_index(tokens, winner)[:, None])
        node = torch.where(accepted, first + winner, node)
        target = torch.where(walking[:, None], leftover, target)
        target = torch.where(accepted[:, None], probs_from_logits(batched_index(logits, node), round.sampling), target)
        if first in proposal.distributions:
            draft = batched_index(torch.stack([proposal.distributions[first + k] for k in range(chains)], 1), winner)
    return node, sample(target, round.dice.for_verifier(1)[:, 0])


def _k_seq_terms(target: Tensor, draft: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The factor that damps each of `count` tries, and the distribution for when all fail."""

    def passing(damping: Tensor) -> tuple[Tensor, Tensor]:
        """One try's chance of passing with each token, and the expected number of tries."""
        chances = torch.minimum(draft, target / damping)
        total = chances.sum(-1, keepdim=True).double().clamp(1e-9, 1)
        return chances, ((1 - (1 - total) ** count) / total).float()

    # Any factor at or above the root is exact, so the bisection need not run to the last bit.
    low, high = torch.ones_like(count, dtype=torch.float32), count.float()
    for _ in range(8):
        middle = (low + high) / 2
        enough = passing(middle)[1] <= middle
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    chances, tries = passing(high)
    return high, residual(target, chances * tries)


def typical(proposal: Proposal, logits: Tensor, round: StepContext) -> tuple[Tensor, Tensor]:
    """LOSSY. Medusa's rule (arXiv 2401.10774) takes any draft that is likely enough for its parent's entropy.

    The longest such path wins, and of those the likeliest. The paper's code then emits the argmax; we sample.
    """
    tree, targets = proposal.tree, probs_from_logits(logits, round.sampling)
    thresholds = (_TYPICAL_SHARE * (-torch.special.entr(targets).sum(-1)).exp()).clamp(max=_TYPICAL_CAP)
    chances = targets.flatten(1).gather(1, tree.parents * targets.shape[-1] + tree.tokens)
    passes = tree.live & (chances > thresholds.gather(1, tree.parents))
    scores = torch.where(passes, chances.log(), -torch.inf)
    paths = torch.where(tree.ancestors[..., 1:], scores[:, None, 1:], 0).sum(-1)
    depths = torch.where(paths > -torch.inf, tree.depths, -1)
    node = torch.where(depths == depths.amax(-1, keepdim=True), paths, -torch.inf).argmax(-1)
    return node, sample(batched_index(targets, node), round.dice.for_verifier(1)[:, 0])


def residual(target: Tensor, draft: Tensor) -> Tensor:
    """What the target has in excess of the draft, normalised. Shapes: [rows, vocab]."""
    excess = (target - draft).clamp(min=0)
    # When nothing is in excess only rounding can have led here, and the target itself is right.
    return normalised(torch.where(excess.sum(-1, keepdim=True) > 0, excess, target))


# For each way of choosing candidates, the exact verifiers, best first.
EXACT: dict[DraftSampling, dict[str, Verifier]] = {
    DraftSampling.RANKED: {"match": sample_and_match},
    DraftSampling.CHAIN: {"block": block, "standard": recursive_rejection, "match": sample_and_match},
    DraftSampling.DISTINCT: {"rsd": recursive_rejection, "match": sample_and_match},
    DraftSampling.INDEPENDENT: {"kseq": k_seq, "match": sample_and_match},
}
