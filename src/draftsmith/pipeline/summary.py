"""What a run prints of its work, and the check that the disk can hold the run."""

import logging
import math
from collections import Counter
from pathlib import Path

from rich.filesize import decimal

from draftsmith.config.budget import as_budget
from draftsmith.config.recipe import BY_BUDGET, ENGINE_NAMES, Recipe, TrainSettings
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import BYTES_PER_TOKEN
from draftsmith.distributed.data_parallel import BACKEND_NAMES, launched_backend
from draftsmith.distributed.placement import Placement
from draftsmith.drafters.families.mtp import SHIPPED
from draftsmith.errors import DraftsmithError
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.run_export import export_folder
from draftsmith.pipeline.run_prompts import RunPrompts
from draftsmith.pipeline.training_data import TrainingData
from draftsmith.pipeline.training_stage import TrainingStage
from draftsmith.prompts import Selection
from draftsmith.sizing.devices import Devices
from draftsmith.sizing.estimate import Estimate
from draftsmith.train.checkpoints import BYTES_PER_PARAMETER, NUM_KEPT, list_checkpoints
from draftsmith.train.dataset import micro_batch_size
from draftsmith.utils.files import free_disk

logger = logging.getLogger(__name__)

_ADAPTER_FRACTION = 0.05  # An adapter or an acceptance head seldom reaches this fraction of a model's parameters.
_CORPUS_COUNTS = {
    "written_prompts": "Prompts that the target wrote like yours",
    "truncated_replies": "Responses cut off at their length limit",
    "too_long": "Prompts dropped as too long",
    "refused": "Prompts dropped because the target cannot take them",
    "filtered": "Prompts dropped by the server's content filter",
    "ended_early": "Conversations cut short",
    "without_answer": "Prompts dropped for lack of a given response",
}


