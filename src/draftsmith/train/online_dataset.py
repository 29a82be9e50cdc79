"""Online speculative decoding (arXiv 2310.07177): a step decodes the next prompts, and learns from the corrections.

The reference code trains the position after a correction, and counts a bonus token as an error. Here a token is a
lesson only if it took the place of a rejected draft.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from draftsmith.config.recipe import CorpusSettings
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine, RequestOutput
from draftsmith.engine.multi_turn import gather_answers, stream_answers
from draftsmith.engine.replay import ReplayEngine, TargetTrace, can_replay
from draftsmith.engine.sampling import derive_seed
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation


@dataclass
class OnlineDataset:
    """Takes the place of `Batches`. Each prompt is decoded before the drafter has learnt from it."""

    engine: Engine
    frozen: Drafter  # the drafter as it began, to show what the updates gain
    chat: ChatTokenizer
    prompts: Sequence[Conversation]
    settings: CorpusSettings
    seed: int
    team: ProcessGroup
    facts: dict[str, float] = field(default_factory=dict)  # about the last step's decoding
    tokens_per_step = None  # not known beforehand

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.prompts) // self.engine.batch_size)

    def heldout(self) -> list[Example]:
        return []

    def rows(self, step: int) -> list[Example]:
        first = step % self.steps_per_epoch * self.engine.batch_size
        prompts = self.prompts[first : first + self.engine.batch_size]
        seeded = [(prompt, derive_seed(self.seed, "stream", step, row)) for row, prompt in enumerate(prompts)]
        lessons = [lesson for turns in self.team.map(seeded, self._decode) for lesson in turns]
        totals = {name: sum(counts[name] for _, counts in lessons) for name in lessons[0][1]}
        self.facts = {"stream_prompts": len(prompts), **totals}
        return [row for row, _ in lessons]

    def _decode(self, seeded: Sequence[tuple[Conversation, int]]) -> list[list[tuple[Example, dict[str, int]]]]:
        """For each prompt, a row and its counts for each turn."""
        if not seeded:
            return []
        engine, (prompts, seeds) = self.engine, zip(*seeded, strict=True)
        answers = gather_answers(stream_answers(engine, self.chat, prompts, seeds, self.settings.max_new_tokens))
        replies = [reply for turns in answers for reply in turns]
        transcript = TargetTrace(engine.target, replies, self.frozen.feature_layers)
        counts = [{"stream_tokens": len(reply.token_ids) - 1, "stream_rounds": len(reply.rounds)} for reply in replies]
        if can_replay(engine.strategy, self.frozen):
            for replayed in ReplayEngine(
                engine.target, transcript, engine.strategy, self.frozen, engine.batch_size
            ).run():
                counts[replayed.index]["stream_frozen_rounds"] = len(replayed.rounds)
        states = torch.cat(
            [*(transcript.features[layer] for layer in self.frozen.feature_layers), transcript.hidden], -1
        )
        places = itertools.count()

        def lesson(reply: RequestOutput, key: int) -> tuple[Example, dict[str, int]]:
            place = next(places)
            # Another process may train on this row, and computes its states faster than they could be sent.
            kept = states[place, : reply.length] if self.team.world_size == 1 else None
            return Example(reply.request.prompt + reply.token_ids, corrections(reply), key, states=kept), counts[place]

        return [[lesson(reply, prompt.key) for reply in turns] for prompt, turns in zip(prompts, answers, strict=True)]


def corrections(reply: RequestOutput) -> list[bool]:
    """For each token of prompt and reply, whether the target put it in place of a rejected draft."""
    mask = [False] * (len(reply.request.prompt) + 1)
    for counts in reply.rounds:
        mask += [False] * counts.accepted + [counts.judged > counts.accepted]
    return mask[: reply.length]
