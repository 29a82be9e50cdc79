"""Measures drafters side by side on one set of prompts, and assembles the report's content."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import transformers

from draftsmith.config.recipe import DecodingSettings, EvalSettings
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.engine.engine import Engine, RequestOutput
from draftsmith.engine.multi_turn import Step, gather_answers, stream_answers
from draftsmith.engine.replay import ReplayEngine, TargetTrace, can_replay
from draftsmith.engine.sampling import derive_seed
from draftsmith.engine.speculative_config import (
    PolicySpec,
    SpeculativeConfig,
    autoregressive_config,
    speculative_config,
)
from draftsmith.eval.acceptance_head import judge_forecasts
from draftsmith.eval.exactness import check_exactness
from draftsmith.eval.prompt_sets import BUILT_IN
from draftsmith.eval.samples import sample_replies
from draftsmith.eval.statistics import (
    DEFINITIONS,
    PromptCounts,
    Timing,
    by_position,
    length_gain,
    rounds_of,
    summarise,
)
from draftsmith.eval.timing import BatchTooLargeError, Timed, time_engines, timed_batches
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.execution import Execution, difference
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation
from draftsmith.tune.calibration import strategy_for
from draftsmith.tune.cost_model import Acceptance, CostModel
from draftsmith.utils.files import fingerprint
from draftsmith.utils.progress import progress
from draftsmith.utils.version import VERSION

PLAIN = ""  # the baseline's name among the timings, which no drafter can have

Entrant = tuple[SpeculativeConfig, Drafter]


class Baseline(NamedTuple):
    drafter: Drafter
    policy: str | None = None  # by default, the measured drafter's
    is_timed: bool = True


@dataclass
class Evaluation:
    target: LanguageModel
    chat: ChatTokenizer
    prompts: Sequence[Conversation]
    settings: EvalSettings
    seed: int
    team: ProcessGroup = SINGLE_PROCESS  # each member decodes a share of the prompts

    def measure(self, drafter: Drafter, rivals: Mapping[str, Baseline]) -> dict[str, Any]:
        """A report's content. Lookup, the free baseline, joins the rivals."""
        with Execution().record() as execution:
            content = self._measure(drafter, rivals)
        return content | {"fallbacks": execution.fallbacks_of_all(self.team)}

    def _measure(self, drafter: Drafter, rivals: Mapping[str, Baseline]) -> dict[str, Any]:
        target, settings = self.target, self.settings
        # The first process settles the policy, which may depend on its hardware or on a search.
        settled = strategy_for(drafter, settings, target, self.chat) if self.team.is_main else None
        policy = self.team.all_gather_object(settled and settled.name)[0]
        table = settled or strategy_for(drafter, settings.model_copy(update={"policy": policy}), target, self.chat)
        # Acceptance is counted in large batches, but with the policy of the batch size that is timed.
        strategy = table.at(settings.batch_size)
        if not isinstance(drafter, Lookup):
            rivals = {**rivals, "lookup": Baseline(Lookup(), Lookup().default_policy(target.device.type == "cuda"))}
        others: dict[str, Entrant] = {}
        for name, rival in rivals.items():
            spec = PolicySpec.parse(rival.policy or strategy.name)
            spec = spec if rival.drafter.acceptance_head else spec.without("risk")
            others[name] = speculative_config(spec, rival.drafter, settings), rival.drafter
        timed = self.time({"drafter": (table, drafter), **{n: others[n] for n in others if rivals[n].is_timed}})
        ours = greedy = self._answer_all("Measuring the drafter", strategy, drafter)
        # Lossy replies are not the target's, and so cannot judge another drafter.
        known = (
            self._answer_all("Decoding plainly", autoregressive_config(settings), None) if strategy.is_lossy else ours
        )
        answers = self._count(others, known)
        if not settings.greedy:
            exact = strategy_for(drafter, DecodingSettings(policy=strategy.name), target, self.chat)
            greedy = self._answer_all("Decoding greedily", exact, drafter)
        results = {name: self._results(name, *others[name], answers[name], timed) for name in others}
        return {
            **self._results("drafter", strategy, drafter, ours, timed),
            "policy_table": table.name if table.table else None,
            "lossless": check_exactness(target, _flat(greedy), self.team),
            "rivals": {
                name: length_gain(self._counts(ours), self._counts(answers[name])) | results[name] for name in others
            },
            **self.team.run_on_main(partial(self._project, strategy, drafter, _flat(ours))),
            "samples": sample_replies(self.chat, self.prompts, ours) if settings.keep_text else [],
            **self._conditions(timed),
        }

    def side_by_side(self, drafters: Mapping[str, Drafter]) -> dict[str, dict[str, Any]]:
        """The figures of a report for each, against one baseline."""
        settings, size = self.settings, self.settings.batch_size
        tables = {name: (strategy_for(one, settings, self.target, self.chat), one) for name, one in drafters.items()}
        entrants = {name: (table.at(size), drafter) for name, (table, drafter) in tables.items()}
        timed, is_replayed = self.time(tables), any(can_replay(*entrant) for entrant in entrants.values())
        plain = (
            self._answer_all("Writing the target's replies", autoregressive_config(settings), None)
            if is_replayed
            else []
        )
        answers, conditions = self._count(entrants, plain), self._conditions(timed)
        return {name: self._results(name, *entrants[name], answers[name], timed) | conditions for name in entrants}

    def time(self, entrants: Mapping[str, Entrant]) -> Timed:
        """In turn with `PLAIN`. One process does it while the rest are idle, so no figure mixes devices."""
        settings = self.settings
        engines = {
            name: Engine(self.target, self.chat.stop_ids, *entrant, batch_size=settings.batch_size)
            for name, entrant in {PLAIN: (autoregressive_config(settings), None), **entrants}.items()
        }
        self.team.barrier()
        batches = timed_batches(self._categories, settings.timed_rows, settings.batch_size)

        def decode(engine: Engine, rows: Sequence[int], limit: int) -> Iterator[RequestOutput]:
            return (step.reply for step in self._stream(engine, rows, limit))

        return self.team.run_on_main(partial(time_engines, engines, batches, decode, settings.max_new_tokens))

    @property
    def _categories(self) -> list[str]:
        return [prompt.category or "uncategorised" for prompt in self.prompts]

    def _counts(self, answers: Sequence[list[RequestOutput]]) -> list[PromptCounts]:
        return list(map(PromptCounts.of, [prompt.key for prompt in self.prompts], self._categories, answers))

    def _results(
        self,
        name: str,
        strategy: SpeculativeConfig,
        drafter: Drafter,
        answers: Sequence[list[RequestOutput]],
        timed: Timed,
    ) -> dict[str, Any]:
        timings, counts = timed.timings, self._counts(answers)
        return {
            "family": drafter.family,
            "policy": strategy.name,
            "verifier": strategy.verifier_name,
            "lossy": strategy.is_lossy,
            **_figures(counts, timings.get(name, []), timings[PLAIN]),
            "by_position": by_position(rounds_of(_flat(answers))),
            "forecasts": judge_forecasts(_flat(answers)),
            "warm_up_seconds": timed.warm_up.get(name),
            "execution": timed.executions.get(name),
            "unfair_speedup": difference(timed.executions.get(name), timed.executions.get(PLAIN)),
            "by_prompt": [asdict(prompt) for prompt in counts],
            "timings": [asdict(timing) for timing in timings.get(name, [])],
        }

    def _conditions(self, timed: Timed) -> dict[str, Any]:
        settings = self.settings
        asked = [(prompt.messages, prompt.tools, prompt.category) for prompt in self.prompts]
        return {
            "prompts": [source.path for source in settings.prompts] or [BUILT_IN],
            "prompts_digest": fingerprint({"prompts": asked, "template": self.chat.digest}),
            "baseline_timings": [asdict(timing) for timing in timed.timings[PLAIN]],
            "baseline_warm_up_seconds": timed.warm_up[PLAIN],
            "baseline_execution": timed.executions.get(PLAIN),
            "settings": {**settings.model_dump(exclude={"prompts"}), "seed": self.seed},
            "hardware": self.target.hardware.describe(),
            "processes": self.team.world_size,
            "versions": {"draftsmith": VERSION, "transformers": transformers.__version__},
            "definitions": DEFINITIONS,
        }

    def _project(
        self, strategy: SpeculativeConfig, drafter: Drafter, replies: Sequence[RequestOutput]
    ) -> dict[str, Any]:
        """The cost model's view: where a round's time goes, and the speed at other batch sizes."""
        settings, acceptance, by_size, parts = self.settings, Acceptance.of(replies), [], None
        costs, sizes = CostModel(self.target, replies, settings), sorted({settings.batch_size, *settings.batch_sizes})
        with progress("Timing other batch sizes", len(sizes)) as advance, suppress(BatchTooLargeError):
            for rows in sizes if settings.timed_rows and settings.batch_sizes else ():
                ours, plain = costs.project(strategy, drafter, rows, acceptance, closely=True), costs.plain(rows)
                speeds = {
                    "tokens_per_second": ours.tokens_per_second,
                    "baseline_tokens_per_second": plain.tokens_per_second,
                }
                by_size.append({"batch_size": rows, **speeds, "speedup": costs.speedup(ours)})
                if rows == settings.batch_size:
                    parts = {
                        "verification": ours.verification,
                        "drafting": ours.drafting,
                        "prefill": ours.prefill * ours.length / max(ours.reply_tokens - 1, 1),
                        "plain": plain.verification + plain.drafting,
                    }
                advance(1)
        return {"by_batch_size": by_size, "round_seconds": parts}

    def _count(
        self, entrants: Mapping[str, Entrant], known: list[list[RequestOutput]]
    ) -> dict[str, list[list[RequestOutput]]]:
        """Ranked drafts are accepted where they spell the target's reply, so they replay `known` and do not decode."""
        replayed = {name: entrant for name, entrant in entrants.items() if can_replay(*entrant)}
        answers = {n: self._answer_all(f"Measuring {n}", *entrants[n]) for n in entrants if n not in replayed}
        if replayed:
            by_prompt = self.team.map(known, partial(self._replay, replayed))
            answers |= {name: [replays[name] for replays in by_prompt] for name in replayed}
        return answers

    def _replay(
        self, rivals: Mapping[str, Entrant], ours: Sequence[list[RequestOutput]]
    ) -> list[dict[str, list[RequestOutput]]]:
        size, by_prompt = self.settings.untimed_batch_size, []
        with progress("Replaying the replies", len(ours)) as advance:
            for group in (ours[first : first + size] for first in range(0, len(ours), size)):
                transcript = TargetTrace.for_drafters(self.target, _flat(group), (one for _, one in rivals.values()))
                replies = {
                    name: iter(ReplayEngine(self.target, transcript, *rivals[name], size).run()) for name in rivals
                }
                by_prompt += [{name: [next(replies[name]) for _ in turns] for name in rivals} for turns in group]
                advance(len(group))
        return by_prompt

    def _answer_all(
        self, title: str, strategy: SpeculativeConfig, drafter: Drafter | None
    ) -> list[list[RequestOutput]]:
        if drafter:
            drafter.forget()
        engine = Engine(self.target, self.chat.stop_ids, strategy, drafter, self.settings.untimed_batch_size)
        rows, limit = range(len(self.prompts)), self.settings.max_new_tokens
        with progress(title, len(self.team.shard(rows))) as advance:
            return self.team.map(rows, lambda own: gather_answers(self._stream(engine, own, limit), advance=advance))

    def _stream(self, engine: Engine, rows: Sequence[int], limit: int) -> Iterator[Step]:
        seeds = [derive_seed(self.seed, row) for row in rows]
        return stream_answers(engine, self.chat, [self.prompts[row] for row in rows], seeds, limit)


def _flat(answers: Sequence[Sequence[RequestOutput]]) -> list[RequestOutput]:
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
