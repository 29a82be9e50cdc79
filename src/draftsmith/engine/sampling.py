"""Distributions, and samples from them that depend on a request's own seed and on nothing else in the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.config.recipe import SamplingParams

_NUCLEUS_GUESS = 1024  # top-p first tries this many tokens
_BLOCK = 128


def probs_from_logits(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """Apply temperature, then top-k, then top-p, as transformers does. Tokens that tie at a cut are all kept."""
    if sampling.temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-20)
    vocab_size = logits.shape[-1]
    if 0 < sampling.top_k < vocab_size:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[..., -1:], -torch.inf)
    probs = logits.softmax(-1)
    if sampling.top_p == 1:
        return probs
    # Sorting a whole vocabulary is slow on a CPU, where it costs nothing to see that a part will do.
    ranked = probs.topk(min(sampling.top_k or _NUCLEUS_GUESS, vocab_size)).values
    if not sampling.top_k and not (logits.is_cpu and ranked.sum(-1).min() >= sampling.top_p):
        ranked = probs.sort(descending=True).values
    last = (ranked.cumsum(-1)[..., :-1] < sampling.top_p).sum(-1, keepdim=True)
    return normalize(probs * (probs >= ranked.gather(-1, last)))


def normalize(weights: Tensor) -> Tensor:
    """Weights that are all zero stay so."""
    return weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)


def sample(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the cumulative `weights` [..., vocab] at `uniform` [...]. They need not sum to one.

    A running sum over a whole vocabulary is slow, so this finds a block of tokens first, then one in it.
    """
    padding = -weights.shape[-1] % _BLOCK
    if padding:
        weights = F.pad(weights, (0, padding))
    blocks = weights.unflatten(-1, (-1, _BLOCK))
    block, within = _invert(blocks.sum(-1), uniform[..., None])
    token, _ = _invert(blocks.take_along_dim(block[..., None], -2)[..., 0, :], within)
    return (block * _BLOCK + token)[..., 0]


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which `uniform` falls, and how far into it. It is an empty one only if all are."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    goal = uniform * ends[..., -1:]
    entry = ((ends > goal) & (weights > 0)).max(-1, keepdim=True).indices
    within = 1 - (ends.gather(-1, entry) - goal) / weights.gather(-1, entry)
    return entry, within.clamp(0, 1 - 2**-50)


class CounterRNG:
    """The uniform numbers of one round are hashes of each sequence's seed and position.

    There is no generator to advance, so a CUDA graph replays with fresh numbers, and a request gets the
    same ones in any batch.
    """

    def __init__(self, seeds: Tensor, positions: Tensor) -> None:
        self._seeds = seeds[:, None]
        self._positions = positions[:, None]
        self._streams = {"drafts": 1, "verifier": 1 << 23}

    def for_target(self, count: int) -> Tensor:
        """Return the numbers [batch, count] with which decoding without a drafter would sample its next tokens."""
        ahead = torch.arange(count, device=self._seeds.device)
        return _hash_to_uniform(self._seeds, (self._positions + ahead) << 24)

    def for_drafts(self, count: int) -> Tensor:
        """Return new numbers [batch, count] at each call."""
        return self._next("drafts", count)

    def for_verifier(self, count: int) -> Tensor:
        """Return new numbers [batch, count] at each call, which no draft uses."""
        return self._next("verifier", count)

    def _next(self, purpose: str, count: int) -> Tensor:
        streams = self._streams[purpose] + torch.arange(count, device=self._seeds.device)
        self._streams[purpose] += count
        return _hash_to_uniform(self._seeds, (self._positions << 24) + streams)


def _hash_to_uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """This is SplitMix64 (Steele, Lea and Flood, 2014) in signed arithmetic, whose shifts need a mask."""
    state = seeds + counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * factor
    return ((state >> 11) & (2**53 - 1)).double() * 2.0**-53
