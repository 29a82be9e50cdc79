"""What a run is about to do, and whether the disk can hold it."""

import logging
import math
from pathlib import Path

from rich.filesize import decimal

from draftsmith.config import Recipe
from draftsmith.errors import DraftsmithError
from draftsmith.formats.files import free_disk
from draftsmith.target.hardware import Hardware
from draftsmith.train.checkpoints import KEPT, checkpoints
from draftsmith.train.stages import Stage

logger = logging.getLogger(__name__)

_CHECKPOINT_BYTES = 12  # for each parameter: its float32 value and AdamW's two moments
_LORA_SHARE = 0.05  # adapters seldom reach this share of a model's parameters


class Plan:
    def __init__(self, recipe: Recipe, out: Path, hardware: Hardware) -> None:
        self.recipe, self.out, self.hardware = recipe, out, hardware
        self._lines, self._bytes = [f"Plan for {recipe.name}, in {out}"], 0.0
        self._add(
            "target", "{0}, on {device} in {dtype}; threads: {threads}".format(recipe.target, **hardware.describe())
        )

    def add_corpus(self, rows: int, folder: Path, is_finished: bool) -> None:
        if is_finished:
            return self._add("corpus", f"{rows:,} rows, already in {folder}")
        origin = ", ".join(source.path for source in self.recipe.corpus.prompts) or "the target itself"
        limit = self.recipe.corpus.max_new_tokens
        return self._add("corpus", f"{rows:,} prompts from {origin}; replies of up to {limit} tokens", 4 * rows * limit)

    def add_stage(self, stage: Stage, rows: int, parameters: int) -> None:
        name, settings, steps = stage.folder.name, stage.settings, stage.planned_steps(rows)
        if stage.record.result:
            return self._add("train", f"{name}: done")
        text = f"{name}: {steps:,} steps of {settings.batch_rows} rows, {settings.objective}"
        if settings.reference:
            text += f", on the {settings.keep:.0%} of tokens where it trails {settings.reference} most"
        # One more checkpoint than are kept exists while it is being written.
        to_come = max(1, min(KEPT + 1, math.ceil(steps / settings.save_steps)) - len(checkpoints(stage.folder)))
        trained = parameters * (_LORA_SHARE if self.recipe.drafter.lora else 1)
        return self._add("train", text, to_come * trained * _CHECKPOINT_BYTES)

    def add_export(self, parameters: int, is_done: bool) -> None:
        if is_done:
            return self._add("export", "done")
        text = f"the trained {self.recipe.draft or self.recipe.drafter.family}, to {self.out / 'drafter'}"
        return self._add("export", text, parameters * self.hardware.dtype.itemsize)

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
