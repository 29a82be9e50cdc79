"""Chooses a drafter's policy by measuring, on prompts that neither training nor any report uses."""

import heapq
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from draftsmith.config.recipe import DecodingSettings
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine, Request, RequestOutput
from draftsmith.engine.replay import ReplayEngine, TargetTrace, can_replay
from draftsmith.engine.speculative_config import (
    PolicySpec,
    SpeculativeConfig,
    autoregressive_config,
    default_depth,
    parse_schedule,
    speculative_config,
)
from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import calibration_prompts
from draftsmith.eval.statistics import rounds_of
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.tune.cost_model import NO_DRAFTS, Acceptance, CostModel, Projection
from draftsmith.tune.tree_search import acceptance_by_rank, as_spec, best_tree
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

_RANKS = 10
_REPLY_TOKENS = 256
_FINALISTS, _WITHIN_REACH = 4, 0.92


def strategy_for(
    drafter: Drafter, settings: DecodingSettings, target: LanguageModel, chat: ChatTokenizer
) -> SpeculativeConfig:
    """The policy asked for, or else the drafter's own, or else one that suits the device."""
    policy = settings.policy or drafter.policy or drafter.default_policy(target.device.type == "cuda")
    return CalibrationSet(target, chat, settings).strategy(drafter, policy)


def finalists(speeds: Mapping[str, float]) -> list[str]:
    fastest = heapq.nlargest(_FINALISTS, speeds, key=speeds.__getitem__)
    return [policy for policy in fastest if speeds[policy] >= _WITHIN_REACH * speeds[fastest[0]]]


def with_best_timed_again(speeds: Mapping[str, float], closely: Callable[[str], float]) -> dict[str, float]:
    """Of many quick timings the best is often just the luckiest, so none wins without a close one."""
    close = {policy: closely(policy) for policy in finalists(speeds)}
    while (best := max(merged := {**speeds, **close}, key=merged.__getitem__)) not in close:
        close[best] = closely(best)
    return merged


class CalibrationSet:
    """The target answers once, for any drafter and policy. Built-in prompts make up the number of `rows`."""

    def __init__(
        self,
        target: LanguageModel,
        chat: ChatTokenizer,
        settings: DecodingSettings,
        prompts: Sequence[list[int]] = (),
        rows: int = 12,
    ) -> None:
        self.target, self.chat, self.settings, self._prompts, self._rows = target, chat, settings, prompts, rows
        self._drafter: Drafter | None = None

    def strategy(self, drafter: Drafter, policy: str) -> SpeculativeConfig:
        def resolved(spec: PolicySpec | None) -> SpeculativeConfig:
            if spec is None:
                return autoregressive_config(self.settings)
            return speculative_config(
                self._search(drafter, spec) if spec.kind == "searched" else spec, drafter, self.settings
            )

        return SpeculativeConfig.following({rows: resolved(spec) for rows, spec in parse_schedule(policy).items()})

    def speeds(self, drafter: Drafter, policies: Sequence[str]) -> dict[str, float]:
        """Projected tokens a second, at the settings' batch size."""
        speeds, rows = {}, self.settings.batch_size
        with progress("Choosing the policy", len(policies)) as advance:
            for policy in policies:
                speeds[policy] = self.project(drafter, policy, rows).tokens_per_second
                advance(1)
        return with_best_timed_again(speeds, lambda policy: self.project(drafter, policy, rows, True).tokens_per_second)

    def project(self, drafter: Drafter, policy: str, rows: int, closely: bool = False) -> Projection:
        strategy = self.strategy(drafter, policy)
        return self.costs.project(strategy, drafter, rows, self.acceptance(drafter, strategy), closely)

    def acceptance(self, drafter: Drafter, strategy: SpeculativeConfig) -> Acceptance:
        self._turn_to(drafter)
        if strategy.policy.depth and strategy.name not in self._acceptances:
            self._acceptances[strategy.name] = Acceptance.of(self._decode(drafter, strategy))
        return self._acceptances.get(strategy.name, NO_DRAFTS)

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.target, self.replies, self.settings)

    @cached_property
    def replies(self) -> list[RequestOutput]:
        engine = Engine(self.target, self.chat.stop_ids, autoregressive_config(self.settings), batch_size=self._rows)
        return engine.generate(self._requests)

    @cached_property
    def _requests(self) -> list[Request]:
        built_in = (self.chat.encode(prompt, prompt.messages) for prompt in calibration_prompts())
        prompts = [*self._prompts, *(prompt for prompt in built_in if len(prompt) < self.chat.context)]
        if not prompts:
            raise DraftsmithError("No built-in prompt fits the target's context. Pass --prompts, or a fixed --policy.")
        limit = min(_REPLY_TOKENS, self.settings.max_new_tokens)
        return [Request(prompt, limit, seed) for seed, prompt in enumerate(prompts[: self._rows])]

    def _turn_to(self, drafter: Drafter) -> None:
        if drafter is not self._drafter:
            self._drafter, self._acceptances = drafter, dict[str, Acceptance]()
            self._transcript: TargetTrace | None = None

    def _decode(self, drafter: Drafter, strategy: SpeculativeConfig) -> list[RequestOutput]:
        self._turn_to(drafter)
        if not can_replay(strategy, drafter):
            drafter.forget()
            return Engine(self.target, self.chat.stop_ids, strategy, drafter, self._rows).generate(self._requests)
        self._transcript = self._transcript or TargetTrace.for_drafters(self.target, self.replies, [drafter])
        return ReplayEngine(self.target, self._transcript, strategy, drafter, self._rows).run()

    def _search(self, drafter: Drafter, spec: PolicySpec) -> PolicySpec:
        """Turns `searched:N` into `paths:...`."""
        nodes = int(spec.size)
        depth = min(nodes, spec.option("depth", default_depth(nodes, drafter)), drafter.max_depth or nodes)
        options, ranks = spec.without("depth").options, min(_RANKS, nodes)
        # A comb: at each depth every rank, under the path of first choices. It is drafted as the result will be.
        comb = [(*[0] * level, rank) for level in range(depth) for rank in range(ranks)]
        probe = as_spec(comb, {"verifier": "match"} if "lookup" in options else options)
        rounds = rounds_of(self._decode(drafter, speculative_config(probe, drafter, self.settings)))
        ends = [[(), *comb][counts.node] for counts in rounds]
        found = as_spec(best_tree(acceptance_by_rank(ends, depth, ranks), nodes), options)
        logger.info("Searched %d rounds, and found the tree %s", len(ends), found)
        return found
