"""This process's place in a launch, from the variables that torchrun and `accelerate launch` set."""

import os

from draftsmith.errors import DraftsmithError


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_launched() -> bool:
    """Return whether a launcher started this process. A job scheduler alone may also set RANK and WORLD_SIZE."""
    return "LOCAL_RANK" in os.environ


def require_single_process(job: str) -> None:
    if world_size() != 1:
        raise DraftsmithError(f"{job} runs in one process, and {world_size()} were started. Leave out the launcher.")
