"""Measures a drafter for its report. A run and `draftsmith eval` both do it here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.families import is_training_free
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.mtp import MTP, SHIPPED
from draftsmith.drafters.families.suffix import Suffix
from draftsmith.drafters.record import read_record
from draftsmith.engine.policy import PolicySpec
from draftsmith.engine.request import RequestOutput
from draftsmith.engine.speculative_config import SpeculativeConfig
from draftsmith.eval.evaluation import BASELINE, Candidate, Evaluation, flatten
from draftsmith.eval.samples import annotated_sample
from draftsmith.eval.statistics import by_context_length, length_gain, speed_figures
from draftsmith.eval.timing import BatchTooLargeError
from draftsmith.export.engine_support import DEFAULT_SPECULATIVE_TOKENS, EngineSupport
from draftsmith.export.loading import any_record, weights_digest
from draftsmith.export.training_free import shipped_head
from draftsmith.models.model_spec import ModelSpec
from draftsmith.report.schema import FORMAT_VERSION, Identity, ProjectedSpeed, Report, RivalResult, RoundSeconds
from draftsmith.runtime.execution import Execution
from draftsmith.tuning.calibration import resolve_policy
from draftsmith.tuning.cost_model import Acceptance, CostModel
from draftsmith.utils.progress import progress

_OURS = "drafter"  # a recipe cannot give a rival this name
LONGEST_CHAIN = 8  # that a report replays, unless the drafter is served with a longer one


class Rival(NamedTuple):
    """A report shows a rival beside the drafter that it measures."""

    drafter: Drafter
    policy: str | None = None  # by default, the measured drafter's
    is_timed: bool = True


class _Projections(NamedTuple):
    by_batch_size: list[ProjectedSpeed]
    round_seconds: RoundSeconds | None


def identify(
    spec: ModelSpec,
    drafter: str,
    label: str | None = None,
    prompts_in_corpus: int = 0,
    engine: ExportFormat | None = None,
) -> Identity:
    """Say what is measured. The report calls the drafter `label`, if that is given. This reads all of its weights."""
    record = read_record(drafter)
    if not engine:
        engines = [record.format, *(tuned.engine for tuned in record.tuned)] if record else []
        engine = next((each for each in engines if each != "draftsmith"), "draftsmith")
    return Identity(
        target=spec.name,
        target_revision=spec.revision,
        drafter=label or drafter,
        drafter_weights=weights_digest(drafter),
        target_change=record.target_change if record else None,
        prompts_in_corpus=prompts_in_corpus,
        engine=engine,
        served_chain=_served_chain(spec, drafter, engine),
    )


def _served_chain(spec: ModelSpec, drafter: str, engine: ExportFormat) -> int | None:
    if is_training_free(drafter):
        return DEFAULT_SPECULATIVE_TOKENS if drafter == MTP.family else None
    support = EngineSupport.of(drafter, any_record(drafter), spec)
    return support.serving(engine).length if support.converter.formats and not support.changes_target else None


def measure(evaluation: Evaluation, identity: Identity, drafter: Drafter, rivals: Mapping[str, Rival]) -> Report:
    """Every rank of the evaluation's group must call this. What needs no training joins the rivals."""
    target = evaluation.target
    settings = evaluation.settings
    group = evaluation.group
    has_datastore = drafter.datastore is not None  # A policy may give it an empty one.
    rivals = dict(rivals)
    for free in [Lookup(), *([Suffix(drafter.datastore)] if drafter.datastore else [])]:
        if free.family != drafter.family:
            rivals.setdefault(free.family, Rival(free, free.default_policy(target.device.type == "cuda")))
    is_shipped_head = drafter.family == MTP.family and not identity.drafter_weights
    if not is_shipped_head and (shipped := shipped_head(target)):
        shipped.datastore = drafter.datastore
        # It runs a trained drafter's own policy, so that neither gains from a larger tree.
        rivals[SHIPPED] = Rival(shipped, None if identity.drafter_weights else shipped.default_policy(False))

    with Execution().record() as execution:
        schedule = _resolve_on_all_ranks(evaluation, drafter)
        # Acceptance is counted in large batches, but with the policy of the batch size that is timed.
        ours = Candidate(schedule.for_batch_size(settings.batch_size), drafter)
        others = {name: _as_candidate(rival, ours.config.policy, evaluation) for name, rival in rivals.items()}
        timed_rivals = {name: others[name] for name, rival in rivals.items() if rival.is_timed}
        timed = evaluation.time({_OURS: Candidate(schedule, drafter), **timed_rivals})

        responses = evaluation.decode("Measuring the drafter", *ours)
        # Lossy responses are not the target's, so nothing can be replayed on them.
        reference = evaluation.decode_baseline() if ours.config.is_lossy else responses
        rival_responses = evaluation.decode_or_replay(others, reference)
        chain = evaluation.chains(drafter, reference, max(LONGEST_CHAIN, identity.served_chain or 0))
        exactness = evaluation.exactness(ours, responses)
        projections = group.run_on_main(partial(_project, evaluation, ours, flatten(responses)))

    result = evaluation.result(_OURS, ours, responses, timed)
    rival_results = {}
    for name, candidate in others.items():
        theirs = evaluation.result(name, candidate, rival_responses[name], timed)
        gain = length_gain(result.by_prompt, theirs.by_prompt)
        speed = speed_figures(result.timings, theirs.timings)
        rival_results[name] = RivalResult(
            **dict(gain), **dict(theirs), speed_ratio=speed.speedup, speed_ratio_ci=speed.speedup_ci
        )
    samples = []
    if settings.keep_text:
        for prompt, outputs in zip(evaluation.prompts, responses, strict=True):
            samples.append(annotated_sample(evaluation.chat, prompt, outputs[0]))
    return Report(
        format_version=FORMAT_VERSION,
        **dict(identity),
        **dict(result),
        **dict(evaluation.conditions(timed[BASELINE])),
        policy_table=schedule.policy if schedule.schedule else None,
        lossless=exactness,
        chain=chain,
        by_context_length=by_context_length(responses),
        has_datastore=has_datastore,
        rivals=rival_results,
        by_batch_size=projections.by_batch_size,
        round_seconds=projections.round_seconds,
        samples=samples,
        fallbacks=execution.fallbacks_of_all(group.all_gather_object),
    )


