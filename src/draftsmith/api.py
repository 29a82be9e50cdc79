"""The public functions. Each does what its command does, and imports torch only when it is called.

A function's keywords are its command's flags, with underscores. `draftsmith.config.options` declares them.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftsmith.commands.run import plan_run, start_run
from draftsmith.config.loader import AUTO, built_in_recipes, load_recipe, validated
from draftsmith.config.options import (
    CompareOptions,
    CorpusOptions,
    EvalOptions,
    ExportOptions,
    GenerateOptions,
    LoadOptions,
    PlanOptions,
    PublishOptions,
    RunOptions,
    TuneOptions,
)
from draftsmith.engine.generation import Generation
from draftsmith.utils.launcher import require_single_process
from draftsmith.utils.signals import exit_on_signal

if TYPE_CHECKING:
    from draftsmith.commands.generate import LoadedModel

# Pass this path to `load` of Hugging Face's evaluate library.
ACCEPTANCE_METRIC = str(Path(__file__).parent / "eval" / "acceptance_metric.py")


def run(recipe: str | Path = AUTO, **options: Any) -> Path:
    """Write a corpus, train a drafter, and report on it. Return the run's folder."""
    return start_run(validated(RunOptions, dict(options, recipe=recipe)), "report")


def estimate(recipe: str | Path = AUTO, **options: Any) -> dict[str, Any]:
    """Make a dry run. Return the `recipe` with every size filled in, and the projected `estimate` of what it takes."""
    return plan_run(validated(RunOptions, dict(options, recipe=recipe, dry_run=True)))


def download(recipe: str | Path = AUTO, **options: Any) -> Path:
    """Fetch all that `run` needs from the network, without loading any weights. Return the run's folder."""
    require_single_process("download")
    return start_run(validated(RunOptions, dict(options, recipe=recipe)), "download")


def build_corpus(recipe: str | Path = AUTO, **options: Any) -> Path:
    """Do the same as `run`, but stop once the corpus is written. `part="3/8"` writes the fourth of eight parts."""
    return start_run(validated(CorpusOptions, dict(options, recipe=recipe)), "corpus")


def train_drafter(recipe: str | Path = AUTO, **options: Any) -> Path:
    """Do the same as `run`, but stop once the drafter is saved."""
    return start_run(validated(RunOptions, dict(options, recipe=recipe)), "drafter")


def list_recipes() -> dict[str, str]:
    """Return the description of each built-in recipe, by name."""
    return {name: load_recipe(name, {}).description or "" for name in built_in_recipes()}


def generate(
    target: str | Path | None = None,
    drafter: str | Path | None = None,
    *,
    on_text: Callable[[str], object] | None = None,
    **options: Any,
) -> list[Generation]:
    """Answer `prompt`, streaming the text to `on_text`, or the last turn of each conversation in the file `prompts`."""
    checked = validated(GenerateOptions, dict(options, target=target, drafter=drafter))
    require_single_process("generate")
    from draftsmith.commands.generate import generate

    return generate(checked, on_text)


def load(target: str | Path | None = None, drafter: str | Path | None = None, **options: Any) -> "LoadedModel":
    """Load the weights once, for many calls of `generate` and `stream`. Decoding options become their defaults."""
    checked = validated(LoadOptions, dict(options, target=target, drafter=drafter))
    require_single_process("load")
    from draftsmith.commands.generate import load

    return load(checked)


def evaluate(target: str | Path | None = None, drafter: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Measure a `server` or a drafter, by default lookup. Write a report to `out`, and return its `report.json`."""
    checked = validated(EvalOptions, dict(options, target=target, drafter=drafter))
    with exit_on_signal():
        if checked.server:
            require_single_process("eval --server")
            from draftsmith.commands.evaluate_server import evaluate_server

            return evaluate_server(checked)
        from draftsmith.commands.evaluate import evaluate

        return evaluate(checked)


def plan(target: str | Path, **options: Any) -> dict[str, Any]:
    """Measure what drafting costs on this hardware, and say whether to train a drafter, and which."""
    checked = validated(PlanOptions, dict(options, target=target))
    require_single_process("plan")
    from draftsmith.commands.plan import plan

    return plan(checked)


def tune(target: str | Path | None = None, drafter: str | Path = "lookup", **options: Any) -> dict[str, Any]:
    """Find the best policy for each batch size on this hardware, store them with the drafter, and return them."""
    checked = validated(TuneOptions, dict(options, target=target, drafter=drafter))
    require_single_process("tune")
    from draftsmith.commands.tune import tune

    return tune(checked)


def compare(drafters: Sequence[str | Path], **options: Any) -> dict[str, Any]:
    """Rank drafters by measuring them side by side, or from their reports. Return the content of `comparison.json`."""
    checked = validated(CompareOptions, dict(options, drafters=drafters))
    require_single_process("compare")
    from draftsmith.commands.compare import compare

    return compare(checked)


def export_drafter(drafter: str | Path, **options: Any) -> str:
    """Write a drafter in a serving engine's `format` to the folder `out`, and return the command that serves it."""
    checked = validated(ExportOptions, dict(options, drafter=drafter))
    from draftsmith.commands.export import export_drafter

    return export_drafter(checked)


def publish(folder: str | Path, **options: Any) -> str:
    """Upload a drafter or an export to the Hub as `repo`, and return its address. A dry run returns a preview."""
    checked = validated(PublishOptions, dict(options, folder=folder))
    from draftsmith.commands.publish import publish

    return publish(checked)
