"""The prompts that reports measure on, and the separate ones that policies are chosen on."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from draftsmith.config.recipe import EvalSettings
from draftsmith.prompts import Conversation, select_prompts


def evaluation_prompts(
    settings: EvalSettings, seed: int, with_images: bool = False
) -> tuple[list[Conversation], set[int]]:
    """Return a seeded sample of `settings.rows` prompts, and the keys of all prompts that it was drawn from."""
    prompts: Sequence[Conversation]
    if settings.prompts:
        prompts = select_prompts(settings.prompts, None, seed, with_images=with_images)
    else:
        prompts = _built_in("evaluation")
        random.Random(seed).shuffle(prompts)
    return list(prompts[: settings.rows]), {prompt.key for prompt in prompts}


def calibration_prompts() -> list[Conversation]:
    """The categories alternate, so the first few are mixed too. Some invite copying, or lookup would never pay."""
    return _built_in("calibration")


def _built_in(purpose: str) -> list[Conversation]:
    lines = Path(__file__).with_name(f"{purpose}_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    origin = f"a built-in {purpose} prompt"
    return [
        Conversation([{"role": "user", "content": turn} for turn in row["turns"]], row["category"], origin=origin)
        for row in map(json.loads, lines)
    ]
