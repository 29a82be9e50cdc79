"""Chooses a drafter's policy by measuring, on prompts that neither training nor any report uses."""

import logging
import statistics
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from draftsmith.config import Decoding
from draftsmith.decode.engine import Engine, Reply, Request
from draftsmith.decode.replay import Replay, Transcript, can_replay
from draftsmith.decode.strategy import PolicySpec, Strategy, choose_strategy, default_depth, plain_strategy
from draftsmith.drafters.base import Drafter
from draftsmith.eval.timing import seconds
from draftsmith.eval.tree_search import acceptance_by_rank, as_spec, best_tree
from draftsmith.progress import progress
from draftsmith.prompts import Conversation
from draftsmith.target.cache import Cache
from draftsmith.target.chat import Chat
from draftsmith.target.graphs import Graphs, span_bucket
from draftsmith.target.model import LanguageModel, causal

logger = logging.getLogger(__name__)

_RANKS = 10
_REPLY_TOKENS = 96
_REPEATS = 5
_MOST_WIDTHS = 24


def strategy_for(drafter: Drafter, settings: Decoding, target: LanguageModel, chat: Chat) -> Strategy:
    """The policy asked for, or else the drafter's own, or else one that suits the device."""
    policy = settings.policy or drafter.policy or drafter.default_policy(target.device.type == "cuda")
    return Trial(target, chat, drafter, settings).strategy(policy)


class Trial:
    """Built-in prompts make up the number if fewer than `rows` are given."""

    def __init__(
        self,
        target: LanguageModel,
        chat: Chat,
        drafter: Drafter,
        settings: Decoding,
        prompts: Sequence[list[int]] = (),
        rows: int = 12,
    ) -> None:
        self.target, self.chat, self.drafter, self.settings = target, chat, drafter, settings
        self._prompts, self._rows = prompts, rows

    def strategy(self, policy: str) -> Strategy:
        spec = PolicySpec.parse(policy)
        return choose_strategy(self._search(spec) if spec.kind == "searched" else spec, self.drafter, self.settings)

    def speeds(self, policies: Sequence[str]) -> dict[str, float]:
        """Tokens a second. Where rounds can be replayed, the target's passes are timed apart and added."""
        measured, strategies = {}, list(map(self.strategy, policies))
        # All are timed in one way. A drafter's share of the target's layers would count twice in a replay.
        replays = not self.drafter.shared_layers and all(can_replay(one, self.drafter) for one in strategies)
        with progress("Choosing the policy", len(policies)) as advance:
            for strategy in strategies:
                engine, requests = self._engine(strategy, self.settings.batch_size, replays)
                for _ in range(2 * self.target.hardware.static):  # until every shape is a graph
                    engine.generate(requests)
                replies, elapsed = seconds(partial(engine.generate, requests), self.target.device)
                widths = [1 + counts.drafted for reply in replies for counts in reply.rounds]
                if self.target.hardware.static or self.settings.batch_size > 1:  # rows are padded to the widest
                    widths = [max(widths, default=1)] * len(widths)
                tokens = sum(len(reply.token_ids) for reply in replies)
                measured[strategy.name] = tokens, elapsed, widths if replays else []
                advance(1)
        cost = self._pass_seconds({width for _, _, widths in measured.values() for width in widths})
        return {
            name: tokens / (elapsed + sum(cost[width] for width in widths))
            for name, (tokens, elapsed, widths) in measured.items()
        }

    @cached_property
    def _requests(self) -> list[Request]:
        lines = Path(__file__).with_name("calibration_prompts.txt").read_text(encoding="utf-8").splitlines()
        built_in = [Conversation([{"role": "user", "content": line}]) for line in lines if not line.startswith("#")]
        prompts = [*self._prompts, *(self.chat.encode(prompt, prompt.messages) for prompt in built_in)]
        limit = min(_REPLY_TOKENS, self.settings.max_new_tokens)
        return [Request(prompt, limit, seed) for seed, prompt in enumerate(prompts[: self._rows])]

    @cached_property
    def _transcript(self) -> Transcript:
        engine = Engine(self.target, self.chat.stop_ids, plain_strategy(self.settings), batch_size=self._rows)
        return Transcript(self.target, engine.generate(self._requests), self.drafter.feature_layers)

    def _engine(self, strategy: Strategy, batch_size: int, replays: bool) -> tuple[Engine, list[Request]]:
        if replays:
            return Replay(self.target, self._transcript, strategy, self.drafter, batch_size), self._transcript.requests
        return Engine(self.target, self.chat.stop_ids, strategy, self.drafter, batch_size), self._requests

    def _search(self, spec: PolicySpec) -> PolicySpec:
        """Turns `searched:N` into `paths:...`."""
        nodes, drafter = int(spec.size), self.drafter
        depth = min(nodes, spec.option("depth", default_depth(nodes, drafter)), drafter.max_depth or nodes)
        options, ranks = spec.without("depth").options, min(_RANKS, nodes)
        # A comb: at each depth every rank, under the path of first choices. It is drafted as the result will be.
        comb = [(*[0] * level, rank) for level in range(depth) for rank in range(ranks)]
        probe = as_spec(comb, {"verifier": "match"} if "lookup" in options else options)
        strategy = choose_strategy(probe, drafter, self.settings)
        engine, requests = self._engine(strategy, self._rows, can_replay(strategy, drafter))
        replies: list[Reply] = engine.generate(requests)
        ends = [[(), *comb][counts.node] for reply in replies for counts in reply.rounds]
        found = as_spec(best_tree(acceptance_by_rank(ends, depth, ranks), nodes), options)
        logger.info("Searched %d rounds, and found the tree %s", len(ends), found)
        return found

    @torch.inference_mode()
    def _pass_seconds(self, widths: set[int]) -> dict[int, float]:
        """A row's share of one verification pass of each width."""
        if not widths:
            return {}
        target, rows, every = self.target, min(self.settings.batch_size, len(self._requests)), sorted(widths)
        timed = sorted({*every[:: -(-len(every) // _MOST_WIDTHS)], every[-1]})
        length = int(statistics.mean(len(r.prompt) + r.max_new_tokens / 2 for r in self._transcript.requests))
        span = span_bucket(length + every[-1]) if target.hardware.static else length + every[-1]
        cache, graphs = Cache(target.shapes, rows, span), Graphs(target.hardware.graphs)
        start = torch.full((rows,), length, device=target.device)

        def verify(tokens: torch.Tensor) -> tuple[torch.Tensor]:
            ancestors = causal(rows, tokens.shape[1], target.device)
            hidden, _ = target.step(cache, slice(0, rows), span, tokens, start, ancestors, compiled=True)
            return (target.logits(hidden).max(-1).indices,)

        works = [partial(graphs.run, "verify", verify, start.new_zeros(rows, width)) for width in timed]
        # In turn, so that drift hits all widths alike. The first two rounds warm up.
        times = [[seconds(work, target.device)[1] for work in works] for _ in range(2 + _REPEATS)]
        return dict(zip(every, np.interp(every, timed, np.median(times[2:], 0) / rows).tolist(), strict=True))
