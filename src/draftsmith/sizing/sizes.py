"""Fills in the sizes of a recipe that has a budget. They follow from projections, and the user's own keys always win.

The number of prompts and of steps are left to timing, so for those it gives only upper limits.
"""

import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftsmith.config.budget import as_budget, budget_seconds
from draftsmith.config.loader import built_in_recipes, load_recipe, with_keys
from draftsmith.config.recipe import BY_BUDGET, TRAINING_LIMITS, Recipe
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.families.mtp import MTP
from draftsmith.drafters.trainable import DrafterInfo
from draftsmith.errors import DraftsmithError
from draftsmith.sizing.estimate import UNLIMITED_ROWS, Estimate, estimate
from draftsmith.sizing.projection import USABLE_MEMORY, Projection, TargetCosts
from draftsmith.sizing.traffic import Traffic
from draftsmith.sizing.work import MAX_EPOCHS, report_seconds

logger = logging.getLogger(__name__)

_MIN_RESPONSE_TOKENS = 10_000  # in the corpus. With fewer, a new drafter is accepted less than prompt lookup
_TOKENS_FOR_FULL_SIZE = 20e6  # in training. With fewer, the paper's drafter would be undertrained
_TOKENS_TO_LEARN_COPYING = 4e6  # in the corpus, without follow-up turns. It is a guess
_REPORT_SHARE = 0.12  # of the budget, at most
_HEADROOM = 4  # A limit on the prompts is this far above their projected number.
_MAX_CACHE_SHARE = 0.5  # of the free disk
_MAX_CACHE_GB = 200
# The small recipes were tuned at these sizes.
_TUNED_HIDDEN_SIZE = 576
_TUNED_BATCH_TOKENS = 400
_TUNED_TRAINED_TOKENS = 1e6
_RATE_OF_TRAINED_DRAFTER = 0.5  # of a new one's learning rate
# Responses are as long as the first of these whose corpus is at least this large, so that a corpus has enough prompts.
_RESPONSE_LENGTHS = {1024: 20e6, 512: 4e6, 256: 1e6, 128: 0}
_REPORTS: list[dict[str, Any]] = [
    {"rows": 64, "timed_rows": 12, "max_new_tokens": 512, "batch_sizes": [1, 4, 16]},
    {"rows": 64, "timed_rows": 12, "max_new_tokens": 128, "batch_sizes": [1, 4, 16]},
    {"rows": 36, "timed_rows": 8, "max_new_tokens": 96, "batch_sizes": [1, 4]},
    {"rows": 24, "timed_rows": 6, "max_new_tokens": 64, "batch_sizes": []},
    {"rows": 12, "timed_rows": 5, "max_new_tokens": 48, "batch_sizes": []},
]
_ARCHITECTURE_KEYS = (
    *("depth", "layers", "anchors", "vocab_size", "train_head"),
    *("mlp_width", "key_value_heads", "rope_theta", "sliding_window"),
)
_AMOUNT_KEY = re.compile(rf"corpus\.(rows|minutes)|(train|stages\.[\w-]+)\.({'|'.join(TRAINING_LIMITS)})")


def is_small_target(hidden_size: int) -> bool:
    """Return whether the target is about the size of those that the small recipes were tuned for."""
    return hidden_size <= 2 * _TUNED_HIDDEN_SIZE


def is_small_job(recipe: Recipe, stated: Collection[str], hidden_size: int, given_prompts: int | None) -> bool:
    """Return whether the user has set an amount of work, and the recipe's own sizes suit that amount."""
    has_amount = bool(given_prompts) or any(map(_AMOUNT_KEY.fullmatch, stated))
    most_tokens = (given_prompts or recipe.corpus.rows) * recipe.corpus.max_new_tokens
    is_small = is_small_target(hidden_size) and most_tokens <= _TUNED_TRAINED_TOKENS
    return has_amount and is_small and not recipe.needs_budget


def has_fixed_corpus(recipe: Recipe, stated: Collection[str]) -> bool:
    return recipe.corpus.minutes != BY_BUDGET and ("corpus.rows" in stated or "corpus.minutes" in stated)


