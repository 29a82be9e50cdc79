"""A source's path to the files that it stands for, each opened as seekable, uncompressed bytes."""

import bz2
import glob
import gzip
import hashlib
import logging
import lzma
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

from draftsmith.errors import DraftsmithError
from draftsmith.prompts.columns import list_names
from draftsmith.prompts.rows import BadFile, check_expansion

logger = logging.getLogger(__name__)

DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".arrow"}
# Hidden files, Excel's locks, and what Spark and `datasets` write beside their data.
NOT_DATA = re.compile(r"[._~]|(readme|licen[cs]e)\b|(dataset_infos?|dataset_dict|state)\.json$", re.IGNORECASE)


def suffix(name: str) -> str:
    """The ending that names the container: `.jsonl` for `LOG.JSONL.gz`."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix


def open_files(path: str) -> Iterator[tuple[str, AbstractContextManager[IO[bytes]]]]:
    """Each file's name, and a context that opens it."""
    if path == "-":
        yield "standard input", _unpacked(lambda: nullcontext(sys.stdin.buffer))
    elif path.startswith("hf:") and (copies := _offline_copies(path)):
        for copy in copies:
            yield str(copy), _unpacked(partial(open, copy, "rb"))
    elif path.startswith("hf:"):
        from datasets.utils.file_utils import xopen

        for url in _hub_files(path):
            yield url, _unpacked(partial(xopen, url, "rb"))
    else:
        for name in _local_files(os.path.expanduser(path)):
            yield name, _unpacked(partial(open, name, "rb"))


def download(path: str) -> None:
    """Keeps a Hub data set's files in the Hub's cache, where they are read from under HF_HUB_OFFLINE."""
    if not path.startswith("hf:"):
        return
    from datasets.utils.file_utils import xopen

    folder = _copies_folder(path)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (whole := Path(scratch, "whole")).mkdir()
        for number, url in enumerate(_hub_files(path)):
            try:
                with xopen(url, "rb") as source, (whole / f"{number:06d}-{Path(url).name}").open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            except Exception as error:  # The network and the disk each fail in their own way.
                raise DraftsmithError(f"{path}: cannot download {url} ({error}). Run the same command again") from None
        shutil.rmtree(folder)
        whole.rename(folder)


def _offline_copies(path: str) -> list[Path]:
    from huggingface_hub import is_offline_mode

    return sorted(_copies_folder(path).iterdir()) if is_offline_mode() else []


def _copies_folder(path: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("draftsmith", "prompts", hashlib.sha256(path.encode()).hexdigest()[:16])


def _local_files(path: str) -> list[str]:
    if os.path.exists(path) and not os.path.isdir(path):
        return [path]
    is_folder = os.path.isdir(path)
    pattern = os.path.join(glob.escape(path), "**") if is_folder else path
    found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    # A glob that spells out an ending, such as *.log, has said what it wants.
    names = [
        name
        for name in found
        if not NOT_DATA.match(os.path.basename(name)) and (suffix(name) in DATA_SUFFIXES or pattern[-1] != "*")
    ]
    if left_out := sorted(set(found) - set(names)):
        logger.warning(f"{path}: left out as not prompt files: {list_names(map(os.path.basename, left_out))}")
    if not names:
        fault = "the folder holds no prompt files" if is_folder else "no such file"
        raise DraftsmithError(f"{path}: {fault}. Give a file, folder or glob, or hf:OWNER/NAME for the Hub")
    return names


def _hub_files(path: str) -> list[str]:
    """`datasets` only finds the files. Its own parsers would turn the text "NA" or "1.10" into values."""
    from datasets import load_dataset_builder

    spelling = "hf:OWNER/NAME:CONFIG:SPLIT"
    name, config, split, *excess = [*re.sub(r"^hf:(//(datasets/)?)?", "", path).split(":"), "", ""]
    if not name or any(excess):
        raise DraftsmithError(f"{path}: write a Hub data set as {spelling}")
    try:
        splits = dict(load_dataset_builder(name, config or None).config.data_files or {})
    except Exception as error:  # The Hub, the network and the data set's card each fail in their own way.
        raise DraftsmithError(
            f"{path}: {error}\nCheck the name and config in {spelling}; if private, run `hf auth login`"
        ) from None
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise DraftsmithError(f"{path}: no split {split!r}: put one of {list_names(map(str, splits))} in {spelling}")
    return list(splits[split])


@contextmanager
def _unpacked(opener: Callable[[], AbstractContextManager[Any]]) -> Iterator[IO[bytes]]:
    """Pipes and compressed files go through a temporary file, since telling what they are takes rereading."""
    with ExitStack() as stack:
        file = stack.enter_context(opener())
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        file.seek(0)
        magic = file.read(10)
        file.seek(0)
        for signature, decompressor in DECOMPRESSORS.items():
            if re.match(signature, magic):
                packed, file = file, stack.enter_context(tempfile.TemporaryFile())
                try:
                    with decompressor(packed) as stream:
                        while file.write(stream.read(1 << 20)):
                            check_expansion(packed.tell(), file.tell())
                except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
                    raise BadFile(f"the archive is cut off or damaged ({error}): copy it again") from None
                file.seek(0)
        yield file
