"""Running a model that has no adapter through its own forward pass, on rows that are padded on the right."""

import math
from collections.abc import Sequence
from typing import Any


def padding_limit(config: Any) -> float:
    """Return the greatest length to which a language model's row can be padded without changing its results.

    Tokens that follow cannot affect a causal model's earlier ones, with one exception: past a certain length, some
    kinds of RoPE choose their frequencies by the longest row.
    """
    settings = config.get_text_config().to_dict()
    if settings.get("is_causal") is False or settings.get("use_bidirectional_attention") in (True, "all"):
        return 0
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    parts = [settings, rope, *(each for each in rope.values() if isinstance(each, dict))]
    if not any(part.get("rope_type") in ("dynamic", "longrope") for part in parts):
        return math.inf
    names = "max_position_embeddings", "original_max_position_embeddings"
    return min((part[name] for part in parts for name in names if part.get(name)), default=1) - 1


def padded_groups(lengths: Sequence[int], limit: float) -> list[list[int]]:
    """Return the rows of each forward pass. The planner sees to it that a micro-batch needs only one."""
    together = [row for row, length in enumerate(lengths) if length <= limit]
    return [together] * bool(together) + [[row] for row, length in enumerate(lengths) if length > limit]
