"""The kinds of RoPE whose frequencies depend on the longest row of a forward pass."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_ORIGINAL = "original_inv_freq"


class RopeLimits:
    """Dynamic RoPE has other frequencies for each length past a limit, and LongRoPE has one other set past its own."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        self._dynamic_limit, self._long_limits = math.inf, set[int]()
        for settings in [each for each in rope.values() if isinstance(each, Mapping)] or [rope]:
            kind = settings.get("rope_type") or settings.get("type") or "default"
            if "dynamic" in kind:
                self._dynamic_limit = config.max_position_embeddings
            elif kind == "longrope":
                name = "original_max_position_embeddings"
                self._long_limits.add(settings.get(name) or getattr(config, name))
        self._growing = [
            (module, name.removesuffix(_ORIGINAL))
            for module in (model.modules() if self._dynamic_limit < math.inf else ())
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
            if name.endswith(_ORIGINAL)
        ]

    @property
    def longest_unchanged(self) -> float:
        """The greatest length that has the frequencies of the shortest."""
        return min([self._dynamic_limit, *self._long_limits])

    def frequencies_at(self, length: int) -> Hashable:
        """Return a key that is equal for the lengths that have the same frequencies, and so may share a batch."""
        return length if length > self._dynamic_limit else 0, sum(length > limit for limit in self._long_limits)

    def switches_at(self, length: int) -> bool:
        """Return whether LongRoPE changes its frequencies at this length, which makes all earlier keys useless."""
        return length - 1 in self._long_limits

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Keep a forward pass apart from all others. Dynamic RoPE would go on using the longest one's frequencies."""
        self._reset()
        yield
        self._reset()

    def _reset(self) -> None:
        for module, prefix in self._growing:
            setattr(module, f"{prefix}inv_freq", getattr(module, prefix + _ORIGINAL))
            setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)
