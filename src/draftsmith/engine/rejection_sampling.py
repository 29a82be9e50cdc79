"""The verifiers for sampled drafts. Each leaves the target's distribution exactly as it is.

Below, p is the target's distribution and q the drafter's. A node's uniform number decides whether it is accepted.
The root needs no such decision, so its number samples the bonus token.
"""

import torch
from torch import Tensor

from draftsmith.engine.proposal import Proposal, StepContext, Verdict
from draftsmith.engine.sampling import normalize, probs_from_logits, sample
from draftsmith.models.tensors import batched_index


def rejection_distribution(target_probs: Tensor, draft_probs: Tensor) -> Tensor:
    """Return the distribution to sample from after a draft is rejected. Shapes are [batch, vocab]."""
    excess = (target_probs - draft_probs).clamp(min=0)
    # Without any excess only rounding can have rejected, and the target's own distribution is right.
    return normalize(torch.where(excess.sum(-1, keepdim=True) > 0, excess, target_probs))


def rejection_sample(proposal: Proposal, logits: Tensor, context: StepContext) -> Verdict:
    """Accept each draft with probability min(1, p / q), as in standard speculative sampling (arXiv 2211.17192).

    In a tree, a rejected draft's siblings are tried in the order in which they were drawn (RSD, arXiv 2402.14160).
    """
    tree = proposal.tree
    uniforms = context.rng.for_verifier(tree.size)
    node = torch.zeros_like(tree.parents[:, 0])
    target_probs = probs_from_logits(logits[:, 0], context.sampling)
    draft_probs = proposal.draft_probs[0]
    for child in range(1, tree.size):
        is_tried = tree.valid[:, child] & (tree.parents[:, child] == node)
        if context.can_skip(is_tried):
            continue
        token = tree.token_ids[:, child]
        passes = uniforms[:, child] * batched_index(draft_probs, token) < batched_index(target_probs, token)
        rejected = (is_tried & ~passes)[:, None]
        target_probs = torch.where(rejected, rejection_distribution(target_probs, draft_probs), target_probs)
        draft_probs = torch.where(rejected, normalize(draft_probs.scatter(1, token[:, None], 0.0)), draft_probs)
        accepted = (is_tried & passes)[:, None]
        node = torch.where(accepted[:, 0], child, node)
        target_probs = torch.where(accepted, probs_from_logits(logits[:, child], context.sampling), target_probs)
        draft_probs = torch.where(accepted, proposal.draft_probs.get(child, draft_probs), draft_probs)
    return Verdict(node, sample(target_probs, uniforms[:, 0]))


def block_verify(proposal: Proposal, logits: Tensor, context: StepContext) -> Verdict:
    """Verify a chain as a whole, so a likely token can make up for an unlikely one before it (arXiv 2403.10444).

    The root has the weight w = 1, and a draft the weight min(1, w p / q), where w is its parent's.
    The prefix up to a node passes with probability S / (S + 1 - w), where the excess S is the sum of max(0, w p - q).
    """
    tree = proposal.tree
    uniforms = context.rng.for_verifier(tree.size)
    node = torch.zeros_like(tree.parents[:, 0])
    weight = torch.ones_like(logits[:, 0, :1])
    bonus_probs = torch.zeros_like(logits[:, 0])
    for index in range(tree.size):
        target_probs = probs_from_logits(logits[:, index], context.sampling)
        pass_prob = weight
        next_probs = target_probs
        if index + 1 < tree.size:
            draft_probs = proposal.draft_probs[index]
            token = tree.token_ids[:, index + 1, None]
            continues = tree.valid[:, index + 1, None]
            excess = (weight * target_probs - draft_probs).clamp(min=0).sum(-1, keepdim=True)
            pass_prob = torch.where(continues, (excess / (excess + (1 - weight))).nan_to_num(1.0), weight)
            next_probs = torch.where(continues, rejection_distribution(weight * target_probs, draft_probs), next_probs)
            weight = (weight * target_probs.gather(1, token) / draft_probs.gather(1, token)).clamp(max=1)
        # The longest prefix that passes wins, whatever failed before it.
        passes = (tree.valid[:, index] & (uniforms[:, index] < pass_prob[:, 0])) | (index == 0)
        node = torch.where(passes, index, node)
        bonus_probs = torch.where(passes[:, None], next_probs, bonus_probs)
    return Verdict(node, sample(bonus_probs, uniforms[:, 0]))


def k_seq_verify(proposal: Proposal, logits: Tensor, context: StepContext) -> Verdict:
    """SpecTr's rule (arXiv 2310.15141) verifies independent chains, whose nodes are laid out depth by depth."""
    tree = proposal.tree
    num_chains = (tree.size - 1) // proposal.depth
    node = torch.zeros_like(tree.parents[:, 0])
    agreeing = torch.ones_like(tree.valid[:, :num_chains])  # the chains that hold all tokens accepted so far
    target_probs = probs_from_logits(logits[:, 0], context.sampling)
    draft_probs = proposal.draft_probs[0]
    for first in range(1, tree.size, num_chains):
        is_active = agreeing.any(-1)
        if context.can_skip(is_active):
            break
        token_ids = tree.token_ids[:, first : first + num_chains]
        damping, residual = _k_seq_terms(target_probs, draft_probs, agreeing.sum(-1, keepdim=True).clamp(min=1))
        thresholds = context.rng.for_verifier(num_chains) * damping * draft_probs.gather(1, token_ids)
        passes = agreeing & (thresholds < target_probs.gather(1, token_ids))
        accepted = passes.any(-1)
        winner = passes.byte().argmax(-1)
        agreeing = agreeing & accepted[:, None] & (token_ids == batched_index(token_ids, winner)[:, None])
        node = torch.where(accepted, first + winner, node)
        target_probs = torch.where(is_active[:, None], residual, target_probs)
        next_probs = probs_from_logits(batched_index(logits, node), context.sampling)
        target_probs = torch.where(accepted[:, None], next_probs, target_probs)
        if first in proposal.draft_probs:
            by_chain = torch.stack([proposal.draft_probs[first + chain] for chain in range(num_chains)], 1)
            draft_probs = batched_index(by_chain, winner)
    return Verdict(node, sample(target_probs, context.rng.for_verifier(1)[:, 0]))


def _k_seq_terms(target_probs: Tensor, draft_probs: Tensor, num_tries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factor that damps each try, and the distribution to sample from when all tries fail."""

    def pass_probs(damping: Tensor) -> Tensor:
        return torch.minimum(draft_probs, target_probs / damping)

    def expected_tries(damping: Tensor) -> Tensor:
        total = pass_probs(damping).sum(-1, keepdim=True).double().clamp(1e-9, 1)
        return ((1 - (1 - total) ** num_tries) / total).float()

    # Any factor with `expected_tries(factor) <= factor` is exact, so a coarse bisection will do.
    low = torch.ones_like(num_tries, dtype=torch.float32)
    high = num_tries.float()
    for _ in range(8):
        middle = (low + high) / 2
        is_enough = expected_tries(middle) <= middle
        low = torch.where(is_enough, low, middle)
        high = torch.where(is_enough, middle, high)
    return high, rejection_distribution(target_probs, pass_probs(high) * expected_tries(high))
