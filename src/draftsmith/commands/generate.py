"""A target and its drafter that stay in memory between calls. `draftsmith.load` returns one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from draftsmith.commands.model_pair import ModelPair
from draftsmith.config.loader import validated
from draftsmith.engine.engine import Engine, Request, RequestOutput, finished_outputs
from draftsmith.engine.generation import Generation, GenerationKeywords, GenerationSettings
from draftsmith.engine.multi_turn import first_prompt_messages, gather_answers, stream_answers
from draftsmith.engine.output_processor import OutputProcessor
from draftsmith.engine.sampling import derive_seed
from draftsmith.engine.speculative_config import autoregressive_config, parse_schedule
from draftsmith.errors import DraftsmithError
from draftsmith.export.loading import load_drafter
from draftsmith.models.hardware import explained_out_of_memory
from draftsmith.prompts import Conversation, Message, prompt_as_conversation
from draftsmith.tune.calibration import strategy_for
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

Prompt = str | Sequence[Message]


class LoadedModel:
    """The keywords of a call override those that were given to `load`. Use it from one thread at a time."""

    @explained_out_of_memory()
    def __init__(self, pair: ModelPair, defaults: GenerationSettings) -> None:
        self._pair = pair
        self._chat = pair.chat
        self._defaults = defaults
        self._target = pair.load_target()
        self._drafter = load_drafter(pair.drafter_name, self._target) if pair.drafter_name else None
        # The last call's engine keeps its KV cache and CUDA graphs for the next call with those settings.
        self._idle_engine: dict[str, Engine] = {}

    def generate(self, prompts: Iterable[Prompt], **decoding: Unpack[GenerationKeywords]) -> list[Generation]:
        """Returns a reply for each prompt, in order. A prompt is a string or a list of messages."""
        listed = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else None
        if listed is None or any(isinstance(prompt, Mapping) for prompt in listed):
            raise DraftsmithError("generate takes a list of prompts. For just one, pass [prompt].")
        settings = self._settings(decoding)
        requests = [self._request(prompt, index, f"prompts[{index}]", settings) for index, prompt in enumerate(listed)]
        with self._engine(settings) as output:
            return self._generations(output, finished_outputs(output, requests))

    def stream(self, prompt: Prompt, **decoding: Unpack[GenerationKeywords]) -> Iterator[str]:
        """Yields the reply's text as each round accepts it. It generates only while it is iterated."""
        settings = self._settings(decoding)
        request = self._request(prompt, 0, "prompt", settings)

        def pieces() -> Iterator[str]:
            with self._engine(settings) as output:
                yield from filter(None, map(output.new_text, output.stream([request])))

        return pieces()

    def _settings(self, decoding: Mapping[str, Any]) -> GenerationSettings:
        settings = validated(GenerationSettings, self._defaults.model_dump() | dict(decoding))
        if settings.policy and not self._drafter:
            raise DraftsmithError("A policy shapes a drafter's proposals. Load the target with a drafter.")
        if settings.policy:
            parse_schedule(settings.policy)
        return settings

    def _request(self, prompt: Prompt, index: int, origin: str, settings: GenerationSettings) -> Request:
        conversation = prompt_as_conversation(prompt, origin)
        self._chat.check_fits(conversation, conversation.messages)
        seed = derive_seed(derive_seed(settings.seed, index), 0)  # that of a first turn in `draftsmith.generate`
        return Request(self._chat.encode(conversation, conversation.messages), settings.max_new_tokens, seed)

    @contextmanager
    def _engine(self, settings: GenerationSettings) -> Iterator[OutputProcessor]:
        """Lends an engine to one call, so that a call made while a stream is open disturbs neither."""
        key = settings.model_dump_json(exclude={"max_new_tokens", "seed", "stop"})
        engine = self._idle_engine.get(key)
        self._idle_engine = {}
        with explained_out_of_memory():
            engine = engine or self._new_engine(settings)
            try:
                yield OutputProcessor(engine, self._chat, settings.stop)
            finally:
                self._idle_engine = {key: engine}

    def _new_engine(self, settings: GenerationSettings) -> Engine:
        strategy = autoregressive_config(settings)
        if self._drafter:
            settings = settings.model_copy(update={"policy": settings.policy or self._pair.tuned_policy(settings)})
            strategy = strategy_for(self._drafter, settings, self._target, self._chat)
        if strategy.is_lossy:
            logger.warning("Typical acceptance is LOSSY: these replies do not follow the target's distribution.")
        ever_drafts = any(strategy.at(size).policy.depth for size in range(1, settings.batch_size + 1))
        drafter = self._drafter if ever_drafts else None
        return Engine(self._target, self._chat.stop_ids, strategy, drafter, settings.batch_size)

    def _generations(self, output: OutputProcessor, replies: Sequence[RequestOutput]) -> list[Generation]:
        if cut := sum(reply.finish == "context" for reply in replies):
            logger.warning("%d of the replies stopped at the end of the context, %d tokens.", cut, self._chat.context)
        return [Generation(output.text(one), one.token_ids, len(one.rounds), str(one.finish)) for one in replies]


def generate_once(
    pair: ModelPair,
    conversations: Sequence[Conversation],
    settings: GenerationSettings,
    on_text: Callable[[str], object] | None,
) -> list[Generation]:
    """Answers each conversation's last turn, after any earlier one that lacks an answer. `on_text` suits only one."""
    for conversation in conversations:  # before any weights load
        pair.chat.check_fits(conversation, first_prompt_messages(conversation, keep_earlier_answers=True))
    model = LoadedModel(pair, settings)
    seeds = [derive_seed(settings.seed, index) for index in range(len(conversations))]
    with model._engine(settings) as output:
        steps = stream_answers(
            output, pair.chat, conversations, seeds, settings.max_new_tokens, keep_earlier_answers=True
        )
        if on_text:

            def send(reply: RequestOutput) -> None:
                if text := output.new_text(reply):
                    on_text(text)

            answers = gather_answers(steps, on_tokens=send)
        else:
            with progress("Generating", len(conversations)) as advance:
                answers = gather_answers(steps, advance=advance)
        return model._generations(output, [replies[-1] for replies in answers])
