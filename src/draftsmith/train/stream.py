"""Online speculative decoding (arXiv 2310.07177): a step decodes the next prompts, and learns from the corrections.

The reference code trains the position after a correction, and counts a bonus token as an error. Here a token is a
lesson only if it took the place of a rejected draft.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from draftsmith.config import CorpusSettings
from draftsmith.decode.engine import Engine, Reply
from draftsmith.decode.replay import Replay, Transcript, can_replay
from draftsmith.decode.sampling import derive_seed
from draftsmith.decode.turns import answer
from draftsmith.drafters.base import Drafter
from draftsmith.formats.corpus import Row
from draftsmith.prompts import Conversation
from draftsmith.target.chat import Chat


@dataclass
class Stream:
    """Takes the place of `Batches`. Each prompt is decoded before the drafter has learnt from it."""

    engine: Engine
    frozen: Drafter  # the drafter as it began, to show what the updates gain
    chat: Chat
    prompts: Sequence[Conversation]
    settings: CorpusSettings
    seed: int
    facts: dict[str, float] = field(default_factory=dict)  # about the last step's decoding
    tokens_per_step = None  # not known beforehand

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.prompts) // self.engine.batch_size)

    def heldout(self) -> list[Row]:
        return []

    def rows(self, step: int) -> list[Row]:
        engine, first = self.engine, step % self.steps_per_epoch * self.engine.batch_size
        prompts = self.prompts[first : first + engine.batch_size]
        seeds = [derive_seed(self.seed, "stream", step, row) for row in range(len(prompts))]
        answers = answer(engine, self.chat, prompts, seeds, self.settings.max_new_tokens)
        replies = [reply for turns in answers for reply in turns]
        transcript = Transcript(engine.target, replies, self.frozen.feature_layers)
        self.facts = {
            "stream_prompts": len(prompts),
            "stream_tokens": sum(len(reply.token_ids) - 1 for reply in replies),
            "stream_rounds": sum(len(reply.rounds) for reply in replies),
        }
        if can_replay(engine.strategy, self.frozen):
            replayed = Replay(engine.target, transcript, engine.strategy, self.frozen, engine.batch_size).run()
            self.facts["stream_frozen_rounds"] = sum(len(reply.rounds) for reply in replayed)
        states = torch.cat(
            [*(transcript.features[layer] for layer in self.frozen.feature_layers), transcript.hidden], -1
        )
        keys = [prompt.key for prompt, turns in zip(prompts, answers, strict=True) for _ in turns]
        return [
            Row(reply.request.prompt + reply.token_ids, corrections(reply), key, states=states[row, : reply.length])
            for row, (reply, key) in enumerate(zip(replies, keys, strict=True))
        ]


def corrections(reply: Reply) -> list[bool]:
    """For each token of prompt and reply, whether the target put it in place of a rejected draft."""
    mask = [False] * (len(reply.request.prompt) + 1)
    for counts in reply.rounds:
        mask += [False] * counts.accepted + [counts.judged > counts.accepted]
    return mask[: reply.length]
