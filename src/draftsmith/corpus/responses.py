"""Turns conversations into a shard's examples, with the target's responses or with the answers that the file gives."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftsmith.config.recipe import CorpusSettings
from draftsmith.corpus.shards import Example
from draftsmith.engine.multi_turn import Chats, first_prompt_messages, turns
from draftsmith.engine.prompt_check import longest_prompt
from draftsmith.engine.request import GroupClient, Request, RequestOutput
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.prefix_cache import count_hits
from draftsmith.models.vision import PromptImages
from draftsmith.prompts import Conversation
from draftsmith.utils.seeds import derive_seed, seeded_choice

_COUNTS = ("rows", "tokens", "reply_tokens", "truncated_replies", "too_long", "without_answer")


class TurnTokens(NamedTuple):
    prompt: list[int]
    response: list[int]
    images: PromptImages | None = None


class ShardPrompts(NamedTuple):
    number: int
    start: int  # the first conversation's index in the corpus. A conversation's seed follows from its index
    conversations: Sequence[Conversation]


class GeneratedShard(NamedTuple):
    number: int
    examples: list[Example]
    counts: dict[str, int]
    hidden_states: list[HiddenStates]  # those of each example, if the engine returns any


@dataclass
class _OpenShard:
    """Conversations go by their index in the corpus."""

    prompts: ShardPrompts
    counts: Counter[str]
    answered: dict[int, list[TurnTokens]] = field(default_factory=dict)
    outputs: dict[int, list[RequestOutput]] = field(default_factory=dict)  # for those that the target answers
    fractions_done: dict[int, float] = field(default_factory=dict)  # for those that it has not finished


@dataclass
class ResponseGenerator:
    settings: CorpusSettings
    seed: int
    chat: ChatTokenizer
    engine: GroupClient | None  # None if every response is a given answer

    def generate(self, shards: Iterable[ShardPrompts], advance: Callable[[float], None]) -> Iterator[GeneratedShard]:
        """Yield each shard once it is whole. The next is begun before that, so that the batch stays full."""
        opened = (self._open(prompts, advance) for prompts in shards)
        if not self.engine:
            yield from map(self._close, opened)
            return
        chats = Chats(self.chat, self.settings.max_new_tokens)
        places: dict[int, tuple[_OpenShard, int]] = {}  # by the index in the stream
        whole: deque[_OpenShard] = deque()

        def groups() -> Iterator[list[Request]]:
            for shard in opened:
                if not shard.outputs:
                    whole.append(shard)
                places.update(enumerate([(shard, index) for index in shard.outputs], chats.num_added))
                conversations = [shard.prompts.conversations[index - shard.prompts.start] for index in shard.outputs]
                yield chats.add(conversations, [derive_seed(self.seed, "corpus", index) for index in shard.outputs])

        for stream_index, output, fraction in map(chats.advance, self.engine.stream_groups(groups(), chats.follow_up)):
            shard, index = places[stream_index]
            advance(fraction - shard.fractions_done[index])
            shard.fractions_done[index] = fraction
            if output.finish_reason:
                _add_turn(shard.outputs[index], output)
            if not chats.is_open(stream_index):
                del places[stream_index], shard.fractions_done[index]
                if not shard.fractions_done:
                    whole.append(shard)
            while whole:
                yield self._close(whole.popleft())
        yield from map(self._close, whole)

    def _open(self, prompts: ShardPrompts, advance: Callable[[float], None]) -> _OpenShard:
        shard = _OpenShard(prompts, Counter(dict.fromkeys(_COUNTS, 0)))
        for index, conversation in enumerate(prompts.conversations, prompts.start):
            wants_given = seeded_choice(self.settings.given_answers, self.seed, "given", index)
            if self._is_too_long(conversation):
                shard.counts["too_long"] += 1
            elif wants_given and has_answer(conversation):
                shard.answered[index] = list(self._given_turns(conversation))
            elif self.engine:
                shard.outputs[index] = []
                shard.fractions_done[index] = 0.0
            else:
                shard.counts["without_answer"] += 1
        advance(len(prompts.conversations) - len(shard.outputs))
        return shard

    def _close(self, shard: _OpenShard) -> GeneratedShard:
        counts = shard.counts
        answered = shard.answered
        given = set(answered)
        hidden_states: list[HiddenStates] = []
        for index, outputs in shard.outputs.items():
            last = outputs[-1]
            if not last.token_ids:  # A server declined this turn.
                reason = "filtered" if last.finish_reason == "abort" else "too_long"
                counts[reason if len(outputs) == 1 else "ended_early"] += 1
            elif last.finish_reason == "context":
                counts["ended_early"] += 1
            outputs = [output for output in outputs if output.token_ids]
            answered[index] = [TurnTokens(out.request.prompt, out.token_ids, out.request.images) for out in outputs]
            hidden_states += [output.hidden_states for output in outputs if output.hidden_states]
        shard.outputs.clear()  # so that the hidden states go when the result does

        examples = []
        for index, own_turns in sorted(answered.items()):
            counts["truncated_replies"] += sum(turn.response[-1] not in self.chat.stop_ids for turn in own_turns)
            joined = join_turns(own_turns, shard.prompts.conversations[index - shard.prompts.start])
            examples += [example._replace(is_given=index in given) for example in joined]
        counts["rows"] = len(examples)
        counts["tokens"] = sum(len(example.token_ids) for example in examples)
        counts["reply_tokens"] = sum(sum(example.loss_mask) for example in examples)
        if num_images := sum(len(example.images.files) for example in examples if example.images):
            counts["images"] = num_images
        if num_hits := count_hits(example.token_ids for example in examples if not example.images):
            counts["prefix_hits"] = num_hits
        return GeneratedShard(shard.prompts.number, examples, counts, hidden_states)

    def _is_too_long(self, conversation: Conversation) -> bool:
        if not self.settings.max_prompt_tokens:
            return False
        prompt = self.chat.encode(conversation, first_prompt_messages(conversation))
        return len(prompt.token_ids) > longest_prompt(self.chat, self.settings.max_prompt_tokens)

    def _given_turns(self, conversation: Conversation) -> Iterator[TurnTokens]:
        for history, answer, _ in turns(conversation):
            prompt, images = self.chat.encode(conversation, history)
            max_tokens = min(self.settings.max_new_tokens, self.chat.max_model_len - len(prompt))
            if not answer or max_tokens < 1:
                return
            if response := self.chat.encode_answer(conversation, history, answer)[:max_tokens]:
                yield TurnTokens(prompt, response, images)


def join_turns(answered: Iterable[TurnTokens], conversation: Conversation) -> list[Example]:
    """Turns share an example as long as each prompt begins with exactly the tokens of the turn before.

    A template may rewrite the history, and text may not tokenize as it was generated. Such a turn starts a new
    example, so that every response is learnt after the tokens that it really followed.
    """
    examples: list[Example] = []
    key = conversation.key
    earlier_keys = tuple(conversation.turn_keys[:-1])
    for prompt, response, images in answered:
        continues = examples and _continues(examples[-1].token_ids, prompt)
        loss_mask = examples.pop().loss_mask if continues else []
        loss_mask = loss_mask + [False] * (len(prompt) - len(loss_mask)) + [True] * len(response)
        examples.append(Example(prompt + response, loss_mask, key, conversation.category, None, images, earlier_keys))
    return examples


def _add_turn(outputs: list[RequestOutput], output: RequestOutput) -> None:
    """Of the turns that will share an example, only the last keeps its hidden states, which cover the others."""
    last = outputs[-1] if outputs and output.token_ids else None  # A turn that a server declined covers nothing.
    if last and _continues(last.request.prompt + last.token_ids, output.request.prompt):
        last.hidden_states = None
    outputs.append(output)


def _continues(token_ids: list[int], next_prompt: list[int]) -> bool:
    return next_prompt[: len(token_ids)] == token_ids


def has_answer(conversation: Conversation) -> bool:
    return next(turns(conversation)).given_response is not None
