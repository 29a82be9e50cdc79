"""`draftsmith export` writes a drafter in a serving engine's format."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path

from draftsmith.config.options import ExportOptions
from draftsmith.config.recipe import TemplateSettings
from draftsmith.drafters.families import TRAINING_FREE
from draftsmith.drafters.record import DrafterRecord, read_record, refuse_run_folder
from draftsmith.errors import DraftsmithError
from draftsmith.export.engine_support import FORMATS
from draftsmith.export.loading import check_drafter, family_of, recorded_target
from draftsmith.export.writer import ExportWriter
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import atomic_write

logger = logging.getLogger(__name__)


def export_drafter(options: ExportOptions) -> str:
    """Write the export, and return the command that serves it."""
    drafter = options.drafter
    format = options.format
    out = options.out.resolve()
    if format not in FORMATS:
        raise DraftsmithError(f"--format is {format!r}. Use one of: {', '.join(FORMATS)}.")
    if drafter in TRAINING_FREE:
        raise DraftsmithError(f"{drafter} has no weights to export. Pass --drafter {drafter} to `generate` or `eval`.")
    if options.dtype != "auto":
        raise DraftsmithError("An export keeps the drafter's dtype, and engines cast it. Leave out --dtype.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DraftsmithError(f"{out} is not empty, and an export overwrites nothing. Pass another --out.")
    if Path(drafter).resolve() in out.parents:
        raise DraftsmithError(f"{out} is inside the drafter's own folder. Pass another --out.")
    refuse_run_folder(drafter)
    record = read_record(drafter) or _record_of_foreign(drafter)
    if not (options.target or record.target):
        raise DraftsmithError(f"{drafter} does not record its target. Pass --target MODEL.")

    hardware = choose_hardware(options.runtime.model_copy(update={"device": "cpu", "dtype": "float32"}))
    spec = ModelSpec(options.target, hardware) if options.target else recorded_target(drafter, record, hardware)
    check_drafter(drafter, spec)
    if options.target:  # otherwise the export keeps the revision that the drafter was trained and measured on
        record.target = spec.location
        record.target_revision = spec.revision
        record.target_shape = spec.signature
    # stdout is for the serving command alone, and DeepSpeed prints to it when transformers saves a model.
    with redirect_stdout(sys.stderr), atomic_write(out) as folder:
        support = ExportWriter(drafter, record, format, spec, folder).write()
    if caveat := support.caveat(format):
        logger.warning("%s", caveat)
    logger.info("The export is in %s. It was read back, and gives the drafter's logits. Serve it with:", out)
    return support.command(format, spec.location, str(out))


def _record_of_foreign(drafter: str) -> DrafterRecord:
    """Return a record for a drafter that another tool wrote, whose target is not known yet."""
    return DrafterRecord(
        family=family_of(drafter).family,
        target="",
        target_revision="",
        template=TemplateSettings(),
        policy=None,
        recipe=None,
        fingerprint="",
    )
