"""Renders and measures every turn of a command's prompts, before any weights are loaded."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from draftsmith.engine.multi_turn import turns
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_template import PLACEHOLDER, PromptError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation, Message, PromptSource
from draftsmith.prompts.conversation import RESOLVED_IMAGE
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)


def longest_prompt(chat: ChatTokenizer, max_prompt_tokens: int) -> int:
    return min(max_prompt_tokens, chat.max_model_len - 1)


class PromptCheck:
    """With `max_prompt_tokens`, a conversation whose first prompt is longer is dropped, and is no error."""

    def __init__(
        self,
        chat: ChatTokenizer,
        sources: Sequence[PromptSource] = (),
        max_prompt_tokens: int | None = None,
        keep_earlier_answers: bool = False,
        length_hint: str = "",
    ) -> None:
        self._chat = chat
        self._sources = sources
        self._max_prompt_tokens = max_prompt_tokens and longest_prompt(chat, max_prompt_tokens)
        self._keep_earlier_answers = keep_earlier_answers
        self._length_hint = length_hint
        self.counts: Counter[str] = Counter()

    def usable(self, conversations: Sequence[Conversation]) -> list[int]:
        """Return the indices of those that the target can answer. The others raise, unless a source may skip rows."""
        indices = []
        first_error = None
        with progress("Checking the prompts", len(conversations), transient=True) as advance:
            for index, conversation in enumerate(conversations):
                try:
                    if self.check(conversation):
                        indices.append(index)
                except PromptError as error:
                    if not any(source.skip_bad_rows for source in self._sources):
                        hint = " To leave such rows out, pass --skip-bad-rows." if self._sources else ""
                        raise DraftsmithError(f"{error}{hint}") from error
                    self.counts["refused"] += 1
                    first_error = first_error or error
                advance(1)
        fills_context = self._max_prompt_tokens == self._chat.max_model_len - 1
        limit = "what the target's context leaves" if fills_context else "corpus.max_prompt_tokens"
        too_long = f"{self.counts['too_long']:,} prompts are over {limit} ({self._max_prompt_tokens})"
        if conversations and not indices:
            cause = f"The target can take none of the prompts. The first is {first_error}"
            advice = "Shorten them" if fills_context else "Raise it"
            raise DraftsmithError(f"Nothing to learn: all {too_long}. {advice}." if self.counts["too_long"] else cause)
        if first_error:
            logger.warning(
                "Skipped %d rows that the target cannot take, such as %s", self.counts["refused"], first_error
            )
        if self.counts["too_long"]:
            logger.warning("%s, so they are dropped.", too_long)
        if count := self.counts["outgrow_context"]:
            logger.warning("%d conversations outgrow the target's context, so their later turns are dropped.", count)
        return indices

    def keep(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        return [conversations[index] for index in self.usable(conversations)]

    def accepts(self, conversation: Conversation) -> bool:
        try:
            return self.check(conversation)
        except PromptError:
            return False

    def check(self, conversation: Conversation) -> bool:
        """Return False if it is to be dropped for its length. Raise PromptError if the target cannot take it."""
        max_model_len = self._chat.max_model_len
        lengths: list[int] = []
        for history, *_ in turns(conversation, self._keep_earlier_answers):
            length = len(self._chat.encode(conversation, history).token_ids)
            if not lengths and self._max_prompt_tokens and length > self._max_prompt_tokens:
                self.counts["too_long"] += 1
                return False
            if not lengths and length >= max_model_len:
                raise PromptError(
                    f"{conversation.origin}: the prompt has {length} tokens, and the target's context of "
                    f"{max_model_len} must hold the response too. Shorten or remove it{self._length_hint}."
                )
            if length >= max_model_len:
                self.counts["outgrow_context"] += 1
                break
            lengths.append(length)
            last_history = history
        if not conversation.raw:
            self._find_dropped_content(conversation, last_history)
        # Each turn may become an example of its own, which holds the target's responses to the turns before it.
        num_turns = len(lengths)
        num_responses = num_turns if conversation.has_tool_calls else num_turns * (num_turns + 1) // 2
        self.counts.update(turns=num_turns, prompt_tokens=sum(lengths), most_responses=num_responses)
        return True

    def _find_dropped_content(self, conversation: Conversation, messages: list[Message]) -> None:
        """Chat templates drop what they do not know in silence. Each kind is tried on the first row that has it."""

        def is_first(kind: str) -> bool:
            is_new = kind not in self._chat.probed_content
            self._chat.probed_content.add(kind)
            return is_new

        def shows(probe: list[Message], tools: list[Message] | None = conversation.tools) -> bool:
            try:
                return PLACEHOLDER in self._chat.render(replace(conversation, tools=tools), probe)
            except PromptError:  # A template that minds the probe has read it.
                return True

        def marked(role: str) -> list[Message]:
            return [each | {"content": PLACEHOLDER} if each["role"] == role else each for each in messages]

        def warn(kind: str) -> None:
            logger.warning("The target will not see the %s in %s, or in later rows.", kind, conversation.origin)

        if is_first("user") and not shows(marked("user")):
            self._chat.probed_content.remove("user")  # A second try must fail too.
            raise DraftsmithError(
                f"The target's chat template leaves out the user's text, as in {conversation.origin}. "
                "Correct the template, or the recipe's `template` keys."
            )
        function = {"type": "function", "function": {"name": PLACEHOLDER, "arguments": {}}}
        if conversation.tools and is_first("tools") and not shows(messages, [function]):
            warn("tools")
        with_marked_calls = [each | {"tool_calls": [function]} if "tool_calls" in each else each for each in messages]
        if with_marked_calls != messages and is_first("tool calls") and not shows(with_marked_calls):
            warn("tool calls")
        for role, kind in (("system", "system prompt"), ("tool", "tool results")):
            if any(each["role"] == role for each in messages) and is_first(kind) and not shows(marked(role)):
                warn(kind)
        contents = [each["content"] for each in messages if isinstance(each.get("content"), list)]
        if {part.get("type") for content in contents for part in content} - {"text", RESOLVED_IMAGE} and is_first(
            "media"
        ):
            warn("images or other media")
