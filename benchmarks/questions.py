"""What the acceptance benchmarks share: short questions, and the target's greedy replies for drafters to replay."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from draftsmith.config import Runtime, Sampling, Template
from draftsmith.decode.engine import Engine, Reply, Request
from draftsmith.decode.replay import Replay, Transcript
from draftsmith.decode.strategy import PolicySpec, choose_strategy, plain_strategy
from draftsmith.decode.turns import first_history
from draftsmith.drafters.base import Drafter
from draftsmith.eval.statistics import PromptCounts
from draftsmith.formats.files import whole_or_absent
from draftsmith.prompts import Conversation, Source, select_prompts
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.hardware import choose_hardware
from draftsmith.target.model import LanguageModel

SMALL_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION_TOKENS, REPLY_TOKENS = 72, 128
_CACHE = Path("runs/replies")


class Questions:
    """The first turns of up to 72 tokens: a seeded sample of `rows` from each file, less those in `seen`."""

    def __init__(
        self,
        files: Sequence[str],
        rows: int | None,
        threads: int | None = None,
        seen: Collection[int] = (),
        seed: int = 77,
    ) -> None:
        self.checkpoint = Checkpoint(SMALL_TARGET, choose_hardware(Runtime(threads=threads)))
        self.target, self.chat = LanguageModel.load(self.checkpoint), Chat(self.checkpoint, Template())
        self.prompts: list[Conversation] = []
        for file in files:
            every = (
                Conversation(first_history(p), p.category) for p in select_prompts([Source(path=file)], None, seed)
            )
            fresh = (prompt for prompt in every if prompt.key not in seen)
            self.prompts += [p for p in fresh if self._length(p) <= QUESTION_TOKENS][:rows]
        self.transcript: Transcript | None = None
        self.requests = [Request(self.chat.encode(p, p.messages), REPLY_TOKENS) for p in self.prompts]

    def engine(self, drafter: Drafter | None, policy: str = "", batch_size: int = 1) -> Engine:
        strategy = (
            choose_strategy(PolicySpec.parse(policy), drafter, Sampling()) if drafter else plain_strategy(Sampling())
        )
        return Engine(self.target, self.chat.stop_ids, strategy, drafter, batch_size)

    def transcribe(self, layers: Collection[int]) -> None:
        """The replies are kept on disk, since writing them is the slow part."""
        if self.transcript and self.transcript.features.keys() >= set(layers):
            return
        path = _CACHE / f"{self.checkpoint.revision}-{self.target.hardware.describe()['dtype']}.pt"
        known = torch.load(path) if path.exists() else {}
        if missing := [request for request in self.requests if tuple(request.prompt) not in known]:
            replies = self.engine(None, batch_size=96).generate(missing)
            known |= {tuple(reply.request.prompt): reply.token_ids for reply in replies}
            with whole_or_absent(path) as partial:
                torch.save(known, partial)
        replies = [Reply(0, request, known[tuple(request.prompt)]) for request in self.requests]
        self.transcript = Transcript(self.target, replies, layers)

    def replay(self, drafter: Drafter, policy: str) -> list[Reply]:
        return Replay(self.target, self.transcript, self.engine(drafter, policy).strategy, drafter, 64).run()

    def _length(self, prompt: Conversation) -> int:
        return len(self.checkpoint.tokenizer.encode(prompt.messages[-1]["content"], add_special_tokens=False))


def counts_of(replies: Sequence[Reply]) -> list[PromptCounts]:
    return [PromptCounts.of(reply.index, "", [reply]) for reply in replies]


def with_interval(figures: dict, name: str, sign: str = "") -> str:
    low, high = figures[f"{name}_ci"]
    return f"{figures[name]:{sign}.2f} [{low:{sign}.2f}, {high:{sign}.2f}]"
