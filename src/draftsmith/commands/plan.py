"""`draftsmith plan`: whether a drafter would pay on this hardware, and which to train, before any training."""

import logging
import math
import shlex
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from draftsmith.cli.flags import as_flags
from draftsmith.config.loader import built_in_recipes, load_recipe
from draftsmith.config.recipe import EvalSettings, Recipe, TemplateSettings
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.shards import Example
from draftsmith.corpus.time_budget import seconds_per_prompt
from draftsmith.drafters.base import DEFAULT_CHAIN, Drafter, TrainableDrafter
from draftsmith.drafters.families import FAMILIES
from draftsmith.engine.engine import RequestOutput
from draftsmith.engine.multi_turn import first_prompt_messages, turns
from draftsmith.engine.speculative_config import NO_POLICY
from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.eval.timing import BatchTooLargeError
from draftsmith.export.loading import DrafterRecord, check_drafter, load_drafter, save_drafter
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.execution import Execution
from draftsmith.models.hardware import explained_out_of_memory
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.train.checkpoints import BYTES_PER_PARAMETER, NUM_KEPT
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.memory import training_memory
from draftsmith.train.time_budget import seconds_per_token
from draftsmith.tune.calibration import CalibrationSet
from draftsmith.tune.cost_model import Acceptance
from draftsmith.tune.policy_search import projected_speedups
from draftsmith.utils.progress import progress
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

LENGTHS = (1.5, 2.0, 3.0, 4.0)
_WIDTHS = (2, 4, 8, 16, 32)
_WORTHWHILE = 1.1  # training should gain this much over the best that is free
# What each reached in docs/results.md, with a tree of 5 after minutes of training: a guess for any other target.
_REFERENCE_LENGTHS = {"eagle3": 2.0, "hydra": 1.6, "kangaroo": 1.5, "medusa": 1.5, "dspark": 1.5, "dflash": 1.5}
_UNKNOWN_LENGTH = 1.2
_TIMED_SEQUENCES = 32
_LAPTOP_ROWS, _GPU_ROWS = 2000, 50_000  # in the corpus. Those lengths took about the former


