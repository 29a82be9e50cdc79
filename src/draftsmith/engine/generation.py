"""What a call to generate takes and returns. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypedDict

from pydantic import BeforeValidator, Field

from draftsmith.config.recipe import DecodingSettings


class GenerationSettings(DecodingSettings):
    seed: int = Field(default=0, ge=0)
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ()),
    ] = ()


class DecodingKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    batch_size: int
    policy: str | None


class GenerationKeywords(DecodingKeywords, total=False):
    stop: str | Sequence[str] | None


@dataclass(frozen=True)
class Generation:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # the new tokens, with the one that stopped the reply
    rounds: int
    finish: str  # "stop", "length" or "context"
