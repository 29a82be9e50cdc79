"""Chooses the policy with the most tokens a second, which SmartSpec (arXiv 2406.14066) calls goodput."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace

from draftsmith.drafters.base import Drafter
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.suffix import Suffix
from draftsmith.engine.policy import NO_POLICY, chain_policy, parse_schedule
from draftsmith.tuning.calibration import CalibrationSet
from draftsmith.utils.progress import progress

_NOISE = 0.03  # a smaller fall in speed does not end a series
_NUM_FINALISTS = 4
_FINALIST_SPEED_RATIO = 0.92

_CHAIN_DEPTHS = (1, 2, 3, 4, 5, 7, 11, 15)
_TREE_NODES_BY_DEPTH = {1: (2, 3, 5), 2: (3, 5, 7, 11), 3: (5, 7, 11, 15, 31), 5: (11, 15, 31, 63), 7: (31, 63)}
_LOOKUP_TREE_NODES_BY_DEPTH = {1: 2, 2: 3, 3: 5, 4: 11, 6: 31}
_LONGER_LOOKUPS = (7, 11)
_TREE_CONFIDENCES = (0.4, 0.25, 0.15, 0.08)
_CONTEXT_TOKENS = 128


class PolicyChooser:
    """A chooser serves one drafter and batch size. A run calls `choose`, and `tune` and `plan` call a search."""

    def __init__(self, calibration: CalibrationSet, drafter: Drafter, batch_size: int) -> None:
        self.speeds: dict[str, float] = {}  # the projected tokens a second of each policy that was timed
        self._calibration = calibration
        self._drafter = drafter
        self._batch_size = batch_size
        self._timed_precisely: set[str] = set()

    def choose(self, policies: Sequence[str]) -> str:
        """Return the fastest. Of many quick timings the best is often just lucky, so the winner gets a precise one."""
        with progress("Choosing the policy", len(policies) + 1) as advance:
            for policy in policies:
                self._speed(policy)
                advance(1)
            for policy in self._finalists(policies):
                self._speed(policy, precise=True)
            while (best := max(policies, key=self.speeds.__getitem__)) not in self._timed_precisely:
                self._speed(best, precise=True)
            advance(1)
        return best

    def search(self) -> str:
        """Return the fastest of chains, early stops, trees, trees with lookup or suffix, and no speculation."""
        every_series = [[NO_POLICY], *_candidate_series(self._drafter)]
        with progress(f"Trying policies at batch size {self._batch_size}", len(every_series) + 1) as advance:
            for series in every_series:
                self._climb(series)
                advance(1)
            self._lengthen_lookup()
            advance(1)
        return self.choose(list(self.speeds))

    def search_chains(self, fixed_length: int | None) -> str:
        """Return the fastest of no speculation and the chains that a serving engine can draft."""
        max_depth = self._drafter.max_depth or max(_CHAIN_DEPTHS)
        lengths = [fixed_length] if fixed_length else [depth for depth in _CHAIN_DEPTHS if depth <= max_depth]
        self._speed(NO_POLICY)
        self._climb(chain_policy(length, self._calibration.settings.greedy) for length in lengths)
        return self.choose(list(self.speeds))

    def speedups(self) -> dict[str, float]:
        baseline = self._calibration.costs.baseline(self._batch_size).tokens_per_second
        return {policy: speed / baseline for policy, speed in self.speeds.items()}

    def _climb(self, series: Iterable[str], peak: float = 0.0) -> None:
        """Time the policies in order, until the speed has passed its peak."""
        for policy in series:
            speed = self._upper_bound(policy)
            if speed > max(self.speeds.values(), default=0):  # otherwise it cannot win, and is not worth timing
                speed = self._speed(policy)
            peak = max(peak, speed)
            if speed < (1 - _NOISE) * peak:
                return

    def _lengthen_lookup(self) -> None:
        for policy in self._finalists(self.speeds):
            spec = parse_schedule(policy)[1]
            if spec and spec.option("lookup", 0):
                longer = (replace(spec, options=spec.options | {"lookup": str(n)}) for n in _LONGER_LOOKUPS)
                self._climb(map(str, longer), peak=self.speeds[policy])
                return

    def _finalists(self, policies: Iterable[str]) -> list[str]:
        fastest = heapq.nlargest(_NUM_FINALISTS, policies, key=self.speeds.__getitem__)
        return [policy for policy in fastest if self.speeds[policy] >= _FINALIST_SPEED_RATIO * self.speeds[fastest[0]]]

    def _speed(self, policy: str, precise: bool = False) -> float:
        if policy not in (self._timed_precisely if precise else self.speeds):
            projection = self._calibration.project(self._drafter, policy, self._batch_size, precise)
            # Noise can make drafting seem to take less than no time.
            self.speeds[policy] = min(projection.tokens_per_second, self._upper_bound(policy))
            if precise:
                self._timed_precisely.add(policy)
        return self.speeds[policy]

    def _upper_bound(self, policy: str) -> float:
        return self._calibration.upper_bound(self._drafter, policy, self._batch_size).tokens_per_second


def _candidate_series(drafter: Drafter) -> list[list[str]]:
    """Return series of policies of rising cost. Along each, the speed rises and then falls."""
    max_depth = drafter.max_depth or 16
    long_chain = f"chain:{min(max_depth, 11)}"
    series = [
        [f"chain:{depth}" for depth in _CHAIN_DEPTHS if depth <= max_depth],
        [f"{long_chain},confidence={threshold}" for threshold in (0.7, 0.5, 0.3, 0.15)],
    ]
    if drafter.acceptance_head:
        series.append([f"{long_chain},risk={threshold}" for threshold in (0.3, 0.5, 0.7)])
    for depth, sizes in _TREE_NODES_BY_DEPTH.items():
        if depth <= max_depth:
            series.append([f"tree:{nodes},depth={depth}" for nodes in sizes])
    if not isinstance(drafter, Lookup):
        trees = [f"tree:{nodes},depth={min(depth, max_depth)}" for depth, nodes in _LOOKUP_TREE_NODES_BY_DEPTH.items()]
        series.append([f"{policy},lookup=4" for policy in ("chain:1", *trees)])
    context = f",context={_CONTEXT_TOKENS}" if drafter.whole_lm_head else ""
    if context:
        series.append([f"chain:{depth}{context}" for depth in _CHAIN_DEPTHS if depth <= max_depth])
    if isinstance(drafter, Suffix):
        series.append([f"tree:8,depth=8,confidence={threshold}" for threshold in _TREE_CONFIDENCES])
    elif drafter.datastore:
        for depth in range(1, min(2, max_depth) + 1):
            series.append([f"tree:{nodes},depth={depth},suffix=3" for nodes in (3, 5, 7, 11)])
        series.append([f"tree:8,depth=1,suffix=8{context},confidence={threshold}" for threshold in _TREE_CONFIDENCES])
        series.append([f"tree:{nodes},depth={min(5, max_depth)},suffix=8{context}" for nodes in (15, 31, 63)])
    return series
