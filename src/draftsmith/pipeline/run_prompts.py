"""A run saves the prompts that it chose. A later release that would choose others then leaves the run as it is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path

from pydantic import Field

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST
from draftsmith.engine.prompt_check import PromptCheck
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation, PromptPool, Selection, files_digest
from draftsmith.sizing.traffic import NUM_SAMPLED, Traffic
from draftsmith.utils.files import Record, file_lock, fingerprint

PROMPTS_FOLDER = "selected-prompts"

_HELDOUT_FRACTION = 0.1
_MIN_HELDOUT = 5  # Fewer give no confidence interval.
_MAX_HELDOUT = 64
_MIN_CONVERSATIONS = 5 * _MIN_HELDOUT


class ReadingRecord(Record):
    """How the run reads and renders prompts, which is settled when it begins."""

    started: datetime = Field(default_factory=datetime.now)  # A chat template may print the date.
    is_legacy: bool = False  # It began before logs were recognized, and before prompts were held out.
    ignores_images: bool = False  # It began with the first release.

    @classmethod
    def of(cls, out: Path) -> "ReadingRecord":
        folder = out / PROMPTS_FOLDER
        if (folder / "reading.json").exists():
            return cls.read(folder / "reading.json")
        has_work = (out / "corpus" / MANIFEST).exists() or (out / "stages").exists()
        has_selections = any(folder.glob("*.jsonl"))
        return cls(is_legacy=has_work or has_selections, ignores_images=has_work and not has_selections)


class RunPrompts:
    """The constructor writes nothing. Call `save` once the run holds its folder's lock.

    `earlier` is the corpus of a run that this one extends. None of its prompts is held out.
    """

    def __init__(
        self, recipe: Recipe, out: Path, spec: ModelSpec, needs_training_prompts: bool, earlier: Corpus | None = None
    ) -> None:
        self._recipe = recipe
        self._earlier = earlier
        self._num_earlier = earlier.manifest.counts["conversations"] if earlier else 0
        self._folder = out / PROMPTS_FOLDER
        self._unsaved: dict[Path, Selection] = {}
        self._reading = ReadingRecord.of(out)
        self._with_images = spec.takes_images and not self._reading.ignores_images
        self.chat = ChatTokenizer(spec, recipe.template, self._reading.started)
        reads_prompts = bool(recipe.corpus.prompts) and needs_training_prompts

        self.excluded: Sequence[Conversation] = []  # Training leaves out whatever overlaps these.
        self.has_too_few = False  # to hold any out
        if reads_prompts and not (recipe.eval.prompts or self._reading.is_legacy):
            # A corpus that was begun beside other evaluation prompts may hold any of these.
            has_other_corpus = (out / "corpus" / MANIFEST).exists() and not any(self._folder.glob("heldout-*"))
            if not has_other_corpus:
                self.excluded = self._load_or_select("heldout", self._pool_digest, self._select_heldout)
                self.has_too_few = not self.excluded
        self.is_heldout = bool(self.excluded)
        if not self.is_heldout:
            self.excluded = self._load_evaluation()
        self.corpus: Selection | None = None  # Without any, the target writes its own.
        self.online: Sequence[Conversation] = []
        self._reads_prompts = reads_prompts

    def traffic(self, kept: Corpus | None) -> Traffic:
        """Describe the training prompts. `kept` is the earlier corpus, if the new one begins with it."""
        earlier_prompts = self._num_earlier if kept else 0
        if not self._reads_prompts:
            return Traffic(earlier_prompts=earlier_prompts)
        sampling = {}
        if selected := self.corpus or self.online:
            sample, count = selected[:NUM_SAMPLED], len(selected)
        else:
            pool = self._pool
            sample = pool.draw(min(NUM_SAMPLED, len(pool)), self._recipe.seed)
            count = len(pool) - self.is_heldout * len(self.excluded)
            sampling = pool.sampling
        count -= count * len(kept.find_prompts(sample)) // len(sample) if kept else 0
        return replace(Traffic.of(sample, max(1, count), self.chat, sampling), earlier_prompts=earlier_prompts)

    def select_for_training(self, recipe: Recipe) -> None:
        """`recipe` is the run's own, with its sizes filled in."""
        self._recipe = recipe
        if self._reads_prompts:
            training = self._load_training()
            self.online, self.corpus = (training, None) if recipe.is_online else ([], training)

    def evaluation(self) -> list[Conversation]:
        """Return the report's prompts, after checking that the target can take each."""
        settings = self._recipe.eval
        return PromptCheck(self.chat, settings.prompts).keep(self.excluded[: settings.rows])

    def save(self) -> None:
        with file_lock(self._folder / "reading.json"):
            if not (self._folder / "reading.json").exists():
                self._reading.write(self._folder / "reading.json")
        for path, selection in self._unsaved.items():
            with file_lock(path):  # Every job of an array has chosen the same prompts.
                if not path.exists() or Selection.load(path).has_changed_images():
                    selection.save(path)

    def _load_or_select(
        self, purpose: str, digest: str, select: Callable[[], Selection], **inputs: object
    ) -> Selection:
        name = fingerprint({"sources": digest, "seed": self._recipe.seed, **inputs})
        path = self._folder / f"{purpose}-{name}.jsonl"
        if path.exists() and not (saved := Selection.load(path)).has_changed_images():
            return saved
        # An extension is measured on the same prompts as the run before it, unless the files have changed.
        kept = self._earlier and self._earlier.folder.parent / PROMPTS_FOLDER / path.name
        self._unsaved[path] = Selection.load(kept) if kept and purpose == "heldout" and kept.exists() else select()
        return self._unsaved[path]

    def _load_evaluation(self) -> Selection:
        sources = self._recipe.eval.prompts

        def select() -> Selection:
            prompts = evaluation_prompts(sources, self._recipe.seed, self._with_images, self._reading.is_legacy)
            return Selection.from_conversations(prompts)

        if digest := files_digest(sources):
            return self._load_or_select("evaluation", digest, select)
        selection = select()  # Only reading a pipe or a Hub dataset tells what it holds.
        return self._load_or_select("evaluation", selection.digest, lambda: selection)

    def _load_training(self) -> Selection:
        settings = self._recipe.corpus
        inputs: dict[str, object] = {"rows": settings.rows, "excluded": sorted({each.key for each in self.excluded})}
        if not self._reading.is_legacy:
            inputs["checked with"] = [self.chat.digest, self.chat.max_model_len, settings.max_prompt_tokens]
        purpose = "online" if self._recipe.is_online else "corpus"
        return self._load_or_select(purpose, self._pool_digest, self._select_training, **inputs)

    def _select_training(self) -> Selection:
        recipe = self._recipe
        self._pool.leave_out(self.excluded)
        # Online prompts stand for live traffic, so they keep their order.
        rows = recipe.corpus.rows + self._num_earlier  # The corpus passes over those that it has answered.
        selection = self._pool.first(rows) if recipe.is_online else self._pool.sample(rows, recipe.seed)
        if self._reading.is_legacy:
            return selection
        check = self._training_check()
        return selection.take(check.usable(selection), **check.counts)

    def _select_heldout(self) -> Selection:
        num_conversations = len(self._pool)
        if num_conversations < _MIN_CONVERSATIONS:
            return Selection.from_conversations([])
        count = min(_MAX_HELDOUT, max(_MIN_HELDOUT, int(_HELDOUT_FRACTION * num_conversations)))
        # What the target cannot take stays in the pool, where the check of the training prompts names it.
        drawn = self._pool.draw(min(4 * count + self._num_earlier, num_conversations), self._recipe.seed)
        answered = self._earlier.find_prompts(drawn) if self._earlier else set()
        unseen = (each for each in drawn if each.key not in answered)
        heldout = list(islice(filter(self._training_check().accepts, unseen), count))
        # Many runs of an agent on a single task overlap, and no split would keep them apart.
        is_enough = len(heldout) >= _MIN_HELDOUT and len(self._pool.overlapping(heldout)) <= num_conversations / 2
        return Selection.from_conversations(heldout if is_enough else [])

    def _training_check(self) -> PromptCheck:
        settings = self._recipe.corpus
        if self._recipe.is_online:
            return PromptCheck(self.chat, settings.prompts)
        hint = ", or set corpus.max_prompt_tokens to drop such prompts"
        return PromptCheck(self.chat, settings.prompts, settings.max_prompt_tokens, length_hint=hint)

    @cached_property
    def _pool_digest(self) -> str:
        """Only reading a pipe or a Hub dataset tells what it holds."""
        return files_digest(self._recipe.corpus.prompts) or self._pool.digest

    @cached_property
    def _pool(self) -> PromptPool:
        recipe = self._recipe
        with_images = self._with_images and not recipe.corpus.server  # The completions route takes none.
        return PromptPool(recipe.corpus.prompts, with_images, self._reading.is_legacy, recipe.is_online)
