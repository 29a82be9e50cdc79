"""Turns conversations into a shard's rows: the target's answers, or those that the file gives."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from draftsmith.config.recipe import CorpusSettings
from draftsmith.corpus.hidden_states import Recorder
from draftsmith.corpus.shards import Example
from draftsmith.engine.engine import EngineClient
from draftsmith.engine.multi_turn import first_prompt_messages, gather_answers, stream_answers, turns
from draftsmith.engine.sampling import derive_seed
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation

Exchange = tuple[list[int], list[int]]  # a prompt and its reply

_COUNTS = ("rows", "tokens", "reply_tokens", "truncated_replies", "too_long", "without_answer")


@dataclass
class ResponseGenerator:
    settings: CorpusSettings
    seed: int
    chat: ChatTokenizer
    writer: EngineClient | None  # a fixed set is only tokenized
    recorder: Recorder | None

    def rows(
        self, conversations: list[Conversation], first: int, advance: Callable[[float], None]
    ) -> tuple[list[Example], Counter[str]]:
        """`first` is the first conversation's number in the corpus, from which its seed follows."""
        settings, counts = self.settings, Counter(dict.fromkeys(_COUNTS, 0))
        longest = min(settings.max_prompt_tokens or self.chat.context, self.chat.context - 1)
        exchanges: dict[int, list[Exchange]] = {}
        asked: dict[int, Conversation] = {}
        for row, conversation in enumerate(conversations, first):
            wants_given = derive_seed(self.seed, "given", row) < settings.given_answers * 2**63
            if (
                settings.max_prompt_tokens
                and len(self.chat.encode(conversation, first_prompt_messages(conversation))) > longest
            ):
                counts["too_long"] += 1
            elif wants_given and has_answer(conversation):
                exchanges[row] = list(self._given_exchanges(conversation))
            elif self.writer:
                asked[row] = conversation
            else:
                counts["without_answer"] += 1
        advance(len(conversations) - len(asked))
        if self.writer:
            seeds = [derive_seed(self.seed, "corpus", row) for row in asked]
            collect = self.recorder.collect if self.recorder else lambda reply: None
            steps = stream_answers(self.writer, self.chat, list(asked.values()), seeds, settings.max_new_tokens)
            for row, replies in zip(asked, gather_answers(steps, collect, advance), strict=True):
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


def join_turns(exchanges: Iterable[Exchange], conversation: Conversation) -> list[Example]:
    """Turns share a row only while each prompt begins with the very ids of the turn before.

    A template may rewrite history, and text may tokenize otherwise than it was generated. The turn then
    starts a row of its own, so that every reply is learnt after exactly the ids it followed.
    """
    rows: list[Example] = []
    for prompt, reply in exchanges:
        continues = rows and prompt[: len(rows[-1].token_ids)] == rows[-1].token_ids
        mask = rows.pop().reply_mask if continues else []
        mask = mask + [False] * (len(prompt) - len(mask)) + [True] * len(reply)
        rows.append(Example(prompt + reply, mask, conversation.key, conversation.category))
    return rows


def has_answer(conversation: Conversation) -> bool:
    return next(turns(conversation))[1] is not None
