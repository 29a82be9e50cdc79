"""Turns conversations into a shard's examples, with the target's responses or with the answers that the file gives."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftsmith.config.recipe import CorpusSettings
from draftsmith.corpus.shards import Example
from draftsmith.engine.multi_turn import collect_responses, first_prompt_messages, stream_responses, turns
from draftsmith.engine.request import EngineClient
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hidden_states import HiddenStates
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
        counts = dict.fromkeys(_COUNTS, 0)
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

        states_by_input: dict[Hashable, HiddenStates] = {}
        if self.engine:
            seeds = [derive_seed(self.seed, "corpus", index) for index in to_generate]
            prompts = list(to_generate.values())
            stream = stream_responses(self.engine, self.chat, prompts, seeds, self.settings.max_new_tokens)
            for index, outputs in zip(to_generate, collect_responses(stream, advance=advance), strict=True):
                answered[index] = [TurnTokens(out.request.prompt, out.token_ids, out.request.images) for out in outputs]
                for output in outputs:
                    if output.hidden_states:
                        example = Example(output.request.prompt + output.token_ids, [], images=output.request.images)
                        states_by_input[example.target_input] = output.hidden_states

        examples = []
        for index, own_turns in sorted(answered.items()):
            counts["truncated_replies"] += sum(turn.response[-1] not in self.chat.stop_ids for turn in own_turns)
            examples += join_turns(own_turns, conversations[index - start])
        counts["rows"] = len(examples)
        counts["tokens"] = sum(len(example.token_ids) for example in examples)
        counts["reply_tokens"] = sum(sum(example.loss_mask) for example in examples)
        if num_images := sum(len(example.images.files) for example in examples if example.images):
            counts["images"] = num_images
        hidden_states = [states_by_input[example.target_input] for example in examples] if states_by_input else []
        return GeneratedShard(examples, counts, hidden_states)

    def _is_too_long(self, conversation: Conversation) -> bool:
        if not self.settings.max_prompt_tokens:
            return False
        prompt = self.chat.encode(conversation, first_prompt_messages(conversation))
        return len(prompt.token_ids) > min(self.settings.max_prompt_tokens, self.chat.max_model_len - 1)

    def _given_turns(self, conversation: Conversation) -> Iterator[TurnTokens]:
        for history, answer in turns(conversation):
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
    for prompt, response, images in answered:
        continues = examples and prompt[: len(examples[-1].token_ids)] == examples[-1].token_ids
        loss_mask = examples.pop().loss_mask if continues else []
        loss_mask = loss_mask + [False] * (len(prompt) - len(loss_mask)) + [True] * len(response)
        examples.append(Example(prompt + response, loss_mask, conversation.key, conversation.category, images=images))
    return examples


def has_answer(conversation: Conversation) -> bool:
    return next(turns(conversation)).given_response is not None