@dataclass(frozen=True)
class Sizer:
    recipe: Recipe
    method: str  # the built-in recipe whose small and large forms give a new drafter's architecture
    stated: Collection[str]  # the user's own keys, by their dotted names
    target: TargetCosts
    traffic: Traffic
    describe_drafter: Callable[[Recipe], DrafterInfo]
    reads_hidden_states: bool  # and is itself trained, which an acceptance head's drafter is not
    is_new: bool  # the drafter starts from random weights
    free_disk: float
    given_prompts: int | None = None  # the size of a corpus that is already written
    spent_seconds: float = 0  # of the budget, by the run that is extended

    def sized(self) -> Recipe:
        """A default budget stops no run. It gives way to a corpus that the user has sized, and grows if it must."""
        assert self.recipe.budget
        is_default = not self._is_stated("budget")
        has_corpus_size = self.given_prompts or has_fixed_corpus(self.recipe, self.stated)
        if is_default and has_corpus_size and not self.recipe.needs_budget:
            return self._sized_for(None)
        seconds = budget_seconds(self.recipe.budget, self.target.devices.is_gpu) - self.spent_seconds
        recipe, drafter = self._with_architecture(seconds)
        budgets = (seconds * 1.1**step for step in range(200))
        least = next(each for each in budgets if self._is_enough(self._with_amounts(recipe, drafter, each), each))
        if least == seconds:
            return self._sized_for(seconds)
        budget, enough = (as_budget(each + self.spent_seconds) for each in (seconds, least))
        too_small = f"A budget of {budget} is too small for any gain with this target on {self.target.devices}."
        if not is_default:
            raise DraftsmithError(f"{too_small} The least that would do is about --budget {enough}.")
        logger.warning("%s The run takes %s, which is about the least that will do.", too_small, enough)
        return with_keys(self._sized_for(least), {"budget": enough})

    def _sized_for(self, seconds: float | None) -> Recipe:
        """Without `seconds`, the amounts of work stay as they are, and the other sizes follow from them."""
        projection = self._with_amounts(*self._with_architecture(seconds), seconds)
        keys = self._schedule(projection, self._estimate(projection, seconds))
        if seconds is None:
            keys |= {"budget": None, "corpus.rows": self.recipe.corpus.rows}
        return self._with(projection.recipe, keys)

    def _is_enough(self, projection: Projection, seconds: float) -> bool:
        """More time is no help where the user has fixed the amount of work, or has given few prompts."""
        has_own_minutes = isinstance(projection.recipe.corpus.minutes, float | int)
        if has_own_minutes or any(self._is_stated(f"train.{key}") for key in TRAINING_LIMITS):
            return True
        found = self._estimate(projection, seconds)
        per_prompt = projection.corpus_traffic.response_tokens(projection.recipe.corpus.max_new_tokens)
        most_prompts = self.given_prompts or projection.most_prompts
        return (
            found.work.all_prompts >= min(_MIN_RESPONSE_TOKENS / per_prompt, most_prompts)
            and found.seconds <= 1.1 * seconds
        )

    def _with_architecture(self, seconds: float | None) -> tuple[Recipe, DrafterInfo]:
        """Take the paper's drafter if the budget can train it, and otherwise a narrower one."""
        *others, last = (self._with(self.recipe, keys) for keys in self._architectures())
        for recipe in others:
            drafter = self.describe_drafter(recipe)
            projection = self._with_amounts(recipe, drafter, seconds)
            found = self._estimate(projection, seconds)
            if found.trained_tokens >= _TOKENS_FOR_FULL_SIZE and not found.problems:
                return recipe, drafter
        return last, self.describe_drafter(last)

    def _architectures(self) -> Iterator[dict[str, Any]]:
        if not (self.reads_hidden_states and self._has_recipes):
            yield {}
            return
        for name in (f"large/{self.method}", self.method):
            form = load_recipe(name, {})
            keys = {f"drafter.{key}": getattr(form.drafter, key) for key in _ARCHITECTURE_KEYS}
            keys |= {f"train.{key}": getattr(form.train, key) for key in ("vocab_size", "unroll_after")}
            if form.drafter.mlp_width:
                keys["drafter.mlp_width"] = _round_up(form.drafter.mlp_width * self._widening, 64)
            if name != self.method and self.recipe.eval.policy:
                keys["eval.policy"] = form.eval.policy
            yield keys

    def _with_amounts(self, recipe: Recipe, drafter: DrafterInfo, seconds: float | None) -> Projection:
        """Lengths and batch sizes depend on the number of tokens, which depends on them. Two passes settle both."""
        limits = {} if seconds is None else self._limits(recipe)
        projection = Projection(self._with(recipe, limits), drafter, self.target, self.traffic)
        for _ in range(2):
            for choose in (self._lengths, self._batches, self._report, self._cache):
                found = self._estimate(projection, seconds)
                keys = choose(projection, found, seconds or found.seconds)
                projection = Projection(self._with(projection.recipe, keys), drafter, self.target, self.traffic)
        return projection

    def _limits(self, recipe: Recipe) -> dict[str, Any]:
        keys: dict[str, Any] = {"corpus.minutes": None}
        if not self._is_stated("corpus.rows"):
            keys = {"corpus.rows": UNLIMITED_ROWS, "corpus.minutes": None if recipe.corpus.server else BY_BUDGET}
            needs_own_prompts = recipe.corpus.given_answers or recipe.is_online
            keys["corpus.more_prompts"] = self.traffic.can_write_more and not needs_own_prompts
        for name, stage in recipe.stage_settings.items():
            places = [f"{section}.{key}" for section in ("train", f"stages.{name}") for key in TRAINING_LIMITS]
            if not any(map(self._is_stated, places)):
                limits = {"minutes": BY_BUDGET, "max_steps": None, "epochs": stage.epochs if stage.text else MAX_EPOCHS}
                keys |= {f"stages.{name}.{key}": value for key, value in limits.items()}
            elif not self._is_stated(f"stages.{name}.minutes"):
                keys["train.minutes"] = None
        return keys

    def _lengths(self, projection: Projection, found: Estimate, seconds: float) -> dict[str, Any]:
        traffic = self.traffic
        affordable = next(length for length, least in _RESPONSE_LENGTHS.items() if found.corpus_tokens >= least)
        longest = traffic.sampling.get("max_tokens", 0)
        if longest <= 0:  # llama.cpp and Ollama write -1 for no limit.
            longest = math.inf
        if traffic.response_lengths:
            longest = min(longest, _round_up(float(np.percentile(traffic.response_lengths, 90)), 32))
        keys: dict[str, Any] = {"corpus.max_new_tokens": int(max(1, min(affordable, longest)))}
        if projection.recipe.corpus.minutes == BY_BUDGET and not traffic.num_prompts:
            is_chat = bool(self.target.spec.tokenizer.chat_template)
            keys["corpus.varied_prompts"] = is_chat and found.corpus_tokens < _TOKENS_TO_LEARN_COPYING
        for key in traffic.sampling.keys() & {"temperature", "top_p"}:
            value = traffic.sampling[key]
            if value >= 0 if key == "temperature" else 0 < value <= 1:
                keys |= {f"corpus.{key}": value, f"eval.{key}": value}
        return keys

    def _batches(self, projection: Projection, found: Estimate, seconds: float) -> dict[str, Any]:
        """The batch grows with the tokens. The micro-batch and the corpus's batch are as large as memory allows."""
        target = self.target
        devices = target.devices
        usable = USABLE_MEMORY * devices.memory_bytes
        batch_tokens = _TUNED_BATCH_TOKENS * max(1, found.trained_tokens / _TUNED_TRAINED_TOKENS) ** 0.65
        per_rank = max(1, round(batch_tokens / projection.tokens_per_prompt / devices.world_size))
        batch_size = max(2, per_rank * devices.world_size)
        if self._is_stated("train.batch_rows"):
            batch_size = projection.recipe.train.batch_rows
        keys: dict[str, Any] = {"train.batch_rows": batch_size}
        micro_batch_sizes = [min(size, math.ceil(batch_size / devices.world_size)) for size in (16, 8, 4, 2)]
        for size, checkpointing in [*((size, False) for size in micro_batch_sizes), (1, False), (1, True)]:
            keys |= {"train.micro_batch_rows": size, "train.gradient_checkpointing": checkpointing}
            recipe = self._with(projection.recipe, keys)
            if Projection(recipe, projection.drafter, target, self.traffic).training_bytes() <= usable:
                break
        room = 0.8 * (usable * target.devices_per_copy - target.weight_bytes)
        fitting = int(room / target.cache_bytes(projection.longest_sequence))
        keys["corpus.batch_size"] = max(1, min(fitting, 256 if devices.is_gpu else 96))
        return keys

    def _report(self, projection: Projection, found: Estimate, seconds: float) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        recipe = projection.recipe
        on_gpu = self.target.devices.is_gpu
        candidates = None
        if recipe.engine != "draftsmith":
            candidates = [f"chain:{length}" for length in ((2, 3, 4, 5) if on_gpu else (1, 2, 3))]
        elif (
            self.method == Eagle3.family and self.reads_hidden_states and not on_gpu
        ):  # CPUs differ in the best policy.
            candidates = load_recipe("quickstart", {}).eval.candidates
        if candidates and not any(map(self._is_stated, ("eval.policy", "eval.candidates"))):
            keys = {"eval.policy": None, "eval.candidates": candidates}
        for sizes in _REPORTS:
            keys |= {f"eval.{key}": value for key, value in sizes.items()}
            keys["eval.max_new_tokens"] = min(sizes["max_new_tokens"], recipe.corpus.max_new_tokens)
            settings = self._with(recipe, keys).eval
            if report_seconds(found.rates, settings, self.traffic, sizes["rows"]) <= _REPORT_SHARE * seconds:
                break
        return keys

    def _cache(self, projection: Projection, found: Estimate, seconds: float) -> dict[str, Any]:
        """Hidden states are cached if the disk holds those of the longest responses, with room for a faster machine."""
        limit = min(_MAX_CACHE_GB, math.floor(_MAX_CACHE_SHARE * self.free_disk / 1e9))
        needed = 1.5 * found.corpus_tokens * projection.state_bytes_per_token / 1e9
        return {"corpus.keep_states_gb": limit if needed <= limit else 0}

    def _schedule(self, projection: Projection, found: Estimate) -> dict[str, Any]:
        recipe = projection.recipe
        num_writers = self.target.devices.world_size
        most_per_shard = int(512 / projection.corpus_traffic.turns)  # Its hidden states wait in memory.
        keys: dict[str, Any] = {
            "corpus.rows": found.work.prompts * (1 if recipe.corpus.server else _HEADROOM),
            "corpus.shard_rows": max(16, min(most_per_shard, found.work.prompts // (4 * num_writers))),
            "train.save_steps": max(100, _round_up(found.steps / 10, 100)),
            "train.eval_steps": max(100, _round_up(found.steps / 10, 100)),
            "train.log_steps": max(10, _round_up(found.steps / 200, 10)),
            "train.heldout_rows": min(64, max(16, found.work.all_prompts // 50)),
        }
        if self.reads_hidden_states and (self.is_new or self.method != MTP.family):
            # The rate falls with the width, as in muP, and rises slowly with the batch.
            batch_growth = recipe.train.batch_rows * projection.tokens_per_prompt / _TUNED_BATCH_TOKENS
            rate = self._tuned_learning_rate / max(1, self._widening) * batch_growth**0.25
            rate *= 1 if self.is_new else _RATE_OF_TRAINED_DRAFTER
            keys["train.learning_rate"] = float(f"{rate:.1e}")
        return keys

    @property
    def _has_recipes(self) -> bool:
        return {self.method, f"large/{self.method}"} <= built_in_recipes().keys()

    @property
    def _tuned_learning_rate(self) -> float:
        return (load_recipe(self.method, {}) if self._has_recipes else self.recipe).train.learning_rate

    @property
    def _widening(self) -> float:
        return self.target.spec.config.hidden_size / _TUNED_HIDDEN_SIZE

    def _estimate(self, projection: Projection, seconds: float | None) -> Estimate:
        return estimate(projection, seconds, self.given_prompts)

    def _with(self, recipe: Recipe, keys: Mapping[str, Any]) -> Recipe:
        return with_keys(recipe, {key: value for key, value in keys.items() if not self._is_stated(key)})

    def _is_stated(self, key: str) -> bool:
        return any(each == key or each.startswith(f"{key}.") for each in self.stated)


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
