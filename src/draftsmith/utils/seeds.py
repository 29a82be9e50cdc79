"""Seeds that follow from a run's seed and from what they are for, so that no generator has to be saved."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed for one example, shard or step, unrelated to those of its neighbours."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded_choice(probability: float, *parts: int | str) -> bool:
    """Return True with this probability, and always the same answer for the same parts."""
    return derive_seed(*parts) < probability * 2**63
