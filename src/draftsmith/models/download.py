"""Fetches a model's weights into the Hub's cache, without loading them."""

from pathlib import Path

from huggingface_hub import snapshot_download

from draftsmith.errors import DraftsmithError

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.py", "LICENSE*"]
_OTHER_LAYOUTS = ["original/*", "onnx/*", "consolidated*"]


def download_model(name: str, allow_pickle: bool) -> None:
    if Path(name).is_dir():
        return
    patterns = [*_FILES, "*.bin"] if allow_pickle else _FILES
    try:
        snapshot_download(name, allow_patterns=patterns, ignore_patterns=_OTHER_LAYOUTS)
    except Exception as error:  # the Hub, the network and the disk each fail in their own way
        reason = str(error).strip().partition("\n")[0]
        raise DraftsmithError(f"Cannot download {name}: {reason} Run the same command again.") from error
