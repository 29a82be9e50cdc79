"""`draftsmith publish` uploads a drafter, an export or a corpus to the Hugging Face Hub."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from draftsmith.config.options import PublishOptions
from draftsmith.config.recipe import RuntimeSettings
from draftsmith.corpus.shards import MANIFEST
from draftsmith.drafters.record import RECORD_FILE, DrafterRecord, read_record, refuse_run_folder
from draftsmith.errors import DraftsmithError
from draftsmith.export.hub import Upload, prepare_corpus, prepare_drafter, push
from draftsmith.models.hardware import Hardware
from draftsmith.models.model_spec import ModelSpec


def publish(options: PublishOptions) -> str:
    """Return the repository's address, or for a dry run, the list of files and the card."""
    repo = options.repo
    if not _is_repo_id(repo):
        raise DraftsmithError(f"--repo is {repo!r}. Write OWNER/NAME, with letters, digits and single '-', '_' or '.'.")
    if options.as_dataset and options.report:
        raise DraftsmithError("A corpus's card quotes no report. Leave out --report.")
    with tempfile.TemporaryDirectory() as scratch:
        upload = (
            prepare_corpus(options.folder, repo, Path(scratch)) if options.as_dataset else _prepare_drafter(options)
        )
        return _describe(upload, repo, options.public) if options.dry_run else push(upload, repo, options.public)


def _prepare_drafter(options: PublishOptions) -> Upload:
    record = _publishable_record(options.folder)
    # Nothing is computed here, so the process's threads are not set, as `choose_hardware` would set them.
    runtime = RuntimeSettings(device="cpu", trust_remote_code=options.trust_remote_code)
    with redirect_stdout(sys.stderr):  # loading a model can import DeepSpeed, which prints a greeting
        target = ModelSpec(record.target, Hardware(runtime, torch.device("cpu"), torch.float32))
        return prepare_drafter(options.folder, record, target, options.repo, options.report, options.with_datastore)


def _is_repo_id(repo: str) -> bool:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        return False
    return "/" in repo


def _publishable_record(folder: Path) -> DrafterRecord:
    refuse_run_folder(str(folder))
    if (folder / MANIFEST).is_file():
        raise DraftsmithError(f"{folder} is a corpus. To upload its prompts and responses, pass --as-dataset.")
    record = read_record(str(folder)) if folder.is_dir() else None
    if not record:
        raise DraftsmithError(f"{folder} holds no {RECORD_FILE}. Give a run's drafter, or an export.")
    if record.export and record.export.shards:
        raise DraftsmithError(
            f"{folder} is a whole model. Publish the run's drafter, which is the MTP head alone, or use `hf upload`."
        )
    if not record.target:
        raise DraftsmithError(f"{folder} does not record its target. Export it with --target, and publish that.")
    return record


def _describe(upload: Upload, repo: str, public: bool) -> str:
    visibility = "public" if public else "private"
    lines = [f"These files would be uploaded to the {visibility} repository {repo} (sizes in bytes):"]
    for name, content in sorted(upload.files.items()):
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        lines.append(f"{size:>15,}  {name}")
    return "\n".join([*lines, "", upload.card])
