"""The public functions. Each does what the command of the same job does, and imports torch only when called."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack

from draftsmith.config.loader import built_in_recipes, load_recipe, load_recipe_for_run, validated
from draftsmith.config.recipe import DecodingSettings, EvalSettings, RuntimeSettings
from draftsmith.engine.generation import DecodingKeywords, Generation, GenerationKeywords, GenerationSettings
from draftsmith.errors import DraftsmithError
from draftsmith.prompts import Conversation, PromptSource, read_prompts
from draftsmith.utils.signals import exit_on_signal

if TYPE_CHECKING:
    from draftsmith.commands.generate import LoadedModel

Settings = TypeVar("Settings", bound=DecodingSettings)

ACCEPTANCE_METRIC = str(Path(__file__).parent / "eval" / "acceptance_metric.py")  # for `evaluate.load`

_EVAL = EvalSettings()

# A path, or a mapping with the keys of a source in a recipe.
Prompts = str | Path | Mapping[str, Any]


class RunOptions(TypedDict, total=False):
    target: str | Path | None
    draft: str | Path | None
    prompts: Prompts | Sequence[Prompts] | None
    eval_prompts: Prompts | Sequence[Prompts] | None
    corpus: str | Path | None
    out: str | Path | None
    overrides: Mapping[str, Any] | None
    dry_run: bool


class RuntimeOptions(TypedDict, total=False):
    dtype: str
    device: str
    threads: int | None
    trust_remote_code: bool
    allow_pickle: bool


class DecodingOptions(RuntimeOptions, DecodingKeywords, total=False):
    pass


class LoadOptions(RuntimeOptions, GenerationKeywords, total=False):
    pass


def run(recipe: str | Path, **options: Unpack[RunOptions]) -> Path:
    """Writes a corpus, trains and exports a drafter, and reports on it. Returns the run's folder."""
    return _run(recipe, "report", **options)


def download(recipe: str | Path, **options: Unpack[RunOptions]) -> Path:
    """Fetches all that `run` needs from the network, and loads no weights. Returns the run's folder."""
    return _run(recipe, "download", **options)


def build_corpus(recipe: str | Path, *, part: str | None = None, **options: Unpack[RunOptions]) -> Path:
    """`run`, up to the corpus. With `part="3/8"`, just the fourth of eight shares of it. Returns the run's folder."""
    return _run(recipe, "corpus", part=part, **options)


def train_drafter(recipe: str | Path, **options: Unpack[RunOptions]) -> Path:
    """`run`, up to the exported drafter. Returns the run's folder."""
    return _run(recipe, "drafter", **options)


def list_recipes() -> dict[str, str]:
    """The built-in recipes' names and descriptions."""
    return {name: load_recipe(name, {}).description or "" for name in built_in_recipes()}


def generate(
    target: str | Path | None = None,
    drafter: str | Path | None = None,
    *,
    prompt: str | None = None,
    prompts: Prompts | None = None,
    on_text: Callable[[str], object] | None = None,
    **options: Unpack[DecodingOptions],
) -> list[Generation]:
    """The reply to `prompt`, streamed to `on_text`, or to the last turn of each conversation in `prompts`."""
    if (prompt is None) == (prompts is None):
        raise DraftsmithError("Pass either --prompt TEXT or --prompts FILE.")
    if on_text and prompts is not None:
        raise DraftsmithError("on_text streams the reply to one prompt. Pass `prompt`, or leave it out.")
    decoding, runtime, seed = _split(DecodingSettings, options)
    settings = GenerationSettings(**decoding.model_dump(), seed=seed)
    _refuse_many_processes("generate")
    if settings.policy and not drafter:
        raise DraftsmithError("--policy shapes a drafter's proposals. Pass --drafter too.")
    if prompts is None:
        conversations = [Conversation([{"role": "user", "content": prompt}], origin="--prompt")]
    else:
        conversations = list(read_prompts(validated(PromptSource, _sources(prompts)[0])))

    from draftsmith.commands.generate import generate_once
    from draftsmith.commands.model_pair import ModelPair

    return generate_once(ModelPair(target, drafter, runtime, settings), conversations, settings, on_text)


def load(
    target: str | Path | None = None, drafter: str | Path | None = None, **options: Unpack[LoadOptions]
) -> "LoadedModel":
    """Loads the weights once, for many calls of `generate` and `stream`. Decoding options become their defaults."""
    settings, runtime, seed = _split(GenerationSettings, options)
    settings = settings.model_copy(update={"seed": seed})
    _refuse_many_processes("load")

    from draftsmith.commands.generate import LoadedModel
    from draftsmith.commands.model_pair import ModelPair

    return LoadedModel(ModelPair(target, drafter, runtime, settings), settings)


