"""`draftsmith tune` finds the best policy for each batch size, and stores them with the drafter."""

import itertools
import logging
import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from draftsmith.commands.model_pair import ModelPair
from draftsmith.config.options import TuneOptions
from draftsmith.config.recipe import ENGINE_NAMES, ExportFormat
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.families import is_training_free
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.mtp import MTP
from draftsmith.drafters.families.skip import Skip
from draftsmith.drafters.record import RECORD_FILE, DrafterRecord, Tuned
from draftsmith.engine.policy import NO_POLICY, format_schedule
from draftsmith.engine.prompt_check import PromptCheck
from draftsmith.errors import DraftsmithError
from draftsmith.eval.evaluation import BASELINE, Candidate, Evaluation
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.eval.statistics import speed_figures
from draftsmith.eval.timing import BatchTooLargeError
from draftsmith.export.converters import converter_for
from draftsmith.export.engine_support import EngineSupport
from draftsmith.export.loading import any_record, load_drafter
from draftsmith.models.hardware import explained_out_of_memory
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation
from draftsmith.runtime.execution import Execution
from draftsmith.tuning.calibration import CalibrationSet
from draftsmith.tuning.layer_search import search_skipped_layers
from draftsmith.tuning.policy_search import PolicyChooser
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

_MIN_UNSEEN_PROMPTS = 10

Search = Callable[[PolicyChooser], str]


@explained_out_of_memory()
def tune(options: TuneOptions) -> dict[str, Any]:
    pair = ModelPair(options.target, options.drafter, options.runtime)
    search = policy_search(pair.spec, options.drafter, options.engine)
    split = _split_prompts(pair, list(pair.all_prompts(options)), options)
    choosing_prompts, checking_prompts = (PromptCheck(pair.chat, options.prompts).keep(part) for part in split)

    target = pair.load_target()
    target.check_can_be_timed()
    calibration = CalibrationSet(target, pair.chat, options, num_prompts=options.rows)
    if choosing_prompts:
        calibration = CalibrationSet.of_conversations(target, pair.chat, options, choosing_prompts)
    check = Evaluation(target, pair.chat, checking_prompts, options, options.seed)
    results: list[dict[str, Any]] = []
    with Execution().record() as execution:
        name = options.drafter
        if name == Skip.family:
            name += ":" + ",".join(map(str, search_skipped_layers(target, calibration.outputs)))
        drafter = load_drafter(name, target)
        for batch_size in sorted({1, *options.batch_sizes}):
            try:
                results.append(_tune_batch_size(calibration, drafter, search, check, batch_size))
            except (BatchTooLargeError, torch.OutOfMemoryError):
                if not results:
                    raise
                logger.warning("A batch of %d does not fit in memory, so the schedule ends before it.", batch_size)
                break

    schedule = _as_schedule({result["batch_size"]: result["policy"] for result in results})
    tuned = Tuned(
        hardware=pair.tuning_hardware,
        greedy=options.greedy,
        policy=schedule,
        by_batch_size=results,
        engine=options.engine,
    )
    # After a fallback, some policies were timed with CUDA graphs or compilation and others were not.
    is_stored = not execution.fallbacks and _store(tuned, Path(options.drafter, RECORD_FILE))
    fallbacks = list(execution.fallbacks)
    return {"drafter": name, **tuned.model_dump(), "is_stored": is_stored, "fallbacks": fallbacks}


def tuned_text(result: dict[str, Any]) -> str:
    export = shlex.join(["draftsmith", "export", result["drafter"], "--format", result["engine"], "--out", "EXPORT"])
    engine_name = ENGINE_NAMES[result["engine"]]
    return render(Path(__file__).with_name("tune.md.jinja"), **result, engine_name=engine_name, export_command=export)


