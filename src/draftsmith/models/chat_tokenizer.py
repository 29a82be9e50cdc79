"""Conversations to token ids and back, the way the target is served."""

import hashlib
import json
import logging
from functools import cached_property

from jinja2 import TemplateError

from draftsmith.config.recipe import TemplateSettings
from draftsmith.errors import DraftsmithError
from draftsmith.models.introspection import context_length
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation, Message

logger = logging.getLogger(__name__)

_MARK = "DRAFTSMITH-MARK"
_ROOM_FOR_TEMPLATE = 1024


class ChatTokenizer:
    """A model without a chat template continues plain text."""

    def __init__(self, checkpoint: ModelSpec, template: TemplateSettings) -> None:
        self.tokenizer, self.template = checkpoint.tokenizer, template
        self.stop_ids = checkpoint.stop_ids
        self.context = context_length(checkpoint.config)[0]
        self._checked: set[str] = set()

    @property
    def digest(self) -> str:
        rules = json.dumps([self.tokenizer.chat_template, self.template.model_dump()], sort_keys=True)
        return hashlib.sha256(rules.encode()).hexdigest()[:16]

    @cached_property
    def end_of_turn(self) -> int:
        """Of the stop tokens, the one that the template ends an answer with."""
        history = [{"role": "user", "content": "a"}]
        return self.encode_answer(Conversation(history), history, {"role": "assistant", "content": "b"})[-1]

    def encode(self, conversation: Conversation, history: list[Message]) -> list[int]:
        """The prompt for the reply that follows `history`."""
        self._name_what_is_ignored(conversation, history)
        return self._tokenize(self._render(conversation, history))

    def encode_answer(self, conversation: Conversation, history: list[Message], answer: Message) -> list[int]:
        """A given answer, as the target would have had to write it: up to its stop token."""
        prompt = self._render(conversation, history)
        whole = self._render(conversation, [*history, answer], add_generation_prompt=False)
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else message_text(answer)
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        stops = [index for index, token in enumerate(ids) if token in self.stop_ids]
        return ids[: stops[-1] + 1] if stops else ids + sorted(self.stop_ids)[:1]

    def decode(self, token_ids: list[int], is_whole: bool = True) -> str:
        kept = [token for token in token_ids if token not in self.stop_ids]
        text = self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # A character may span tokens, and until its last one it decodes as U+FFFD.
        return text if is_whole else text.rstrip("\ufffd")

    def user_opening(self) -> list[int]:
        """All that comes before the words of a first user turn."""
        if not self.tokenizer.chat_template:
            begin = self.tokenizer.bos_token_id
            return [begin] if begin is not None else sorted(self.stop_ids)[:1] or self._tokenize("\n")
        history = [{"role": "user", "content": _MARK}]
        return self._tokenize(self._render(Conversation(history), history).partition(_MARK)[0])

    def check_fits(self, conversation: Conversation, history: list[Message], mend: str = "") -> None:
        # A token is at least a byte, so most prompts need no tokenizing to be known short enough.
        if len(json.dumps([history, conversation.tools, self.template.system])) + _ROOM_FOR_TEMPLATE < self.context:
            return
        if (length := len(self.encode(conversation, history))) >= self.context:
            raise DraftsmithError(
                f"{conversation.origin}: the prompt has {length} tokens, and the target's context of "
                f"{self.context} must hold the reply too. Shorten or remove it{mend}."
            )

    def _tokenize(self, text: str) -> list[int]:
        # A template writes BOS itself.
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template, verbose=False)

    def _render(self, conversation: Conversation, history: list[Message], add_generation_prompt: bool = True) -> str:
        messages = [message | {"content": message_text(message)} for message in history]
        if self.template.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.template.system})
        if not self.tokenizer.chat_template:
            pieces = [("" if m["role"] == "assistant" else "\n\n") + m["content"] for m in messages]
            return "".join(pieces).removeprefix("\n\n")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self.template.options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise DraftsmithError(
                f"{conversation.origin or 'template'}: the target's chat template refuses this conversation "
                f"({error}). Mend the row, or the recipe's `template` keys."
            ) from error

    def _name_what_is_ignored(self, conversation: Conversation, history: list[Message]) -> None:
        """Templates drop what they do not know without a word. Each kind is tried on its first row."""

        def warn_once(what: str, without: tuple[Conversation, list[Message]] | None) -> None:
            if what not in self._checked:
                self._checked.add(what)
                if not without or self._render(*without) == self._render(conversation, history):
                    logger.warning("The target will not see the %s in %s, or in later rows.", what, conversation.origin)

        if conversation.tools:
            warn_once("tools", (Conversation(history), history))
        if any("tool_calls" in message for message in history):
            bare = [{key: value for key, value in message.items() if key != "tool_calls"} for message in history]
            warn_once("tool calls", (conversation, bare))
        if any(isinstance(message.get("content"), list) for message in history):
            warn_once("images or other media", None)


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
