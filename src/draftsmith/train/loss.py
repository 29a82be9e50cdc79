"""The distillation loss of every family. It takes hidden states and an LM head, and forms the logits in chunks.

Each chunk's gradient is computed while its logits exist, so no logits are kept or computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftsmith.models.lm_head import LMHead
from draftsmith.runtime.compilation import Compiler
from draftsmith.train.objectives import LogProbs, Objective, forward_kl

# A GPU needs large matmuls, while a CPU holds several float32 copies of a chunk between its kernels.
LOGITS_PER_CHUNK = {"cuda": 2**26, "cpu": 2**23}
_CHUNK_TOKEN_MULTIPLE = 64
_LOGITS_PER_TILE = 2**16  # A few float32 copies of these fit a core's L2 cache.
_DPACE_SMOOTHING = 0.5

_ChunkFunction = Callable[..., tuple[Tensor, Tensor]]


class HiddenAndHead(NamedTuple):
    hidden_states: Tensor  # [tokens, hidden size]
    lm_head: LMHead

    def select(self, indices: Tensor) -> "HiddenAndHead":
        return HiddenAndHead(self.hidden_states.index_select(0, indices), self.lm_head)


class TokenScores(NamedTuple):
    """Each has the shape [tokens], and is detached."""

    loss: Tensor
    acceptance: Tensor  # the probability that a sampled draft is accepted, which is the sum of min(p, q)
    agreement: Tensor  # 1 where a greedy draft is accepted


class _Targets(NamedTuple):
    """What one chunk of the student's logits is compared with."""

    teacher_projected: Tensor | None  # the teacher's logits, before scaling and soft-capping
    teacher_lm_head: LMHead | None
    labels: Tensor


class _Weights(NamedTuple):
    """The weight of each token's loss."""

    fixed: Tensor  # [tokens]
    block_size: int = 0  # If set, the tokens come in blocks of drafts, and D-PACE weighs them too.

    def given(self, label_probs: Tensor) -> Tensor:
        """D-PACE (arXiv 2605.18810) weighs a draft by the part of its block's expected length that depends on it."""
        if not self.block_size:
            return self.fixed
        fixed = self.fixed.view(-1, self.block_size)
        smoothed = _DPACE_SMOOTHING + (1 - _DPACE_SMOOTHING) * label_probs.view_as(fixed)
        reached = torch.where(fixed > 0, smoothed, 1).cumprod(1) * (fixed > 0)
        return (fixed * reached.flip(1).cumsum(1).flip(1)).flatten()


def distillation_loss(
    student: HiddenAndHead,
    teacher: HiddenAndHead | None,
    labels: Tensor,
    objective: Objective,
    weights: Tensor | None = None,
    dpace_block_size: int = 0,
) -> tuple[Tensor, TokenScores]:
    """Return the weighted sum of the tokens' losses, and each token's scores. Only the student gets gradients.

    Without a teacher, each label counts as a one-hot distribution.
    """
    lm_head = student.lm_head
    token_weights = _Weights(torch.ones_like(labels) if weights is None else weights, dpace_block_size)
    total, *scores = _ChunkedLoss.apply(
        student.hidden_states,
        lm_head.weight,
        lm_head.bias,
        lm_head.markov_weight,
        lm_head,
        teacher,
        labels,
        token_weights,
        objective,
    )
    return total, TokenScores(*scores)


@torch.no_grad()
def score_tokens(
    students: Sequence[HiddenAndHead], teacher: HiddenAndHead | None, labels: Tensor, objective: Objective
) -> list[TokenScores]:
    """Score several students without gradients. They share each chunk of the teacher's logits."""
    students = [HiddenAndHead(hidden_states, _in_compute_dtype(lm_head)) for hidden_states, lm_head in students]
    score_chunk = _compiled(_score_chunk, labels.device.type)
    by_student: list[list[Tensor]] = [[] for _ in students]
    for chunk in chunks(labels, (teacher or students[0]).lm_head):
        targets = _chunk_targets(teacher, labels, chunk)
        weights = _Weights(torch.ones_like(targets.labels))
        for (hidden_states, lm_head), parts in zip(students, by_student, strict=True):
            _, scores = score_chunk(lm_head.project(hidden_states[chunk]), lm_head, targets, weights, objective)
            parts.append(scores)
    return [TokenScores(*torch.cat(parts, 1)[:-1]) for parts in by_student]


