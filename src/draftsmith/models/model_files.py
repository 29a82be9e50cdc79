"""Finds the files of a model in a folder or on the Hub, and explains why they cannot be loaded."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import constants, get_session, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import httpx
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

_HUB_SECONDS = 5


def revision_of(folder: Path) -> str:
    if _is_hub_snapshot(folder):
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
    _check_is_inside(name, filename)
    name = where_to_load(name)
    if os.path.isdir(name):
        path = Path(name, filename)
        return path if path.is_file() else None
    with explain_loading_errors(name):
        found = cached_file(
            name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return Path(found) if found else None


def where_to_load(name: str) -> str:
    """Return the name, or the model's folder in the cache if the Hub does not answer. Each file would wait for it."""
    if os.path.isdir(name) or is_offline_mode():
        return name
    with suppress(HFValidationError):
        for filename in ("config.json", "adapter_config.json", "draftsmith.json"):
            if isinstance(path := try_to_load_from_cache(name, filename), str) and not _is_hub_reachable():
                return os.path.dirname(path)
    return name


def check_links(name: str) -> None:
    """Refuse a folder with a symbolic link that leads out of it. A snapshot's links lead into the Hub's cache."""
    if not os.path.isdir(name):
        return
    folder = Path(name).resolve()
    allowed = folder.parents[2] if _is_hub_snapshot(folder) else folder
    for path in folder.rglob("*"):
        is_read = not path.name.startswith(".")
        if is_read and path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(allowed):
            raise DraftsmithError(
                f"{name}: {path.relative_to(folder)} is a link that leads out of the folder. "
                "If you trust it, replace it by a copy of its file."
            )


def indexed_weight_files(name: str, index_file: str, allow_pickle: bool) -> set[str]:
    """Return the files that an index of sharded weights names, each checked as by `check_weight_file`."""
    return set(_read_index(name, index_file, allow_pickle).values())


def weight_map(name: str) -> dict[str, str]:
    """Return the file of each of a model's tensors. It is empty if the model has no safetensors weights."""
    if indexed := _read_index(name, f"{SAFE_WEIGHTS_NAME}.index.json", allow_pickle=False):
        return indexed
    if not (path := find_file(name, SAFE_WEIGHTS_NAME)):
        return {}
    with explain_loading_errors(name), safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)


def _read_index(name: str, index_file: str, allow_pickle: bool) -> dict[str, str]:
    path = find_file(name, index_file)
    try:
        stated = json.loads(path.read_bytes()).get("weight_map", {}) if path else {}
        filenames = {tensor: str(filename) for tensor, filename in stated.items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise DraftsmithError(f"{name}: {index_file} is damaged ({error}). Restore it.") from error
    for filename in set(filenames.values()):
        check_weight_file(name, filename, allow_pickle)
    return filenames


def check_weight_file(name: str, filename: str, allow_pickle: bool) -> None:
    """transformers loads whatever file an index or a config names, even where it was told to take safetensors."""
    _check_is_inside(name, filename)
    if not (allow_pickle or filename.endswith((".safetensors", ".safetensors.index.json"))):
        raise DraftsmithError(f"{name} names the pickled weights {filename}. If you trust them, pass --allow-pickle.")


def _check_is_inside(name: str, filename: str) -> None:
    if Path(filename).is_absolute() or ".." in Path(filename).parts:
        raise DraftsmithError(f"{name} names the file {filename}, which lies outside its folder.")


def _is_hub_snapshot(folder: Path) -> bool:
    return bool(re.search(r"/models--[^/]+/snapshots/[0-9a-f]{40}$", folder.absolute().as_posix()))


@cache
def _is_hub_reachable() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=_HUB_SECONDS, follow_redirects=False)
    except httpx.TransportError:
        logger.warning(
            "The Hub does not answer, so the copies in its cache are used. HF_HUB_OFFLINE=1 skips this wait."
        )
        return False
    return True


@contextmanager
def explain_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (DraftsmithError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A config with wrong values makes transformers fail in any way.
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
        elif "ignore_mismatched_sizes" in text:
            reason = "its config.json states other sizes than its weights have."
        else:
            reason = text.partition("\n")[0] or type(error).__name__
        raise DraftsmithError(f"Cannot load {name}: {reason}") from error
