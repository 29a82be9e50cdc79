"""What the acceptance benchmarks share: short questions, and the target's greedy replies for drafters to replay."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from draftsmith.config.recipe import RuntimeSettings, SamplingParams, TemplateSettings
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine, Request, RequestOutput
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.replay import ReplayEngine, TargetTrace
from draftsmith.engine.speculative_config import PolicySpec, autoregressive_config, speculative_config
from draftsmith.eval.statistics import PromptCounts
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation, PromptSource, select_prompts
from draftsmith.utils.files import atomic_write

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
        self.checkpoint = ModelSpec(SMALL_TARGET, choose_hardware(RuntimeSettings(threads=threads)))
        self.target, self.chat = LanguageModel.load(self.checkpoint), ChatTokenizer(self.checkpoint, TemplateSettings())
        self.prompts: list[Conversation] = []
        for file in files:
            every = (
                Conversation(first_prompt_messages(p), p.category)
                for p in select_prompts([PromptSource(path=file)], None, seed)
            )
            fresh = (prompt for prompt in every if prompt.key not in seen)
            self.prompts += [p for p in fresh if self._length(p) <= QUESTION_TOKENS][:rows]
        self.transcript: TargetTrace | None = None
        self.requests = [Request(self.chat.encode(p, p.messages), REPLY_TOKENS) for p in self.prompts]

    def engine(self, drafter: Drafter | None, policy: str = "", batch_size: int = 1) -> Engine:
        strategy = (
            speculative_config(PolicySpec.parse(policy), drafter, SamplingParams())
            if drafter
            else autoregressive_config(SamplingParams())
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
            with atomic_write(path) as partial:
                torch.save(known, partial)
        replies = [RequestOutput(0, request, known[tuple(request.prompt)]) for request in self.requests]
        self.transcript = TargetTrace(self.target, replies, layers)

    def replay(self, drafter: Drafter, policy: str) -> list[RequestOutput]:
        return ReplayEngine(self.target, self.transcript, self.engine(drafter, policy).strategy, drafter, 64).run()

    def _length(self, prompt: Conversation) -> int:
        return len(self.checkpoint.tokenizer.encode(prompt.messages[-1]["content"], add_special_tokens=False))


def counts_of(replies: Sequence[RequestOutput]) -> list[PromptCounts]:
    return [PromptCounts.of(reply.index, "", [reply]) for reply in replies]


def with_interval(figures: dict, name: str, sign: str = "") -> str:
    low, high = figures[f"{name}_ci"]
    return f"{figures[name]:{sign}.2f} [{low:{sign}.2f}, {high:{sign}.2f}]"
