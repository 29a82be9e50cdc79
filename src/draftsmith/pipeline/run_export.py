"""A run that names an engine leaves that engine's export beside its drafter."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from draftsmith.config.recipe import ExportFormat
from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.drafters.record import RECORD_FILE, DrafterRecord
from draftsmith.errors import DraftsmithError
from draftsmith.export.engine_support import EngineSupport
from draftsmith.export.model_card import find_measured
from draftsmith.export.writer import write_export
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.recipe_file import resolved_recipe_path
from draftsmith.utils.files import set_aside, write_script

logger = logging.getLogger(__name__)

_COMMAND_FILE = "serve.sh"
_SOURCE_KEYS = {"fingerprint", "target", "policy", "tuned"}


def export_folder(out: Path, engine: str) -> Path:
    return out / f"export-{engine}"


def export_run(out: Path, engine: ExportFormat, spec: ModelSpec) -> None:
    """An export from before the drafter was tuned or measured again is set aside, with whatever its user added."""
    drafter = out / "drafter"
    folder = export_folder(out, engine)
    record = DrafterRecord.read(drafter / RECORD_FILE)
    on_cpu = spec.on_hardware(replace(spec.hardware, device=torch.device("cpu"), dtype=torch.float32))
    if not _is_up_to_date(folder, drafter, record):
        if earlier := set_aside(out, [folder.name]):
            logger.info("The export that was in %s is now in %s.", folder, earlier)
        write_export(str(drafter), record, engine, on_cpu, folder)
    command = EngineSupport.of(str(drafter), record, on_cpu).command(engine, spec.location, str(folder.resolve()))
    write_script(folder / _COMMAND_FILE, command)


def stored_serve_command(out: Path) -> str | None:
    """Return the command that `export_run` wrote, without the line of its checksum."""
    path = export_folder(out, read_recipe_file(resolved_recipe_path(out))["engine"]) / _COMMAND_FILE
    return "".join(path.read_text(encoding="utf-8").splitlines(keepends=True)[:-1]) if path.exists() else None


def _is_up_to_date(folder: Path, drafter: Path, record: DrafterRecord) -> bool:
    with suppress(DraftsmithError):
        exported = DrafterRecord.read(folder / RECORD_FILE)
        is_same = exported.model_dump(include=_SOURCE_KEYS) == record.model_dump(include=_SOURCE_KEYS)
        export = exported.export
        if export and export.weights and not export.source_weights:  # It drafts otherwise, so it quotes no figures.
            return is_same
        return is_same and (export.measured if export else None) == find_measured(str(drafter), record.target_revision)
    return False
