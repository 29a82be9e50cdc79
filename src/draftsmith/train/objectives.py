"""Losses between the target's distribution p and the drafter's q, one value for each token."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.config.recipe import TrainSettings


class LogProbs(NamedTuple):
    """Over the draft vocabulary."""

    log_p: Tensor  # [tokens, vocab], normalised over it
    log_q: Tensor  # [tokens, vocab]
    labels: Tensor  # [tokens]: the text's next token
    log_mass: Tensor | float = 0.0  # [tokens, 1]: how much of the target's probability lies in it

    def log_acceptance(self) -> Tensor:
        """Of the sum of min(p, q): the chance that a sampled draft is accepted."""
        return torch.minimum(self.log_p + self.log_mass, self.log_q).logsumexp(-1)


Objective = Callable[[LogProbs], Tensor]


def forward_kl(tokens: LogProbs) -> Tensor:
    return _kl(tokens.log_p, tokens.log_q)


def reverse_kl(tokens: LogProbs) -> Tensor:
    return _kl(tokens.log_q, tokens.log_p)


def jsd(tokens: LogProbs, weight: float) -> Tensor:
    """`weight` is the target's share of the mixture: near 0 this acts as forward KL, near 1 as reverse."""
    log_m = torch.logaddexp(tokens.log_p + math.log(weight), tokens.log_q + math.log(1 - weight))
    return weight * _kl(tokens.log_p, log_m) + (1 - weight) * _kl(tokens.log_q, log_m)


def tvd(tokens: LogProbs) -> Tensor:
    return (tokens.log_p.exp() - tokens.log_q.exp()).abs().sum(-1) / 2


def hard_labels(tokens: LogProbs) -> Tensor:
    return -tokens.log_q.gather(-1, tokens.labels[:, None])[:, 0]


def lk_likelihood(tokens: LogProbs) -> Tensor:
    """TVD's gradient, scaled up where little is accepted (arXiv 2602.23881)."""
    return -tokens.log_acceptance()


def lk_hybrid(tokens: LogProbs, decay: float) -> Tensor:
    """KL while little is accepted, and then TVD. Each token has its own blend, so no batch affects another's."""
    acceptance = tokens.log_acceptance().exp()
    blend = (-decay * acceptance.detach()).exp()
    return blend * forward_kl(tokens) + (1 - blend) * (1 - acceptance)


def choose_objective(settings: TrainSettings) -> Objective:
    objectives: dict[str, Objective] = {
        "forward_kl": forward_kl,
        "reverse_kl": reverse_kl,
        "jsd": partial(jsd, weight=settings.jsd_weight),
        "tvd": tvd,
        "hard_labels": hard_labels,
        "lk_likelihood": lk_likelihood,
        "lk_hybrid": partial(lk_hybrid, decay=settings.lk_decay),
    }
    if isinstance(settings.objective, str):
        return objectives[settings.objective]
    terms = [(objectives[name], weight) for name, weight in settings.objective.items()]
    return lambda tokens: torch.stack([weight * term(tokens) for term, weight in terms]).sum(0)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)