class Planner:
    """Making one checks the models and the prompts, and loads no weights."""

    def __init__(self, checkpoint: ModelSpec, draft: str | None, settings: EvalSettings, seed: int) -> None:
        self.checkpoint, self.draft, self.settings = checkpoint, draft, settings
        self.chat, (self._prompts, every) = (
            ChatTokenizer(checkpoint, TemplateSettings()),
            evaluation_prompts(settings, seed),
        )
        if draft:
            check_drafter(draft, checkpoint)
        for prompt in self._prompts:
            self.chat.check_fits(prompt, first_prompt_messages(prompt))
        self._flags = as_flags(checkpoint.hardware.runtime.model_dump(exclude_defaults=True), settings.prompts)
        self._on_gpu, self._writing = checkpoint.hardware.device.type == "cuda", dict[int, float]()
        rows = min(_GPU_ROWS if self._on_gpu else _LAPTOP_ROWS, len(every) if settings.prompts else math.inf)
        self._budget: dict[str, Any] = {"corpus.rows": rows}
        if self._on_gpu:  # the large recipes' own budgets take weeks
            self._budget |= {"train.epochs": 4, "train.max_steps": None}

    @explained_out_of_memory()
    def measure(self) -> dict[str, Any]:
        with Execution().record() as execution:
            plan = self._measure()
        return plan | {"fallbacks": list(execution.fallbacks)}

    def _measure(self) -> dict[str, Any]:
        self.target, rows = LanguageModel.load(self.checkpoint), self.settings.batch_size
        encoded = [self.chat.encode(prompt, first_prompt_messages(prompt)) for prompt in self._prompts]
        self.trial = CalibrationSet(self.target, self.chat, self.settings, encoded, len(encoded))
        passes = self._passes()
        free = {name: self._untrained(name) for name in filter(None, ("lookup", self.draft))}
        bar = max(1.0, *(option["speedup"] for option in free.values()))
        families = {}
        for name in self._recipes():
            try:
                families[name] = self._trained(name, bar, free)
            except (DraftsmithError, torch.OutOfMemoryError) as error:
                logger.warning("%s is left out: %s", name, str(error).partition("\n")[0])
        families = dict(sorted(families.items(), key=lambda item: -item[1]["expected_speedup"]))
        return {
            "target": self.checkpoint.name,
            "hardware": self.checkpoint.hardware.describe(),
            "settings": self.settings.model_dump(include={"batch_size", "max_new_tokens", "temperature"}),
            "prompts": len(encoded),
            "corpus_rows": self._budget["corpus.rows"],
            "is_memory_measured": self._on_gpu,
            "plain_tokens_per_second": self.trial.costs.plain(rows).tokens_per_second,
            "passes": passes,
            "untrained": free,
            "families": families,
            **self._verdict(free, families, bar),
        }

    def _passes(self) -> list[dict[str, Any]]:
        """As far as memory allows, and on a CPU only while a pass stays short."""
        sizes, passes = sorted({self.settings.batch_size, *self.settings.batch_sizes}), []
        with progress("Timing the target", len(sizes)) as advance, suppress(BatchTooLargeError):
            for size in sizes:
                costs, widths = self.trial.costs, [width for width in _WIDTHS if self._on_gpu or size * width <= 128]
                by_width = {width: costs.pass_cost(size, width) for width in widths}
                passes.append({"batch_size": size, "step_seconds": costs.step_seconds(size), "by_width": by_width})
                advance(1)
        return passes

    def _untrained(self, name: str) -> dict[str, Any]:
        drafter = load_drafter(name, self.target)
        speedups = projected_speedups(self.trial, drafter, self.settings.batch_size)
        policy = max(speedups, key=speedups.__getitem__)
        acceptance = self.trial.acceptance(drafter, self.trial.strategy(drafter, policy))
        return {"policy": policy, "accepted_length": acceptance.length, "speedup": speedups[policy]}

    def _recipes(self) -> list[str]:
        known = built_in_recipes()
        names = ["distillspec"] * bool(self.draft) + [name for name in FAMILIES if name in known]
        return [f"large/{name}" if self._on_gpu and f"large/{name}" in known else name for name in names]

    def _trained(self, name: str, bar: float, free: dict[str, Any]) -> dict[str, Any]:
        """A recipe's drafter with random weights, which cost what trained ones do."""
        logger.info("Timing %s.", name)
        costs, rows = self.trial.costs, self.settings.batch_size
        draft = self.draft if name.endswith("distillspec") else None
        recipe = load_recipe(name, {"target": self.checkpoint.name, "draft": draft} | self._budget)
        start = DrafterInit(recipe, self.checkpoint, lambda: torch.zeros(self.target.vocab_size))
        memory = self._memory(recipe, start)
        drafter = start.create(self.target)
        training, served = self._training(recipe, drafter, start.outline.parameters), self._as_served(drafter)
        if draft:  # distillation adds little to a small model that already agrees with its target
            strategy = self.trial.strategy(served, free[draft]["policy"].replace(NO_POLICY, "chain:2"))
            acceptance = self.trial.acceptance(served, strategy)
        else:  # where width is nearly free, as on a GPU at a small batch, a large tree pays
            nodes, depth = (31, 5) if costs.pass_cost(rows, 32) < 1.3 else (5, 3)
            strategy = self.trial.strategy(served, f"tree:{nodes},depth={min(depth, served.max_depth or depth)}")
            acceptance = Acceptance(_REFERENCE_LENGTHS.get(drafter.family, _UNKNOWN_LENGTH), Counter([nodes + 1]))
        projection, plain = costs.project(strategy, served, rows, acceptance), costs.plain(rows).tokens_per_second
        longest = strategy.policy.depth + 1
        return {
            "policy": strategy.name,
            "drafting": projection.drafting / costs.step_seconds(rows),
            "break_even_length": projection.length_for(plain),
            "worthwhile_length": projection.length_for(plain * bar * _WORTHWHILE),
            "longest_length": longest,
            "expected_length": acceptance.length,
            "expected_speedup": costs.speedup(projection),
            "speedups": {n: costs.speedup(replace(projection, length=n)) for n in LENGTHS if n <= longest},
            **training,
            **memory,
            "command": self._run_command(name, draft, strategy.name),
        }

    def _run_command(self, recipe: str, draft: str | None, policy: str) -> str:
        stated = self.settings.model_dump(
            include={"batch_size", "temperature", "top_p", "top_k"}, exclude_defaults=True
        )
        keys = self._budget | {f"eval.{key}": value for key, value in (stated | {"policy": policy}).items()}
        settings = [f"--set={key}={'null' if value is None else value}" for key, value in keys.items()]
        names = as_flags({"recipe": recipe, "target": self.checkpoint.name, "draft": draft})
        return shlex.join(["draftsmith", "run", *names, *self._flags, *settings])

    def _training(self, recipe: Recipe, drafter: TrainableDrafter, parameters: int) -> dict[str, float]:
        """Replies are taken to be as long as the recipe allows, and prompts as long as those that were given."""
        target, settings, corpus = self.target, recipe.stage(list(recipe.stages)[-1]), recipe.corpus
        tokens = corpus.rows * (self.trial.costs.prompt_tokens + corpus.max_new_tokens)
        kept = HiddenStateCache(Path(), self.checkpoint, drafter.feature_layers, corpus.keep_states_gb * 1e9)
        keeps, rows = kept.fits(int(tokens)), []
        # A step of the recipe's own size, or enough of one that the optimizer's share is small.
        shortest = sorted(self.trial.replies, key=lambda reply: len(reply.request.prompt))
        for reply in islice(cycle(shortest), min(_TIMED_SEQUENCES, settings.batch_rows)):
            row = self._row_like(reply, len(reply.request.prompt), corpus.max_new_tokens)
            if keeps:
                with torch.no_grad():
                    hidden, features = target.read(torch.tensor([row.token_ids], device=target.device), kept.layers)
                row = row._replace(states=torch.cat([features, hidden], -1)[0])
            rows.append(row)
        task = DistillationTask(drafter, target, settings.model_copy(update={"batch_rows": len(rows)}))
        text_tokens = sum(stage.text_tokens for stage in map(recipe.stage, recipe.stages) if stage.text)
        writing = corpus.rows * self._seconds_per_prompt(recipe)
        training = (settings.epochs * tokens + text_tokens) * seconds_per_token(task, lambda step: rows, timed_steps=1)
        checkpoints = (NUM_KEPT + 1) * BYTES_PER_PARAMETER["replicas"] * parameters
        return {
            "corpus_seconds": writing,
            "training_seconds": training,
            "disk_bytes": checkpoints + 4 * parameters + tokens * (4 + keeps * kept.bytes_per_token),
        }

    def _memory(self, recipe: Recipe, start: DrafterInit) -> dict[str, int | None]:
        """For the longest conversation that the recipe allows, with as many turns as the given prompts have."""
        replies, corpus = self.trial.replies, recipe.corpus
        prompt_tokens = corpus.max_prompt_tokens or max(len(reply.request.prompt) for reply in replies)
        most_turns = max(len(list(turns(prompt))) for prompt in self._prompts) if self.settings.prompts else 1
        longest = self._row_like(replies[0], prompt_tokens, most_turns * corpus.max_new_tokens)
        settings = recipe.stage(list(recipe.stages)[-1])
        memory = None
        with suppress(torch.OutOfMemoryError):  # shorter prompts may still fit, so the family stays in the plan
            memory = training_memory(self.target, partial(start.create, self.target), settings, longest)
        return {
            "memory_bytes": memory.one_process if memory else None,
            "ddp_memory_bytes": memory.ddp if memory else None,
            "memory_sequence_length": len(longest.token_ids),
        }

    def _row_like(self, reply: RequestOutput, prompt_tokens: int, reply_tokens: int) -> Example:
        """The reply and its prompt, each repeated or cut to that length, as far as the context allows."""
        context = self.target.context
        prompt = list(islice(cycle(reply.request.prompt), min(prompt_tokens, max(context - reply_tokens, 1))))
        answer = list(islice(cycle(reply.token_ids), min(reply_tokens, context - len(prompt))))
        return Example(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    def _seconds_per_prompt(self, recipe: Recipe) -> float:
        known, key = self._writing, recipe.corpus.max_new_tokens
        if key not in known:
            given = self._prompts if self.settings.prompts else None
            known[key] = seconds_per_prompt(self.target, self.chat, recipe.corpus, given)
        return known[key]

    def _as_served(self, drafter: TrainableDrafter) -> Drafter:
        """Saved and loaded, which rounds and packs its weights."""
        unnamed: dict[str, Any] = dict.fromkeys(("target", "target_revision", "fingerprint"), "")
        record = DrafterRecord(family=drafter.family, template=TemplateSettings(), policy=None, recipe=None, **unnamed)
        with tempfile.TemporaryDirectory() as scratch:
            save_drafter(drafter, Path(scratch, "drafter"), record, self.checkpoint, DEFAULT_CHAIN)
            return load_drafter(str(Path(scratch, "drafter")), self.target)

    def _verdict(self, free: dict[str, Any], families: dict[str, Any], bar: float) -> dict[str, str | None]:
        name, best = max(free.items(), key=lambda item: item[1]["speedup"])
        use = ["draftsmith", "tune", "--target", self.checkpoint.name, "--drafter", name, *self._flags]
        decision, command = decide(families, bar), shlex.join(use) if best["speedup"] > _WORTHWHILE else None
        recipe = next(iter(families), "")
        if decision != "not worth it":
            recipe = recipe if decision == "worth it" else min(families, key=lambda n: _reach(families[n]))
            command = families[recipe]["command"]
        return {"decision": decision, "recipe": recipe, "best_untrained": name, "command": command}


def decide(families: dict[str, Any], bar: float) -> str:
    """`bar` is the best speedup that needs no training."""
    if any(family["expected_speedup"] >= _WORTHWHILE * bar for family in families.values()):
        return "worth it"
    return "only with long training" if any(_reach(family) <= 1.4 for family in families.values()) else "not worth it"


def _reach(family: dict[str, Any]) -> float:
    """How far beyond the expected length it must get."""
    needed = family["worthwhile_length"]
    return needed / family["expected_length"] if needed < family["longest_length"] else math.inf


def plan_text(plan: dict[str, Any]) -> str:
    return render(
        Path(__file__).with_name("plan.md.jinja"), lengths=LENGTHS, widths=_WIDTHS, enough=_LAPTOP_ROWS, **plan
    )