def evaluate(
    target: str | Path | None = None,
    drafter: str | Path = "lookup",
    *,
    out: str | Path,
    prompts: Prompts | Sequence[Prompts] | None = None,
    rows: int | None = None,
    timed_rows: int = _EVAL.timed_rows,
    batch_sizes: Sequence[int] = tuple(_EVAL.batch_sizes),
    keep_text: bool = True,
    **options: Unpack[DecodingOptions],
) -> dict[str, Any]:
    """Measures a drafter, writes its report to `out`, and returns the content of `report.json`."""
    chosen: dict[str, Any] = {"prompts": _sources(prompts or []), "rows": rows, "timed_rows": timed_rows}
    chosen |= {"batch_sizes": list(batch_sizes), "keep_text": keep_text}
    settings, runtime, seed = _split(EvalSettings, options | chosen)

    with exit_on_signal():
        from draftsmith.commands.model_pair import ModelPair
        from draftsmith.distributed.process_group import launched_process_group
        from draftsmith.eval.prompt_sets import evaluation_prompts
        from draftsmith.models.hardware import uses_gpus

        with launched_process_group(uses_gpus(runtime)) as team:
            conversations, _ = evaluation_prompts(settings, seed)
            return ModelPair(target, drafter, runtime, settings).evaluate(conversations, seed, Path(out), team)


def plan(
    target: str | Path,
    *,
    draft: str | Path | None = None,
    prompts: Prompts | Sequence[Prompts] | None = None,
    rows: int = _EVAL.tuning_rows,
    batch_sizes: Sequence[int] = tuple(_EVAL.batch_sizes),
    **options: Unpack[DecodingOptions],
) -> dict[str, Any]:
    """Measures what drafting costs on this hardware, and says whether to train a drafter, and which."""
    chosen = {"prompts": _sources(prompts or []), "rows": rows, "batch_sizes": list(batch_sizes)}
    settings, runtime, seed = _split_for_choosing("plan", options | chosen)

    from draftsmith.commands.plan import Planner
    from draftsmith.models.hardware import choose_hardware
    from draftsmith.models.model_spec import ModelSpec

    checkpoint = ModelSpec(str(target), choose_hardware(runtime))
    return Planner(checkpoint, str(draft) if draft else None, settings, seed).measure()


def tune(
    target: str | Path | None = None,
    drafter: str | Path = "lookup",
    *,
    prompts: Prompts | Sequence[Prompts] | None = None,
    rows: int = 24,
    timed_rows: int = 6,
    batch_sizes: Sequence[int] = tuple(_EVAL.batch_sizes),
    **options: Unpack[DecodingOptions],
) -> dict[str, Any]:
    """Finds the best policy for each batch size on this hardware, stores them with the drafter, and returns them."""
    chosen = {"prompts": _sources(prompts or []), "tuning_rows": rows, "timed_rows": timed_rows}
    settings, runtime, seed = _split_for_choosing("tune", options | chosen | {"batch_sizes": list(batch_sizes)})
    if not batch_sizes or settings.batch_size != 1:
        raise DraftsmithError("tune takes the sizes to tune for as --batch-sizes, such as 1,4,16.")

    from draftsmith.commands.model_pair import ModelPair
    from draftsmith.eval.prompt_sets import evaluation_prompts

    return ModelPair(target, drafter, runtime, settings).tune(evaluation_prompts(settings, seed)[0], seed)


def compare(
    drafters: Sequence[str | Path],
    *,
    target: str | Path | None = None,
    out: str | Path | None = None,
    prompts: Prompts | Sequence[Prompts] | None = None,
    rows: int | None = None,
    timed_rows: int = _EVAL.timed_rows,
    **options: Unpack[DecodingOptions],
) -> dict[str, Any]:
    """Ranks drafters, measured side by side, or else their reports. Returns the content of `comparison.json`."""
    names = [] if isinstance(drafters, str) else list(dict.fromkeys(map(str, drafters)))
    if len(names) < 2:
        raise DraftsmithError("Give two or more different drafters, or their reports.")
    chosen = {"prompts": _sources(prompts or []), "rows": rows, "timed_rows": timed_rows}
    settings, runtime, seed = _split(EvalSettings, options | chosen)
    _refuse_many_processes("compare")

    from draftsmith.commands.compare import comparable, compare_reports, write_comparison
    from draftsmith.commands.model_pair import ModelPair, measure_side_by_side
    from draftsmith.eval.prompt_sets import evaluation_prompts
    from draftsmith.report.files import find_report, read_report
    from draftsmith.utils.files import run_lock

    found = {name: path for name in names if (path := find_report(name))}
    if found and (len(found) < len(names) or target or settings != _EVAL or seed):
        raise DraftsmithError(
            f"{next(iter(found))} holds a report, which is compared as it was measured. Give only reports and no "
            "settings, or only drafters, such as RUN/drafter."
        )
    with run_lock(Path(out)) if out else nullcontext():
        reports = {name: read_report(path, comparable) for name, path in found.items()}
        if not found:
            pairs = ModelPair.sharing_a_target(target, names, runtime, settings)
            reports = measure_side_by_side(pairs, evaluation_prompts(settings, seed)[0], seed)
        comparison = compare_reports(reports)
        if out:
            write_comparison(Path(out), comparison)
    return comparison


