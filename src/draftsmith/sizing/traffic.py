"""What sizing needs to know of the prompts."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from draftsmith.corpus.magpie import can_write_like
from draftsmith.corpus.prompt_variety import FOLLOW_UP_TOKENS, NUM_FOLLOW_UPS
from draftsmith.corpus.reader import Corpus
from draftsmith.engine.multi_turn import turns
from draftsmith.engine.prompt_check import PromptCheck
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation

NUM_SAMPLED = 256
_TYPICAL_RESPONSE_TOKENS = 400  # where the prompts come without responses. It is a guess


@dataclass(frozen=True)
class Traffic:
    """The defaults are for the prompts that a target writes itself."""

    num_prompts: int = 0  # that the user gave, and that are still to be answered
    prompt_tokens: float = 60  # in all turns of a conversation, on average
    longest_prompt: int = 160  # but for the longest hundredth
    turns: float = 1
    most_turns: int = 1
    response_lengths: Sequence[int] = ()  # of the responses that a request log holds
    sampling: Mapping[str, float] = field(default_factory=dict)  # the commonest value of each of the requests' keys
    can_write_more: bool = True  # like the user's prompts
    earlier_prompts: int = 0  # in the corpus of a run that is extended
    spent_rows: int = 0  # of `corpus.rows`, by that run

    @classmethod
    def of(
        cls, sample: Sequence[Conversation], num_prompts: int, chat: ChatTokenizer, sampling: Mapping[str, float]
    ) -> Self:
        prompt_lengths = []
        turn_counts = []
        response_lengths = []
        for conversation in filter(PromptCheck(chat).accepts, sample):
            own_turns = list(turns(conversation))
            given = [str(turn.given_response.get("content") or "") for turn in own_turns if turn.given_response]
            lengths = [len(chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)) for text in given]
            history = len(chat.encode(conversation, own_turns[-1].history).token_ids)
            prompt_lengths.append(max(1, history - sum(lengths[: len(own_turns) - 1])))
            turn_counts.append(len(own_turns))
            if conversation.is_request:  # A data set's answers say nothing of how long the target's are.
                response_lengths += lengths
        if not prompt_lengths:  # The run will say why none can be used.
            return cls(num_prompts)
        longest_prompt, most_turns = np.percentile([prompt_lengths, turn_counts], 99, axis=1, method="higher").tolist()
        mean_prompt, mean_turns = map(statistics.fmean, (prompt_lengths, turn_counts))
        can_write_more = any(can_write_like(conversation, chat) for conversation in sample)
        return cls(
            num_prompts, mean_prompt, longest_prompt, mean_turns, most_turns, response_lengths, sampling, can_write_more
        )

    @classmethod
    def of_corpora(cls, corpora: Sequence[Corpus]) -> Self:
        counts = sum((Counter(corpus.manifest.counts) for corpus in corpora), Counter())
        response = counts["reply_tokens"] // counts["rows"]
        prompt = counts["tokens"] / counts["rows"] - response
        lengths = (len(token_ids) for corpus in corpora for token_ids in corpus.shard(0)["token_ids"].to_pylist())
        return cls(counts["rows"], prompt, max(1, max(lengths, default=1) - response), response_lengths=[response])

    def with_follow_ups(self) -> Self:
        added = NUM_FOLLOW_UPS * FOLLOW_UP_TOKENS
        return replace(
            self,
            prompt_tokens=self.prompt_tokens + added,
            longest_prompt=self.longest_prompt + added,
            turns=self.turns + NUM_FOLLOW_UPS,
            most_turns=self.most_turns + NUM_FOLLOW_UPS,
        )

    def response_tokens(self, max_new_tokens: int) -> float:
        """Return the mean over conversations, in all their turns."""
        if self.response_lengths:
            return self.turns * max(1, statistics.mean(min(each, max_new_tokens) for each in self.response_lengths))
        typical = _TYPICAL_RESPONSE_TOKENS
        return self.turns * typical * -np.expm1(-max_new_tokens / typical)  # as if lengths were exponential

    def tokens(self, max_new_tokens: int) -> float:
        return self.prompt_tokens + self.response_tokens(max_new_tokens)

    def longest(self, max_new_tokens: int) -> int:
        return self.longest_prompt + self.most_turns * max_new_tokens