def chunks(labels: Tensor, lm_head: LMHead, block_size: int = 1) -> list[slice]:
    """No block of tokens is split."""
    max_tokens = LOGITS_PER_CHUNK[labels.device.type] // len(lm_head.weight)
    size = _CHUNK_TOKEN_MULTIPLE * max(1, max_tokens // _CHUNK_TOKEN_MULTIPLE)
    size = block_size * max(1, size // block_size)
    return [slice(start, start + size) for start in range(0, max(len(labels), 1), size)]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        markov_weight: Tensor | None,
        lm_head: LMHead,
        teacher: HiddenAndHead | None,
        labels: Tensor,
        token_weights: _Weights,
        objective: Objective,
    ) -> tuple[Tensor, ...]:
        """The weights and `bias` are those of `lm_head`. Autograd sees only tensors that are passed directly."""
        lm_head = _in_compute_dtype(lm_head).joined()
        differentiate = _compiled(_differentiate_chunk, labels.device.type)
        if labels.device.type == "cpu" and objective is forward_kl and _is_plain_pair(lm_head, teacher):
            differentiate = _differentiate_forward_kl
        hidden_grad, weight_grad, bias_grad, markov_grad = (
            torch.zeros_like(tensor) if is_needed and tensor is not None else None
            for tensor, is_needed in zip(
                (hidden_states, weight, bias, markov_weight), ctx.needs_input_grad, strict=False
            )
        )
        parts = []
        with torch.autocast(hidden_states.device.type, enabled=False):
            for chunk in chunks(labels, teacher.lm_head if teacher else lm_head, token_weights.block_size or 1):
                inputs = hidden_states[chunk].to(lm_head.weight.dtype)
                targets = _chunk_targets(teacher, labels, chunk)
                weights = token_weights._replace(fixed=token_weights.fixed[chunk])
                grad, part = differentiate(lm_head.project(inputs), lm_head, targets, weights, objective)
                parts.append(part)
                if hidden_grad is not None:
                    hidden_grad[chunk] = grad @ lm_head.weight
                if weight_grad is not None:
                    _add_product(weight_grad, grad.T, inputs[:, : weight.shape[1]])
                if markov_grad is not None:
                    _add_product(markov_grad, grad.T, inputs[:, weight.shape[1] :])
                if bias_grad is not None:
                    bias_grad += grad.sum(0)
                del grad, targets  # They would lie beside the next chunk's.
        ctx.grads = (hidden_grad, weight_grad, bias_grad, markov_grad)
        *scores, final_weights = torch.cat(parts, 1)
        ctx.mark_non_differentiable(*scores)
        return (TokenScores(*scores).loss * final_weights).sum(), *scores

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The LM head's gradient is the largest tensor here, so it is scaled in place. Backward can run only once.
        grads = [None if grad is None else grad.mul_(scale) for grad in vars(ctx).pop("grads")]
        return *grads, None, None, None, None, None


def _chunk_targets(teacher: HiddenAndHead | None, labels: Tensor, chunk: slice) -> _Targets:
    if teacher is None:
        return _Targets(None, None, labels[chunk])
    with torch.autocast(labels.device.type, enabled=False):
        projected = teacher.lm_head.project(teacher.hidden_states[chunk]).to(labels.device)
    return _Targets(projected, teacher.lm_head, labels[chunk])


def _score_chunk(
    projected: Tensor, lm_head: LMHead, targets: _Targets, weights: _Weights, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the losses, and the fields of `TokenScores` stacked with the weights."""
    draft_vocab = lm_head.draft_vocab
    log_q = lm_head.scale_and_cap(projected).log_softmax(-1)
    labels = draft_vocab.to_draft(targets.labels) if draft_vocab else targets.labels
    student_best = log_q.detach().max(-1).indices
    if targets.teacher_projected is None or targets.teacher_lm_head is None:
        log_probs = LogProbs(torch.full_like(log_q, -torch.inf).scatter(1, labels[:, None], 0.0), log_q, labels)
        teacher_best = labels
    else:
        log_p = targets.teacher_lm_head.scale_and_cap(targets.teacher_projected).log_softmax(-1)
        log_probs = LogProbs(log_p, log_q, labels)
        teacher_best = log_p.max(-1).indices
        if draft_vocab and not targets.teacher_lm_head.draft_vocab:
            student_best = draft_vocab.token_ids[student_best]
            log_p = log_p[:, draft_vocab.token_ids]
            log_mass = log_p.logsumexp(-1, keepdim=True)
            log_probs = LogProbs(log_p - log_mass, log_q, labels, log_mass)
    losses = objective(log_probs)
    acceptance = torch.minimum(log_probs.log_p + log_probs.log_mass, log_q.detach()).exp().sum(-1)
    final_weights = weights.given(log_q.detach().gather(-1, labels[:, None]).exp())
    scores = torch.stack([losses.detach(), acceptance, student_best == teacher_best, final_weights])
    return (losses * final_weights).sum(), scores


def _is_plain_pair(lm_head: LMHead, teacher: HiddenAndHead | None) -> bool:
    """Return whether both heads have one vocabulary, and the student's logits are its projections."""
    is_projection = lm_head.scale == 1 and not (lm_head.softcap or lm_head.unpadded_vocab_size)
    return is_projection and teacher is not None and len(teacher.lm_head.weight) == len(lm_head.weight)


def _differentiate_forward_kl(
    projected: Tensor, lm_head: LMHead, targets: _Targets, weights: _Weights, objective: Objective
) -> tuple[Tensor, Tensor]:
    """The gradient is q - p, which overwrites `projected`. On a CPU, autograd's passes would outlast the matmuls."""
    assert targets.teacher_projected is not None and targets.teacher_lm_head
    labels = lm_head.draft_vocab.to_draft(targets.labels) if lm_head.draft_vocab else targets.labels
    tile_size = max(1, _LOGITS_PER_TILE * torch.get_num_threads() // projected.shape[1])
    parts = []
    for student, teacher, own_labels in zip(
        *(values.split(tile_size) for values in (projected, targets.teacher_projected, labels[:, None])), strict=True
    ):
        log_q = student.log_softmax(-1, dtype=torch.float32)
        log_p = targets.teacher_lm_head.scale_and_cap(teacher).log_softmax(-1)
        q = log_q.exp()
        p = log_p.exp()
        is_best = log_q.gather(-1, log_p.argmax(-1, keepdim=True))[:, 0] == log_q.amax(-1)
        losses = log_p.sub_(log_q).mul_(p).sum(-1)
        label_probs = q.gather(-1, own_labels)[:, 0]
        student.copy_(q.sub_(p))
        parts.append(torch.stack([losses, 1 - q.abs_().sum(-1) / 2, is_best, label_probs]))
    scores = torch.cat(parts, 1)
    scores[-1] = weights.given(scores[-1])
    return projected.mul_(scores[-1, :, None].to(projected.dtype)), scores


def _differentiate_chunk(projected: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return torch.func.grad(_score_chunk, has_aux=True)(projected, *others)


@cache
def _compiled(function: _ChunkFunction, device_type: str) -> _ChunkFunction:
    """On a GPU, the passes over the logits would cost as much as the matmuls if they were not fused."""
    return Compiler("the loss").compile(function) if device_type == "cuda" else function


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Use a single kernel where there is one, because a temporary would be as large as the LM head."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_widening_matmul(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


@cache
def _has_widening_matmul(device: torch.device) -> bool:
    total = torch.ones(8, 8, device=device)
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    try:
        torch.addmm(total, ones.T, ones, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())


def _in_compute_dtype(lm_head: LMHead) -> LMHead:
    """Under autocast, this casts the weight once for all chunks."""
    device_type = lm_head.weight.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else lm_head.weight.dtype
    weights = {name: getattr(lm_head, name) for name in ("weight", "bias", "markov_weight")}
    return replace(lm_head, **{name: each.detach().to(dtype) for name, each in weights.items() if each is not None})
