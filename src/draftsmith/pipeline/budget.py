"""Keeps a run within its budget. It times the corpus and the training before either begins, and splits the time.

The corpus's size is settled first. Training then gets whatever is left before the report, which absorbs any error.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice

import torch

from draftsmith.config.budget import as_budget
from draftsmith.config.recipe import BY_BUDGET, GREEDY
from draftsmith.corpus.hidden_states import CachedSource
from draftsmith.corpus.served_model import ServedModel
from draftsmith.corpus.shards import Example
from draftsmith.corpus.time_budget import (
    PROMPT_TOKEN_COST,
    PROMPT_WRITING_TOKENS,
    RESPONSE_TOKEN_COST,
    decode_step_seconds,
)
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.sizing.estimate import estimate
from draftsmith.sizing.projection import Projection
from draftsmith.sizing.work import Rates, best_work, report_seconds
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.time_budget import seconds_per_token
from draftsmith.utils.timer import seconds_of

logger = logging.getLogger(__name__)

_STEP_SHARE = 0.92  # of a stage's time. The rest goes to held-out examples and checkpoints
_MIN_TRAINING_SHARE = 0.1  # of the budget, however late the corpus has ended
_MAX_TIMED_EXAMPLES = 16


class Budget:
    def __init__(self, projection: Projection, seconds: float, started: float, num_report_prompts: int) -> None:
        """`started` is a `time.monotonic`. Without report prompts, the run ends with its training."""
        self.seconds = seconds
        self._projection = projection
        self._recipe = projection.recipe
        self._deadline = started + self.seconds
        self._num_report_prompts = num_report_prompts

    def leave_out(self, download: Callable[[], object]) -> None:
        started = time.monotonic()
        with suppress(DraftsmithError):  # The files may be here without a network. If not, loading them says so.
            download()
        self._deadline += time.monotonic() - started

    def count_written_corpus(self, num_prompts: int) -> None:
        """An earlier launch wrote it, and its time is projected."""
        self._deadline -= num_prompts * self._projection.rates(is_cached=False).prompt

    def corpus_prompts(
        self,
        target: LanguageModel,
        chat: ChatTokenizer,
        create_drafter: Callable[[LanguageModel], TrainableDrafter] | None,
    ) -> int:
        """Return how many prompts to answer. Without a drafter to time, its speed is projected."""
        projection = self._projection
        costs = projection.target
        corpus = self._recipe.corpus
        world_size = costs.devices.world_size
        projected = estimate(projection, self.seconds)
        cached_prompts = corpus.keep_states_gb * 1e9 / projection.state_bytes_per_token / projection.tokens_per_prompt
        is_cached = projected.work.all_prompts <= cached_prompts
        traffic = projection.corpus_traffic
        token = decode_step_seconds(target, chat, corpus, corpus.batch_size) * costs.devices_per_copy / world_size
        tokens = RESPONSE_TOKEN_COST * traffic.response_tokens(corpus.max_new_tokens)
        tokens += PROMPT_TOKEN_COST * traffic.prompt_tokens
        rates = self._measured(target, chat)._replace(prompt=tokens * token, writing=PROMPT_WRITING_TOKENS * token)
        if create_drafter:
            seconds = self._training_seconds(target, create_drafter(target), is_cached)
            rates = rates._replace(trained_prompt=seconds / world_size / _STEP_SHARE)
        most_prompts = min(
            projection.most_prompts, 0.9 * cached_prompts - traffic.earlier_prompts if is_cached else math.inf
        )
        left = max(0, self._seconds_left(rates))
        work = best_work(
            rates, left, most_prompts, traffic.num_prompts, traffic.earlier_prompts, projection.fixed_epochs
        )
        logger.info(
            "By timing, the budget allows %s prompts in %s, and then about %.2g epochs.",
            f"{work.prompts:,}",
            as_budget(work._replace(epochs=0).seconds(rates)),
            work.epochs,
        )
        return work.prompts

    def stage_minutes(self, name: str, target: LanguageModel, chat: ChatTokenizer) -> float:
        """The stages that are still to come share the time equally."""
        stages = self._recipe.stage_settings
        later = list(stages.values())[list(stages).index(name) :]
        seconds = max(self._seconds_left(self._measured(target, chat)), _MIN_TRAINING_SHARE * self.seconds)
        return _STEP_SHARE * seconds / 60 / sum(stage.minutes == BY_BUDGET for stage in later)

    def _seconds_left(self, rates: Rates) -> float:
        """Return the time until the report must begin."""
        traffic = self._projection.traffic
        report = report_seconds(rates, self._recipe.eval, traffic, self._num_report_prompts)
        return self._deadline - time.monotonic() - (report if self._num_report_prompts else 0) - rates.set_up / 2

    @torch.no_grad()
    def _measured(self, target: LanguageModel, chat: ChatTokenizer) -> Rates:
        """Time what the report does. A target that is on a server or sharded keeps its projected rates."""
        rates = self._projection.rates(is_cached=False)
        if isinstance(target, ServedModel) or not target.is_frozen:
            return rates
        token_ids = torch.tensor([self._example(target).token_ids], device=target.device)
        forward = min(seconds_of(lambda: target.forward(token_ids), target.device) for _ in range(2))
        step = decode_step_seconds(target, chat, GREEDY, batch_size=1)
        return rates._replace(decode_step=step, forward_token=forward / token_ids.numel())

    def _training_seconds(self, target: LanguageModel, drafter: TrainableDrafter, is_cached: bool) -> float:
        """Return the time for one conversation of the average length."""
        settings = self._recipe.last_stage
        per_rank = math.ceil(settings.batch_rows / self._projection.target.devices.world_size)
        examples = [self._example(target)] * min(per_rank, _MAX_TIMED_EXAMPLES)
        source = CachedSource.in_memory(target, drafter.aux_layer_ids, examples[:1]) if is_cached else None
        task = DistillationTask(drafter, target, settings.model_copy(update={"batch_rows": len(examples)}), source)
        return self._projection.tokens_per_prompt * seconds_per_token(task, lambda step: examples, timed_steps=2)

    def _example(self, target: LanguageModel) -> Example:
        length = max(2, min(round(self._projection.tokens_per_prompt), target.max_model_len))
        prompt_len = max(1, min(round(self._projection.corpus_traffic.prompt_tokens), length - 1))
        token_ids = list(islice(cycle(range(target.vocab_size)), length))
        return Example(token_ids, [position >= prompt_len for position in range(length)])
