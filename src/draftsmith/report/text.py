"""The sentences of a report, which its pages, the terminal and model cards share."""

from typing import Any

from draftsmith.config.recipe import ENGINE_NAMES
from draftsmith.drafters.families import TRAINING_FREE
from draftsmith.drafters.families.mtp import SHIPPED
from draftsmith.drafters.record import describe_change, describe_template
from draftsmith.report.schema import BUILT_IN_PROMPTS, ProjectedSpeed, Report, RivalResult, Settings
from draftsmith.runtime.execution import in_words
from draftsmith.utils.templates import figure

DEFINITIONS = {
    "rounds": "A round is one verification pass of the target. The prefill, which gives the first token, is not one.",
    "accepted_length": "The accepted length is (new tokens - responses) / rounds. It is 1 without a drafter.",
    "acceptance_rate": "The acceptance rate is the share of verified draft positions that were accepted. A round's "
    "first rejected position counts as verified.",
    "wasted_drafts": "Wasted drafts are the share of drafted tokens that were not accepted.",
    "tokens_per_second": "The speed is all new tokens over all time on the timed prompts, the prefill included.",
    "speedup": "The speedup is over the same engine without a drafter. The two take turns of a tenth of a second.",
    "chain": "Chains are replayed on the same responses, with the drafter's likeliest token at each depth.",
    "intervals": "Intervals are 95% percentile bootstrap intervals over five or more prompts or timed batches. "
    "Comparisons are paired.",
    "lossless": "Each token of the greedy responses is checked against a forward pass of the unmodified "
    "transformers model.",
}
_STARTS = {"untrained": "the untrained drafter", "undistilled": "the undistilled draft", "frozen": "the given drafter"}


def verdict(report: Report) -> list[str]:
    """Say how much is accepted, how fast it is, and whether the output is unchanged."""
    lines = [_acceptance(report), _speed(report), _output(report)]
    return [f"LOSSY. {line}" for line in lines] if report.lossy else lines


def for_serving(report: Report) -> list[str]:
    """Say what carries over to a serving engine, and up to which batch size drafting pays."""
    lines = []
    if report.served_chain and (figures := report.chain.get(str(report.served_chain))):
        lines.append(describe_chain(engine_name(report), report.served_chain, dict(figures)))
    if report.by_batch_size:
        lines.append(_paying_batch_sizes(report.by_batch_size))
    if report.ignored_settings:
        lines.append(describe_ignored(report.ignored_settings))
    return lines


def training_gain(report: Report) -> list[str]:
    """Say what is gained over the target's own MTP head, the drafter's start, and the best rival without training."""
    rivals = report.rivals
    lines = [f"The gain over the target's own MTP head: {_gain(rivals[SHIPPED])}"] if SHIPPED in rivals else []
    if not report.training:
        return lines
    lines += [f"Training's gain over {name}: {_gain(rivals[key])}" for key, name in _STARTS.items() if key in rivals]
    free = [name for name, rival in rivals.items() if rival.family in TRAINING_FREE or name in ("undistilled", SHIPPED)]
    best = max(free, key=lambda name: _merit(rivals[name]), default=None)
    if best and best != SHIPPED:
        lines.append(f"The best without training is {_STARTS.get(best, best)}. The gain over it: {_gain(rivals[best])}")
    if report.scaling:
        gain = figure(dict(report.scaling), "doubling_gain")
        lines.append(f"By projection, twice the corpus and the training would add {gain} to the accepted length.")
    return lines


def describe_policy(report: Report) -> str:
    has_datastore = report.has_datastore and "suffix=" in report.policy
    return f"{report.policy}, with a datastore of the training corpus" if has_datastore else report.policy


