"""Train drafters for speculative decoding. The names in `__all__` are public; everything else is internal."""

from draftsmith.api import (
    Generation,
    build_corpus,
    download,
    evaluate,
    export_drafter,
    generate,
    list_recipes,
    publish,
    run,
    train_drafter,
)
from draftsmith.errors import DraftsmithError

__all__ = [
    "DraftsmithError",
    "Generation",
    "build_corpus",
    "download",
    "evaluate",
    "export_drafter",
    "generate",
    "list_recipes",
    "publish",
    "run",
    "train_drafter",
]
