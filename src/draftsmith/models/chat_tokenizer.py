"""Turns conversations into token IDs and back, with the chat template that the target is served with."""

import json
import logging
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from huggingface_hub.errors import StrictDataclassError
from jinja2 import TemplateError

from draftsmith.config.recipe import TemplateSettings
from draftsmith.errors import DraftsmithError
from draftsmith.models.introspection import context_length
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.vision import PromptImages, run_processor
from draftsmith.prompts import Conversation, Message
from draftsmith.prompts.conversation import RESOLVED_IMAGE
from draftsmith.prompts.images import image_files
from draftsmith.utils.files import fingerprint

logger = logging.getLogger(__name__)

_PLACEHOLDER = "DRAFTSMITH-MARK"
_TEMPLATE_ALLOWANCE = 1024  # tokens that a chat template may add to a conversation


class TokenizedPrompt(NamedTuple):
    token_ids: list[int]
    images: PromptImages | None = None


class ChatTokenizer:
    """A model without a chat template continues plain text."""

    def __init__(self, spec: ModelSpec, template: TemplateSettings) -> None:
        self._spec = spec
        self.tokenizer = spec.tokenizer
        self.template = template
        self.stop_ids = spec.stop_ids
        self.max_model_len = context_length(spec.config).tokens
        self._checked_content: set[str] = set()

    @property
    def digest(self) -> str:
        # The first release had no such key, and its digests still hold.
        left_out = set() if self.template.mm_processor_kwargs else {"mm_processor_kwargs"}
        return fingerprint([self.tokenizer.chat_template, self.template.model_dump(exclude=left_out)])

    @cached_property
    def end_of_turn(self) -> int:
        """Return the stop token that the template ends an answer with."""
        messages = [{"role": "user", "content": "a"}]
        return self.encode_answer(Conversation(messages), messages, {"role": "assistant", "content": "b"})[-1]

    def encode(self, conversation: Conversation, messages: list[Message]) -> TokenizedPrompt:
        """Return the prompt for the response that follows `messages`, which are the conversation so far."""
        self._warn_of_dropped_content(conversation, messages)
        text = self._render(conversation, messages)
        files = tuple(image_files(messages))
        if not files:
            return TokenizedPrompt(self._tokenize(text))
        processor = self._spec.processor
        if text.count(processor.image_token) != len(files):
            raise DraftsmithError(
                f"{conversation.origin}: the prompt has {len(files)} image(s), but {text.count(processor.image_token)} "
                f"of the placeholder {processor.image_token}. Remove it from the text, and give images in user turns."
            )
        processor_kwargs = json.dumps(self.template.mm_processor_kwargs)
        try:
            token_ids = run_processor(processor, text, files, processor_kwargs)["input_ids"][0].tolist()
            end = len(token_ids) - token_ids[::-1].index(self._spec.image_token_id)
        except (TypeError, ValueError, StrictDataclassError) as error:
            raise DraftsmithError(
                f"{conversation.origin}: the target's processor refuses an image ({' '.join(str(error).split())}). "
                "Fix the row, or template.mm_processor_kwargs."
            ) from error
        return TokenizedPrompt(token_ids, PromptImages(files, end, processor_kwargs))

    def encode_answer(self, conversation: Conversation, messages: list[Message], answer: Message) -> list[int]:
        """Return a given answer as the target would have generated it, up to its stop token."""
        prompt = self._render(conversation, messages)
        whole = self._render(conversation, [*messages, answer], add_generation_prompt=False)
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else message_text(answer)
        token_ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        stops = [index for index, token in enumerate(token_ids) if token in self.stop_ids]
        return token_ids[: stops[-1] + 1] if stops else token_ids + sorted(self.stop_ids)[:1]

    def decode(self, token_ids: list[int], is_whole: bool = True) -> str:
        kept = [token for token in token_ids if token not in self.stop_ids]
        text = self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # A character may span tokens, and until its last one it decodes as U+FFFD.
        return text if is_whole else text.rstrip("\ufffd")

    def user_prefix(self) -> list[int]:
        """Return the tokens that come before the text of a first user turn."""
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": _PLACEHOLDER}]
            return self._tokenize(self._render(Conversation(messages), messages).partition(_PLACEHOLDER)[0])
        if self.tokenizer.bos_token_id is not None:
            return [self.tokenizer.bos_token_id]
        return sorted(self.stop_ids)[:1] or self._tokenize("\n")

    def check_fits(self, conversation: Conversation, messages: list[Message], hint: str = "") -> None:
        # A token is at least a byte, so most prompts need no tokenizing to be known to be short enough.
        most_tokens = len(json.dumps([messages, conversation.tools, self.template.system])) + _TEMPLATE_ALLOWANCE
        if most_tokens < self.max_model_len and not image_files(messages):
            return
        length = len(self.encode(conversation, messages).token_ids)
        if length >= self.max_model_len:
            raise DraftsmithError(
                f"{conversation.origin}: the prompt has {length} tokens, and the target's context of "
                f"{self.max_model_len} must hold the response too. Shorten or remove it{hint}."
            )

    @cached_property
    def _needs_content_parts(self) -> bool:
        """The templates of some multimodal models take only lists of parts, and drop a string in silence."""

        def shows(content: object) -> bool:
            with suppress(TemplateError, TypeError, ValueError):
                messages = [{"role": "user", "content": content}]
                return _PLACEHOLDER in self.tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        return not shows(_PLACEHOLDER) and shows([{"type": "text", "text": _PLACEHOLDER}])

    def _tokenize(self, text: str) -> list[int]:
        # A chat template writes BOS itself.
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template, verbose=False)

    def _render(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = True) -> str:
        if self.template.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.template.system}, *messages]
        has_images = bool(image_files(messages))
        content_of = _content_parts if has_images or self._needs_content_parts else message_text
        messages = [message | {"content": content_of(message)} for message in messages]
        # The processor may have a template of its own, where the tokenizer's knows no images.
        options = {"chat_template": self._spec.processor.chat_template} if has_images else {}
        if not (self.tokenizer.chat_template or has_images):
            text = ""
            for message in messages:
                text += message["content"] if message["role"] == "assistant" else "\n\n" + message["content"]
            return text.removeprefix("\n\n")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **options | self.template.options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise DraftsmithError(
                f"{conversation.origin or 'template'}: the target's chat template refuses this conversation "
                f"({error}). Fix the row, or the recipe's `template` keys."
            ) from error

    def _warn_of_dropped_content(self, conversation: Conversation, messages: list[Message]) -> None:
        """Chat templates drop what they do not know in silence. Each kind is tried on the first row that has it."""

        def is_first(content: str) -> bool:
            is_new = content not in self._checked_content
            self._checked_content.add(content)
            return is_new

        def warn(content: str) -> None:
            logger.warning("The target will not see the %s in %s, or in later rows.", content, conversation.origin)

        if conversation.tools and is_first("tools"):
            without_tools = self._render(Conversation(messages), messages)
            if without_tools == self._render(conversation, messages):
                warn("tools")
        if any("tool_calls" in message for message in messages) and is_first("tool calls"):
            bare = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            if self._render(conversation, bare) == self._render(conversation, messages):
                warn("tool calls")
        contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
        kinds = {part.get("type") for content in contents for part in content}
        if kinds - {"text", RESOLVED_IMAGE} and is_first("media"):
            warn("images or other media")


def _content_parts(message: Message) -> list[dict[str, str]]:
    """Return the content as the templates of multimodal models take it."""
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [
        {"type": "image"} if part["type"] == RESOLVED_IMAGE else part
        for part in parts
        if part["type"] in ("text", RESOLVED_IMAGE)
    ]


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