def conditions(report: Report) -> dict[str, str]:
    """Return what the figures hold for."""
    settings = report.settings
    hardware = report.hardware
    source = f"{'held out from' if report.prompts_are_heldout else 'from'} {', '.join(report.prompts)}"
    return {
        "Batch size": str(settings.batch_size),
        "Hardware": f"{hardware.device}, {hardware.dtype}, {_count(hardware.threads, 'thread')}",
        "Sampling": f"{describe_sampling(settings)}, up to {settings.max_new_tokens} new tokens",
        "Policy": f"{describe_policy(report)}, in Draftsmith's engine",
        "Prompts": f"{report.overall.prompts}, {BUILT_IN_PROMPTS if report.prompts == [BUILT_IN_PROMPTS] else source}",
    }


def engine_name(report: Report) -> str:
    names: dict[Any, str] = ENGINE_NAMES | {"draftsmith": "a serving engine"}
    return names.get(report.engine, report.engine)


def describe_sampling(settings: Settings) -> str:
    if not settings.temperature:
        return "greedy"
    return f"temperature {settings.temperature}, top-p {settings.top_p}, top-k {settings.top_k}"


def describe_chain(engine: str, length: int, figures: dict[str, Any]) -> str:
    return f"Accepted length with the chain of {length} that {engine} drafts: {figure(figures, 'accepted_length')}."


def describe_ignored(settings: list[str]) -> str:
    return (
        f"The target's generation config sets {' and '.join(settings)}, which Draftsmith does not apply. "
        "An engine that applies it may accept fewer drafts."
    )


def methodology(report: Report) -> list[str]:
    """Say all that is needed to repeat the measurement and to read its figures."""
    settings = report.settings
    hardware = report.hardware
    weights = f", and its weights have the digest {report.drafter_weights}" if report.drafter_weights else ""
    origin = "held out from" if report.prompts_are_heldout else "from"
    lines = [
        f"The target is {report.target}, at revision {report.target_revision}.",
        f"The drafter's family is {report.family}{weights}.",
        f"The policy is {report.policy_table or report.policy}, with the {report.verifier} verifier.",
        f"The prompts are {origin} {', '.join(report.prompts)}, and have the digest {report.prompts_digest}.",
        f"Responses have up to {settings.max_new_tokens} tokens, at temperature {settings.temperature}, "
        f"top-p {settings.top_p}, top-k {settings.top_k} and seed {settings.seed}.",
        f"The hardware is {hardware.device}, in {hardware.dtype} with {_count(hardware.threads, 'thread')}.",
        f"The versions are Draftsmith {report.versions.draftsmith}, transformers {report.versions.transformers} "
        f"and torch {hardware.torch}.",
    ]
    if report.timings:
        lines.append(
            f"Timing used a batch size of {report.timings[0].prompts}. It leaves out warm-up and compilation, which "
            f"took {report.warm_up_seconds or 0:.1f} s with the drafter and {report.baseline_warm_up_seconds:.1f} s "
            "without it."
        )
    if not report.lossless.checked:
        lines.append(f"{report.untimed_reason} So speed and exactness were not measured.")
    return [*lines, *_execution(report), *report.definitions.values()]


def _acceptance(report: Report) -> str:
    length = figure(dict(report.overall), "accepted_length")
    prompts = _count(report.overall.prompts, "built-in prompt" if report.prompts == [BUILT_IN_PROMPTS] else "prompt")
    if report.prompts_are_heldout:
        prompts = f"{_count(report.overall.prompts, 'conversation')} held out from the training prompts"
    text = f"Accepted length: {length} tokens a round, on {prompts}."
    if report.prompts_in_corpus:
        text += f" The drafter's corpus holds {report.prompts_in_corpus} of them, which inflates the figure."
    return text


def _merit(rival: RivalResult) -> float:
    return rival.overall.speedup or rival.overall.accepted_length or 0


def _gain(rival: RivalResult) -> str:
    figures = dict(rival)
    theirs = figure(dict(rival.overall), "accepted_length")
    lengths = f"{figure(figures, 'accepted_length_gain')} in accepted length, from {theirs}"
    return f"{lengths}, at {figure(figures, 'speed_ratio', 'x')} its speed." if rival.speed_ratio else f"{lengths}."


