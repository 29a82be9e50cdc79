"""Turns conversations into a shard's examples, with the target's responses or with the answers that the file gives."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftsmith.config.recipe import CorpusSettings
from draftsmith.corpus.shards import Example
from draftsmith.engine.multi_turn import collect_responses, first_prompt_messages, stream_responses, turns
from draftsmith.engine.request import EngineClient, RequestOutput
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


class GeneratedShard(NamedTuple):
    examples: list[Example]
    counts: dict[str, int]
    hidden_states: list[HiddenStates]  # those of each example, if the engine returns any


@dataclass
class ResponseGenerator:
    settings: CorpusSettings
    seed: int
    chat: ChatTokenizer
    engine: EngineClient | None  # None if every response is a given answer

    def generate(
        self, conversations: Sequence[Conversation], start: int, advance: Callable[[float], None]
    ) -> GeneratedShard:
        """`start` is the first conversation's index in the corpus. A conversation's seed follows from its index."""
        counts = Counter(dict.fromkeys(_COUNTS, 0))
        answered: dict[int, list[TurnTokens]] = {}
        to_generate: dict[int, Conversation] = {}
        for index, conversation in enumerate(conversations, start):
            wants_given = seeded_choice(self.settings.given_answers, self.seed, "given", index)
            if self._is_too_long(conversation):
                counts["too_long"] += 1
            elif wants_given and has_answer(conversation):
                answered[index] = list(self._given_turns(conversation))
            elif self.engine:
                to_generate[index] = conversation
            else:
                counts["without_answer"] += 1
        advance(len(conversations) - len(to_generate))

        hidden_states: list[HiddenStates] = []
        for index, outputs in zip(to_generate, self._respond(to_generate, advance), strict=True):
            last = outputs[-1]
            if not last.token_ids:  # A server declined this turn.
                reason = "filtered" if last.finish_reason == "abort" else "too_long"
                counts[reason if len(outputs) == 1 else "ended_early"] += 1
            elif last.finish_reason == "context":
                counts["ended_early"] += 1
            outputs = [output for output in outputs if output.token_ids]
            answered[index] = [TurnTokens(out.request.prompt, out.token_ids, out.request.images) for out in outputs]
            hidden_states += [output.hidden_states for output in outputs if output.hidden_states]

        examples = []
        for index, own_turns in sorted(answered.items()):
            counts["truncated_replies"] += sum(turn.response[-1] not in self.chat.stop_ids for turn in own_turns)
            examples += join_turns(own_turns, conversations[index - start])
        counts["rows"] = len(examples)
        counts["tokens"] = sum(len(example.token_ids) for example in examples)
        counts["reply_tokens"] = sum(sum(example.loss_mask) for example in examples)
        if num_images := sum(len(example.images.files) for example in examples if example.images):
            counts["images"] = num_images
        if num_hits := count_hits(example.token_ids for example in examples if not example.images):
            counts["prefix_hits"] = num_hits
        return GeneratedShard(examples, counts, hidden_states)

    def _respond(
        self, conversations: dict[int, Conversation], advance: Callable[[float], None]
    ) -> list[list[RequestOutput]]:
        """Of the turns that will share an example, only the last keeps its hidden states, which cover the others."""
        if not self.engine:
            return []
        last_turns: dict[int, RequestOutput] = {}

        def drop_covered_states(output: RequestOutput) -> None:
            if output.finish_reason:
                earlier = last_turns.get(output.index)
                if earlier and _continues(earlier.request.prompt + earlier.token_ids, output.request.prompt):
                    earlier.hidden_states = None
                last_turns[output.index] = output

        seeds = [derive_seed(self.seed, "corpus", index) for index in conversations]
        prompts = list(conversations.values())
        stream = stream_responses(self.engine, self.chat, prompts, seeds, self.settings.max_new_tokens)
        return collect_responses(stream, drop_covered_states, advance)

    def _is_too_long(self, conversation: Conversation) -> bool:
        if not self.settings.max_prompt_tokens:
            return False
        prompt = self.chat.encode(conversation, first_prompt_messages(conversation))
        return len(prompt.token_ids) > min(self.settings.max_prompt_tokens, self.chat.max_model_len - 1)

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


def _continues(token_ids: list[int], next_prompt: list[int]) -> bool:
    return next_prompt[: len(token_ids)] == token_ids


def has_answer(conversation: Conversation) -> bool:
    return next(turns(conversation)).given_response is not None
