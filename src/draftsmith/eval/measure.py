"""Measures drafters side by side on one set of prompts, and assembles the report's content."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from draftsmith.config import Decoding, EvalSettings, Sampling
from draftsmith.decode.engine import Engine, Reply
from draftsmith.decode.sampling import derive_seed
from draftsmith.decode.strategy import PolicySpec, Strategy, choose_strategy, plain_strategy
from draftsmith.decode.turns import answer
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.lookup import Lookup
from draftsmith.eval.lossless import check_lossless
from draftsmith.eval.statistics import DEFINITIONS, PromptCounts, Timing, by_position, length_gain, summarise
from draftsmith.eval.timing import time_engines, timed_batches
from draftsmith.eval.tree_search import search_tree
from draftsmith.progress import progress
from draftsmith.prompts import Conversation, select_prompts
from draftsmith.target.chat import Chat
from draftsmith.target.model import LanguageModel

_BUILT_IN_PROMPTS = Path(__file__).with_name("evaluation_prompts.jsonl")


def evaluation_prompts(settings: EvalSettings, seed: int) -> tuple[list[Conversation], set[int]]:
    """A seeded sample of `rows` prompts, and the keys of all that it was drawn from."""
    every: Sequence[Conversation]
    if settings.prompts:
        every = select_prompts(settings.prompts, None, seed)
    else:
        rows = map(json.loads, _BUILT_IN_PROMPTS.read_text(encoding="utf-8").splitlines())
        every = [
            Conversation(
                [{"role": "user", "content": turn} for turn in row["turns"]],
                row["category"],
                origin="a built-in evaluation prompt",
            )
            for row in rows
        ]
        random.Random(seed).shuffle(every)
    return list(every[: settings.rows]), {prompt.key for prompt in every}


def strategy_for(drafter: Drafter, settings: Decoding, target: LanguageModel, chat: Chat) -> Strategy:
    """The policy asked for, or else the drafter's own, or else one that suits the device."""
    spec = PolicySpec.parse(settings.policy or drafter.policy or drafter.default_policy(target.device.type == "cuda"))
    if spec.kind == "searched":
        spec = search_tree(spec, target, chat, drafter, settings)
    return choose_strategy(spec, drafter, settings)


@dataclass
class Evaluation:
    target: LanguageModel
    chat: Chat
    prompts: Sequence[Conversation]
    settings: EvalSettings
    seed: int

    def measure(self, drafter: Drafter, rivals: Mapping[str, Drafter]) -> dict[str, Any]:
        """Rivals decode with the drafter's policy. Lookup, the free baseline, joins them with its own."""
        target, settings = self.target, self.settings
        strategy = strategy_for(drafter, settings, target, self.chat)
        entrants = {"drafter": (strategy, drafter)}
        for name, rival in rivals.items():
            entrants[name] = choose_strategy(PolicySpec.parse(strategy.name), rival, settings), rival
        if not isinstance(drafter, Lookup):
            lookup = Lookup()
            entrants["lookup"] = (
                strategy_for(lookup, settings.model_copy(update={"policy": None}), target, self.chat),
                lookup,
            )

        categories = [prompt.category or "uncategorised" for prompt in self.prompts]
        engines = {
            name: Engine(target, self.chat.stop_ids, *entrant, batch_size=settings.batch_size)
            for name, entrant in {"plain": (plain_strategy(settings), None), **entrants}.items()
        }
        batches = timed_batches(categories, settings.timed_rows, settings.batch_size)
        timings, warm_up = time_engines(engines, batches, self._count_new_tokens, settings.max_new_tokens)
        del engines  # and their caches

        answers = {name: self._answer_all(f"Measuring {name}", *entrant) for name, entrant in entrants.items()}
        greedy = answers["drafter"]
        if not settings.greedy:
            spec = PolicySpec.parse(strategy.name)
            greedy = self._answer_all("Decoding greedily", choose_strategy(spec, drafter, Sampling()), drafter)
        lossless = check_lossless(target, [reply for replies in greedy for reply in replies])

        keys = [prompt.key for prompt in self.prompts]
        counts = {name: list(map(PromptCounts.of, keys, categories, answers[name])) for name in entrants}
        results = {
            name: {
                "family": entrant.family,
                "policy": used.name,
                "verifier": used.verifier_name,
                **_figures(counts[name], timings[name], timings["plain"]),
                "by_position": by_position([reply for replies in answers[name] for reply in replies]),
                "warm_up_seconds": warm_up[name],
                "by_prompt": [asdict(prompt) for prompt in counts[name]],
                "timings": [asdict(timing) for timing in timings[name]],
            }
            for name, (used, entrant) in entrants.items()
        }
        return {
            "prompts": [source.path for source in settings.prompts] or ["built-in (model-written)"],
            **results.pop("drafter"),
            "lossless": lossless,
            "rivals": {name: length_gain(counts["drafter"], counts[name]) | rival for name, rival in results.items()},
            "baseline_timings": [asdict(timing) for timing in timings["plain"]],
            "baseline_warm_up_seconds": warm_up["plain"],
            "settings": {**settings.model_dump(exclude={"prompts"}), "seed": self.seed},
            "hardware": target.hardware.describe(),
            "versions": {package: version(package) for package in ("draftsmith", "transformers")},
            "definitions": DEFINITIONS,
        }

    def _answer_all(self, title: str, strategy: Strategy, drafter: Drafter) -> list[list[Reply]]:
        drafter.forget()
        engine = Engine(self.target, self.chat.stop_ids, strategy, drafter, self.settings.untimed_batch_size)
        with progress(title, len(self.prompts)) as advance:
            return self._answer(engine, range(len(self.prompts)), self.settings.max_new_tokens, advance=advance)

    def _count_new_tokens(self, engine: Engine, rows: Sequence[int], limit: int) -> int:
        return sum(len(reply.token_ids) for replies in self._answer(engine, rows, limit) for reply in replies)

    def _answer(self, engine: Engine, rows: Sequence[int], limit: int, **callbacks: Any) -> list[list[Reply]]:
        seeds = [derive_seed(self.seed, row) for row in rows]
        return answer(engine, self.chat, [self.prompts[row] for row in rows], seeds, limit, **callbacks)


def _figures(counts: list[PromptCounts], timings: list[Timing], plain: list[Timing]) -> dict[str, Any]:
    def within(category: str, records: list[Any]) -> list[Any]:
        return [record for record in records if record.category == category]

    return {
        "overall": summarise(counts, timings, plain),
        "by_category": {
            category: summarise(within(category, counts), within(category, timings), within(category, plain))
            for category in sorted({prompt.category for prompt in counts})
        },
    }