def _speed(report: Report) -> str:
    overall = report.overall
    if overall.speedup is None:
        return " ".join(filter(None, ["Speed: not timed.", report.untimed_reason]))
    timed = f"{_count(overall.timed_prompts, 'prompt')} timed"
    if overall.speedup_ci:
        low, high = overall.speedup_ci
        relation = "faster than" if low > 1 else "slower than" if high < 1 else "within noise of"
    else:
        relation = "slower than" if overall.speedup < 1 else "not shown to be faster than"
        timed += ", too few for an interval"
    figures = dict(overall)
    text = (
        f"Speed: {figure(figures, 'speedup', 'x')}, {relation} decoding without a drafter ({timed}). "
        f"That is {figure(figures, 'tokens_per_second', digits=1)} against "
        f"{figure(figures, 'baseline_tokens_per_second', digits=1)} tokens a second."
    )
    if report.unfair_speedup:
        text += f" NOT A FAIR COMPARISON: {report.unfair_speedup}."
    elif report.execution and report.execution.fallbacks:
        text += f" After a failure both engines ran {in_words(dict(report.execution))}, which changes the speedup."
    return text


def _paying_batch_sizes(speeds: list[ProjectedSpeed]) -> str:
    paying = [index for index, speed in enumerate(speeds) if speed.speedup > 1]
    if not paying:
        sizes = ", ".join(str(speed.batch_size) for speed in speeds)
        return f"By projection, the drafter pays at none of the batch sizes tried ({sizes})."
    last, *losing = (f"batch size {speed.batch_size} ({speed.speedup:.2f}x)" for speed in speeds[paying[-1] :])
    if not losing:
        return f"By projection, the drafter still pays at {last}, the largest tried."
    return f"By projection, the drafter pays at {last}, and stops paying from {losing[0]}."


def _output(report: Report) -> str:
    exactness = report.lossless
    sentences = []
    if report.lossy:
        sentences.append("Typical acceptance changes the distribution of sampled responses.")
    if report.target_change is not None:
        sentences.append(describe_change(report.target_change))
    if report.template_keys:
        sentences.append(describe_template(report.template_keys))
    if not exactness.checked:
        return " ".join([*sentences, "Output: not checked, as the drafter never decoded with the target."])
    if exactness.mismatches:
        gap = max((difference.logit_gap for difference in exactness.differences), default=0)
        sentences.append(
            f"Output: CHANGED in {_count(exactness.mismatches, 'response')}, at logit gaps up to {gap:.2g}."
        )
    elif report.target_change is None and not report.lossy:
        label = "Output for the changed prompts" if report.template_keys else "Output"
        sentences.append(f"{label}: unchanged but for rounding." if exactness.ties else f"{label}: unchanged.")
    model = "the target" if report.target_change is None else "the adapted target"
    sentences.append(f"{exactness.identical} of {exactness.checked} greedy responses match {model}, token for token.")
    if exactness.ties:
        sentences.append(f"Half-precision ties explain the differences in {_count(exactness.ties, 'response')}.")
    return " ".join(sentences)


def _execution(report: Report) -> list[str]:
    """Say what each timed engine ran with, and list every failure after which something ran eagerly."""
    engines = {"the baseline": report.baseline_execution, "the drafter": report.execution}
    engines |= {name: rival.execution for name, rival in report.rivals.items()}
    clauses = [f"{name} ran {in_words(dict(execution))}" for name, execution in engines.items() if execution]
    lines = [f"Of the timed engines, {'; '.join(clauses)}."] if clauses else []
    fallbacks = {"while measuring": report.fallbacks}
    if report.tuning:
        fallbacks["while choosing the policy"] = report.tuning.fallbacks
    fallbacks |= {f"in the stage {name}": stage.fallbacks for name, stage in report.training.items()}
    return lines + [f"Fallback {when}: {message}" for when, messages in fallbacks.items() for message in messages]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
