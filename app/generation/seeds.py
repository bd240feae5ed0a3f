"""One seed for each choice, such that any choice can be replayed alone."""

import hashlib
import secrets
import struct

_BITS = 53  # what a JavaScript number holds whole


def choice_seeds(seed: int | None, count: int) -> tuple[int, ...]:
    """Choice 0 has `seed`. The rest hash it, so that neighbouring seeds share no choice."""
    first = secrets.randbits(_BITS) if seed is None else seed
    return (first, *(_derive(first, index) for index in range(1, count)))


def _derive(seed: int, index: int) -> int:
    digest = hashlib.blake2b(struct.pack("<qq", seed, index), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - _BITS)
