"""The result of `draftsmith.generate`. This module imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    text: str  # the response, without the stop token or stop string
    token_ids: list[int]  # the new tokens, with the one that ended the response
    rounds: int  # the target's forward passes after the prefill
    finish: str  # "stop", "length" or "context"
