"""Train drafters for speculative decoding. The names in `__all__` are public; everything else is internal."""

from draftsmith.api import (
    ACCEPTANCE_METRIC,
    build_corpus,
    compare,
    download,
    estimate,
    evaluate,
    export_drafter,
    generate,
    list_recipes,
    load,
    plan,
    publish,
    run,
    train_drafter,
    tune,
)
from draftsmith.engine.generation import Generation
from draftsmith.errors import DraftsmithError

__all__ = [
    "ACCEPTANCE_METRIC",
    "DraftsmithError",
    "Generation",
    "build_corpus",
    "compare",
    "download",
    "estimate",
    "evaluate",
    "export_drafter",
    "generate",
    "list_recipes",
    "load",
    "plan",
    "publish",
    "run",
    "train_drafter",
    "tune",
]
