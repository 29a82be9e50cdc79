"""The one loss: hidden states and a head in, a chunk of logits at a time.

Each chunk's gradient is formed while its logits exist, so no logits are kept or computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftsmith.models.compilation import Compiler
from draftsmith.models.lm_head import LMHead
from draftsmith.train.objectives import LogProbs, Objective

# Logits in a chunk. A GPU needs large matmuls; a CPU holds several float32 copies between its kernels.
_CHUNK_LOGITS = {"cuda": 2**26, "cpu": 2**23}
_CHUNK_MULTIPLE = 64  # tokens


class HiddenAndHead(NamedTuple):
    hidden: Tensor  # [tokens, width]
    head: LMHead

    def where(self, mask: Tensor) -> "HiddenAndHead":
        return HiddenAndHead(self.hidden[mask], self.head)


class TokenScores(NamedTuple):
    """Detached, each [tokens]."""

    loss: Tensor
    acceptance: Tensor  # the chance that a sampled draft is accepted: the sum of min(p, q)
    agreement: Tensor  # 1 where a greedy draft is accepted


def distillation_loss(
    student: HiddenAndHead,
    teacher: HiddenAndHead | None,
    labels: Tensor,
    objective: Objective,
    weights: Tensor | None = None,
) -> tuple[Tensor, TokenScores]:
    """The weighted loss summed over tokens, and each token's scores. Gradients reach the student alone.

    Without a teacher, the labels stand for its distribution.
    """
    head, weights = student.head, torch.ones_like(labels) if weights is None else weights
    inputs = student.hidden, head.weight, head.bias
    total, *scores = _ChunkedLoss.apply(*inputs, head, teacher, labels, weights, objective)
    return total, TokenScores(*scores)


@torch.no_grad()
def score_tokens(
    students: Sequence[HiddenAndHead], teacher: HiddenAndHead | None, labels: Tensor, objective: Objective
) -> list[TokenScores]:
    """Scores without gradients. The students share each chunk of the teacher's logits."""
    heads = [_in_compute_dtype(student.head) for student in students]
    score = _fused(_score_chunk, labels.device.type)
    parts = []
    for chunk in chunks(labels, teacher.head if teacher else heads[0]):
        lesson = *_project_teacher(teacher, chunk, labels.device), labels[chunk], torch.ones_like(labels[chunk])
        parts.append(
            [
                score(head.project(student.hidden[chunk]), head, *lesson, objective)[1]
                for student, head in zip(students, heads, strict=True)
            ]
        )
    return [TokenScores(*torch.cat(scores, 1)) for scores in zip(*parts, strict=True)]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: LMHead,
        teacher: HiddenAndHead | None,
        labels: Tensor,
        weights: Tensor,
        objective: Objective,
    ) -> tuple[Tensor, ...]:
        head, differentiate = _in_compute_dtype(head), _fused(_differentiate_chunk, labels.device.type)
        hidden_grad, weight_grad, bias_grad = (
            torch.zeros_like(tensor) if needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        scores = []
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in chunks(labels, teacher.head if teacher else head):
                inputs, lesson = (hidden[chunk].to(head.weight.dtype), _project_teacher(teacher, chunk, labels.device))
                gradient, chunk_scores = differentiate(
                    head.project(inputs), head, *lesson, labels[chunk], weights[chunk], objective
                )
                scores.append(chunk_scores)
                if hidden_grad is not None:
                    hidden_grad[chunk] = gradient @ head.weight
                if weight_grad is not None:
                    _add_product(weight_grad, gradient.T, inputs)
                if bias_grad is not None:
                    bias_grad += gradient.sum(0)
                del gradient, lesson  # before the next chunk's are made
        ctx.gradients = hidden_grad, weight_grad, bias_grad
        per_token = torch.cat(scores, 1).unbind()
        ctx.mark_non_differentiable(*per_token)
        return (per_token[0] * weights).sum(), *per_token

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # In place, since the head's gradient is the largest tensor here. Backward can thus run only once.
        gradients = vars(ctx).pop("gradients")
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), *[None] * 5


def _score_chunk(
    projected: Tensor,
    head: LMHead,
    lesson: Tensor | None,
    teacher_head: LMHead | None,
    labels: Tensor,
    weights: Tensor,
    objective: Objective,
) -> tuple[Tensor, Tensor]:
    log_q, vocabulary = head.finish(projected).log_softmax(-1), head.vocabulary
    labels = vocabulary.places(labels)[0] if vocabulary else labels
    guess = log_q.detach().max(-1).indices
    if lesson is None or teacher_head is None:
        tokens = LogProbs(torch.full_like(log_q, -torch.inf).scatter(1, labels[:, None], 0.0), log_q, labels)
        best = labels
    else:
        tokens = LogProbs(teacher_head.finish(lesson).log_softmax(-1), log_q, labels)
        best = tokens.log_p.max(-1).indices
        if vocabulary and not teacher_head.vocabulary:
            log_p, guess = tokens.log_p[:, vocabulary.tokens], vocabulary.tokens[guess]
            log_mass = log_p.logsumexp(-1, keepdim=True)
            tokens = LogProbs(log_p - log_mass, log_q, labels, log_mass)
    losses = objective(tokens)
    acceptance = torch.minimum(tokens.log_p + tokens.log_mass, log_q.detach()).exp().sum(-1)
    return (losses * weights).sum(), torch.stack([losses.detach(), acceptance, guess == best])


def _differentiate_chunk(projected: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return torch.func.grad(_score_chunk, has_aux=True)(projected, *others)


@cache
def _fused(function: Callable[..., tuple[Tensor, Tensor]], device_type: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """On a GPU the passes over the logits would cost as much as the matmuls, unless compiled into a few."""
    if device_type != "cuda":
        return function
    return Compiler("the loss").compile(function)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """In one kernel where possible: a temporary would be as large as the head."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_widening_matmul(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


@cache
def _has_widening_matmul(device: torch.device) -> bool:
    total, ones = torch.ones(8, 8, device=device), torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    try:
        torch.addmm(total, ones.T, ones, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())


def chunks(labels: Tensor, head: LMHead) -> list[slice]:
    size = _CHUNK_MULTIPLE * max(1, _CHUNK_LOGITS[labels.device.type] // len(head.weight) // _CHUNK_MULTIPLE)
    return [slice(first, first + size) for first in range(0, max(len(labels), 1), size)]


def _project_teacher(
    teacher: HiddenAndHead | None, chunk: slice, device: torch.device
) -> tuple[Tensor | None, LMHead | None]:
    if teacher is None:
        return None, None
    with torch.autocast(device.type, enabled=False):
        return teacher.head.project(teacher.hidden[chunk]).to(device), teacher.head


def _in_compute_dtype(head: LMHead) -> LMHead:
    """Under autocast, casts the weight once for all chunks."""
    device = head.weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    bias = None if head.bias is None else head.bias.detach().to(dtype)
    return replace(head, weight=head.weight.detach().to(dtype), bias=bias)