def _resolve_on_all_ranks(evaluation: Evaluation, drafter: Drafter) -> SpeculativeConfig:
    """Rank 0 decides, since the policy may depend on its hardware or on a search."""
    resolve = partial(resolve_policy, drafter, target=evaluation.target, chat=evaluation.chat)
    config = resolve(evaluation.settings) if evaluation.group.is_main else None
    policy = evaluation.group.all_gather_object(config and config.policy)[0]
    return config or resolve(evaluation.settings.model_copy(update={"policy": policy}))


def _as_candidate(rival: Rival, default_policy: str, evaluation: Evaluation) -> Candidate:
    policy = PolicySpec.parse(rival.policy or default_policy)
    if not rival.drafter.acceptance_head:
        policy = policy.without("risk")
    settings = evaluation.settings.model_copy(update={"policy": str(policy)})
    return Candidate(resolve_policy(rival.drafter, settings, evaluation.target, evaluation.chat), rival.drafter)


def _project(evaluation: Evaluation, candidate: Candidate, outputs: Sequence[RequestOutput]) -> _Projections:
    """Ask the cost model where a round's time goes, and for the speed at each batch size that fits in memory."""
    settings = evaluation.settings
    if not (evaluation.timed_rows and settings.batch_sizes):
        return _Projections([], None)
    costs = CostModel(evaluation.target, outputs, settings)
    acceptance = Acceptance.of(outputs)
    batch_sizes = sorted({settings.batch_size, *settings.batch_sizes})
    speeds = []
    round_seconds = None
    with progress("Timing other batch sizes", len(batch_sizes)) as advance, suppress(BatchTooLargeError):
        for batch_size in batch_sizes:
            ours = costs.project(candidate.config, candidate.drafter, batch_size, acceptance, precise=True)
            baseline = costs.baseline(batch_size)
            speed = ProjectedSpeed(
                batch_size=batch_size,
                tokens_per_second=ours.tokens_per_second,
                baseline_tokens_per_second=baseline.tokens_per_second,
                speedup=costs.speedup(ours),
            )
            speeds.append(speed)
            if batch_size == settings.batch_size:
                round_seconds = RoundSeconds(
                    verification=ours.verification,
                    drafting=ours.drafting,
                    prefill=ours.prefill * ours.accepted_length / max(ours.response_tokens - 1, 1),
                    plain=baseline.verification + baseline.drafting,
                )
            advance(1)
    return _Projections(speeds, round_seconds)
