"""Seeds that depend on what is being drawn, never on when or where."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts in every process."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
