"""What a whole run is projected to do and to need, which is what a dry run prints."""

import math
from typing import Any, NamedTuple

from rich.filesize import decimal

from draftsmith.config.recipe import BY_BUDGET
from draftsmith.corpus.shards import BYTES_PER_TOKEN
from draftsmith.sizing.projection import USABLE_MEMORY, Projection
from draftsmith.sizing.work import MAX_EPOCHS, Rates, Work, best_work, report_seconds
from draftsmith.train.checkpoints import checkpoints_bytes

UNLIMITED_ROWS = 10**9  # stands for `corpus.rows` until it is sized
_DEFAULT_REPORT_PROMPTS = 64


class Estimate(NamedTuple):
    rates: Rates
    work: Work
    steps: int
    corpus_tokens: float
    seconds: float
    peak_memory_bytes: float  # on each device
    disk_bytes: float
    problems: list[str]  # what will not fit, and what to do about it

    @property
    def trained_tokens(self) -> float:
        return self.work.epochs * self.corpus_tokens

    def to_dict(self) -> dict[str, Any]:
        return {
            "projected": True,
            "seconds": round(self.seconds),
            "peak_memory_gb": round(self.peak_memory_bytes / 1e9, 3),
            "disk_gb": round(self.disk_bytes / 1e9, 3),
            "prompts": self.work.all_prompts,
            "steps": self.steps,
            "problems": self.problems,
        }


def estimate(projection: Projection, budget_seconds: float | None, given_prompts: int | None = None) -> Estimate:
    """`given_prompts` is the size of a corpus that is already written."""
    limit = projection.recipe.corpus.keep_states_gb * 1e9
    for is_cached in (True, False) if limit else (False,):
        rates = projection.rates(is_cached)._replace(**{"prompt": 0.0} if given_prompts else {})
        settings = projection.recipe.eval
        report = report_seconds(rates, settings, projection.traffic, settings.rows or _DEFAULT_REPORT_PROMPTS)
        work = _work(projection, rates, budget_seconds and budget_seconds - rates.set_up - report, given_prompts)
        corpus_tokens = work.all_prompts * projection.tokens_per_prompt
        cache_bytes = corpus_tokens * projection.state_bytes_per_token * is_cached
        if cache_bytes <= limit:
            break
    checkpoints = len(projection.recipe.stages) * checkpoints_bytes(projection.num_trained)
    saved = 2 * projection.drafter.num_parameters * projection.target.devices.itemsize  # the drafter and its export
    return Estimate(
        rates=rates,
        work=work,
        steps=math.ceil(work.epochs * work.all_prompts / projection.recipe.last_stage.batch_rows),
        corpus_tokens=corpus_tokens,
        seconds=rates.set_up + work.seconds(rates) + report,
        peak_memory_bytes=max(projection.training_bytes(), projection.decoding_bytes()),
        disk_bytes=BYTES_PER_TOKEN * corpus_tokens + cache_bytes + checkpoints + saved,
        problems=_problems(projection),
    )


def _work(projection: Projection, rates: Rates, seconds: float | None, given_prompts: int | None) -> Work:
    """`seconds` is what a budget leaves for the corpus and training. The epochs are summed over the stages."""
    recipe = projection.recipe
    corpus = recipe.corpus
    prompts = given_prompts or projection.most_prompts
    own_prompts = given_prompts or projection.traffic.num_prompts
    earlier = projection.traffic.earlier_prompts
    is_open = corpus.minutes == BY_BUDGET or corpus.rows == UNLIMITED_ROWS
    if seconds is not None and is_open and not given_prompts:
        prompts = best_work(rates, max(seconds, 0), prompts, own_prompts, earlier, projection.fixed_epochs).prompts
    elif corpus.minutes and corpus.minutes != BY_BUDGET and not given_prompts:
        prompts = max(1, min(prompts, int(60 * corpus.minutes / rates.prompt)))
    corpus_only = Work(prompts, 0, max(0, prompts - own_prompts), earlier)
    epoch_seconds = corpus_only.all_prompts * rates.trained_prompt
    epochs = 0.0
    num_open = 0
    for stage in recipe.stage_settings.values():
        if stage.max_steps:
            epochs += stage.max_steps * stage.batch_rows / corpus_only.all_prompts
        elif stage.minutes == BY_BUDGET:
            num_open += 1
        else:
            epochs += min(stage.epochs, 60 * (stage.minutes or math.inf) / epoch_seconds)
    if num_open and seconds is not None:
        affordable = (seconds - corpus_only.seconds(rates)) / epoch_seconds - epochs
        epochs += min(num_open * MAX_EPOCHS, max(1, affordable))
    return corpus_only._replace(epochs=epochs)


def _problems(projection: Projection) -> list[str]:
    target = projection.target
    devices = target.devices
    usable = USABLE_MEMORY * devices.memory_bytes
    if not projection.recipe.has_served_target and target.weight_bytes / target.devices_per_copy > usable:
        advice = (
            f"Use {math.ceil(target.weight_bytes / usable / 0.6)} GPUs of one machine"
            if devices.is_gpu
            else "Use a GPU"
        )
        return [
            f"The target's weights take {decimal(int(target.weight_bytes))}, which does not fit {devices}. "
            f"{advice}, or let a vLLM server run the target (corpus.server.shared_storage_path)."
        ]
    if (needed := projection.training_bytes()) > usable:
        return [
            f"Training needs about {decimal(int(needed))} on each device, which has {decimal(int(usable))} to give. "
            "Lower train.micro_batch_rows or corpus.max_prompt_tokens, launch with recipes/accelerate/fsdp.yaml, "
            "or let a vLLM server run the target."
        ]
    return []
