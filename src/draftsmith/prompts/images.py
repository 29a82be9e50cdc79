"""Finds the images that a conversation names, checks them, and loads them again when a model needs their pixels."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from draftsmith.errors import DraftsmithError
from draftsmith.prompts.conversation import IMAGE_PART_TYPES, RESOLVED_IMAGE, Conversation, Message, image_parts
from draftsmith.prompts.rows import BadRow

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to external programs.
_FETCH_SECONDS = 30


class ImageFile(NamedTuple):
    location: str  # an absolute path, or a `data:` URI
    sha256: str

    @property
    def is_inline(self) -> bool:
        return self.location.startswith("data:")

    def read_bytes(self) -> bytes:
        try:
            content = _decode_uri(self.location) if self.is_inline else Path(self.location).read_bytes()
        except OSError as error:
            raise DraftsmithError(f"Cannot read the image {self.location}: {error.strerror}. Restore it.") from None
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise DraftsmithError(f"The image {self.location:.200} has changed since its prompt was read. Restore it.")
        return content

    def load(self) -> Image:
        """Return it upright and in RGB. What is transparent becomes white, as in vLLM."""
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(Image.open(io.BytesIO(self.read_bytes()), formats=_FORMATS)).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")

    def as_data_uri(self) -> str:
        file = io.BytesIO()
        self.load().save(file, "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def image_files(messages: Iterable[Message]) -> list[ImageFile]:
    """Return the images that an `ImageResolver` has found in the messages, in order."""
    return [ImageFile(part["location"], part["sha256"]) for part in image_parts(messages)]


@dataclass(frozen=True)
class ImageResolver:
    """Replaces each image part, however it is spelt, by the image's location and digest."""

    folder: Path | None  # A path is relative to this, and may not leave it. None allows no path.
    may_fetch: bool = False

    def __call__(self, conversation: Conversation) -> Conversation:
        if not conversation.has_content_parts:
            return conversation
        messages = []
        for message in conversation.messages:
            if isinstance(message["content"], list) and message["role"] != "assistant":
                message = message | {"content": [self._resolve(part) for part in message["content"]]}
            messages.append(message)
        return replace(conversation, messages=messages)

    def _resolve(self, part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") not in IMAGE_PART_TYPES:
            return part
        url = _url_of(part)
        scheme = url.partition(":")[0].lower()
        if scheme == "data":
            content = _decode_uri(url)
        elif scheme in ("http", "https"):
            content = self._fetch(url)
        else:
            path = self._find(unquote(urlsplit(url).path) if scheme == "file" else url)
            content = _read_file(path)
        _check_image(content, url)
        # What was fetched is kept, so that a later job needs no network, and sees the same image.
        is_inline = scheme in ("data", "http", "https")
        location = f"data:;base64,{base64.b64encode(content).decode()}" if is_inline else str(path)
        return {"type": RESOLVED_IMAGE, "location": location, "sha256": hashlib.sha256(content).hexdigest()}

    def _find(self, name: str) -> Path:
        if self.folder is None:
            raise BadRow("An image has a path, but the prompts have no folder", f"Write {name!r:.80} as a data: URI.")
        folder = self.folder.resolve()
        try:
            path = (folder / name).resolve()
            if not path.is_relative_to(folder):
                raise BadRow("An image lies outside the prompts' folder", f"Move {name!r:.80} into {folder}.")
            if path.is_file():
                return path
        except (OSError, ValueError, RuntimeError):  # No file can have this name, or links lead round in a circle.
            pass
        raise BadRow("An image is missing", f"There is no file {name!r:.80} in {folder}.")

    def _fetch(self, url: str) -> bytes:
        from http.client import HTTPException
        from urllib.request import urlopen  # These are slow to import.

        if not self.may_fetch:
            raise BadRow("An image is a URL", f"Pass --fetch-images to download {url!r:.80}, or give a file's path.")
        try:
            with urlopen(url, timeout=_FETCH_SECONDS) as response:
                return response.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow("An image cannot be downloaded", f"{url!r:.80} gave: {error}.") from None


def _url_of(part: dict[str, Any]) -> str:
    """Know the spellings of OpenAI's two APIs, of Anthropic's, and of transformers' chat templates."""
    match part:
        case {"source": {"data": str(data)}} | {"base64": str(data)}:
            return f"data:;base64,{data}"
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"source": {"url": str(url)}}:
            return url.strip()
        case {"url": str(url)} | {"path": str(url)} | {"image": str(url)}:
            return url.strip()
    hint = 'Write it as {"type": "image_url", "image_url": {"url": "PATH or data: URI"}}.'
    raise BadRow("An image part names no image", hint)


def _decode_uri(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(";base64,")[2] + "==")  # Some encoders leave the padding out.
    except ValueError:
        raise BadRow("An image is broken", f"{uri!r:.40} is not valid base64.") from None


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise BadRow("An image cannot be read", f"{path}: {error.strerror}.") from None


def _check_image(content: bytes, url: str) -> None:
    from PIL import Image

    if len(content) > MAX_IMAGE_BYTES:
        raise BadRow("An image is too large", f"Shrink {url!r:.80} to {MAX_IMAGE_BYTES:,} bytes.")
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            image.draft(None, (1, 1))  # A JPEG file is then decoded at an eighth of its size, which is faster.
            image.load()
    except Image.DecompressionBombError:
        raise BadRow("An image is too large", f"{url!r:.80} has too many pixels. Shrink it.") from None
    except (OSError, ValueError, SyntaxError):
        raise BadRow("An image is broken", f"{url!r:.80} is cut off, or is none of {', '.join(_FORMATS)}.") from None
