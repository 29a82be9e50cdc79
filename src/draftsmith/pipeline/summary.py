"""What a run is about to do, and whether the disk can hold it."""

import logging
import math
from pathlib import Path

from rich.filesize import decimal

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.distributed.data_parallel import BACKEND_NAMES, launched_backend
from draftsmith.distributed.placement import Placement
from draftsmith.errors import DraftsmithError
from draftsmith.models.hardware import Hardware
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.training_stage import TrainingStage
from draftsmith.train.checkpoints import BYTES_PER_PARAMETER, NUM_KEPT, list_checkpoints
from draftsmith.train.dataset import micro_batch_rows
from draftsmith.utils.files import free_disk

logger = logging.getLogger(__name__)

_LORA_SHARE = 0.05  # adapters seldom reach this share of a model's parameters


class RunSummary:
    def __init__(self, recipe: Recipe, out: Path, hardware: Hardware, placement: Placement) -> None:
        self.recipe, self.out, self.hardware, self.team = recipe, out, hardware, placement.group
        self._lines, self._bytes = [f"Plan for {recipe.name}, in {out}"], 0.0
        self._add(
            "target", "{0}, on {device} in {dtype}; threads: {threads}".format(recipe.target, **hardware.describe())
        )
        self._writers = (
            self.team.world_size if recipe.corpus.server else (placement.inference_group or self.team).world_size
        )
        if self.team.world_size > 1:
            where = "sharded over them in training" if placement.is_sharded else "whole in each"
            self._add(
                "launch",
                f"{self.team.world_size} processes, under {BACKEND_NAMES[launched_backend()]}; the target is {where}",
            )

    def add_corpus(self, rows: int, folder: Path, is_finished: bool) -> None:
        if is_finished:
            return self._add("corpus", f"{rows:,} rows, already in {folder}")
        origin = ", ".join(source.path for source in self.recipe.corpus.prompts) or "the target itself"
        limit = self.recipe.corpus.max_new_tokens
        minutes = self.recipe.corpus.minutes
        count = f"as many prompts as {minutes:g} minutes allow, up to {rows:,}," if minutes else f"{rows:,} prompts"
        text = f"{count} from {origin}; replies of up to {limit} tokens"
        if server := self.recipe.corpus.server:
            text += f", by the server at {server.url}"
        if (shards := math.ceil(rows / self.recipe.corpus.shard_rows)) < self._writers:
            text += f". Only {shards} of the processes have a shard to write: lower corpus.shard_rows"
        return self._add("corpus", text, 4 * rows * limit)

    def add_states(self, states: HiddenStateCache, rows: int, corpus: Corpus | None) -> None:
        """Before the corpus is written, a prompt is taken to be as long as the longest reply."""
        tokens = corpus.manifest.counts["tokens"] if corpus else 2 * rows * self.recipe.corpus.max_new_tokens
        size = tokens * states.bytes_per_token
        if not corpus:
            size = min(size, int(states.limit))
            return self._add("states", f"the target's, kept beside the corpus if they fit: up to {decimal(size)}", size)
        if not states.fits(tokens):
            return self._add("states", f"computed at each step, since {decimal(size)} is over corpus.keep_states_gb")
        is_kept = all(map(states.has, range(len(corpus.shard_sizes))))
        return self._add("states", f"the target's, kept beside the corpus: {decimal(size)}", 0 if is_kept else size)

    def add_stage(self, stage: TrainingStage, rows: int, parameters: int) -> None:
        name, settings, steps = stage.folder.name, stage.settings, stage.planned_steps(rows)
        if stage.record.result:
            return self._add("train", f"{name}: done")
        is_timed = settings.minutes and not settings.max_steps
        text = f"{name}: " + (f"{settings.minutes:g} minutes, up to " if is_timed else "")
        text += f"{steps:,} steps of {settings.batch_rows} rows, "
        text += "an acceptance head" if settings.part == "acceptance_head" else str(settings.objective)
        if settings.reference:
            text += f", on the {settings.keep:.0%} of tokens where it trails {settings.reference} most"
        if settings.text:
            text += f", on up to {settings.text_tokens:,} tokens of {settings.text}"
        if settings.online:
            text += f", on the target's corrections as {rows:,} prompts are decoded"
        if settings.part == "drafter_and_target":
            text += ". It tunes the target with LoRA, and so CHANGES THE TARGET"
        if (busy := math.ceil(settings.batch_rows / micro_batch_rows(settings, self.team))) < self.team.world_size:
            mend = "lower train.micro_batch_rows" if settings.reference else "raise train.batch_rows"
            text += f". Only {busy} of the processes have rows to train on: {mend}"
        # One more checkpoint than are kept exists while it is being written.
        to_come = max(
            1, min(NUM_KEPT + 1, math.ceil(steps / settings.save_steps)) - len(list_checkpoints(stage.folder))
        )
        is_slight = settings.part == "acceptance_head" or (self.recipe.draft and self.recipe.drafter.lora)
        trained = parameters * (_LORA_SHARE if is_slight else 1)
        return self._add("train", text, to_come * trained * BYTES_PER_PARAMETER[launched_backend()])

    def add_export(self, start: DrafterInit, is_done: bool) -> None:
        if is_done:
            return self._add("export", "done")
        text = f"the trained {start.draft or start.family.family}, to {self.out / 'drafter'}"
        return self._add("export", text, start.outline.parameters * self.hardware.dtype.itemsize)

    def add_report(self, prompts: int) -> None:
        timed, limit = min(self.recipe.eval.timed_rows, prompts), self.recipe.eval.max_new_tokens
        self._add("report", f"{prompts:,} prompts, {timed} of them timed; replies of up to {limit} tokens")

    def state(self) -> None:
        free = free_disk(self.out)
        self._add("disk", f"about {decimal(int(self._bytes))} more, of {decimal(free)} free")
        logger.info("\n".join(self._lines))
        if self._bytes > free:
            raise DraftsmithError(
                f"The disk is too full: this run needs about {decimal(int(self._bytes))} in {self.out}, and "
                f"{decimal(free)} is free. Free some space, or pass another --out."
            )

    def _add(self, stage: str, text: str, size: float = 0) -> None:
        self._lines.append(f"  {stage:8}{text}")
        self._bytes += size
