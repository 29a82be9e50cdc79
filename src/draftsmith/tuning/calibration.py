"""Measures policies on prompts that neither training nor any report uses."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from draftsmith.config.recipe import DecodingSettings
from draftsmith.corpus.served_model import ServedModel, engine_without_drafter
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import collect_responses, stream_responses
from draftsmith.engine.policy import PolicySpec, parse_schedule
from draftsmith.engine.replay import ReplayEngine, TargetTrace, can_replay
from draftsmith.engine.request import Request, RequestOutput, finished_outputs
from draftsmith.engine.speculative_config import (
    SpeculativeConfig,
    autoregressive_config,
    default_depth,
    speculative_config,
)
from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import calibration_prompts
from draftsmith.eval.statistics import rounds_of
from draftsmith.models.chat_tokenizer import ChatTokenizer, TokenizedPrompt
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation
from draftsmith.tuning.cost_model import NO_DRAFTS, Acceptance, CostModel, Projection
from draftsmith.tuning.tree_search import acceptance_by_rank, best_tree, paths_policy
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

_MAX_RANKS = 10
_MAX_NEW_TOKENS = 256
_TURNS_PER_PROMPT = 2


def resolve_policy(
    drafter: Drafter, settings: DecodingSettings, target: LanguageModel, chat: ChatTokenizer
) -> SpeculativeConfig:
    """Use the policy in the settings, or else the drafter's own, or else one that suits the device."""
    policy = settings.policy or drafter.policy or drafter.default_policy(target.device.type == "cuda")
    return CalibrationSet(target, chat, settings).config(drafter, policy)


def _max_new_tokens(settings: DecodingSettings) -> int:
    return min(_MAX_NEW_TOKENS, settings.max_new_tokens)


class CalibrationSet:
    """The target answers the prompts once, for all drafters and policies. Built-in prompts fill up to `num_prompts`."""

    def __init__(
        self,
        target: LanguageModel,
        chat: ChatTokenizer,
        settings: DecodingSettings,
        prompts: Sequence[TokenizedPrompt] = (),
        num_prompts: int = 12,
    ) -> None:
        self.target = target
        self.chat = chat
        self.settings = settings
        self._prompts = prompts
        self._num_prompts = num_prompts
        # These are kept for the latest drafter only, since a trace holds hidden states.
        self._drafter: Drafter | None = None
        self._trace: TargetTrace | None = None
        self._acceptances: dict[str, Acceptance] = {}

    @classmethod
    def of_conversations(
        cls, target: LanguageModel, chat: ChatTokenizer, settings: DecodingSettings, prompts: Sequence[Conversation]
    ) -> Self:
        """Answer every turn, and measure on a sample of them, as a server sees later turns as often as first ones."""
        engine = Engine(target, chat.stop_ids, autoregressive_config(settings), batch_size=len(prompts))
        updates = stream_responses(engine, chat, prompts, range(len(prompts)), _max_new_tokens(settings))
        with progress("Answering the prompts", len(prompts)) as advance:
            outputs = [output for turns in collect_responses(updates, advance=advance) for output in turns]
        if len(outputs) > _TURNS_PER_PROMPT * len(prompts):
            outputs = random.Random(0).sample(outputs, _TURNS_PER_PROMPT * len(prompts))
        calibration = cls(target, chat, settings, num_prompts=len(prompts))
        calibration.outputs = outputs
        calibration._requests = [output.request._replace(final_len=0) for output in outputs]
        return calibration

    def config(self, drafter: Drafter, policy: str) -> SpeculativeConfig:
        """Parse a policy or a schedule of them. `searched:N` is replaced by the tree that the search finds."""
        schedule = {}
        for batch_size, spec in parse_schedule(policy).items():
            if spec is None:
                schedule[batch_size] = autoregressive_config(self.settings)
            else:
                if isinstance(self.target, ServedModel) and not self.settings.greedy:  # No other can be replayed.
                    spec = replace(spec, options=spec.options | {"verifier": "match"})
                resolved = self._search_tree(drafter, spec) if spec.kind == "searched" else spec
                schedule[batch_size] = speculative_config(resolved, drafter, self.settings)
        return SpeculativeConfig.from_schedule(schedule)

    def project(self, drafter: Drafter, policy: str, batch_size: int, precise: bool = False) -> Projection:
        config = self.config(drafter, policy)
        return self.costs.project(config, drafter, batch_size, self.acceptance(drafter, config), precise)

    def upper_bound(self, drafter: Drafter, policy: str, batch_size: int) -> Projection:
        config = self.config(drafter, policy)
        if not config.proposer.depth:
            return self.costs.baseline(batch_size)
        return self.costs.with_free_drafting(drafter, batch_size, self.acceptance(drafter, config))

    def acceptance(self, drafter: Drafter, config: SpeculativeConfig) -> Acceptance:
        if not config.proposer.depth:
            return NO_DRAFTS
        self._switch_to(drafter)
        if config.policy not in self._acceptances:
            self._acceptances[config.policy] = Acceptance.of(self._decode(drafter, config))
        return self._acceptances[config.policy]

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.target, self.outputs, self.settings)

    @cached_property
    def outputs(self) -> list[RequestOutput]:
        engine = engine_without_drafter(self.target, self.chat.stop_ids, self.settings, self._num_prompts)
        return finished_outputs(engine, self._requests)

    @cached_property
    def _requests(self) -> list[Request]:
        built_in = (self.chat.encode(prompt, prompt.messages) for prompt in calibration_prompts())
        prompts = [*self._prompts, *(prompt for prompt in built_in if len(prompt.token_ids) < self.chat.max_model_len)]
        if not prompts:
            raise DraftsmithError("No built-in prompt fits the target's context. Pass --prompts, or a fixed --policy.")
        max_new_tokens = _max_new_tokens(self.settings)
        return [Request.of(prompt, max_new_tokens, seed) for seed, prompt in enumerate(prompts[: self._num_prompts])]

    def _switch_to(self, drafter: Drafter) -> None:
        if drafter is not self._drafter:
            self._drafter = drafter
            self._trace = None
            self._acceptances = {}

    def _decode(self, drafter: Drafter, config: SpeculativeConfig) -> list[RequestOutput]:
        self._switch_to(drafter)
        if not can_replay(config, drafter):
            drafter.reset()
            return Engine(self.target, self.chat.stop_ids, config, drafter, self._num_prompts).generate(self._requests)
        self._trace = self._trace or TargetTrace.for_drafters(self.target, self.outputs, [drafter])
        return ReplayEngine(self.target, self._trace, config, drafter, self._num_prompts).run()

    def _search_tree(self, drafter: Drafter, spec: PolicySpec) -> PolicySpec:
        num_nodes = int(spec.size)
        depth = min(num_nodes, spec.option("depth", default_depth(num_nodes, drafter)), drafter.max_depth or num_nodes)
        num_ranks = min(_MAX_RANKS, num_nodes)
        options = spec.without("depth").options
        # The probe has every rank at each depth, under the path of first choices. It is drafted as the result will be.
        paths = [(0,) * level + (rank,) for level in range(depth) for rank in range(num_ranks)]
        probe = paths_policy(paths, {"verifier": "match"} if "lookup" in options else options)
        rounds = rounds_of(self._decode(drafter, speculative_config(probe, drafter, self.settings)))
        path_of_node = [(), *paths]
        rates = acceptance_by_rank([path_of_node[stats.last_node] for stats in rounds], depth, num_ranks)
        tree = paths_policy(best_tree(rates, num_nodes), options)
        logger.info("The best tree over %d rounds is %s.", len(rounds), tree)
        return tree
