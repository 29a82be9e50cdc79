"""Builds a corpus shard by shard. A shard has fixed prompts and seeds, so a cut-off build can go on."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from draftsmith.config.recipe import Recipe, SamplingParams
from draftsmith.corpus import magpie as own_prompts
from draftsmith.corpus.hidden_state_cache import HiddenStateCache, drop_states
from draftsmith.corpus.hidden_states import Recorder
from draftsmith.corpus.responses import ResponseGenerator, has_answer
from draftsmith.corpus.shards import MANIFEST, Manifest, shard_counts, shard_path, write_shard
from draftsmith.corpus.time_budget import rows_within
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.engine.engine import Engine, EngineClient
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import Loader
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import PromptSource, Selection, select_prompts
from draftsmith.utils.files import file_lock, fingerprint, refuse_if_stale
from draftsmith.utils.progress import progress

if TYPE_CHECKING:
    from draftsmith.corpus.server import Connection


class CorpusBuilder:
    """Making one checks all that can be checked without the target's weights, and writes nothing."""

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        target: ModelSpec,
        chat: ChatTokenizer,
        prompts: Selection | None,
        exclude: Collection[int],
    ) -> None:
        self.folder, self.settings, self.seed = folder, recipe.corpus, recipe.seed
        self.chat, self.prompts, self.exclude = chat, prompts, exclude
        stated = self.settings.model_dump(exclude={"prompts", "batch_size", "keep_states_gb", "server"})
        if self.settings.server:
            stated["server"] = True  # its address may change
        self.manifest = Manifest(
            target=target.name,
            sources=[source.path for source in self.settings.prompts],
            excluded=fingerprint({"keys": sorted(exclude)}),
            inputs={
                "target": target.revision,
                "tokenizer": target.tokenizer_digest,
                "template": chat.digest,
                "stop_ids": sorted(chat.stop_ids),
                "seed": self.seed,
                "corpus.prompts": "the target's own" if prompts is None else prompts.digest,
                **{f"corpus.{key}": value for key, value in stated.items()},
            },
        )
        self.is_finished = False
        if any(path.name != MANIFEST for path in folder.glob("[!.]*")):
            self._continue_from(Manifest.read(folder / MANIFEST))
        if not self.is_finished:
            self._check_prompts()

    def run(
        self, load_target: Loader, kept: HiddenStateCache | None = None, part: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        """Writes this part's share of the shards. Parts wait for no other, and the last one finishes the manifest."""
        settings, writes = self.settings, self.settings.given_answers < 1
        self._begin(load_target, part)
        wanted = min(settings.rows if self.prompts is None else len(self.prompts), self.manifest.budget_rows or 2**63)
        if (prompts := self.prompts) is None:
            writer, folder = self._writer(load_target, own_prompts.SAMPLING), self.folder / "prompts"
            own_prompts.write_own_prompts(writer, self.chat, folder, wanted, self.seed, self.exclude, part)
            prompts = select_prompts([PromptSource(path=str(folder))], wanted, self.seed, self.exclude)
            del writer  # and its cache
        wanted = min(wanted, len(prompts))
        shards = [range(wanted)[first : first + settings.shard_rows] for first in range(0, wanted, settings.shard_rows)]
        own = {index: shards[index] for index in part.shard(range(len(shards)))}
        missing = {index: rows for index, rows in own.items() if not shard_path(self.folder, index).exists()}
        recorder = None
        # A shard's states wait in memory until it is written, so they are recorded only if they may well fit.
        if kept and not (settings.given_answers or settings.server) and kept.fits(wanted * settings.max_new_tokens):
            recorder = Recorder(load_target(), kept.layers)
        engine = self._writer(load_target, settings, recorder) if writes and missing else None
        answering = ResponseGenerator(settings, self.seed, self.chat, engine, recorder)
        tokens = sum(shard_counts(shard_path(self.folder, index))["tokens"] for index in own.keys() - missing.keys())
        total = sum(map(len, own.values()))
        with progress("Writing the corpus", total, total - sum(map(len, missing.values()))) as advance:
            for index, numbers in missing.items():
                with file_lock(path := shard_path(self.folder, index)):  # an array of another size may own it too
                    if path.exists():
                        continue
                    rows, counts = answering.rows(prompts[numbers.start : numbers.stop], numbers.start, advance)
                    drop_states(self.folder, index)  # of a shard that was lost, and may come out otherwise now
                    if kept and recorder:
                        states, tokens = recorder.take(rows), tokens + counts["tokens"]
                        if kept.fits(tokens * min(part.world_size, len(shards))):
                            kept.write(index, states)
                    write_shard(path, rows, counts)
        self._finish(len(shards), {**prompts.counts, "conversations": wanted})
        if kept and recorder and self.is_finished and not kept.fits(self.manifest.counts["tokens"]):
            drop_states(self.folder)  # training uses all of them or none

    def _begin(self, load_target: Loader, part: ProcessGroup) -> None:
        """The part that comes first settles the manifest for the rest."""
        settings = self.settings
        server = self._connection.describe() if settings.server and settings.given_answers < 1 else None
        with file_lock(path := self.folder / MANIFEST):
            if part.world_size > 1 and path.exists():
                self._continue_from(Manifest.read(path))
            if self.manifest.server and server and any(self.folder.glob("shard-*")):
                refuse_if_stale(self.folder, self.manifest.server, server | {"model": self.manifest.server["model"]})
            if settings.minutes and settings.given_answers < 1 and not self.manifest.budget_rows:
                minutes = settings.minutes * part.world_size
                self.manifest.budget_rows = rows_within(minutes, load_target(), self.chat, settings, self.prompts)
            if not self.is_finished:
                self.manifest.shard_sizes, self.manifest.server = None, server
                self.manifest.write(path)

    def _finish(self, shards: int, counts: dict[str, int]) -> None:
        with file_lock(path := self.folder / MANIFEST):
            paths = [shard_path(self.folder, index) for index in range(shards)]
            # By listing the folder, which a network file system answers afresh.
            if not set(paths) <= set(self.folder.iterdir()):
                return
            each, totals = list(map(shard_counts, paths)), Counter[str]()
            for shard in each:
                totals.update(shard)
            self.manifest.shard_sizes, self.manifest.counts = [shard["rows"] for shard in each], counts | totals
            self.manifest.write(path)
        self.is_finished = True

    def _writer(self, load_target: Loader, sampling: SamplingParams, recorder: Recorder | None = None) -> EngineClient:
        if not self.settings.server:
            return Engine(
                load_target(), self.chat.stop_ids, autoregressive_config(sampling), recorder, self.settings.batch_size
            )
        from draftsmith.corpus.server import ServerEngine

        return ServerEngine(self._connection, sampling)

    @cached_property
    def _connection(self) -> "Connection":
        from draftsmith.corpus.server import Connection  # its client is slow to import

        assert self.settings.server
        return Connection(self.settings.server, self.chat)

    def _continue_from(self, stored: Manifest) -> None:
        mend = f" (with --corpus {self.folder} to use this corpus as it is)"
        wanted = {key: value for key, value in self.manifest.inputs.items() if key != "corpus.server"}
        refuse_if_stale(self.folder, stored.inputs, wanted, mend)
        shards = range(len(stored.shard_sizes or ()))
        self.is_finished = bool(shards) and all(shard_path(self.folder, index).exists() for index in shards)
        if not self.is_finished:
            refuse_if_stale(self.folder, stored.inputs, {"corpus.server": self.manifest.inputs.get("corpus.server")})
            # Other evaluation prompts would shift the rows of the shards still to come.
            refuse_if_stale(self.folder, {"eval.prompts": stored.excluded}, {"eval.prompts": self.manifest.excluded})
        self.manifest = stored

    def _check_prompts(self) -> None:
        settings, prompts = self.settings, self.prompts
        if settings.given_answers and not any(has_answer(conversation) for conversation in prompts or ()):
            raise DraftsmithError(
                "Nothing to learn: corpus.given_answers asks for the prompts' own answers, and they have none. "
                "Pass --prompts with answers, or set it to 0."
            )
        if settings.max_prompt_tokens is None:
            for conversation in prompts or ():
                mend = ", or set corpus.max_prompt_tokens to drop such prompts"
                self.chat.check_fits(conversation, first_prompt_messages(conversation), mend)
