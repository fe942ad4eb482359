"""All randomness derives from the run's seed and a position in the run, never from a worker."""

import hashlib


def derive_seed(*position: int | str) -> int:
    """A 63-bit seed that is the same on every machine, and unrelated to its neighbours'."""
    text = "/".join(str(part) for part in position)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
