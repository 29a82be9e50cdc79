"""Builds a corpus shard by shard. Each shard has fixed prompts and seeds, so an interrupted build can resume."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from draftsmith.config.recipe import BY_BUDGET, Minutes, Recipe, SamplingParams
from draftsmith.corpus import magpie
from draftsmith.corpus.hidden_state_cache import HiddenStateCache, delete_cached_states, move_cached_states
from draftsmith.corpus.merging import copy_shards
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.responses import ResponseGenerator, ShardPrompts, has_answer
from draftsmith.corpus.served_model import ServedModel
from draftsmith.corpus.shards import (
    MANIFEST,
    PARTS,
    VERSION_WITH_IMAGES,
    Manifest,
    shard_counts,
    shard_path,
    write_shard,
)
from draftsmith.corpus.time_budget import prompts_within
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.engine import Engine
from draftsmith.engine.prompt_check import PromptCheck
from draftsmith.engine.request import GroupClient
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation, PromptSource, Selection, select_prompts
from draftsmith.prompts.suites import pinned
from draftsmith.utils.files import file_checksum, file_lock, fingerprint, go_on_hint, refuse_if_stale
from draftsmith.utils.progress import progress
from draftsmith.utils.seeds import derive_seed

if TYPE_CHECKING:
    from draftsmith.corpus.server import ServerConnection

logger = logging.getLogger(__name__)

_SIZE_COUNTS = ("turns", "prompt_tokens", "most_responses")

TargetLoader = Callable[[], LanguageModel]


class CorpusBuilder:
    """The constructor checks all that it can without the target's weights, and writes nothing.

    Without `prompts`, the target writes its own. `exclude` holds the evaluation prompts.
    The corpus begins with a copy of `earlier`, of which `spent_rows` count towards `corpus.rows`.
    """

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        spec: ModelSpec,
        chat: ChatTokenizer,
        prompts: Selection | None,
        exclude: Sequence[Conversation],
        earlier: Corpus | None = None,
        spent_rows: int = 0,
    ) -> None:
        self.folder = folder
        self.settings = recipe.corpus
        self.seed = recipe.seed
        self.chat = chat
        self.prompts = prompts
        self.exclude = exclude
        self.earlier = earlier
        self._earlier_counts = Counter(earlier.manifest.counts if earlier else {})
        self._most_prompts = self.settings.rows - spent_rows
        self._generates = self.settings.given_answers < 1
        stated = self.settings.recorded_values(exclude={"prompts", "batch_size", "keep_states_gb", "server"})
        if self.settings.server:
            stated["server"] = True  # Its address may change.
        self.manifest = Manifest(
            target=spec.name,
            sources=[pinned(source.path) for source in self.settings.prompts],
            excluded=fingerprint({"keys": sorted({prompt.key for prompt in exclude})}),
            inputs={
                "target": spec.revision,
                "tokenizer": spec.tokenizer_digest,
                "template": chat.digest,
                "stop_ids": sorted(chat.stop_ids),
                "seed": self.seed,
                "corpus.prompts": "the target's own" if prompts is None else prompts.digest,
                **{f"corpus.{key}": value for key, value in stated.items()},
            },
        )
        if earlier:
            self.manifest.inputs[PARTS] = [earlier.digest, *earlier.parts]
            self.manifest.sources = list(dict.fromkeys(earlier.manifest.sources + self.manifest.sources))
            self.seed = derive_seed(self.seed, earlier.digest)  # Otherwise the target would write the same prompts.
        self.manifest.corpus_id = fingerprint([self.manifest.inputs, self.manifest.excluded])
        self.is_finished = False
        self.count_prompts: Callable[[], int] | None = None  # A run with a budget sets this.
        if any(path.name != MANIFEST for path in folder.glob("[!.]*")):
            self._resume_from(Manifest.read(folder / MANIFEST))
        if not self.is_finished and self.settings.given_answers and not any(map(has_answer, prompts or ())):
            raise DraftsmithError(
                "Nothing to learn: corpus.given_answers asks for the prompts' own answers, and they have none. "
                "Pass --prompts with answers, or set it to 0."
            )
        self._sizes = None if self.is_finished or prompts is None else self._measure(prompts)

    def most_tokens(self, num_prompts: int) -> int:
        """Return a bound on the size of a corpus of this many new prompts."""
        earlier = self._earlier_counts["tokens"]
        if not self._sizes:
            return earlier + num_prompts * magpie.most_conversation_tokens(self.chat, self.settings)
        whole = self._sizes["prompt_tokens"] + self._sizes["most_responses"] * self.settings.max_new_tokens
        return earlier + whole * num_prompts // self._sizes["conversations"]

    def run(
        self,
        load_target: TargetLoader,
        cache: HiddenStateCache | None = None,
        part: ProcessGroup = SINGLE_PROCESS,
        connection: "ServerConnection | None" = None,
    ) -> None:
        """Write this part's shards. No part waits for another, and the last to end completes the manifest.

        `connection` is given for a server that extracts hidden states.
        """
        settings = self.settings
        if connection:
            self._connection = connection
        self._begin(load_target, part)
        own = self._unanswered()
        num_prompts = self._most_prompts if own is None or settings.more_prompts else len(own)
        num_prompts = min(num_prompts, self._most_prompts, self.manifest.budget_rows or num_prompts)
        prompts = self._magpie_prompts(load_target, num_prompts, part) if own is None else own
        if self.prompts and num_prompts > len(prompts):
            prompts = self._with_more_prompts(prompts, self.prompts, load_target, num_prompts, part)
        num_prompts = min(num_prompts, len(prompts))
        shards = [range(0)] * len(self.earlier.shard_sizes if self.earlier else ())  # These are written already.
        for start in range(0, num_prompts, settings.shard_rows):
            shards.append(range(start, min(start + settings.shard_rows, num_prompts)))
        # Hidden states wait in memory for their shard, so they must be sure to fit.
        if cache and prompts:
            self._sizes = self._sizes or self._measure(prompts)
            if (
                settings.given_answers
                or (settings.server and not connection)
                or not cache.fits(self.most_tokens(num_prompts))
            ):
                cache = None
        self._write_shards(load_target, prompts, shards, cache, part)
        counts = {key: count for key, count in prompts.counts.items() if key not in _SIZE_COUNTS}
        counts["conversations"] = self._earlier_counts["conversations"] + num_prompts
        if self.earlier:
            counts["earlier_examples"] = len(self.earlier)
        self._finish(len(shards), counts)
        if cache and self.is_finished and not cache.fits(self.manifest.counts["tokens"]):
            delete_cached_states(self.folder)  # Training uses all of them or none.

    def _begin(self, load_target: TargetLoader, part: ProcessGroup) -> None:
        """The first part to get here writes the manifest, and the others adopt it."""
        settings = self.settings
        server = self._connection.describe() if settings.server and self._generates else None
        path = self.folder / MANIFEST
        with file_lock(path):
            if part.world_size > 1 and path.exists():
                self._resume_from(Manifest.read(path))
            stored_server = self.manifest.server
            if stored_server and server and any(self.folder.glob("shard-*")):
                refuse_if_stale(self.folder, stored_server, server | {"model": stored_server["model"]})
            if settings.minutes and self._generates and not self.manifest.budget_rows:
                self.manifest.budget_rows = self._prompts_within(settings.minutes, load_target, part)
            if not self.is_finished:
                self.manifest.shard_sizes = None
                self.manifest.server = server
                self.manifest.write(path)
                if self.earlier:
                    copy_shards([self.earlier], self.folder, self.manifest.corpus_id)
                    move_cached_states(self.earlier.folder, self.folder)

    def _unanswered(self) -> Selection | None:
        if not (self.earlier and self.prompts):
            return self.prompts
        answered = self.earlier.find_prompts(self.prompts)
        return self.prompts.take([index for index, each in enumerate(self.prompts) if each.key not in answered])

    def _prompts_within(self, minutes: Minutes, load_target: TargetLoader, part: ProcessGroup) -> int:
        if minutes == BY_BUDGET:
            assert self.count_prompts
            return self.count_prompts()
        return prompts_within(minutes * part.world_size, load_target(), self.chat, self.settings, self.prompts)

    def _magpie_prompts(
        self, load_target: TargetLoader, num_prompts: int, part: ProcessGroup, like: Sequence[Conversation] = ()
    ) -> Selection:
        folder = self.folder / "prompts"
        engine = self._new_engine(load_target, magpie.SAMPLING)
        excluded = {prompt.key for prompt in self.exclude}
        magpie.write_prompts(
            engine, self.chat, folder, num_prompts, self.seed, excluded, part, like, self.settings.varied_prompts
        )
        if not any(path.stat().st_size for path in folder.glob("*.jsonl")):
            return Selection.from_conversations([])
        return select_prompts([PromptSource(path=str(folder))], num_prompts, self.seed, self.exclude)

    def _with_more_prompts(
        self, own: Selection, like: Selection, load_target: TargetLoader, num_prompts: int, part: ProcessGroup
    ) -> Selection:
        missing = num_prompts - len(own)
        logger.info(
            "Your %s prompts are too few, so the target writes %s more like them.", f"{len(like):,}", f"{missing:,}"
        )
        written = self._magpie_prompts(load_target, missing, part, like)
        usable = filter(PromptCheck(self.chat, max_prompt_tokens=self.settings.max_prompt_tokens).accepts, written)
        prompts = Selection.from_conversations([*own, *usable])
        prompts.counts = {**own.counts, "written_prompts": len(prompts) - len(own)}
        return prompts

    def _write_shards(
        self,
        load_target: TargetLoader,
        prompts: Selection,
        shards: list[range],
        cache: HiddenStateCache | None,
        part: ProcessGroup,
    ) -> None:
        """`shards` holds the indices of each shard's prompts."""
        paths = {index: shard_path(self.folder, index) for index in part.shard(range(len(shards)))}
        written = [index for index, path in paths.items() if path.exists()]
        missing = sorted(paths.keys() - written)
        engine = self._new_engine(load_target, self.settings, cache) if self._generates and missing else None
        generator = ResponseGenerator(self.settings, self.seed, self.chat, engine)
        num_tokens = sum(self._shard_counts(paths[index])["tokens"] for index in written)
        total = sum(len(shards[index]) for index in paths)
        locks: dict[int, ExitStack] = {}

        def unwritten(held: ExitStack) -> Iterator[ShardPrompts]:
            for index in missing:
                # A job array of another size may own this shard too. All lock in ascending order, so none is stuck.
                locks[index] = held.enter_context(ExitStack())
                locks[index].enter_context(file_lock(paths[index]))
                if paths[index].exists():
                    locks.pop(index).close()
                else:
                    yield ShardPrompts(index, shards[index].start, prompts[shards[index].start : shards[index].stop])

        done = sum(len(shards[index]) for index in written)
        with progress("Writing the corpus", total, done) as advance, ExitStack() as held:
            for shard in generator.generate(unwritten(held), advance):
                index = shard.number
                delete_cached_states(self.folder, index)  # A shard that was lost may come out differently now.
                num_tokens += shard.counts["tokens"]
                if cache and cache.fits(num_tokens * min(part.world_size, len(shards))):
                    cache.write(index, [example.token_ids for example in shard.examples], shard.hidden_states)
                write_shard(paths[index], shard.examples, shard.counts, self.manifest.corpus_id)
                locks.pop(index).close()
                del shard  # Its hidden states would lie beside the next shard's.

    def _finish(self, num_shards: int, prompt_counts: dict[str, int]) -> None:
        paths = [shard_path(self.folder, index) for index in range(num_shards)]
        with file_lock(self.folder / MANIFEST):
            # A network file system answers a listing afresh, but may remember that a file was absent.
            if not set(paths) <= set(self.folder.iterdir()):
                return
            totals = Counter(prompt_counts)
            self.manifest.shard_sizes = []
            for counts in map(self._shard_counts, paths):
                totals.update(counts)
                self.manifest.shard_sizes.append(counts["rows"])
            self.manifest.counts = dict(totals)
            if self.manifest.corpus_id:
                self.manifest.shard_checksums = list(map(file_checksum, paths))
            if totals["images"]:
                self.manifest.format_version = VERSION_WITH_IMAGES
            self.manifest.write(self.folder / MANIFEST)
        self.is_finished = True

    def _new_engine(
        self, load_target: TargetLoader, sampling: SamplingParams, cache: HiddenStateCache | None = None
    ) -> GroupClient:
        if self.settings.server and cache:
            target = load_target()
            assert isinstance(target, ServedModel)
            return target.connection.engine(sampling, partial(target.from_server, aux_layer_ids=cache.aux_layer_ids))
        if self.settings.server:
            from draftsmith.corpus.server import ServerEngine

            return ServerEngine(self._connection, sampling)
        return Engine(
            load_target(),
            self.chat.stop_ids,
            autoregressive_config(sampling),
            batch_size=self.settings.batch_size,
            hidden_state_layers=cache.aux_layer_ids if cache else None,
        )

    @cached_property
    def _connection(self) -> "ServerConnection":
        from draftsmith.corpus.server import ServerConnection  # The OpenAI client is slow to import.

        assert self.settings.server
        return ServerConnection(self.settings.server, self.chat)

    def _resume_from(self, stored: Manifest) -> None:
        wanted = dict(self.manifest.inputs)
        uses_server = wanted.pop("corpus.server", None)
        hint = go_on_hint(self.folder.parent) or f" (with --corpus {self.folder} to use this corpus as it is)"
        sources = ", ".join(pinned(source.path) for source in self.settings.prompts) or "the target"
        names = {"corpus.prompts": f"the prompts from {sources}", "target": f"the weights of {self.manifest.target}"}
        refuse_if_stale(self.folder, stored.inputs, wanted, hint, names)
        shards = range(len(stored.shard_sizes or ()))
        self.is_finished = bool(shards) and all(shard_path(self.folder, index).exists() for index in shards)
        if not self.is_finished:
            refuse_if_stale(self.folder, stored.inputs, {"corpus.server": uses_server})
            # Other evaluation prompts would shift the prompts of the shards that are still to come.
            refuse_if_stale(self.folder, {"eval.prompts": stored.excluded}, {"eval.prompts": self.manifest.excluded})
        self.manifest = stored

    def _shard_counts(self, path: Path) -> dict[str, int]:
        return shard_counts(path, self.manifest.corpus_id)

    def _measure(self, prompts: Selection) -> Counter[str]:
        """A run has measured its prompts as it chose them, unless the target wrote them or an older release chose."""
        counts = Counter(prompts.counts)
        if "turns" not in counts:
            check = PromptCheck(self.chat, max_prompt_tokens=self.settings.max_prompt_tokens)
            check.usable(prompts)
            counts = check.counts
        return counts + Counter(conversations=len(prompts))
