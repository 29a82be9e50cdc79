"""Decodes, replays and times drafters on one set of prompts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import transformers

from draftsmith.config.recipe import GREEDY, EvalSettings
from draftsmith.corpus.served_model import engine_without_drafter
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import Progress, collect_responses, stream_responses
from draftsmith.engine.policy import PolicySpec, chain_policy, parse_schedule
from draftsmith.engine.replay import ChainReplayEngine, ReplayEngine, TargetTrace, can_replay
from draftsmith.engine.request import EngineClient, RequestOutput
from draftsmith.engine.speculative_config import SpeculativeConfig, autoregressive_config, speculative_config
from draftsmith.eval.acceptance_head import acceptance_head_figures
from draftsmith.eval.exactness import check_exactness
from draftsmith.eval.statistics import acceptance_figures, by_position, count_prompt, rounds_of, summarize
from draftsmith.eval.timing import EngineTiming, time_engines, timed_batches
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.prompts import Conversation
from draftsmith.prompts.suites import categories_by_suite, pinned
from draftsmith.report.schema import BUILT_IN_PROMPTS, AcceptanceFigures, Conditions, DrafterResult, Exactness, Figures
from draftsmith.report.text import DEFINITIONS
from draftsmith.runtime.execution import difference
from draftsmith.utils.files import fingerprint
from draftsmith.utils.progress import progress
from draftsmith.utils.seeds import derive_seed
from draftsmith.utils.version import VERSION

BASELINE = ""  # the name of the engine without a drafter, which no drafter can have

Responses = list[list[RequestOutput]]  # for each prompt, the output of each turn
Key = TypeVar("Key")


class Candidate(NamedTuple):
    config: SpeculativeConfig
    drafter: Drafter


@dataclass
class Evaluation:
    target: LanguageModel
    chat: ChatTokenizer
    prompts: Sequence[Conversation]
    settings: EvalSettings
    seed: int
    group: ProcessGroup = SINGLE_PROCESS  # each rank decodes a shard of the prompts

    @property
    def timed_rows(self) -> int:
        """Timings on a slow backend would say nothing about a serving engine, so none is taken."""
        return 0 if self.target.backend.slow_reason else self.settings.timed_rows

    def time(self, candidates: Mapping[str, Candidate]) -> dict[str, EngineTiming]:
        """Time the candidates and `BASELINE`. Rank 0 does it while the rest are idle, so no figure mixes devices."""
        settings = self.settings
        new_engine = partial(Engine, self.target, self.chat.stop_ids, batch_size=settings.batch_size)
        engines = {BASELINE: new_engine(autoregressive_config(settings))}
        engines |= {name: new_engine(config, drafter) for name, (config, drafter) in candidates.items()}
        batches = timed_batches(self._categories, self.timed_rows, settings.batch_size)

        def decode(engine: Engine, indices: Sequence[int], max_new_tokens: int) -> Iterator[RequestOutput]:
            return (update.output for update in self._stream(engine, indices, max_new_tokens))

        self.group.barrier()
        return self.group.run_on_main(partial(time_engines, engines, batches, decode, settings.max_new_tokens))

    def decode(self, title: str, config: SpeculativeConfig, drafter: Drafter) -> Responses:
        drafter.reset()
        return self._answer(
            title, Engine(self.target, self.chat.stop_ids, config, drafter, self.settings.untimed_batch_size)
        )

    def decode_baseline(self) -> Responses:
        engine = engine_without_drafter(
            self.target, self.chat.stop_ids, self.settings, self.settings.untimed_batch_size
        )
        return self._answer("Decoding without a drafter", engine)

    def exactness(self, candidate: Candidate, responses: Responses) -> Exactness:
        """Check the candidate's responses. If those were sampled, its policy decodes greedy ones for the check."""
        if not self.settings.greedy:
            policy = parse_schedule(candidate.config.policy)[1]
            greedy = speculative_config(policy, candidate.drafter, GREEDY) if policy else autoregressive_config(GREEDY)
            responses = self.decode("Decoding greedily", greedy, candidate.drafter)
        return check_exactness(self.target, flatten(responses), self.group)

    def decode_or_replay(
        self, candidates: Mapping[str, Candidate], reference: Responses | None
    ) -> dict[str, Responses]:
        """Replay the candidates that allow it on the target's own responses, which are decoded if not given."""
        replayed = {name: candidate for name, candidate in candidates.items() if can_replay(*candidate)}
        responses = {
            name: self.decode(f"Measuring {name}", *candidate)
            for name, candidate in candidates.items()
            if name not in replayed
        }
        if replayed:
            reference = reference or self.decode_baseline()
            by_prompt = self.group.map(reference, partial(self._replay, replayed))
            responses |= {name: [replays[name] for replays in by_prompt] for name in replayed}
        return responses

    def chains(self, drafter: Drafter, reference: Responses, longest: int) -> dict[str, AcceptanceFigures]:
        """Return the figures of the chains that serving engines draft, for each length up to `longest`."""
        longest = min(longest, drafter.max_depth or longest)
        policy = PolicySpec.parse(chain_policy(longest, self.settings.greedy))
        candidate = Candidate(speculative_config(policy, drafter, self.settings), drafter)
        if can_replay(*candidate):
            by_prompt = self.group.map(reference, partial(self._replay_chains, candidate))
        else:
            by_prompt = [{longest: outputs} for outputs in self.decode("Measuring a chain", *candidate)]
        return {
            str(length): acceptance_figures([count_prompt(replays[length]) for replays in by_prompt])
            for length in by_prompt[0]
        }

    def result(
        self, name: str, candidate: Candidate, responses: Responses, timed: Mapping[str, EngineTiming]
    ) -> DrafterResult:
        categories = self._categories
        counts = list(map(count_prompt, responses, [prompt.key for prompt in self.prompts], categories))
        rounds = rounds_of(flatten(responses))
        baseline = timed[BASELINE]
        own = timed.get(name, EngineTiming(warm_up_seconds=None))

        def summarize_only(*chosen: str) -> Figures:
            return summarize(
                [prompt for prompt in counts if prompt.category in chosen],
                [timing for timing in own.timings if timing.category in chosen],
                [timing for timing in baseline.timings if timing.category in chosen],
            )

        suites = categories_by_suite(self.settings.prompts, categories)
        return DrafterResult(
            family=candidate.drafter.family,
            policy=candidate.config.policy,
            verifier=candidate.config.verifier_name,
            lossy=candidate.config.is_lossy,
            overall=summarize(counts, own.timings, baseline.timings),
            by_category={category: summarize_only(category) for category in sorted(set(categories))},
            by_suite={suite: summarize_only(*own_categories) for suite, own_categories in suites.items()},
            by_position=by_position(rounds),
            forecasts=acceptance_head_figures(rounds),
            warm_up_seconds=own.warm_up_seconds,
            execution=own.execution,
            unfair_speedup=difference(dict(own.execution or {}), dict(baseline.execution or {})),
            by_prompt=counts,
            timings=own.timings,
        )

    def conditions(self, baseline: EngineTiming) -> Conditions:
        settings = self.settings
        stored_settings = settings.model_dump(include=EvalSettings.model_fields.keys() - {"prompts"})
        digest = fingerprint({"prompts": prompt_contents(self.prompts), "template": self.chat.digest})
        return Conditions.model_validate(
            {
                "prompts": [pinned(source.path) for source in settings.prompts] or [BUILT_IN_PROMPTS],
                "prompts_digest": digest,
                "baseline_timings": baseline.timings,
                "baseline_warm_up_seconds": baseline.warm_up_seconds,
                "baseline_execution": baseline.execution,
                "untimed_reason": self.target.backend.slow_reason,
                "ignored_settings": self.target.spec.ignored_settings if self.target.spec else [],
                "settings": stored_settings | {"seed": self.seed},
                "hardware": self.target.hardware.describe(),
                "processes": self.group.world_size,
                "versions": {"draftsmith": VERSION, "transformers": transformers.__version__},
                "definitions": DEFINITIONS,
            }
        )

    @property
    def _categories(self) -> list[str]:
        return [prompt.category or "uncategorised" for prompt in self.prompts]

    def _answer(self, title: str, engine: EngineClient) -> Responses:
        """Answer every prompt, in large batches and without timing."""

        def answer_shard(indices: Sequence[int]) -> Responses:
            with progress(title, len(indices)) as advance:
                return collect_responses(self._stream(engine, indices, self.settings.max_new_tokens), advance=advance)

        return self.group.map(range(len(self.prompts)), answer_shard)

    def _replay(
        self, candidates: Mapping[str, Candidate], reference: Sequence[list[RequestOutput]]
    ) -> list[dict[str, list[RequestOutput]]]:
        def replay(trace: TargetTrace) -> dict[str, list[RequestOutput]]:
            return {
                name: ReplayEngine(self.target, trace, *candidate, self.settings.untimed_batch_size).run()
                for name, candidate in candidates.items()
            }

        drafters = [candidate.drafter for candidate in candidates.values()]
        return self._on_traces("Replaying the responses", reference, drafters, replay)

    def _replay_chains(
        self, candidate: Candidate, reference: Sequence[list[RequestOutput]]
    ) -> list[dict[int, list[RequestOutput]]]:
        def replay(trace: TargetTrace) -> dict[int, list[RequestOutput]]:
            return ChainReplayEngine(self.target, trace, *candidate, self.settings.untimed_batch_size).run_lengths()

        return self._on_traces("Replaying chains", reference, [candidate.drafter], replay)

    def _on_traces(
        self,
        title: str,
        reference: Sequence[list[RequestOutput]],
        drafters: Sequence[Drafter],
        replay: Callable[[TargetTrace], dict[Key, list[RequestOutput]]],
    ) -> list[dict[Key, list[RequestOutput]]]:
        """Return, for each prompt, the outputs that `replay` gives for its turns."""
        outputs = flatten(reference)
        replayed: dict[Key, list[RequestOutput]] = defaultdict(list)
        with progress(title, len(outputs)) as advance:
            for trace in TargetTrace.in_batches(self.target, outputs, drafters, self.settings.untimed_batch_size):
                for key, own_outputs in replay(trace).items():
                    replayed[key] += own_outputs
                advance(len(trace.requests))
        remaining = {key: iter(own_outputs) for key, own_outputs in replayed.items()}
        return [{key: [next(remaining[key]) for _ in turns] for key in remaining} for turns in reference]

    def _stream(self, engine: EngineClient, indices: Sequence[int], max_new_tokens: int) -> Iterator[Progress]:
        prompts = [self.prompts[index] for index in indices]
        seeds = [derive_seed(self.seed, index) for index in indices]
        return stream_responses(engine, self.chat, prompts, seeds, max_new_tokens)


def flatten(responses: Sequence[Sequence[RequestOutput]]) -> list[RequestOutput]:
    return [output for outputs in responses for output in outputs]


def prompt_contents(prompts: Sequence[Conversation]) -> list[object]:
    """Return all of the prompts that affects a report, for a fingerprint."""
    return [(prompt.portable_messages, prompt.tools, prompt.category, *prompt.template_inputs) for prompt in prompts]
