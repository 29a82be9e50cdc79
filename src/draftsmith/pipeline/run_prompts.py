"""A run saves the prompts that it chose. A later release that would choose others then leaves the run as it is."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.shards import MANIFEST
from draftsmith.errors import DraftsmithError
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.prompts import Conversation, PromptSource, Selection, files_digest, read_prompts, select_prompts
from draftsmith.utils.files import file_lock, fingerprint

PROMPTS_FOLDER = "selected-prompts"


class RunPrompts:
    """The constructor writes nothing. Call `save` once the run holds its folder's lock."""

    def __init__(self, recipe: Recipe, out: Path, needs_training_prompts: bool, takes_images: bool) -> None:
        self._recipe = recipe
        self._folder = out / PROMPTS_FOLDER
        self._unsaved: dict[Path, Selection] = {}
        # The first release saved no prompts and ignored images. Its runs go on as they began.
        is_of_first_release = (out / "corpus" / MANIFEST).exists() and not self._folder.exists()
        self._with_images = takes_images and not is_of_first_release
        every = self._load_or_select("evaluation", recipe.eval.prompts, self._select_evaluation)
        self.evaluation = every[: recipe.eval.rows]
        self.excluded = {prompt.key for prompt in every}  # Training leaves out the prompts with these keys.
        self.corpus: Selection | None = None  # Without any, the target writes its own.
        self.online: Sequence[Conversation] = []
        sources = recipe.corpus.prompts
        inputs = {"rows": recipe.corpus.rows, "excluded": sorted(self.excluded)}
        if recipe.is_online:
            self.online = self._load_or_select("online", sources, self._select_online, **inputs)
        elif sources and needs_training_prompts:
            with_images = self._with_images and not recipe.corpus.server  # The completions route takes none.
            select = partial(select_prompts, sources, recipe.corpus.rows, recipe.seed, self.excluded, with_images)
            self.corpus = self._load_or_select("corpus", sources, select, **inputs)

    def save(self) -> None:
        for path, selection in self._unsaved.items():
            with file_lock(path):  # Every job of an array has chosen the same prompts.
                if not path.exists() or Selection.load(path).has_changed_images():
                    selection.save(path, len(selection))

    def _load_or_select(
        self, purpose: str, sources: Sequence[PromptSource], select: Callable[[], Selection], **inputs: object
    ) -> Selection:
        selection = None
        digest = files_digest(sources)
        if not digest:  # Only reading a pipe or a Hub dataset tells what it holds.
            selection = select()
            digest = selection.digest
        name = fingerprint({"sources": digest, "seed": self._recipe.seed, **inputs})
        path = self._folder / f"{purpose}-{name}.jsonl"
        if path.exists() and not (saved := Selection.load(path)).has_changed_images():
            return saved
        self._unsaved[path] = selection or select()
        return self._unsaved[path]

    def _select_evaluation(self) -> Selection:
        settings = self._recipe.eval.model_copy(update={"rows": None})
        conversations, _ = evaluation_prompts(settings, self._recipe.seed, self._with_images)
        return Selection.from_conversations(conversations)

    def _select_online(self) -> Selection:
        """Keep the order of the files and any repeats, since these prompts stand for live traffic."""
        settings = self._recipe.corpus
        every = chain.from_iterable(read_prompts(source, with_images=self._with_images) for source in settings.prompts)
        kept = list(islice((prompt for prompt in every if prompt.key not in self.excluded), settings.rows))
        if not kept:
            raise DraftsmithError("No prompts are left once the evaluation prompts are set aside. Add other prompts.")
        return Selection.from_conversations(kept)
