"""Seeds that depend on what is being drawn, never on when or where."""

import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts in every process."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_global_generators(*parts: int | str) -> None:
    """For users' code: seed Python's generator, and NumPy's and torch's where those are imported."""
    seed = derive_seed(*parts)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def make_torch_deterministic() -> Callable[[], None]:
    """By default, CPU threads race to add up the gradient of an indexed tensor, as in a mixture of experts.

    Returns the function that undoes this.
    """
    import torch

    settings: Any = torch.utils.deterministic
    if torch.are_deterministic_algorithms_enabled():
        return lambda: None
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)

    def undo() -> None:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills

    return undo
