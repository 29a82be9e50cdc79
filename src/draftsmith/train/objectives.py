"""Each objective compares the target's distribution p with the drafter's q, and gives a loss for each token."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.config.recipe import TrainSettings


class LogProbs(NamedTuple):
    """Both distributions are over the draft vocabulary."""

    log_p: Tensor  # [tokens, vocab], renormalized
    log_q: Tensor  # [tokens, vocab]
    labels: Tensor  # [tokens]: the text's next token
    log_mass: Tensor | float = 0.0  # [tokens, 1]: the target's probability of the whole draft vocabulary

    def log_acceptance(self) -> Tensor:
        """A sampled draft is accepted with probability sum(min(p, q))."""
        return torch.minimum(self.log_p + self.log_mass, self.log_q).logsumexp(-1)


Objective = Callable[[LogProbs], Tensor]


def forward_kl(log_probs: LogProbs) -> Tensor:
    return _kl(log_probs.log_p, log_probs.log_q)


def reverse_kl(log_probs: LogProbs) -> Tensor:
    return _kl(log_probs.log_q, log_probs.log_p)


def jsd(log_probs: LogProbs, weight: float) -> Tensor:
    """`weight` is the target's share of the mixture. Near 0 this acts as forward KL, and near 1 as reverse KL."""
    log_m = torch.logaddexp(log_probs.log_p + math.log(weight), log_probs.log_q + math.log(1 - weight))
    return weight * _kl(log_probs.log_p, log_m) + (1 - weight) * _kl(log_probs.log_q, log_m)


def tvd(log_probs: LogProbs) -> Tensor:
    return (log_probs.log_p.exp() - log_probs.log_q.exp()).abs().sum(-1) / 2


def hard_labels(log_probs: LogProbs) -> Tensor:
    return -log_probs.log_q.gather(-1, log_probs.labels[:, None])[:, 0]


def lk_likelihood(log_probs: LogProbs) -> Tensor:
    """The gradient is that of TVD, scaled up where little is accepted (arXiv 2602.23881)."""
    return -log_probs.log_acceptance()


def lk_hybrid(log_probs: LogProbs, decay: float) -> Tensor:
    """The loss moves from KL to TVD as acceptance rises. Each token has its own blend, whatever the batch holds."""
    acceptance = log_probs.log_acceptance().exp()
    blend = (-decay * acceptance.detach()).exp()
    return blend * forward_kl(log_probs) + (1 - blend) * (1 - acceptance)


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
    return lambda log_probs: torch.stack([weight * term(log_probs) for term, weight in terms]).sum(0)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)
