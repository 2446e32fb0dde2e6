"""Decoding steps through a model's own forward pass, and finding out what that pass can be given."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.engines.torch_engine.model_cache import Rows, can_move_rows, holds_keys, rearranged
from hpo.models.rope_limits import RopeLimits

_CACHE_NAMES = ("past_key_values", "cache_params")  # Recurrent models use the second.
_PROBE, _PROBE_PADDING = np.array([[11, 5, 17]]), 7


@dataclass(frozen=True)
class CacheTraits:
    name: str | None  # The argument and the output that hold the cache. Without one, a model starts over each time.
    needs_positions: bool = False  # Whether the model forgets to count the cached tokens if it is given no positions.
    moves_rows: bool = False
    holds_keys: bool = True
    pads: bool = False  # Whether rows of different lengths can share a batch.


class OwnForward:
    def __init__(self, model: Any) -> None:
        self._model, self._device = model, model.device
        self.rope = RopeLimits(model)
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}

    def prefill(self, ids: np.ndarray) -> tuple[Tensor, Any]:
        """Feed [rows, tokens] to the model. Return the logits after each row, and the cache."""
        name = self.traits.name
        output = self._run(ids, use_cache=name is not None)
        return output.logits[:, -1], name and output[name]

    def step(self, tokens: np.ndarray, cache: Any, lengths: Sequence[int]) -> tuple[Tensor, Any]:
        """Feed [rows, 1] to the model, like `prefill`. The rows have these lengths, with their new tokens."""
        traits = self.traits
        assert traits.name is not None
        arguments = self._positions(lengths) if traits.needs_positions else {}
        if traits.holds_keys and min(lengths) < max(lengths):
            arguments = self._padding(lengths, max(lengths))
        output = self._run(tokens, **{traits.name: cache}, **arguments)
        return output.logits[:, -1], output[traits.name]

    def _positions(self, lengths: Sequence[int]) -> dict[str, Any]:
        return {"position_ids": self._column(lengths) - 1} if self._takes_positions else {}

    def _padding(self, lengths: Sequence[int], width: int) -> dict[str, Any]:
        mask = torch.arange(width, device=self._device) >= width - self._column(lengths)
        return {"attention_mask": mask.long(), **self._positions(lengths)}

    def _column(self, lengths: Sequence[int]) -> Tensor:
        return torch.tensor(lengths, device=self._device)[:, None]

    def _run(self, ids: np.ndarray, use_cache: bool = True, **arguments: Any) -> Any:
        input_ids = torch.tensor(ids, device=self._device)
        with self.rope.afresh():
            return self._model(input_ids=input_ids, use_cache=use_cache, **self._last_only, **arguments)

    @cached_property
    def traits(self) -> CacheTraits:
        """Try the model's cache on three tokens. This waits for the first step, when the model has weights."""
        whole, length = self._run(_PROBE), _PROBE.size
        if (name := next((name for name in _CACHE_NAMES if name in whole), None)) is None:
            return CacheTraits(None)

        def last_step(padding: int = 0, **arguments: Any) -> Tensor:
            cache = self._run(_PROBE[:, :-1])[name]
            if padding:
                (cache,) = rearranged([[Rows(cache, [0])]], [padding + length - 1], self._device)
            return self._run(_PROBE[:, -1:], **{name: cache}, **arguments).logits[0, -1].float()

        by_default, with_positions, exact = last_step(), last_step(**self._positions([length])), whole.logits[0, -1]
        needs_positions = bool((with_positions - exact).norm() < (by_default - exact).norm())
        if not can_move_rows(whole[name]):
            return CacheTraits(name, needs_positions)
        if not holds_keys(whole[name]):
            return CacheTraits(name, needs_positions, moves_rows=True, holds_keys=False, pads=True)
        # A model that counts its positions in its own way shows that at once. A chunk's bounds show only at length.
        if getattr(self._model.config.get_text_config(), "attention_chunk_size", None):
            return CacheTraits(name, needs_positions, moves_rows=True)
        alone = with_positions if needs_positions else by_default
        padded = last_step(_PROBE_PADDING, **self._padding([length], _PROBE_PADDING + length))
        # The gap between a step and a whole pass shows how much rounding alone can change this model's logits.
        rounding = torch.maximum(2 * (alone - exact).norm(), 1e-5 * alone.norm())
        pads = bool((padded - alone).norm() <= rounding)
        return CacheTraits(name, needs_positions, moves_rows=True, pads=pads)
