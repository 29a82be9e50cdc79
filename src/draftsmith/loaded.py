"""A target and its drafter that stay in memory between calls. `draftsmith.load` returns one."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from draftsmith.decode.engine import Engine, Reply
from draftsmith.decode.sampling import derive_seed
from draftsmith.decode.stop_strings import StopStrings
from draftsmith.decode.strategy import plain_strategy
from draftsmith.decode.turns import Step, first_history, gather_answers, stream_answers, turns
from draftsmith.errors import DraftsmithError
from draftsmith.eval.tuning import strategy_for
from draftsmith.formats.drafter import load_drafter
from draftsmith.generation import Generation, GenerationKeywords, GenerationSettings
from draftsmith.inference import Inference
from draftsmith.progress import progress
from draftsmith.prompts import Conversation, Message, prompt_as_conversation
from draftsmith.recipe_book import validated
from draftsmith.target.chat import Chat
from draftsmith.target.hardware import explained_out_of_memory

logger = logging.getLogger(__name__)

Prompt = str | Sequence[Message]


class LoadedModel:
    """The keywords of a call override those that were given to `load`. Use it from one thread at a time."""

    def __init__(self, pair: Inference, defaults: GenerationSettings) -> None:
        self._chat = pair.chat
        self._defaults = defaults
        self._generator = _Generator(pair)

    def generate(self, prompts: Sequence[Prompt], **decoding: Unpack[GenerationKeywords]) -> list[Generation]:
        """Returns a reply for each prompt, in order. A prompt is a string or a list of messages."""
        if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise DraftsmithError("generate takes a list of prompts. For just one, pass [prompt].")
        conversations = [prompt_as_conversation(prompt, f"prompts[{index}]") for index, prompt in enumerate(prompts)]
        _check_prompts(self._chat, conversations)
        return self._generator.generate(conversations, self._settings(decoding))

    def stream(self, prompt: Prompt, **decoding: Unpack[GenerationKeywords]) -> Iterator[str]:
        """Yields the reply's text as each round accepts it. Nothing is generated beyond what is asked for."""
        conversation = prompt_as_conversation(prompt, "prompt")
        _check_prompts(self._chat, [conversation])
        return (text for text, _ in self._generator.stream(conversation, self._settings(decoding)) if text)

    def _settings(self, decoding: Mapping[str, Any]) -> GenerationSettings:
        return validated(GenerationSettings, self._defaults.model_dump() | dict(decoding))


def generate_once(
    pair: Inference,
    conversations: Sequence[Conversation],
    settings: GenerationSettings,
    on_text: Callable[[str], object] | None,
) -> list[Generation]:
    """Checks the prompts before it loads any weights. `on_text` needs a single conversation."""
    _check_prompts(pair.chat, conversations)
    generator = _Generator(pair)
    if not on_text:
        return generator.generate(conversations, settings)
    generations = []
    for text, generation in generator.stream(conversations[0], settings):
        if text:
            on_text(text)
        if generation:
            generations.append(generation)
    return generations


class _Generator:
    @explained_out_of_memory()
    def __init__(self, pair: Inference) -> None:
        self._pair = pair
        self._chat = pair.chat
        self._target = pair.load_target()
        self._drafter = load_drafter(pair.drafter_name, self._target) if pair.drafter_name else None
        # The last call's engine keeps its KV cache and CUDA graphs for the next call with those settings.
        self._idle_engine: dict[str, Engine] = {}

    def generate(self, conversations: Sequence[Conversation], settings: GenerationSettings) -> list[Generation]:
        with self._engine(settings) as engine, progress("Generating", len(conversations)) as advance:
            answers = gather_answers(self._steps(engine, conversations, settings), advance=advance)
        return self._generations(engine, [replies[-1] for replies in answers])

    def stream(
        self, conversation: Conversation, settings: GenerationSettings
    ) -> Iterator[tuple[str, Generation | None]]:
        """Yields each round's new text, and with the last of it the whole reply."""
        # Earlier user messages that lack an answer are answered first, and those replies are not shown.
        earlier_turns = len(list(turns(conversation, keep_earlier_answers=True))) - 1
        sent = 0
        with self._engine(settings) as engine:
            for _, reply, _ in self._steps(engine, [conversation], settings):
                if earlier_turns and reply.finish != "context":
                    earlier_turns -= bool(reply.finish)
                    continue
                text = engine.text(reply)
                yield text[sent:], self._generations(engine, [reply])[0] if reply.finish else None
                sent = max(sent, len(text))

    @contextmanager
    def _engine(self, settings: GenerationSettings) -> Iterator[StopStrings]:
        """Lends an engine to one call, so that a call made while a stream is open disturbs neither."""
        key = settings.model_dump_json(exclude={"max_new_tokens", "seed", "stop"})
        engine = self._idle_engine.get(key)
        self._idle_engine = {}
        with explained_out_of_memory():
            engine = engine or self._new_engine(settings)
            try:
                yield StopStrings(engine, self._chat, settings.stop)
            finally:
                self._idle_engine = {key: engine}

    def _new_engine(self, settings: GenerationSettings) -> Engine:
        strategy = plain_strategy(settings)
        if self._drafter:
            settings = settings.model_copy(update={"policy": settings.policy or self._pair.tuned_policy(settings)})
            strategy = strategy_for(self._drafter, settings, self._target, self._chat)
        elif settings.policy:
            raise DraftsmithError("A policy shapes a drafter's proposals. Load the target with a drafter.")
        if strategy.is_lossy:
            logger.warning("Typical acceptance is LOSSY: these replies do not follow the target's distribution.")
        ever_drafts = any(strategy.at(size).policy.depth for size in range(1, settings.batch_size + 1))
        drafter = self._drafter if ever_drafts else None
        return Engine(self._target, self._chat.stop_ids, strategy, drafter, settings.batch_size)

    def _steps(
        self, engine: StopStrings, conversations: Sequence[Conversation], settings: GenerationSettings
    ) -> Iterator[Step]:
        seeds = [derive_seed(settings.seed, index) for index in range(len(conversations))]
        limit = settings.max_new_tokens
        return stream_answers(engine, self._chat, conversations, seeds, limit, keep_earlier_answers=True)

    def _generations(self, engine: StopStrings, replies: Sequence[Reply]) -> list[Generation]:
        if cut := sum(reply.finish == "context" for reply in replies):
            logger.warning("%d of the replies stopped at the end of the context, %d tokens.", cut, self._chat.context)
        return [Generation(engine.text(one), one.token_ids, len(one.rounds), str(one.finish)) for one in replies]


def _check_prompts(chat: Chat, conversations: Sequence[Conversation]) -> None:
    for conversation in conversations:
        chat.check_fits(conversation, first_history(conversation, keep_earlier_answers=True))
