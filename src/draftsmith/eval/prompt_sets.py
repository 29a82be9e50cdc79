"""The prompts that reports measure on, and the separate ones that policies are chosen on."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from draftsmith.prompts import Conversation, PromptSource, select_prompts


def evaluation_prompts(
    sources: Sequence[PromptSource] = (), seed: int = 0, with_images: bool = False, is_legacy: bool = False
) -> Sequence[Conversation]:
    """Return all of the sources' conversations, or else the built-in ones, in a seeded order."""
    if sources:
        return select_prompts(sources, None, seed, with_images=with_images, is_legacy=is_legacy)
    prompts = _built_in("evaluation")
    random.Random(seed).shuffle(prompts)
    return prompts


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
