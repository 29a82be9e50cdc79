"""The cost model: what a round costs on this hardware, and so what speed an accepted length buys.

    time = prefill + rounds * (the target's pass at the round's width + drafting)

A round's terms are timed in alternation with a pass of width 1, as multiples of it, so that drift cancels. Drafting
is whatever a real round takes beyond the target's pass, which holds for every family and for CUDA graphs alike.
"""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.stats import trim_mean

from draftsmith.config.recipe import SamplingParams
from draftsmith.drafters.base import Drafter
from draftsmith.engine.cuda_graphs import CUDAGraphRunner
from draftsmith.engine.engine import Engine, Request, RequestOutput
from draftsmith.engine.speculative_config import SpeculativeConfig, autoregressive_config
from draftsmith.eval.statistics import PromptCounts, acceptance_figures, rounds_of
from draftsmith.eval.timing import BatchTooLargeError, seconds
from draftsmith.models.buckets import kv_len_bucket
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import LanguageModel, causal_mask

# How often each thing is timed, and the seconds after which the fewest timings will do.
_PASSES, _PASSES_SECONDS = 11, 1.0
_ROUNDS, _ROUNDS_SECONDS = 16, 1.5
_BATCHES, _BATCHES_SECONDS = 5, 5.0
_FEWEST_TIMINGS = 3
_EXACT_WIDTHS = 12  # CPU kernels make steps in the cost of narrow passes. Wider ones are interpolated


@contextmanager
def _in_room() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise BatchTooLargeError(
            "Timing a batch takes two caches, and they do not fit in memory. Lower its size."
        ) from None


class Acceptance(NamedTuple):
    length: float
    widths: Counter[int]  # how many rounds verified each number of nodes, the root included

    @classmethod
    def of(cls, replies: Sequence[RequestOutput]) -> "Acceptance":
        length = acceptance_figures([PromptCounts.of(0, "", replies)])["accepted_length"]
        return cls(length, Counter(1 + counts.drafted for counts in rounds_of(replies))) if length else NO_DRAFTS


NO_DRAFTS = Acceptance(1.0, Counter([1]))


@dataclass(frozen=True)
class Projection:
    """Seconds, for a whole batch."""

    rows: int
    reply_tokens: float
    length: float
    prefill: float
    verification: float  # in a round
    drafting: float  # in a round, with the engine's own bookkeeping

    @property
    def tokens_per_second(self) -> float:
        rounds = (self.reply_tokens - 1) / self.length
        return self.rows * self.reply_tokens / (self.prefill + rounds * (self.verification + self.drafting))

    def length_for(self, tokens_per_second: float) -> float:
        """The accepted length at which it would be that fast; infinite if its prefill alone is too slow."""
        left = self.rows * self.reply_tokens / tokens_per_second - self.prefill
        return (self.reply_tokens - 1) * (self.verification + self.drafting) / left if left > 0 else float("inf")


