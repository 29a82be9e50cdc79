"""The prompts that reports measure on, and the other ones that policies are chosen on."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from draftsmith.config.recipe import EvalSettings
from draftsmith.prompts import Conversation, select_prompts

BUILT_IN = "built-in (model-written)"  # in a report, in place of a path


def evaluation_prompts(settings: EvalSettings, seed: int) -> tuple[list[Conversation], set[int]]:
    """A seeded sample of `rows` prompts, and the keys of all that it was drawn from."""
    every: Sequence[Conversation]
    if settings.prompts:
        every = select_prompts(settings.prompts, None, seed)
    else:
        random.Random(seed).shuffle(every := _built_in("evaluation"))
    return list(every[: settings.rows]), {prompt.key for prompt in every}


def calibration_prompts() -> list[Conversation]:
    """Their kinds alternate, so that the first few are mixed too. Some invite copying, or lookup would never pay."""
    return _built_in("calibration")


def _built_in(purpose: str) -> list[Conversation]:
    lines = Path(__file__).with_name(f"{purpose}_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    origin = f"a built-in {purpose} prompt"
    return [
        Conversation([{"role": "user", "content": turn} for turn in row["turns"]], row["category"], origin=origin)
        for row in map(json.loads, lines)
    ]
