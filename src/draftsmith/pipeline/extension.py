"""`--extend` goes on from a finished run.

That run moves into a subfolder. The new one starts from its drafter, and its corpus begins with a copy of the old one.
"""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from draftsmith.config.budget import budget_seconds
from draftsmith.config.loader import built_in_recipes
from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST
from draftsmith.pipeline.recipe_file import RECIPE_FILE, resolved_recipe_path
from draftsmith.pipeline.run_prompts import PROMPTS_FOLDER
from draftsmith.pipeline.run_record import NEVER_KEPT, RUN_FILE, RunRecord, flatten
from draftsmith.utils.files import Record, run_lock, set_aside

logger = logging.getLogger(__name__)

TRIAL_FOLDER = ".trial"  # An extension's inputs are checked as if for this folder, before anything is moved.

_FILE = "extension.json"
_INPUTS = ("target", "draft", "engine", "seed", "template.", "corpus.prompts", "eval.prompts")
_MOVED = (RUN_FILE, PROMPTS_FOLDER, "corpus", "stages", "report", "drafter")


class ExtensionRecord(Record):
    earlier: str = Field(pattern=r"^earlier-\d+$")
    spent_budget: str | None = None
    spent_rows: int = 0


@dataclass(frozen=True)
class Extension:
    """A budget or a number of prompts that the user has raised is a total, of which the earlier run has spent some."""

    folder: Path  # of the earlier run
    spent_budget: str | None
    spent_rows: int

    @classmethod
    def of(cls, out: Path) -> Self | None:
        """Return the extension that the folder's run is, if it is one."""
        if not (out / _FILE).exists():
            return None
        record = ExtensionRecord.read(out / _FILE)
        return cls(out / record.earlier, record.spent_budget, record.spent_rows)

    @classmethod
    def planned(cls, out: Path, stated: Mapping[str, Any]) -> Self:
        """Return an extension of the folder's run, which is still in its place."""
        if not (out / RUN_FILE).exists():  # The first release wrote none.
            return cls(out, None, 0)
        earlier = RunRecord.read(out / RUN_FILE)
        has_new_budget = stated.get("budget") != earlier.stated.get("budget")
        corpus = cls(out, None, 0).corpus
        num_rows = corpus.manifest.counts["conversations"] if corpus else 0
        rows = stated.get("corpus.rows")
        has_more_rows = rows != earlier.stated.get("corpus.rows") and int(rows or 0) > num_rows
        return cls(out, earlier.recipe.get("budget") if has_new_budget else None, num_rows * has_more_rows)

    @cached_property
    def corpus(self) -> Corpus | None:
        return Corpus(self.folder) if (self.folder / "corpus" / MANIFEST).exists() else None

    def kept_corpus(self, target_revision: str, template: str) -> Corpus | None:
        """Return the earlier corpus if this target would have written it."""
        if not self.corpus:
            return None
        inputs = self.corpus.manifest.inputs
        if (inputs["target"], inputs["template"]) == (target_revision, template):
            return self.corpus
        logger.info("The target or its chat template has changed, so the corpus is written anew.")
        return None

    def spent_seconds(self, budget: str, on_gpu: bool) -> float:
        spent = budget_seconds(self.spent_budget, on_gpu) if self.spent_budget else 0
        return spent if spent < budget_seconds(budget, on_gpu) else 0

    def begin(self) -> "Extension | None":
        """Move the earlier run out of the way, and return the extension with that run's new folder."""
        out = self.folder
        with run_lock(out):
            if (out / "drafter").exists():  # Otherwise another job of an array has moved it.
                earlier = set_aside(out, [*_MOVED, *(path.name for path in out.glob("export-*"))])
                assert earlier
                spent = {"spent_budget": self.spent_budget, "spent_rows": self.spent_rows}
                ExtensionRecord.model_validate({"earlier": earlier.name} | spent).write(out / _FILE)
                shutil.copyfile(resolved_recipe_path(out), earlier / RECIPE_FILE)
                logger.info("The earlier run, with its drafter, report and exports, is now in %s.", earlier)
        return self.of(out)


def inheritance(out: Path) -> tuple[str | None, dict[str, Any]]:
    """Return the built-in recipe of the folder's run, and the keys that an extension of it takes over."""
    extension = Extension.of(out)
    for folder in (out, extension.folder) if extension else (out,):  # It may have been stopped right after the move.
        if (folder / RUN_FILE).exists():
            record = RunRecord.read(folder / RUN_FILE)
            keys = {key: value for key, value in flatten(record.stated) if not key.startswith(NEVER_KEPT)}
            had_fixed_sizes = not (record.is_sized or record.recipe.get("budget"))
            return record.built_in, keys | {"budget": None} if had_fixed_sizes else keys
    recorded = read_recipe_file(resolved_recipe_path(out))  # The first release did not record what was stated.
    keys = {key: value for key, value in flatten(recorded) if key.startswith(_INPUTS) and not key.startswith("drafter")}
    return recorded.get("name") if recorded.get("name") in built_in_recipes() else None, keys | {"budget": None}


def with_earlier_corpus(earlier: Corpus | None, given: Sequence[Corpus]) -> list[Corpus]:
    """Return the distinct corpora to train on."""
    held = earlier.parts if earlier else []
    corpora = [earlier, *given] if earlier and given else given
    return [corpus for digest, corpus in {each.digest: each for each in corpora}.items() if digest not in held]
