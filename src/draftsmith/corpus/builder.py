"""Builds a corpus shard by shard. Each shard has fixed prompts and seeds, so an interrupted build can resume."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from draftsmith.config.recipe import Recipe, SamplingParams
from draftsmith.corpus import magpie
from draftsmith.corpus.hidden_state_cache import HiddenStateCache, delete_cached_states
from draftsmith.corpus.responses import ResponseGenerator, has_answer
from draftsmith.corpus.shards import MANIFEST, VERSION_WITH_IMAGES, Manifest, shard_counts, shard_path, write_shard
from draftsmith.corpus.time_budget import prompts_within
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.request import EngineClient
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import PromptSource, Selection, select_prompts
from draftsmith.utils.files import file_lock, fingerprint, refuse_if_stale
from draftsmith.utils.progress import progress

if TYPE_CHECKING:
    from draftsmith.corpus.server import ServerConnection

TargetLoader = Callable[[], LanguageModel]


class CorpusBuilder:
    """The constructor checks all that it can without the target's weights, and writes nothing.

    Without `prompts`, the target writes its own. `exclude` holds the keys of the evaluation prompts.
    """

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        spec: ModelSpec,
        chat: ChatTokenizer,
        prompts: Selection | None,
        exclude: Collection[int],
    ) -> None:
        self.folder = folder
        self.settings = recipe.corpus
        self.seed = recipe.seed
        self.chat = chat
        self.prompts = prompts
        self.exclude = exclude
        self._generates = self.settings.given_answers < 1
        stated = self.settings.recorded_values(exclude={"prompts", "batch_size", "keep_states_gb", "server"})
        if self.settings.server:
            stated["server"] = True  # Its address may change.
        self.manifest = Manifest(
            target=spec.name,
            sources=[source.path for source in self.settings.prompts],
            excluded=fingerprint({"keys": sorted(exclude)}),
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
        self.is_finished = False
        if any(path.name != MANIFEST for path in folder.glob("[!.]*")):
            self._resume_from(Manifest.read(folder / MANIFEST))
        if not self.is_finished:
            self._check_prompts()

    def run(
        self, load_target: TargetLoader, cache: HiddenStateCache | None = None, part: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        """Write this part's shards. No part waits for another, and the last to end completes the manifest."""
        settings = self.settings
        self._begin(load_target, part)
        num_prompts = settings.rows if self.prompts is None else len(self.prompts)
        num_prompts = min(num_prompts, self.manifest.budget_rows or num_prompts)
        prompts = self._magpie_prompts(load_target, num_prompts, part) if self.prompts is None else self.prompts
        num_prompts = min(num_prompts, len(prompts))
        starts = range(0, num_prompts, settings.shard_rows)
        shards = [range(start, min(start + settings.shard_rows, num_prompts)) for start in starts]
        # Only our engine returns hidden states. They wait in memory for their shard, so they must be likely to fit.
        if cache and (
            settings.given_answers or settings.server or not cache.fits(num_prompts * settings.max_new_tokens)
        ):
            cache = None
        self._write_shards(load_target, prompts, shards, cache, part)
        self._finish(len(shards), {**prompts.counts, "conversations": num_prompts})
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
                minutes = settings.minutes * part.world_size
                self.manifest.budget_rows = prompts_within(minutes, load_target(), self.chat, settings, self.prompts)
            if not self.is_finished:
                self.manifest.shard_sizes = None
                self.manifest.server = server
                self.manifest.write(path)

    def _magpie_prompts(self, load_target: TargetLoader, num_prompts: int, part: ProcessGroup) -> Selection:
        folder = self.folder / "prompts"
        engine = self._new_engine(load_target, magpie.SAMPLING)
        magpie.write_prompts(engine, self.chat, folder, num_prompts, self.seed, self.exclude, part)
        return select_prompts([PromptSource(path=str(folder))], num_prompts, self.seed, self.exclude)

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
        num_tokens = sum(shard_counts(paths[index])["tokens"] for index in written)
        total = sum(len(shards[index]) for index in paths)
        with progress("Writing the corpus", total, sum(len(shards[index]) for index in written)) as advance:
            for index in missing:
                with file_lock(paths[index]):  # A job array of another size may own this shard too.
                    if paths[index].exists():
                        continue
                    start = shards[index].start
                    shard = generator.generate(prompts[start : shards[index].stop], start, advance)
                    delete_cached_states(self.folder, index)  # A shard that was lost may come out differently now.
                    num_tokens += shard.counts["tokens"]
                    if cache and cache.fits(num_tokens * min(part.world_size, len(shards))):
                        cache.write(index, shard.hidden_states)
                    write_shard(paths[index], shard.examples, shard.counts)
                    del shard  # Its hidden states would lie beside the next shard's.

    def _finish(self, num_shards: int, prompt_counts: dict[str, int]) -> None:
        paths = [shard_path(self.folder, index) for index in range(num_shards)]
        with file_lock(self.folder / MANIFEST):
            # A network file system answers a listing afresh, but may remember that a file was absent.
            if not set(paths) <= set(self.folder.iterdir()):
                return
            totals = Counter[str]()
            self.manifest.shard_sizes = []
            for counts in map(shard_counts, paths):
                totals.update(counts)
                self.manifest.shard_sizes.append(counts["rows"])
            self.manifest.counts = prompt_counts | totals
            if totals["images"]:
                self.manifest.format_version = VERSION_WITH_IMAGES
            self.manifest.write(self.folder / MANIFEST)
        self.is_finished = True

    def _new_engine(
        self, load_target: TargetLoader, sampling: SamplingParams, cache: HiddenStateCache | None = None
    ) -> EngineClient:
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
        hint = f" (with --corpus {self.folder} to use this corpus as it is)"
        refuse_if_stale(self.folder, stored.inputs, wanted, hint)
        shards = range(len(stored.shard_sizes or ()))
        self.is_finished = bool(shards) and all(shard_path(self.folder, index).exists() for index in shards)
        if not self.is_finished:
            refuse_if_stale(self.folder, stored.inputs, {"corpus.server": uses_server})
            # Other evaluation prompts would shift the prompts of the shards that are still to come.
            refuse_if_stale(self.folder, {"eval.prompts": stored.excluded}, {"eval.prompts": self.manifest.excluded})
        self.manifest = stored

    def _check_prompts(self) -> None:
        prompts = self.prompts or ()
        if self.settings.given_answers and not any(map(has_answer, prompts)):
            raise DraftsmithError(
                "Nothing to learn: corpus.given_answers asks for the prompts' own answers, and they have none. "
                "Pass --prompts with answers, or set it to 0."
            )
        if self.settings.max_prompt_tokens is None:
            hint = ", or set corpus.max_prompt_tokens to drop such prompts"
            for conversation in prompts:
                self.chat.check_fits(conversation, first_prompt_messages(conversation), hint)
