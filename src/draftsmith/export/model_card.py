"""A drafter's model card quotes a report only if that measured the very same weights on the very same target."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData, metadata_load

from draftsmith.config.recipe import ENGINE_NAMES, ExportFormat
from draftsmith.drafters.record import DrafterRecord, Measured, describe_change, describe_template, read_record
from draftsmith.engine.policy import chain_policy, parse_schedule
from draftsmith.errors import DraftsmithError
from draftsmith.export.engine_support import EngineSupport
from draftsmith.export.loading import weights_digest
from draftsmith.models.model_files import find_file
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts.suites import SUITE_PREFIX
from draftsmith.report.files import read_report
from draftsmith.report.schema import BUILT_IN_PROMPTS, Report
from draftsmith.report.text import describe_chain, describe_ignored, describe_policy, describe_sampling, verdict
from draftsmith.utils.files import is_unedited, stamped, write_text
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
_COMMENT = "<!-- {} -->"

_FIGURES = {
    "accepted_length": "Accepted length",
    "acceptance_rate": "Acceptance rate",
    "speedup": "Speedup",
    "tokens_per_second": "Tokens per second",
}
_CHAIN_KEYS = {"accepted_length", "accepted_length_ci", "acceptance_rate"}


def write_card(folder: Path, record: DrafterRecord, target: ModelSpec) -> None:
    path = folder / CARD_FILE
    card = render_card(folder, record, target)
    if is_unedited(path, _COMMENT) or path.read_bytes() == card.encode():  # Older releases added no checksum.
        write_text(path, stamped(card, _COMMENT))
    else:
        logger.info("%s is not as this release wrote it, so it is left as it is.", path)


def render_card(folder: Path, record: DrafterRecord, target: ModelSpec, repo: str | None = None) -> str:
    """Return the card for the Hub repository `repo`, or without one, for the folder itself."""
    support = EngineSupport.of(str(folder), record, target)
    measured = _as_served(record.export.measured, record.format, support) if record.export else None
    licenses = _licenses(target) if repo else {}
    formats = sorted(support.formats, key=lambda format: format != record.format)  # its own comes first
    return render(
        Path(__file__).with_name("card.md.jinja"),
        metadata=_metadata(record, support, measured, repo, licenses) if repo else None,
        license=next(iter(licenses.values()), "not found in the target's card") if repo else None,
        record=record,
        change=None if record.target_change is None else describe_change(record.target_change),
        template_change=describe_template(record.template_keys) if record.template_keys else None,
        is_lossy=_is_lossy(record.policy),
        measured=measured,
        commands={format: _commands(format, record, support, repo) for format in formats},
        caveat=support.caveat,
    )


def find_measured(drafter: str, target_revision: str, report_path: Path | None = None) -> Measured | None:
    """Return the figures of the given report, or else of the drafter's run, or else those stored with its export."""
    record = read_record(drafter)
    digest = weights_digest(drafter)
    export = record.export if record else None
    if export and export.weights != digest:  # the weights have changed since the export was written
        export = None
    quotable_weights = {digest, export.source_weights if export else None} - {None}

    def quote(path: Path) -> Measured:
        report = read_report(path)
        if report.drafter_weights not in quotable_weights or report.target_revision != target_revision:
            raise DraftsmithError(
                f"The card cannot quote {path}: it measured other weights or another target. "
                "Make a report with `draftsmith eval`."
            )
        return _summarize(report)

    if report_path:
        return quote(report_path)
    if Path(drafter).is_dir():
        with suppress(DraftsmithError):
            return quote(Path(drafter).resolve().parent / "report")
    if record and export and record.target_revision == target_revision:
        return export.measured
    return None


def _commands(format: ExportFormat, record: DrafterRecord, support: EngineSupport, repo: str | None) -> list[str]:
    """Return the commands that bring the drafter into this format and serve it."""
    target = record.target or "TARGET"
    drafter = repo or "."
    commands = []
    if format not in (record.format, "draftsmith", *support.formats_sharing(record.format)):
        out = f"drafter-{format}" if repo else f"../drafter-{format}"
        words = ["draftsmith", "export", drafter, "--target", target, "--format", format, "--out", out]
        commands.append(shlex.join(words))
        drafter = out
    elif repo and support.serving(format).needs_local_files(format):
        drafter = "drafter"
        commands.append(shlex.join(["hf", "download", repo, "--local-dir", drafter]))
    return [*commands, support.command(format, target, drafter)]