class RunSummary:
    """Each `add_` method adds a line, and counts the disk space that its phase still needs."""

    def __init__(self, recipe: Recipe, out: Path, placement: Placement, planned_for: Devices | None = None) -> None:
        self._recipe = recipe
        self._out = out
        self._placement = placement
        self._group = placement.group
        self._lines = [f"Run of {recipe.name}, in {out}"]
        self._disk_bytes = 0.0
        hardware = placement.spec.hardware.describe()
        self._is_elsewhere = planned_for is not None
        where = planned_for or f"{hardware['device']} in {hardware['dtype']}; threads: {hardware['threads']}"
        self._add("target", f"{recipe.target}, on {where}")
        if self._group.world_size > 1:
            where = "sharded over them in training" if placement.is_sharded else "whole in each"
            where = "on the server" if recipe.has_served_target else where
            backend = BACKEND_NAMES[launched_backend()]
            self._add("launch", f"{self._group.world_size} processes, under {backend}; the target is {where}")

    def add_server(self, command: str) -> None:
        self._add("server", "runs the target's layers, so only the embeddings, final norm and LM head are loaded here")
        self._add("", f"Start it first, with any flags of your own, such as --tensor-parallel-size:\n{command}")

    def add_corpus(self, data: TrainingData, prompts: Selection | None) -> None:
        if data.is_ready:
            self._add("corpus", f"{data.num_examples:,} examples, already in {data.corpus_folder}")
            return
        if data.merger:
            folders = ", ".join(str(corpus.folder) for corpus in data.merger.corpora)
            self._add("corpus", f"{data.num_examples:,} examples, from {folders}", BYTES_PER_TOKEN * data.most_tokens)
            return
        num_examples = data.num_examples
        settings = self._recipe.corpus
        count = f"{num_examples:,} prompts"
        if settings.minutes == BY_BUDGET:
            count = "as many prompts as the budget allows,"
        elif settings.minutes:
            count = f"as many prompts as {settings.minutes:g} minutes allow, up to {num_examples:,},"
        origin = ", ".join(source.path for source in settings.prompts) or "the target itself"
        text = f"{count} from {origin}"
        if data.builder and data.builder.earlier:
            text = f"the earlier run's {len(data.builder.earlier):,} examples. Added, if they are new: {text}"
        if settings.prompts and settings.more_prompts:
            text += ", and if those are too few, more like them from the target"
        if settings.varied_prompts and not settings.prompts:
            text += ", with follow-up turns"
        prompt_counts = Counter(prompts.counts if prompts else {})
        if prompts and prompt_counts["turns"] > len(prompts):
            text += f", with {prompt_counts['turns']:,} turns"
        if dropped := prompt_counts["too_long"] + prompt_counts["refused"]:
            text += f", after {dropped:,} were dropped"
        text += f"; responses of up to {settings.max_new_tokens} tokens"
        writers = self._placement.inference_group or self._group
        if settings.server:
            text += f", by the server at {settings.server.url}"
            writers = self._group
        num_shards = math.ceil(num_examples / settings.shard_rows)
        if num_shards < writers.world_size:
            text += f". Only {num_shards} of the processes have a shard to write: lower corpus.shard_rows"
        self._add("corpus", text, BYTES_PER_TOKEN * data.most_tokens)

    def add_hidden_states(self, cache: HiddenStateCache, data: TrainingData, corpus: Corpus | None) -> None:
        """`corpus` is None until it is written."""
        tokens = corpus.manifest.counts["tokens"] if corpus else data.most_tokens
        size = tokens * cache.bytes_per_token
        if not corpus:
            size = min(size, int(cache.max_bytes))
            self._add("cache", f"the target's hidden states, kept on disk if they fit: up to {decimal(size)}", size)
        elif cache.fits(tokens):
            is_filled = all(map(cache.has, range(len(corpus.shard_sizes))))
            self._add("cache", f"the target's hidden states, kept on disk: {decimal(size)}", 0 if is_filled else size)
        else:
            reason = f"{decimal(size)} is over corpus.keep_states_gb"
            self._add("cache", f"none: the target's hidden states are computed at each step, since {reason}")

    def add_stage(self, stage: TrainingStage, num_examples: int, num_parameters: int) -> None:
        if stage.record.result:
            self._add("train", f"stage {stage.folder.name}: done")
            return
        settings = stage.settings
        steps = stage.planned_steps(num_examples)
        # While a checkpoint is being written, there is one more than is kept.
        most_checkpoints = min(NUM_KEPT + 1, math.ceil(steps / settings.save_steps))
        new_checkpoints = max(1, most_checkpoints - len(list_checkpoints(stage.folder)))
        is_adapter = settings.part == "acceptance_head" or (self._recipe.draft and self._recipe.drafter.lora)
        num_trained = num_parameters * (_ADAPTER_FRACTION if is_adapter else 1)
        size = new_checkpoints * num_trained * BYTES_PER_PARAMETER[launched_backend()]
        self._add("train", f"stage {stage.folder.name}: {self._describe_training(settings, steps, num_examples)}", size)

    def add_drafter(self, drafter_init: DrafterInit, is_done: bool) -> None:
        if is_done:
            self._add("save", "done")
            return
        text = f"the trained {drafter_init.draft or drafter_init.family.family}, to {self._out / 'drafter'}"
        if drafter_init.name == SHIPPED:
            text = f"the target's own MTP head, tuned, to {self._out / 'drafter'}"
        if num_frozen := drafter_init.info.num_frozen:
            text += f". Its experts stay frozen, with {num_frozen:,} parameters (drafter.train_experts)"
        size = drafter_init.info.num_parameters * self._placement.spec.hardware.dtype.itemsize
        self._add("save", text, size)
        if (engine := self._recipe.engine) != "draftsmith":
            self._add("export", f"for {ENGINE_NAMES[engine]}, to {export_folder(self._out, engine)}", size)

    def add_report(self, num_prompts: int, prompts: RunPrompts) -> None:
        settings = self._recipe.eval
        is_untimed = self._recipe.has_served_target or self._placement.spec.unsupported_layers
        num_timed = 0 if is_untimed else min(settings.timed_rows, num_prompts)
        kind = "prompts" if settings.prompts else "built-in prompts"
        if prompts.is_heldout:
            kind = "conversations held out from your prompts"
        text = f"{num_prompts:,} {kind}, {num_timed} of them timed; responses of up to {settings.max_new_tokens} tokens"
        if prompts.has_too_few:
            text += ". Your prompts are too few to hold any out, so the report is not about them: pass --eval-prompts"
        self._add("report", text)

    def add_estimate(self, estimate: Estimate, num_parameters: int) -> None:
        """A budget leaves the amounts open, so its projection replaces the limits that the other lines counted."""
        work = f"{estimate.work.all_prompts:,} prompts, {estimate.steps:,} steps"
        work += f", a drafter of {num_parameters / 1e6:,.1f}M"
        memory = decimal(int(estimate.peak_memory_bytes))
        time = as_budget(round(estimate.seconds))
        self._add("plan", f"projected: {work} parameters, {time}, and {memory} on each device")
        for problem in estimate.problems:
            self._add("", f"WILL NOT FIT: {problem}")
        if self._recipe.budget:
            self._disk_bytes = min(self._disk_bytes, estimate.disk_bytes)

    def log_and_check_disk(self) -> None:
        free = free_disk(self._out)
        needed = decimal(int(self._disk_bytes))
        self._add("disk", f"about {needed} more, of {decimal(free)} free")
        logger.info("\n".join(self._lines))
        if self._disk_bytes > free and not self._is_elsewhere:
            raise DraftsmithError(
                f"The disk is too full: this run needs about {needed} in {self._out}, and {decimal(free)} is free. "
                "Free some space, or pass another --out."
            )

    def _describe_training(self, settings: TrainSettings, steps: int, num_examples: int) -> str:
        text = f"{steps:,} steps of {settings.batch_rows} examples"
        if settings.minutes == BY_BUDGET and not settings.max_steps:
            text = f"as many steps of {settings.batch_rows} examples as the budget allows"
        elif settings.minutes and not settings.max_steps:
            text = f"{settings.minutes:g} minutes, up to {text}"
        if settings.part == "acceptance_head":
            text += ", for an acceptance head"
        else:
            text += f", with the loss {settings.objective}"
        if settings.reference:
            text += f", on the {settings.keep:.0%} of tokens where it trails the stage {settings.reference} most"
        if settings.text:
            text += f", on up to {settings.text_tokens:,} tokens of {settings.text}"
        if settings.online:
            text += f", on the target's corrections as {num_examples:,} prompts are decoded"
        if settings.part == "drafter_and_target":
            text += ". It fine-tunes the target with LoRA, and so CHANGES THE TARGET"
        busy_ranks = math.ceil(settings.batch_rows / micro_batch_size(settings, self._group))
        if busy_ranks < self._group.world_size:
            hint = "lower train.micro_batch_rows" if settings.reference else "raise train.batch_rows"
            text += f". Only {busy_ranks} of the processes have examples to train on: {hint}"
        return text

    def _add(self, label: str, text: str, disk_bytes: float = 0) -> None:
        self._lines.append(f"  {label:8}{text}")
        self._disk_bytes += disk_bytes


def log_corpus(corpus: Corpus) -> None:
    counts = Counter(corpus.manifest.counts)
    sizes = f"{len(corpus):,} examples and {counts['tokens']:,} tokens ({counts['reply_tokens']:,} in responses)"
    losses = [f" {label}: {counts[key]:,}." for key, label in _CORPUS_COUNTS.items() if counts[key]]
    logger.info("The corpus is in %s. It has %s.%s", corpus.folder, sizes, "".join(losses))
