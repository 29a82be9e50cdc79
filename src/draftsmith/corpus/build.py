"""Builds a corpus shard by shard. A shard has fixed prompts and seeds, so a cut-off build can go on."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from draftsmith.config import Recipe
from draftsmith.corpus.budget import rows_within
from draftsmith.corpus.own_prompts import write_own_prompts
from draftsmith.corpus.states import Recorder
from draftsmith.decode.engine import Engine
from draftsmith.decode.sampling import derive_seed
from draftsmith.decode.strategy import plain_strategy
from draftsmith.decode.turns import answer, first_history, turns
from draftsmith.errors import DraftsmithError
from draftsmith.formats.corpus import MANIFEST, Manifest, Row, shard_counts, shard_path, write_shard
from draftsmith.formats.files import fingerprint, refuse_if_stale
from draftsmith.formats.states import KeptStates, drop_states
from draftsmith.progress import progress
from draftsmith.prompts import Conversation, Selection, Source, select_prompts
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.model import LanguageModel

logger = logging.getLogger(__name__)

Exchange = tuple[list[int], list[int]]  # a prompt and its reply

_COUNTS = ("rows", "tokens", "reply_tokens", "truncated_replies", "too_long", "without_answer")


class CorpusBuild:
    """Making one checks all that can be checked without the target's weights, and writes nothing."""

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        target: Checkpoint,
        chat: Chat,
        prompts: Selection | None,
        exclude: Collection[int],
    ) -> None:
        self.folder, self.settings, self.seed = folder, recipe.corpus, recipe.seed
        self.chat, self.prompts, self.exclude = chat, prompts, exclude
        stated = self.settings.model_dump(exclude={"prompts", "batch_size", "keep_states_gb"})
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

    def run(self, load_target: Callable[[], LanguageModel], kept: KeptStates | None = None) -> None:
        settings, prompts = self.settings, self.prompts
        # A fixed set is only tokenized.
        target = load_target() if settings.given_answers < 1 else None
        if target and settings.minutes and not self.manifest.budget_rows:
            self.manifest.budget_rows = rows_within(settings.minutes, target, self.chat, settings, prompts)
        wanted = min(settings.rows if prompts is None else len(prompts), self.manifest.budget_rows or settings.rows)
        engine = recorder = None
        # A shard's states wait in memory until it is written, so they are recorded only if they may well fit.
        if target and kept and not settings.given_answers and kept.fits(wanted * settings.max_new_tokens):
            recorder = Recorder(target, kept.layers)
        if target:
            engine = Engine(target, self.chat.stop_ids, plain_strategy(settings), recorder, settings.batch_size)
        self.manifest.shard_sizes = None
        self.manifest.write(self.folder / MANIFEST)
        if prompts is None:
            files = write_own_prompts(
                load_target(),
                self.chat,
                self.folder / "prompts",
                wanted,
                self.seed,
                settings.batch_size,
                self.exclude,
            )
            own = Source(path=str(files[0].parent))
            prompts = select_prompts([own], wanted, self.seed, self.exclude)
        totals, sizes = Counter(dict.fromkeys(_COUNTS, 0)), []
        wanted = min(wanted, len(prompts))
        firsts = range(0, wanted, settings.shard_rows)
        missing = [first for index, first in enumerate(firsts) if not shard_path(self.folder, index).exists()]
        left = sum(min(settings.shard_rows, wanted - first) for first in missing)
        with progress("Writing the corpus", wanted, wanted - left) as advance:
            for index, first in enumerate(firsts):
                if not (path := shard_path(self.folder, index)).exists():
                    asked = prompts[first : min(first + settings.shard_rows, wanted)]
                    rows, new_counts = self._shard(engine, asked, first, advance)
                    drop_states(self.folder, index)  # of a shard that was lost, and may come out otherwise now
                    if kept and recorder:
                        states = recorder.take(rows)
                        if kept.fits(totals["tokens"] + new_counts["tokens"]):
                            kept.write(index, states)
                        else:  # training uses all of them or none
                            drop_states(self.folder)
                    write_shard(path, rows, new_counts)
                totals.update(counts := shard_counts(path))
                sizes.append(counts["rows"])
        self.manifest.shard_sizes = sizes
        self.manifest.counts = {**prompts.counts, "conversations": wanted, **totals}
        self.manifest.write(self.folder / MANIFEST)
        self.is_finished = True
        logger.info("Corpus: %s.", ", ".join(f"{key} {count:,}" for key, count in self.manifest.counts.items()))

    def _continue_from(self, stored: Manifest) -> None:
        mend = f" (with --corpus {self.folder} to use this corpus as it is)"
        refuse_if_stale(self.folder, stored.inputs, self.manifest.inputs, mend)
        shards = range(len(stored.shard_sizes or ()))
        self.is_finished = bool(shards) and all(shard_path(self.folder, index).exists() for index in shards)
        if not self.is_finished:  # other evaluation prompts would shift the rows of the shards still to come
            refuse_if_stale(self.folder, {"eval.prompts": stored.excluded}, {"eval.prompts": self.manifest.excluded})
        self.manifest = stored

    def _check_prompts(self) -> None:
        settings, prompts = self.settings, self.prompts
        if settings.given_answers and not any(_has_answer(conversation) for conversation in prompts or ()):
            raise DraftsmithError(
                "Nothing to learn: corpus.given_answers asks for the prompts' own answers, and they have none. "
                "Pass --prompts with answers, or set it to 0."
            )
        if settings.max_prompt_tokens is None:
            for conversation in prompts or ():
                mend = ", or set corpus.max_prompt_tokens to drop such prompts"
                self.chat.check_fits(conversation, first_history(conversation), mend)

    def _shard(
        self, engine: Engine | None, conversations: list[Conversation], first: int, advance: Callable[[float], None]
    ) -> tuple[list[Row], Counter[str]]:
        settings, counts = self.settings, Counter(dict.fromkeys(_COUNTS, 0))
        longest = min(settings.max_prompt_tokens or self.chat.context, self.chat.context - 1)
        exchanges: dict[int, list[Exchange]] = {}
        asked: dict[int, Conversation] = {}
        for row, conversation in enumerate(conversations, first):
            wants_given = derive_seed(self.seed, "given", row) < settings.given_answers * 2**63
            if (
                settings.max_prompt_tokens
                and len(self.chat.encode(conversation, first_history(conversation))) > longest
            ):
                counts["too_long"] += 1
            elif wants_given and _has_answer(conversation):
                exchanges[row] = list(self._given_exchanges(conversation))
            elif engine:
                asked[row] = conversation
            else:
                counts["without_answer"] += 1
        advance(len(conversations) - len(asked))
        if engine:
            seeds = [derive_seed(self.seed, "corpus", row) for row in asked]
            ask = partial(answer, engine, self.chat, list(asked.values()), seeds, advance=advance)
            if isinstance(engine.drafter, Recorder):
                ask = partial(ask, on_tokens=engine.drafter.collect)
            answers = ask(settings.max_new_tokens)
            for row, replies in zip(asked, answers, strict=True):
                exchanges[row] = [(reply.request.prompt, reply.token_ids) for reply in replies]
        rows = []
        for row, pairs in sorted(exchanges.items()):
            counts["truncated_replies"] += sum(reply[-1] not in self.chat.stop_ids for _, reply in pairs)
            rows += join_turns(pairs, conversations[row - first])
        counts["rows"], counts["tokens"] = len(rows), sum(len(row.token_ids) for row in rows)
        counts["reply_tokens"] = sum(sum(row.reply_mask) for row in rows)
        return rows, counts

    def _given_exchanges(self, conversation: Conversation) -> Iterator[Exchange]:
        for history, given in turns(conversation):
            prompt = self.chat.encode(conversation, history)
            if not given or (room := min(self.settings.max_new_tokens, self.chat.context - len(prompt))) < 1:
                return
            if reply := self.chat.encode_answer(conversation, history, given)[:room]:
                yield prompt, reply


def join_turns(exchanges: Iterable[Exchange], conversation: Conversation) -> list[Row]:
    """Turns share a row only while each prompt begins with the very ids of the turn before.

    A template may rewrite history, and text may tokenize otherwise than it was generated. The turn then
    starts a row of its own, so that every reply is learnt after exactly the ids it followed.
    """
    rows: list[Row] = []
    for prompt, reply in exchanges:
        continues = rows and prompt[: len(rows[-1].token_ids)] == rows[-1].token_ids
        mask = rows.pop().reply_mask if continues else []
        mask = mask + [False] * (len(prompt) - len(mask)) + [True] * len(reply)
        rows.append(Row(prompt + reply, mask, conversation.key, conversation.category))
    return rows


def _has_answer(conversation: Conversation) -> bool:
    return next(turns(conversation))[1] is not None
