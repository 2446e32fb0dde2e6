"""Running a model that has no adapter through its own forward pass, on rows that are padded on the right."""

from collections.abc import Sequence
from typing import Any


def is_causal(config: Any) -> bool:
    """Return whether a language model's tokens are blind to those that follow, and so to padding on the right."""
    text = config.get_text_config()
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return getattr(text, "is_causal", None) is not False and not looks_ahead


def padded_groups(lengths: Sequence[int], limit: float) -> list[list[int]]:
    """Return the rows of each forward pass. The planner sees to it that a micro-batch needs only one."""
    together = [row for row, length in enumerate(lengths) if length <= limit]
    return [together] * bool(together) + [[row] for row, length in enumerate(lengths) if length > limit]