def export_drafter(
    drafter: str | Path,
    *,
    format: str,
    out: str | Path,
    target: str | Path | None = None,
    **options: Unpack[RuntimeOptions],
) -> str:
    """Writes a drafter in an engine's layout to `out`, and returns the command that serves it."""
    runtime = validated(RuntimeSettings, dict(options))

    from draftsmith.export.writer import package

    return package(str(drafter), format, Path(out), str(target) if target else None, runtime)


def publish(
    folder: str | Path,
    *,
    repo: str,
    public: bool = False,
    report: str | Path | None = None,
    as_dataset: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Uploads a drafter or an export to the Hub, and returns its address. A dry run returns the files and the card."""
    from draftsmith.export.hub import publish_folder

    runtime = RuntimeSettings(device="cpu", trust_remote_code=trust_remote_code)
    return publish_folder(Path(folder), repo, public, Path(report) if report else None, as_dataset, dry_run, runtime)


def _run(
    name: str | Path,
    goal: Literal["download", "corpus", "drafter", "report"],
    *,
    target: str | Path | None = None,
    draft: str | Path | None = None,
    prompts: Prompts | Sequence[Prompts] | None = None,
    eval_prompts: Prompts | Sequence[Prompts] | None = None,
    corpus: str | Path | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    part: str | None = None,
) -> Path:
    flags = {
        "target": target and str(target),
        "draft": draft and str(draft),
        "corpus.prompts": prompts and _sources(prompts),
        "eval.prompts": eval_prompts and _sources(eval_prompts),
    }
    stated = {key: value for key, value in flags.items() if value} | dict(overrides or {})
    recipe, folder = load_recipe_for_run(name, stated, out)
    if goal == "download" or part:
        _refuse_many_processes("--part" if part else "download")
    place = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part or "")
    if part and not (place and int(place[1]) < int(place[2])):
        raise DraftsmithError(f"--part {part}: write INDEX/COUNT with the index from 0, such as 0/8.")
    if part and recipe.is_online:  # it has no corpus, and the jobs that wait for this one must go on
        return folder
    with exit_on_signal():
        from draftsmith.distributed.process_group import ProcessGroup, launched_process_group
        from draftsmith.models.hardware import uses_gpus
        from draftsmith.pipeline.run import Run

        share = ProcessGroup(int(place[1]), int(place[2])) if place else None
        with launched_process_group(uses_gpus(recipe.runtime)) as team:
            Run(recipe, folder, goal, Path(corpus) if corpus else None, team, share).execute(dry_run)
    return folder


def _sources(prompts: Prompts | Sequence[Prompts]) -> list[dict[str, Any]]:
    entries = [prompts] if isinstance(prompts, str | Path | Mapping) else prompts
    mappings = [entry if isinstance(entry, Mapping) else {"path": entry} for entry in entries]
    return [{key: str(value) if isinstance(value, Path) else value for key, value in m.items()} for m in mappings]


def _split(schema: type[Settings], options: Mapping[str, Any]) -> tuple[Settings, RuntimeSettings, int]:
    runtime = {key: value for key, value in options.items() if key in RuntimeSettings.model_fields}
    rest = {key: value for key, value in options.items() if key not in runtime}
    seed = rest.pop("seed", 0)
    if not isinstance(seed, int) or seed < 0:
        raise DraftsmithError(f"seed is {seed!r}, but it should be a whole number from 0.")
    return validated(schema, rest), validated(RuntimeSettings, runtime), seed


def _split_for_choosing(job: str, options: Mapping[str, Any]) -> tuple[EvalSettings, RuntimeSettings, int]:
    _refuse_many_processes(job)
    if options.get("policy"):
        raise DraftsmithError(f"{job} chooses policies itself. Leave out --policy.")
    return _split(EvalSettings, options)


def _refuse_many_processes(job: str) -> None:
    if (count := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise DraftsmithError(f"{job} runs in one process, and {count} were started. Leave out the launcher.")
