"""`draftsmith plan` says, before any training, whether a drafter would pay on this hardware, and which to train."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from draftsmith.commands.model_pair import ModelPair
from draftsmith.commands.shell import draftsmith_command, prompt_flags
from draftsmith.commands.tune import policy_search
from draftsmith.config.budget import DEFAULT, as_budget, budget_seconds
from draftsmith.config.loader import built_in_recipes, load_recipe
from draftsmith.config.options import PlanOptions
from draftsmith.config.recipe import Recipe
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.hidden_states import CachedSource
from draftsmith.corpus.shards import BYTES_PER_TOKEN, Example
from draftsmith.corpus.time_budget import seconds_per_prompt
from draftsmith.drafters.base import DEFAULT_CHAIN, Drafter
from draftsmith.drafters.families import FAMILIES
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.mtp import MTP
from draftsmith.drafters.record import DrafterRecord
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.engine.multi_turn import turns
from draftsmith.engine.policy import NO_POLICY, chain_policy
from draftsmith.engine.request import RequestOutput
from draftsmith.errors import DraftsmithError
from draftsmith.eval.timing import BatchTooLargeError
from draftsmith.export.converters import converter_for
from draftsmith.export.loading import check_drafter, load_drafter
from draftsmith.export.saving import save_drafter
from draftsmith.export.training_free import shipped_head
from draftsmith.models.hardware import explained_out_of_memory
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.runtime.execution import Execution
from draftsmith.sizing.method import choose_method
from draftsmith.train.checkpoints import checkpoints_bytes
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.memory import training_memory
from draftsmith.train.time_budget import seconds_per_token
from draftsmith.tuning.calibration import CalibrationSet
from draftsmith.tuning.cost_model import Acceptance
from draftsmith.tuning.policy_search import PolicyChooser
from draftsmith.utils.progress import progress
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

_ACCEPTED_LENGTHS = (1.5, 2.0, 3.0, 4.0)
_QUERY_LENS = (2, 4, 8, 16, 32)
_MAX_CPU_PASS_TOKENS = 128
_WORTHWHILE_GAIN = 1.1  # over the best speedup that needs no training
# The verdict's two bars. They predict nothing: only training tells what a drafter reaches on this target.
_ASSUMED_LENGTH = 2.0
_LONG_TRAINING_GAIN = 1.4  # in accepted length
_CPU_CORPUS_SIZE = 2000
_GPU_CORPUS_SIZE = 50_000
_TIMED_SEQUENCES = 32
_DISTILLATION_RECIPE = "distillspec"


@explained_out_of_memory()
def plan(options: PlanOptions) -> dict[str, Any]:
    with Execution().record() as execution:
        result = _Planner(options).measure()
    return result | {"fallbacks": list(execution.fallbacks)}


def plan_text(result: dict[str, Any]) -> str:
    columns = {"accepted_lengths": _ACCEPTED_LENGTHS, "query_lens": _QUERY_LENS}
    return render(Path(__file__).with_name("plan.md.jinja"), **result, **columns)


def decide(families: Mapping[str, Mapping[str, Any]], untrained_speedup: float) -> str:
    if any(family["expected_speedup"] >= _WORTHWHILE_GAIN * untrained_speedup for family in families.values()):
        return "worth it"
    if any(_needed_gain(family) <= _LONG_TRAINING_GAIN for family in families.values()):
        return "only with long training"
    return "not worth it"


def _needed_gain(family: Mapping[str, Any]) -> float:
    """Return the factor by which the accepted length must exceed the expected one, for training to pay."""
    needed = family["worthwhile_length"]
    return needed / family["expected_length"] if needed < family["longest_length"] else math.inf


class _Planner:
    def __init__(self, options: PlanOptions) -> None:
        self.options = options
        pair = ModelPair(options.target, None, options.runtime)
        self.spec = pair.spec
        self.prompts = pair.evaluation_prompts(options)
        if options.draft:
            check_drafter(options.draft, self.spec)
        names = filter(None, (Lookup.family, options.draft))
        self._searches = {name: policy_search(self.spec, name, options.engine) for name in names}

        self.target = pair.load_target()
        self.target.check_can_be_timed()
        if self._engine_runs(MTP) and shipped_head(self.target):
            self._searches[MTP.family] = policy_search(self.spec, MTP.family, options.engine)
        self.calibration = CalibrationSet.of_conversations(self.target, pair.chat, options, self.prompts)
        self.costs = self.calibration.costs
        self.on_gpu = self.spec.hardware.device.type == "cuda"
        self.corpus_size = _GPU_CORPUS_SIZE if self.on_gpu else _CPU_CORPUS_SIZE
        self.overrides: dict[str, Any] = {"corpus.rows": self.corpus_size}
        if self.on_gpu:  # the large recipes' own budgets take weeks
            self.overrides |= {"train.epochs": 4, "train.max_steps": None}
        self._seconds_per_prompt: dict[int, float] = {}  # by the corpus's `max_new_tokens`

    def measure(self) -> dict[str, Any]:
        options = self.options
        passes = self._time_passes()
        untrained = {name: self._measure_untrained(name) for name in self._searches}
        best_untrained = max(untrained, key=lambda name: untrained[name]["speedup"])
        untrained_speedup = max(1.0, untrained[best_untrained]["speedup"])
        families = {}
        for name, draft in self._recipes().items():
            start = name if name == MTP.family else draft
            try:
                families[name] = self._project_recipe(name, draft, untrained.get(start or ""), untrained_speedup)
            except (DraftsmithError, torch.OutOfMemoryError) as error:
                logger.warning("%s is left out: %s", name, str(error).partition("\n")[0])
        families = dict(sorted(families.items(), key=lambda item: -item[1]["expected_speedup"]))

        # At one assumed length, the cheapest family would win, though it learns the least.
        method = choose_method(self.spec, options.engine, None).recipe
        candidates = {
            name: family
            for name, family in families.items()
            if family["is_length_measured"] or name.removeprefix("large/") == method
        } or families
        decision = decide(candidates, untrained_speedup)
        recipe = next(iter(candidates), "")
        if decision == "only with long training":
            recipe = min(candidates, key=lambda name: _needed_gain(candidates[name]))
        command = None
        if decision != "not worth it":
            command = families[recipe]["command"]
        elif untrained_speedup > _WORTHWHILE_GAIN:
            command = draftsmith_command("tune", [*self._common_flags(), ("drafter", best_untrained)])
        return {
            "target": self.spec.name,
            "engine": options.engine,
            "hardware": self.spec.hardware.describe(),
            "settings": options.model_dump(include={"batch_size", "max_new_tokens", "temperature"}),
            "prompts": len(self.prompts),
            "corpus_rows": self.corpus_size,
            "is_memory_measured": self.on_gpu,
            "plain_tokens_per_second": self.costs.baseline(options.batch_size).tokens_per_second,
            "passes": passes,
            "untrained": untrained,
            "families": families,
            "decision": decision,
            "recipe": recipe,
            "best_untrained": best_untrained,
            "command": command,
        }

    def _time_passes(self) -> list[dict[str, Any]]:
        """Time the target at each batch size that fits in memory."""
        batch_sizes = sorted({self.options.batch_size, *self.options.batch_sizes})
        passes = []
        with progress("Timing the target", len(batch_sizes)) as advance, suppress(BatchTooLargeError):
            for batch_size in batch_sizes:
                query_lens = [n for n in _QUERY_LENS if self.on_gpu or batch_size * n <= _MAX_CPU_PASS_TOKENS]
                costs = {query_len: self.costs.pass_cost(batch_size, query_len) for query_len in query_lens}
                step_seconds = self.costs.step_seconds(batch_size)
                passes.append({"batch_size": batch_size, "step_seconds": step_seconds, "by_width": costs})
                advance(1)
        return passes

    def _measure_untrained(self, name: str) -> dict[str, Any]:
        drafter = load_drafter(name, self.target)
        chooser = PolicyChooser(self.calibration, drafter, self.options.batch_size)
        policy = self._searches[name](chooser)
        acceptance = self.calibration.acceptance(drafter, self.calibration.config(drafter, policy))
        return {"policy": policy, "accepted_length": acceptance.length, "speedup": chooser.speedups()[policy]}

    def _recipes(self) -> dict[str, str | None]:
        """Return the recipes to try, each with the draft model that it starts from, if any."""
        known = built_in_recipes()
        drafts: dict[str, str | None] = {_DISTILLATION_RECIPE: self.options.draft} if self.options.draft else {}
        drafts |= {name: None for name, family in FAMILIES.items() if name in known and self._engine_runs(family)}
        if MTP.family not in self._searches:  # A new head is no match for EAGLE-3, which reads more of the target.
            drafts.pop(MTP.family, None)
        return {
            f"large/{name}" if self.on_gpu and f"large/{name}" in known else name: draft
            for name, draft in drafts.items()
        }

    def _engine_runs(self, family: type[TrainableDrafter]) -> bool:
        converter = converter_for(family)
        return self.options.engine in ("draftsmith", *(() if converter.needs_old_vllm else converter.formats))

    def _project_recipe(
        self, name: str, draft: str | None, start: Mapping[str, Any] | None, untrained_speedup: float
    ) -> dict[str, Any]:
        """Time the recipe's drafter before training, since random weights cost what trained ones do."""
        logger.info("Timing the recipe %s.", name)
        costs = self.costs
        batch_size = self.options.batch_size
        recipe = load_recipe(
            name, {"target": self.spec.name, "draft": draft, "engine": self.options.engine} | self.overrides
        )
        drafter_init = DrafterInit(recipe, self.spec, lambda: torch.zeros(self.target.vocab_size))
        memory = self._training_memory(recipe, drafter_init)
        trainable = drafter_init.create(self.target)
        info = drafter_init.info
        training = self._training_cost(recipe, trainable, info.num_parameters - info.num_frozen)
        drafter = self._as_served(trainable)
        if start:  # A draft model or an MTP head has a measured length, which training only adds to.
            config = self.calibration.config(drafter, "chain:2" if start["policy"] == NO_POLICY else start["policy"])
            acceptance = self.calibration.acceptance(drafter, config)
        elif self.options.engine != "draftsmith":
            length = drafter_init.support.serving(self.options.engine).length
            config = self.calibration.config(drafter, chain_policy(length, self.options.greedy))
            acceptance = Acceptance(_ASSUMED_LENGTH, Counter([length + 1]))
        else:  # a large tree pays where a long query is nearly free, as on a GPU at a small batch size
            nodes, depth = (31, 5) if costs.pass_cost(batch_size, 32) < 1.3 else (5, 3)
            config = self.calibration.config(drafter, f"tree:{nodes},depth={min(depth, drafter.max_depth or depth)}")
            acceptance = Acceptance(_ASSUMED_LENGTH, Counter([nodes + 1]))
        projection = costs.project(config, drafter, batch_size, acceptance)
        baseline = costs.baseline(batch_size).tokens_per_second
        longest = config.proposer.depth + 1
        lengths = [length for length in _ACCEPTED_LENGTHS if length <= longest]
        return {
            "policy": config.policy,
            "drafting": projection.drafting / costs.step_seconds(batch_size),
            "break_even_length": projection.length_for(baseline),
            "worthwhile_length": projection.length_for(baseline * untrained_speedup * _WORTHWHILE_GAIN),
            "longest_length": longest,
            "is_length_measured": bool(start),
            "expected_length": acceptance.length,
            "expected_speedup": costs.speedup(projection),
            "speedups": {length: costs.speedup(replace(projection, accepted_length=length)) for length in lengths},
            **training,
            **memory,
            "command": self._run_command(name, draft, training["corpus_seconds"] + training["training_seconds"]),
        }

    def _training_cost(self, recipe: Recipe, drafter: TrainableDrafter, num_parameters: int) -> dict[str, float]:
        """Responses are taken to be as long as the recipe allows, and prompts as long as the given ones."""
        corpus = recipe.corpus
        stages = recipe.stage_settings.values()
        settings = recipe.last_stage
        num_tokens = corpus.rows * (self.costs.prompt_tokens + corpus.max_new_tokens)
        # The timed step has the recipe's own size, or is large enough that the optimizer's share of it is small.
        by_prompt_len = sorted(self.calibration.outputs, key=lambda output: len(output.request.prompt))
        examples = [
            self._example_like(output, len(output.request.prompt), corpus.max_new_tokens)
            for output in islice(cycle(by_prompt_len), min(_TIMED_SEQUENCES, settings.batch_rows))
        ]
        source = None
        bytes_per_token = BYTES_PER_TOKEN
        cache = HiddenStateCache(Path(), self.spec, drafter.aux_layer_ids, corpus.keep_states_gb * 1e9)
        if cache.fits(int(num_tokens)):
            source = CachedSource.in_memory(self.target, drafter.aux_layer_ids, examples)
            bytes_per_token += cache.bytes_per_token
        if corpus.max_new_tokens not in self._seconds_per_prompt:
            prompts = self.prompts if self.options.prompts else None
            seconds = seconds_per_prompt(self.target, self.calibration.chat, corpus, prompts)
            self._seconds_per_prompt[corpus.max_new_tokens] = seconds
        task = DistillationTask(drafter, self.target, settings.model_copy(update={"batch_rows": len(examples)}), source)
        trained_tokens = settings.epochs * num_tokens + sum(stage.text_tokens for stage in stages if stage.text)
        return {
            "corpus_seconds": corpus.rows * self._seconds_per_prompt[corpus.max_new_tokens],
            "training_seconds": trained_tokens * seconds_per_token(task, lambda step: examples, timed_steps=1),
            "disk_bytes": checkpoints_bytes(num_parameters) + 4 * num_parameters + num_tokens * bytes_per_token,
        }

    def _training_memory(self, recipe: Recipe, drafter_init: DrafterInit) -> dict[str, int | None]:
        """Measure it for the longest conversation that the recipe allows, with as many turns as the given ones have."""
        outputs = self.calibration.outputs
        prompt_len = recipe.corpus.max_prompt_tokens or max(len(output.request.prompt) for output in outputs)
        num_turns = max(len(list(turns(prompt))) for prompt in self.prompts) if self.options.prompts else 1
        longest = self._example_like(outputs[0], prompt_len, num_turns * recipe.corpus.max_new_tokens)
        settings = recipe.last_stage
        memory = None
        with suppress(torch.OutOfMemoryError):  # shorter prompts may still fit, so the family stays in the plan
            memory = training_memory(self.target, partial(drafter_init.create, self.target), settings, longest)
        return {
            "memory_bytes": memory.one_process if memory else None,
            "ddp_memory_bytes": memory.ddp if memory else None,
            "memory_sequence_length": len(longest.token_ids),
        }

    def _example_like(self, output: RequestOutput, prompt_len: int, response_len: int) -> Example:
        """Repeat or cut the prompt and the response to these lengths, as far as the context allows."""
        max_len = self.target.max_model_len
        prompt = list(islice(cycle(output.request.prompt), min(prompt_len, max(max_len - response_len, 1))))
        response = list(islice(cycle(output.token_ids), min(response_len, max_len - len(prompt))))
        return Example(prompt + response, [False] * len(prompt) + [True] * len(response))

    def _as_served(self, drafter: TrainableDrafter) -> Drafter:
        """Save and load the drafter, which rounds and prepacks its weights."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "drafter")
            save_drafter(drafter, folder, DrafterRecord.blank(drafter.family), self.spec, DEFAULT_CHAIN)
            return load_drafter(str(folder), self.target)

    def _common_flags(self) -> list[tuple[str, object]]:
        runtime = self.options.runtime.model_dump(exclude_defaults=True)
        engine = None if self.options.engine == "draftsmith" else self.options.engine
        return [("target", self.spec.name), ("engine", engine), *prompt_flags(self.options.prompts), *runtime.items()]

    def _run_command(self, recipe: str, draft: str | None, seconds: float) -> str:
        budget = as_budget(max(seconds, budget_seconds(DEFAULT, self.on_gpu)))
        decoding = self.options.model_dump(
            include={"batch_size", "temperature", "top_p", "top_k"}, exclude_defaults=True
        )
        overrides = [("set", f"eval.{key}={value}") for key, value in decoding.items()]
        method = [("recipe", recipe.removeprefix("large/")), ("draft", draft)]
        return draftsmith_command("run", [*method, *self._common_flags(), ("budget", budget), *overrides])