def policy_search(spec: ModelSpec, drafter: str, engine: ExportFormat) -> Search:
    """Return the search among the policies that the engine has. A drafter that it cannot run is refused."""
    if engine == "draftsmith":
        return PolicyChooser.search
    if drafter == Lookup.family or (drafter == MTP.family and engine in converter_for(MTP).formats):
        return partial(PolicyChooser.search_chains, fixed_length=None)
    if is_training_free(drafter):
        raise DraftsmithError(f"{ENGINE_NAMES[engine]} does not have the drafter {drafter}. Leave out --engine.")
    support = EngineSupport.of(drafter, any_record(drafter), spec)
    support.check(engine)
    return partial(PolicyChooser.search_chains, fixed_length=support.fixed_length)


def _store(tuned: Tuned, path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        record = DrafterRecord.read(path)
        others = [old for old in record.tuned if not old.holds_for(tuned.hardware, tuned.greedy, tuned.engine)]
        record.tuned = [tuned, *others]
        record.write(path)
    except DraftsmithError as error:
        logger.warning("The policy could not be stored in %s (%s), so pass it as --policy.", path, error.__cause__)
        return False
    return True


def _split_prompts(
    pair: ModelPair, prompts: list[Conversation], options: TuneOptions
) -> tuple[list[Conversation], list[Conversation]]:
    """Return the prompts to choose on, where none means the built-in ones, and those to check the choice on."""
    # A drafter is accepted more on its own corpus, and would be given too deep a policy.
    in_corpus = pair.keys_in_corpus(prompts)
    unseen = [prompt for prompt in prompts if prompt.key not in in_corpus]
    if in_corpus and len(unseen) < _MIN_UNSEEN_PROMPTS:
        logger.warning(
            "The drafter's corpus holds all but %d of these prompts, so built-in ones are used.", len(unseen)
        )
        return [], list(evaluation_prompts(seed=options.seed))
    if in_corpus:
        logger.info("%d prompts are in the drafter's corpus, and are left out.", len(prompts) - len(unseen))
    if not options.prompts:
        return [], unseen
    num_choosing = min(options.rows, len(unseen) // 2)
    if not num_choosing:
        raise DraftsmithError("Tuning needs at least two prompts: one to choose on, and another to check the choice.")
    num_checking = options.timed_rows + 3 * max(options.batch_sizes)
    return unseen[:num_choosing], unseen[num_choosing : num_choosing + num_checking]


def _tune_batch_size(
    calibration: CalibrationSet, drafter: Drafter, search: Search, check: Evaluation, batch_size: int
) -> dict[str, Any]:
    """Choose a policy, and time it on other prompts. If it loses to the baseline there, it is dropped."""
    chooser = PolicyChooser(calibration, drafter, batch_size)
    policy = search(chooser)
    speedups = chooser.speedups()
    config = calibration.config(drafter, policy)

    num_timed = batch_size * max(2, math.ceil(check.settings.timed_rows / batch_size))
    prompts = list(itertools.islice(itertools.cycle(check.prompts), max(num_timed, len(check.prompts))))
    settings = check.settings.model_copy(update={"batch_size": batch_size, "timed_rows": num_timed})
    timed = replace(check, prompts=prompts, settings=settings).time({policy: Candidate(config, drafter)})
    speed = speed_figures(timed[policy].timings, timed[BASELINE].timings)
    return {
        "batch_size": batch_size,
        "policy": policy if speed.speedup and speed.speedup > 1 else NO_POLICY,
        "timed_policy": policy,
        "accepted_length": calibration.acceptance(drafter, config).length,
        "projected_speedup": speedups[policy],
        **speed.model_dump(mode="json", include={"speedup", "speedup_ci", "tokens_per_second"}),
        "candidates": speedups,
    }


def _as_schedule(policies: Mapping[int, str]) -> str:
    """A batch takes the policy of the measured batch size that is nearest by ratio."""
    starts = [1, *(math.isqrt(smaller * larger) + 1 for smaller, larger in itertools.pairwise(policies))]
    return format_schedule(dict(zip(starts, policies.values(), strict=True)))
