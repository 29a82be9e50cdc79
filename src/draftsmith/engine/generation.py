"""What a call to `generate` returns. It imports no torch, so that the package can export it at no cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # the new tokens, with the one that stopped the response
    rounds: int
    finish: str  # "stop", "length" or "context"
