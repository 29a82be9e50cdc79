"""The public functions. Each does what the command of the same job does, and imports torch only when called."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from draftsmith.config import Decoding, EvalSettings, Runtime
from draftsmith.errors import DraftsmithError
from draftsmith.prompts import Conversation, Source, read_prompts
from draftsmith.recipe_book import built_in_recipes, load_recipe, validated
from draftsmith.signals import stopping_at_once

Settings = TypeVar("Settings", bound=Decoding)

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


class DecodingOptions(RuntimeOptions, total=False):
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    batch_size: int
    policy: str | None


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new tokens, the stop token included
    rounds: int
    finish: str  # "stop", "length" or "context"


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
    settings, runtime, seed = _split(Decoding, options)
    _refuse_many_processes("generate")
    if settings.policy and not drafter:
        raise DraftsmithError("--policy shapes a drafter's proposals. Pass --drafter too.")
    if prompts is None:
        conversations = [Conversation([{"role": "user", "content": prompt}], origin="--prompt")]
    else:
        conversations = list(read_prompts(validated(Source, _sources(prompts)[0])))

    from draftsmith.inference import Inference

    answers = Inference(target, drafter, runtime, settings).generate(conversations, seed, on_text)
    return [Generation(text, reply.token_ids, len(reply.rounds), str(reply.finish)) for text, reply in answers]


def evaluate(
    target: str | Path | None = None,
    drafter: str | Path = "lookup",
    *,
    out: str | Path,
    prompts: Prompts | Sequence[Prompts] | None = None,
    rows: int | None = None,
    timed_rows: int = EvalSettings().timed_rows,
    **options: Unpack[DecodingOptions],
) -> dict[str, Any]:
    """Measures a drafter, writes `report.json` and `report.md` to `out`, and returns the former's content."""
    chosen = {"prompts": _sources(prompts or []), "rows": rows, "timed_rows": timed_rows}
    settings, runtime, seed = _split(EvalSettings, options | chosen)

    with stopping_at_once():
        from draftsmith.eval.measure import evaluation_prompts
        from draftsmith.inference import Inference
        from draftsmith.ranks import launched_team
        from draftsmith.target.hardware import uses_gpus

        with launched_team(uses_gpus(runtime)) as team:
            conversations, _ = evaluation_prompts(settings, seed)
            return Inference(target, drafter, runtime, settings).evaluate(conversations, seed, Path(out), team)


def export_drafter(
    drafter: str | Path,
    *,
    format: str,
    out: str | Path,
    target: str | Path | None = None,
    **options: Unpack[RuntimeOptions],
) -> str:
    """Writes a drafter in an engine's layout to `out`, and returns the command that serves it."""
    runtime = validated(Runtime, dict(options))

    from draftsmith.export.package import package

    return package(str(drafter), format, Path(out), str(target) if target else None, runtime)


def publish(
    folder: str | Path,
    *,
    repo: str,
    public: bool = False,
    report: str | Path | None = None,
    as_dataset: bool = False,
    dry_run: bool = False,
) -> str:
    """Uploads a drafter or an export to the Hub, and returns its address. A dry run returns the files and the card."""
    from draftsmith.export.hub import publish_folder

    return publish_folder(Path(folder), repo, public, Path(report) if report else None, as_dataset, dry_run)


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
    recipe = load_recipe(name, {key: value for key, value in flags.items() if value} | dict(overrides or {}))
    folder = Path(out or Path("runs") / recipe.name)
    if goal == "download" or part:
        _refuse_many_processes("--part" if part else "download")
    place = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part or "")
    if part and not (place and int(place[1]) < int(place[2])):
        raise DraftsmithError(f"--part {part}: write INDEX/COUNT with the index from 0, such as 0/8.")
    with stopping_at_once():
        from draftsmith.pipeline import Run
        from draftsmith.ranks import Team, launched_team
        from draftsmith.target.hardware import uses_gpus

        share = Team(int(place[1]), int(place[2])) if place else None
        with launched_team(uses_gpus(recipe.runtime)) as team:
            Run(recipe, folder, goal, Path(corpus) if corpus else None, team, share).execute(dry_run)
    return folder


def _sources(prompts: Prompts | Sequence[Prompts]) -> list[dict[str, Any]]:
    entries = [prompts] if isinstance(prompts, str | Path | Mapping) else prompts
    mappings = [entry if isinstance(entry, Mapping) else {"path": entry} for entry in entries]
    return [{key: str(value) if isinstance(value, Path) else value for key, value in m.items()} for m in mappings]


def _split(schema: type[Settings], options: Mapping[str, Any]) -> tuple[Settings, Runtime, int]:
    runtime = {key: value for key, value in options.items() if key in Runtime.model_fields}
    rest = {key: value for key, value in options.items() if key not in runtime}
    seed = rest.pop("seed", 0)
    if not isinstance(seed, int) or seed < 0:
        raise DraftsmithError(f"seed is {seed!r}, but it should be a whole number from 0.")
    return validated(schema, rest), validated(Runtime, runtime), seed


def _refuse_many_processes(job: str) -> None:
    if (count := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise DraftsmithError(f"{job} runs in one process, and {count} were started. Leave out the launcher.")
