"""Turns conversations into token IDs and back, with the chat template that the target is served with."""

import json
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from huggingface_hub.errors import StrictDataclassError

from draftsmith.config.recipe import TemplateSettings
from draftsmith.models.chat_template import PLACEHOLDER, ChatTemplate, PromptError, message_text
from draftsmith.models.introspection import context_length
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.reply_parser import ReplyParser
from draftsmith.models.vision import PromptImages, run_processor
from draftsmith.prompts import Conversation, Message
from draftsmith.prompts.images import image_files
from draftsmith.utils.files import fingerprint


class TokenizedPrompt(NamedTuple):
    token_ids: list[int]
    images: PromptImages | None = None


class ChatTokenizer:
    """`now` is the time that a template may print. A run passes the time at which it began."""

    def __init__(self, spec: ModelSpec, template: TemplateSettings, now: datetime | None = None) -> None:
        self._spec = spec
        self.tokenizer = spec.tokenizer
        self.template = template
        self.stop_ids = spec.stop_ids
        self.max_model_len = context_length(spec.config).tokens
        self.probed_content: set[str] = set()  # the kinds that `PromptCheck` has tried on this template
        chat_template = ChatTemplate(spec, template, now or datetime.now())
        self.render = chat_template.render
        self.parse_reply = ReplyParser(self.tokenizer, chat_template, self.stop_ids).parse

    @property
    def digest(self) -> str:
        # The first release had no such key, and its digests still hold.
        left_out = set() if self.template.mm_processor_kwargs else {"mm_processor_kwargs"}
        return fingerprint([self.tokenizer.chat_template, self.template.model_dump(exclude=left_out)])

    @property
    def vocab_size(self) -> int:
        return self._spec.config.vocab_size

    @cached_property
    def end_of_turn(self) -> int:
        """Return the stop token that the template ends an answer with."""
        messages = [{"role": "user", "content": "a"}]
        return self.encode_answer(Conversation(messages), messages, {"role": "assistant", "content": "b"})[-1]

    def encode(self, conversation: Conversation, messages: list[Message]) -> TokenizedPrompt:
        """Return the prompt for the response that follows `messages`, which are the conversation so far."""
        if conversation.raw:
            return TokenizedPrompt(self._encode_completion(conversation))
        text = self.render(conversation, messages)
        files = tuple(image_files(messages))
        if not files:
            return TokenizedPrompt(self._tokenize(text))
        processor = self._spec.processor
        if text.count(processor.image_token) != len(files):
            raise PromptError(
                f"{conversation.origin}: the prompt has {len(files)} image(s), but {text.count(processor.image_token)} "
                f"of the placeholder {processor.image_token}. Remove it from the text, and give images in user turns."
            )
        processor_kwargs = json.dumps(self.template.mm_processor_kwargs)
        try:
            token_ids = run_processor(processor, text, files, processor_kwargs)["input_ids"][0].tolist()
            end = len(token_ids) - token_ids[::-1].index(self._spec.image_token_id)
        except (TypeError, ValueError, StrictDataclassError) as error:
            raise PromptError(
                f"{conversation.origin}: the target's processor refuses an image ({' '.join(str(error).split())}). "
                "Fix the row, or template.mm_processor_kwargs."
            ) from error
        return TokenizedPrompt(token_ids, PromptImages(files, end, processor_kwargs))

    def encode_answer(self, conversation: Conversation, messages: list[Message], answer: Message) -> list[int]:
        """Return a given answer as the target would have generated it, up to its stop token."""
        prompt = self.render(conversation, messages)
        whole = self.render(conversation, [*messages, answer], add_generation_prompt=False)
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else message_text(answer)
        token_ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        stops = [index for index, token in enumerate(token_ids) if token in self.stop_ids]
        return token_ids[: stops[-1] + 1] if stops else token_ids + sorted(self.stop_ids)[:1]

    def decode(self, token_ids: list[int]) -> str:
        kept = [token for token in token_ids if token not in self.stop_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def user_prefix(self) -> list[int]:
        """Return the tokens that come before the text of a first user turn."""
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": PLACEHOLDER}]
            return self._tokenize(self.render(Conversation(messages), messages).partition(PLACEHOLDER)[0])
        if self.tokenizer.bos_token_id is not None:
            return [self.tokenizer.bos_token_id]
        return sorted(self.stop_ids)[:1] or self._tokenize("\n")

    def _tokenize(self, text: str) -> list[int]:
        # A chat template writes BOS itself.
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template, verbose=False)

    def _encode_completion(self, conversation: Conversation) -> list[int]:
        text = message_text(conversation.messages[0])
        if conversation.raw == "text":
            has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            return self.tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)
        token_ids = json.loads(text)
        if not all(0 <= token < self.vocab_size for token in token_ids):
            raise PromptError(f"{conversation.origin}: the prompt has token IDs that the target lacks. Remove it.")
        return token_ids


class Detokenizer:
    """Decodes a response as it grows, in a time that does not depend on how long it is already."""

    _MAX_WAITS = 64  # After so many calls without a whole character at the end, the bytes are simply not valid.

    def __init__(self, chat: ChatTokenizer) -> None:
        self._decode = chat.decode
        self._sent: list[int] = []  # A token's text depends on those just before it.
        self._held: list[int] = []
        self._num_early = 0  # characters of the held tokens that have been returned already
        self._num_waits = 0

    def add(self, token_ids: list[int], is_last: bool = False) -> str:
        """Return the text that these tokens complete."""
        self._held += token_ids
        before = self._decode(self._sent)
        text = self._decode(self._sent + self._held)
        # A character may span tokens, and until its last one it decodes as U+FFFD.
        self._num_waits = self._num_waits + 1 if text.endswith("\ufffd") else 0
        new_text = text[len(before) + self._num_early :]
        if not is_last and 0 < self._num_waits < self._MAX_WAITS:
            new_text = new_text.rstrip("\ufffd")
            self._num_early += len(new_text)
            return new_text
        if len(text) > len(before):
            self._sent = self._held
        self._held = []
        self._num_early = self._num_waits = 0
        return new_text