class CostModel:
    """For traffic like these finished replies. Rounds are timed halfway through those of typical length."""

    def __init__(self, target: LanguageModel, replies: Sequence[RequestOutput], sampling: SamplingParams) -> None:
        self.target, self.sampling = target, sampling
        self.prompt_tokens = statistics.mean(len(reply.request.prompt) for reply in replies)
        self.reply_tokens = statistics.mean(len(reply.token_ids) for reply in replies)
        halfway = [reply.request.prompt + reply.token_ids[: len(reply.token_ids) // 2] for reply in replies]
        self._texts = sorted(halfway, key=lambda text: abs(len(text) - self.prompt_tokens - self.reply_tokens / 2))
        self._steps: dict[int, float] = {}
        self._passes: dict[tuple[int, int], float] = {}
        self._prefills: WeakKeyDictionary[object, dict[int, float]] = WeakKeyDictionary()
        self._plain: dict[int, Projection] = {}

    def plain(self, rows: int) -> Projection:
        if rows not in self._plain:
            self._plain[rows] = self.project(autoregressive_config(self.sampling), None, rows, NO_DRAFTS, closely=True)
        return self._plain[rows]

    def speedup(self, projection: Projection) -> float:
        return projection.tokens_per_second / self.plain(projection.rows).tokens_per_second

    def project(
        self,
        strategy: SpeculativeConfig,
        drafter: Drafter | None,
        rows: int,
        acceptance: Acceptance,
        closely: bool = False,
    ) -> Projection:
        """`closely` times rounds on several batches of texts, which takes seconds longer."""
        batches = _patiently(_BATCHES if closely else 1, _BATCHES_SECONDS, fewest=1)
        timed = [one for number in batches for one in self._time_rounds(strategy, drafter, self._batch(rows, number))]
        if self.target.hardware.static and not strategy.policy.stops_early:  # padding is verified too
            timed = [(elapsed, step, max(width for *_, width in timed)) for elapsed, step, _ in timed]
        beyond = [elapsed / step - self.pass_cost(rows, width) for elapsed, step, width in timed]
        drafting = float(trim_mean(beyond or [0], 0.15))
        step, verification = self.step_seconds(rows), self.verification(rows, acceptance)
        return Projection(
            rows,
            self.reply_tokens,
            acceptance.length,
            step * self._prefill(drafter, rows),
            step * verification,
            step * drafting,
        )

    def verification(self, rows: int, acceptance: Acceptance) -> float:
        """The mean cost of the target's pass, in passes of width 1. A batch is padded to its widest row."""
        widths, rounds = np.array(sorted(acceptance.widths.items())).T
        if self.target.hardware.static:
            return self.pass_cost(rows, int(widths[-1]))
        chances = np.diff((rounds.cumsum() / rounds.sum()) ** rows, prepend=0)
        likely = chances > 0.002
        return float(np.average([self.pass_cost(rows, int(w)) for w in widths[likely]], weights=chances[likely]))

    @_in_room()
    def pass_cost(self, rows: int, width: int) -> float:
        """In passes of width 1."""
        spacing = 1 if width <= _EXACT_WIDTHS else 2 ** width.bit_length() // 4
        if beyond := width % spacing:
            low, high = (self.pass_cost(rows, width - beyond + more) for more in (0, spacing))
            return low + (high - low) * beyond / spacing
        if width > 1 and (rows, width) not in self._passes:
            wide, narrow = (self._timer(self._batch(rows), nodes) for nodes in (width, 1))
            self._passes[rows, width] = _median(lambda: wide() / narrow())
        return self._passes.get((rows, width), 1.0)

    @_in_room()
    def step_seconds(self, rows: int) -> float:
        """Of the target's pass of width 1."""
        if rows not in self._steps:
            self._steps[rows] = _median(self._timer(self._batch(rows), 1))
        return self._steps[rows]

    @_in_room()
    def _prefill(self, drafter: Drafter | None, rows: int) -> float:
        """In passes of width 1, for prompts of the mean length. No policy changes it, so it is timed once."""
        known, texts = self._prefills.setdefault(drafter or self, {}), self._batch(rows)
        if rows not in known:
            engine = Engine(self.target, (), autoregressive_config(self.sampling), drafter, rows)
            read = partial(engine.generate, [Request(text, 1) for text in texts])
            narrow = self._timer(texts, 1)
            passes = _median(lambda: seconds(read, self.target.device)[1] / narrow(), fewest=2)
            known[rows] = passes * rows * self.prompt_tokens / sum(map(len, texts))
        return known[rows]

    @_in_room()
    def _time_rounds(
        self, strategy: SpeculativeConfig, drafter: Drafter | None, texts: list[list[int]]
    ) -> list[tuple[float, float, int]]:
        """For each of a few real rounds: its seconds, those of a pass of width 1 right after it, and its width."""
        target, policy, rows = self.target, strategy.policy, len(texts)
        warm_ups = 3 if target.hardware.static else 1
        # A policy that stops early drafts more in some rounds than in others.
        count = _ROUNDS * (3 if policy.stops_early else 1)
        limit = 2 + (warm_ups + count) * (policy.depth + 1)
        engine = Engine(target, (), strategy, drafter, rows)
        for seed, text in enumerate(texts):
            engine.add_request(Request(text, limit, seed))
        engine.step()  # the prefill
        if engine.was_short_of_memory:
            raise torch.OutOfMemoryError
        narrow, timed = self._timer(texts, 1), []
        turns = _patiently(warm_ups + count, _ROUNDS_SECONDS * count / _ROUNDS, warm_ups + _FEWEST_TIMINGS)
        for _ in turns:
            replies, elapsed = seconds(engine.step, target.device)
            if len(replies) == rows:
                timed.append((elapsed, narrow(), 1 + max(reply.rounds[-1].drafted for reply in replies)))
            if len(replies) < rows or any(reply.finish for reply in replies):  # at the end of the context
                break
        return timed[warm_ups:] or timed

    def _batch(self, rows: int, number: int = 0) -> list[list[int]]:
        return list(itertools.islice(itertools.cycle(self._texts), number * rows, (number + 1) * rows))

    def _timer(self, texts: list[list[int]], width: int) -> Callable[[], float]:
        """Gives the seconds of one pass of the target, warmed up."""
        target, rows, lengths = self.target, len(texts), list(map(len, texts))
        span = kv_len_bucket(max(lengths) + width) if target.hardware.static else max(lengths) + width
        cache, graphs = KVCache(target.shapes, rows, span), CUDAGraphRunner(target.hardware.graphs)
        start = torch.tensor(lengths, device=target.device)

        def verify(tokens: torch.Tensor) -> tuple[torch.Tensor]:
            ancestors = causal_mask(rows, width, target.device)
            hidden, _ = target.step(cache, slice(0, rows), span, tokens, start, ancestors, compiled=True)
            return (target.logits(hidden).max(-1).indices,)

        work = torch.inference_mode()(partial(graphs.run, "verify", verify, start.new_zeros(rows, width)))
        for _ in range(2 * target.hardware.static):  # compiled, and then captured
            work()
        return lambda: seconds(work, target.device)[1]


def _median(timing: Callable[[], float], fewest: int = _FEWEST_TIMINGS) -> float:
    """Of an even number the lower, since a first call may be slow."""
    return statistics.median_low(timing() for _ in _patiently(_PASSES, _PASSES_SECONDS, fewest))


def _patiently(most: int, patience: float, fewest: int) -> Iterator[int]:
    began = time.monotonic()
    for count in range(most):
        if count >= fewest and time.monotonic() - began > patience:
            return
        yield count
