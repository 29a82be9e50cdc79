"""Measures drafters side by side on one set of prompts, and assembles the report's content."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from draftsmith.config import EvalSettings, Sampling
from draftsmith.decode.engine import Engine, Reply
from draftsmith.decode.replay import Replay, Transcript, can_replay
from draftsmith.decode.sampling import derive_seed
from draftsmith.decode.strategy import PolicySpec, Strategy, choose_strategy, plain_strategy
from draftsmith.decode.turns import answer
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.lookup import Lookup
from draftsmith.eval.forecasts import judge_forecasts
from draftsmith.eval.lossless import check_lossless
from draftsmith.eval.statistics import DEFINITIONS, PromptCounts, Timing, by_position, length_gain, summarise
from draftsmith.eval.timing import time_engines, timed_batches
from draftsmith.eval.tuning import strategy_for
from draftsmith.progress import progress
from draftsmith.prompts import Conversation, select_prompts
from draftsmith.ranks import ALONE, Team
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


class Rival(NamedTuple):
    drafter: Drafter
    policy: str | None = None  # by default, the measured drafter's
    is_timed: bool = True


@dataclass
class Evaluation:
    target: LanguageModel
    chat: Chat
    prompts: Sequence[Conversation]
    settings: EvalSettings
    seed: int
    team: Team = ALONE  # each member decodes a share of the prompts

    def measure(self, drafter: Drafter, rivals: Mapping[str, Rival]) -> dict[str, Any]:
        """Lookup, the free baseline, joins the rivals."""
        target, settings = self.target, self.settings
        strategy = strategy_for(drafter, settings, target, self.chat)
        if not isinstance(drafter, Lookup):
            rivals = {**rivals, "lookup": Rival(Lookup(), Lookup().default_policy(target.device.type == "cuda"))}
        entrants = {"drafter": (strategy, drafter)}
        for name, rival in rivals.items():
            spec = PolicySpec.parse(rival.policy or strategy.name)
            spec = spec if rival.drafter.acceptance_head else spec.without("risk")
            entrants[name] = choose_strategy(spec, rival.drafter, settings), rival.drafter

        categories = [prompt.category or "uncategorised" for prompt in self.prompts]
        engines = {
            name: Engine(target, self.chat.stop_ids, *entrant, batch_size=settings.batch_size)
            for name, entrant in {"plain": (plain_strategy(settings), None), **entrants}.items()
            if name not in rivals or rivals[name].is_timed
        }
        batches = timed_batches(categories, settings.timed_rows, settings.batch_size)
        # One process does all the timing while the rest are idle, so no figure mixes devices or shares their buses.
        timings, warm_up = self.team.first_does(
            partial(time_engines, engines, batches, self._count_new_tokens, settings.max_new_tokens)
        )
        del engines  # and their caches

        answers = {"drafter": self._answer_all("Measuring the drafter", strategy, drafter)}
        answers |= self._count_rivals({name: entrants[name] for name in rivals}, answers["drafter"])
        greedy = answers["drafter"]
        if not settings.greedy:
            spec = PolicySpec.parse(strategy.name)
            greedy = self._answer_all("Decoding greedily", choose_strategy(spec, drafter, Sampling()), drafter)
        lossless = check_lossless(target, _flat(greedy), self.team)

        keys = [prompt.key for prompt in self.prompts]
        counts = {name: list(map(PromptCounts.of, keys, categories, answers[name])) for name in entrants}
        results = {
            name: {
                "family": entrant.family,
                "policy": used.name,
                "verifier": used.verifier_name,
                "lossy": used.is_lossy,
                **_figures(counts[name], timings.get(name, []), timings["plain"]),
                "by_position": by_position(_flat(answers[name])),
                "forecasts": judge_forecasts(_flat(answers[name])),
                "warm_up_seconds": warm_up.get(name),
                "by_prompt": [asdict(prompt) for prompt in counts[name]],
                "timings": [asdict(timing) for timing in timings.get(name, [])],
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
            "processes": self.team.count,
            "versions": {package: version(package) for package in ("draftsmith", "transformers")},
            "definitions": DEFINITIONS,
        }

    def _count_rivals(
        self, rivals: Mapping[str, tuple[Strategy, Drafter]], ours: list[list[Reply]]
    ) -> dict[str, list[list[Reply]]]:
        """Greedy replies are the same for every drafter, so rivals replay ours instead of decoding them again."""
        replayed = {name: pair for name, pair in rivals.items() if self.settings.greedy and can_replay(*pair)}
        answers = {
            name: self._answer_all(f"Measuring {name}", *rivals[name]) for name in rivals if name not in replayed
        }
        if replayed:
            by_prompt = self.team.divide(ours, partial(self._replay, replayed))
            answers |= {name: [replays[name] for replays in by_prompt] for name in replayed}
        return answers

    def _replay(
        self, rivals: Mapping[str, tuple[Strategy, Drafter]], ours: Sequence[list[Reply]]
    ) -> list[dict[str, list[Reply]]]:
        layers = {layer for _, rival in rivals.values() for layer in rival.feature_layers}
        size, by_prompt = self.settings.untimed_batch_size, []
        with progress("Measuring its rivals", len(ours)) as advance:
            for group in (ours[first : first + size] for first in range(0, len(ours), size)):
                transcript = Transcript(self.target, _flat(group), layers)
                replies = {name: iter(Replay(self.target, transcript, *rivals[name], size).run()) for name in rivals}
                by_prompt += [{name: [next(replies[name]) for _ in turns] for name in rivals} for turns in group]
                advance(len(group))
        return by_prompt

    def _answer_all(self, title: str, strategy: Strategy, drafter: Drafter) -> list[list[Reply]]:
        drafter.forget()
        engine = Engine(self.target, self.chat.stop_ids, strategy, drafter, self.settings.untimed_batch_size)
        rows = range(len(self.prompts))
        with progress(title, len(self.team.share(rows))) as advance:
            return self.team.divide(
                rows, partial(self._answer, engine, limit=self.settings.max_new_tokens, advance=advance)
            )

    def _count_new_tokens(self, engine: Engine, rows: Sequence[int], limit: int) -> int:
        return sum(len(reply.token_ids) for replies in self._answer(engine, rows, limit) for reply in replies)

    def _answer(self, engine: Engine, rows: Sequence[int], limit: int, **callbacks: Any) -> list[list[Reply]]:
        seeds = [derive_seed(self.seed, row) for row in rows]
        return answer(engine, self.chat, [self.prompts[row] for row in rows], seeds, limit, **callbacks)


def _flat(answers: Sequence[Sequence[Reply]]) -> list[Reply]:
    return [reply for replies in answers for reply in replies]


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