def _is_lossy(schedule: str | None) -> bool:
    policies = parse_schedule(schedule).values() if schedule else ()
    return any(policy and policy.is_lossy for policy in policies)


def _summarize(report: Report) -> Measured:
    report = report.model_copy(update={"untimed_reason": None})  # It may name the target's folder.
    settings = report.settings
    hardware = report.hardware
    sampling = describe_sampling(settings)
    prompts = "Draftsmith's built-in, model-written" if report.prompts == [BUILT_IN_PROMPTS] else "The publisher's own"
    if report.by_suite and all(path.startswith(SUITE_PREFIX) for path in report.prompts):
        prompts = ", ".join(report.by_suite)
    conditions = {
        "Prompts": prompts,
        "Prompts in the corpus": f"{seen}, which inflates the figures" if (seen := report.prompts_in_corpus) else "",
        "Policy": describe_policy(report),
        "Decoding": f"{sampling}, batch size {settings.batch_size}, up to {settings.max_new_tokens} new tokens",
        "Hardware": f"{hardware.device}, {hardware.dtype}, {hardware.threads} thread(s), torch {hardware.torch}",
        "Draftsmith": report.versions.draftsmith,
        "Training": "; ".join(
            f"{stage.steps:,} steps on {stage.tokens:,} tokens" for stage in report.training.values()
        ),
    }
    figures = {name: getattr(report.overall, name) for name in _FIGURES}
    return Measured(
        verdict=[*verdict(report), *([describe_ignored(report.ignored_settings)] if report.ignored_settings else [])],
        chain={length: chain.model_dump(mode="json", include=_CHAIN_KEYS) for length, chain in report.chain.items()},
        figures={name: round(value, 3) for name, value in figures.items() if value is not None},
        conditions={name: value for name, value in conditions.items() if value},
    )


def _as_served(measured: Measured | None, format: ExportFormat, support: EngineSupport) -> Measured | None:
    """Quote the chain that an export's command runs. Another policy's speed would say nothing of that."""
    if not measured or format == "draftsmith":
        return measured
    length = support.serving(format).length
    if measured.conditions.get("Policy") in [chain_policy(length, greedy) for greedy in (True, False)]:
        return measured
    chain = measured.chain.get(str(length), {})
    acceptance = f"The report did not measure the chain of {length} that {ENGINE_NAMES[format]} drafts."
    if chain:
        acceptance = describe_chain(ENGINE_NAMES[format], length, chain)
    return Measured(
        verdict=[acceptance, *measured.verdict[2:]],  # the first two are about the other policy
        figures={name: round(chain[name], 3) for name in _FIGURES if chain.get(name) is not None},
        conditions=measured.conditions | {"Policy": f"chain:{length}"},
    )


def _metadata(
    record: DrafterRecord, support: EngineSupport, measured: Measured | None, repo: str, licenses: dict[str, Any]
) -> str:
    """Return the YAML block from which the Hub takes a card's tags and results."""
    results = []
    if measured:
        dataset = f"{measured.conditions.get('Prompts', 'Unknown')} prompts"
        for name, value in measured.figures.items():
            title = f"{_FIGURES.get(name, name)} in Draftsmith's engine"
            results.append(EvalResult("text-generation", "draftsmith-report", dataset, name, value, metric_name=title))
    family = record.family if support.family.needs_hidden_states else support.converter.drafter_class.family
    return ModelCardData(
        base_model=record.target or None,
        base_model_relation="adapter" if record.target else None,  # or the Hub lists it among the fine-tunes
        library_name=record.format,
        tags=["speculative-decoding", "draftsmith", family],
        model_name=repo.partition("/")[2],
        eval_results=results or None,
        **licenses,
    ).to_yaml()


def _licenses(target: ModelSpec) -> dict[str, Any]:
    """Return the license of the target's own card. A drafter learns from its output, and may hold its LM head."""
    path = find_file(target.name, CARD_FILE)
    metadata = {}
    if path:
        with suppress(Exception):  # huggingface_hub lets the errors of its YAML parser through
            metadata = metadata_load(path) or {}
    return {key: metadata[key] for key in ("license_name", "license") if isinstance(metadata.get(key), str)}
