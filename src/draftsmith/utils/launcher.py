"""This process's place in a launch, from the variables that torchrun and `accelerate launch` set."""

import os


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


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
