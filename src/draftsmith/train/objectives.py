"""Divergences between the target's distribution p and the drafter's q, one value for each token."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from draftsmith.config import TrainSettings

# (log p, log q, the text's next token) to a loss. Shapes: [tokens, vocab] twice, [tokens] twice.
Objective = Callable[[Tensor, Tensor, Tensor], Tensor]


def forward_kl(log_p: Tensor, log_q: Tensor, labels: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def reverse_kl(log_p: Tensor, log_q: Tensor, labels: Tensor) -> Tensor:
    return forward_kl(log_q, log_p, labels)


def jsd(log_p: Tensor, log_q: Tensor, labels: Tensor, weight: float) -> Tensor:
    """`weight` is the target's share of the mixture: near 0 this acts as forward KL, near 1 as reverse."""
    log_m = torch.logaddexp(log_p + math.log(weight), log_q + math.log(1 - weight))
    return weight * forward_kl(log_p, log_m, labels) + (1 - weight) * forward_kl(log_q, log_m, labels)


def tvd(log_p: Tensor, log_q: Tensor, labels: Tensor) -> Tensor:
    return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2


def hard_labels(log_p: Tensor, log_q: Tensor, labels: Tensor) -> Tensor:
    return -log_q.gather(-1, labels[:, None])[:, 0]


def choose_objective(settings: TrainSettings) -> Objective:
    objectives: dict[str, Objective] = {
        "forward_kl": forward_kl,
        "reverse_kl": reverse_kl,
        "jsd": partial(jsd, weight=settings.jsd_weight),
        "tvd": tvd,
        "hard_labels": hard_labels,
    }
    return objectives[settings.objective]
