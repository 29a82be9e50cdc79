"""Finds the files of a model in a folder or on the Hub, and explains why they cannot be loaded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from draftsmith.errors import DraftsmithError
from draftsmith.models.introspection import UnsupportedModelError


def revision_of(folder: Path) -> str:
    if folder.parent.name == "snapshots":
        return folder.name
    # Each weight file is sampled in 256 places, because reading 140 GB at every start would take minutes.
    digest = hashlib.sha256()
    for pattern in ("config.json", "adapter_config.json", "*.safetensors", "*model*.bin", "medusa*.pt"):
        for path in sorted(folder.glob(pattern)):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 2**16)):
                    file.seek(offset)
                    digest.update(file.read(2**16))
    return digest.hexdigest()[:16]


def find_file(name: str, filename: str) -> Path | None:
    """Return a file of a model's folder or Hub repository, or None if it has no such file."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None
    with explain_loading_errors(name):
        found = cached_file(
            name, filename, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    return Path(found) if found else None


@contextmanager
def explain_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError, UnsupportedModelError) as error:
        causes = (error, error.__cause__, error.__context__)
        text = str(error).strip()
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            reason = f"it is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        elif any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in causes):
            reason = "no such folder or Hub model. Check the name; for a private model, run `hf auth login`."
        elif isinstance(error, ImportError) and "torchvision" in text.lower():
            reason = "it needs torchvision. Install the version that goes with your torch."
        elif "trust_remote_code" in text:
            reason = "it needs code from its repository. If you trust that, pass --trust-remote-code."
        elif isinstance(error, OSError) and "safetensors" in text:
            reason = "it has no safetensors weights. If you trust its pickled ones, pass --allow-pickle."
        else:
            reason = text.partition("\n")[0]
        raise DraftsmithError(f"Cannot load {name}: {reason}") from error
