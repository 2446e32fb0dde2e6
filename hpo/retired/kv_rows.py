"""A rectangular KV cache, and the attention of a decoding step over two of them."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpo.engines.torch_engine.decode_attention import _MASKED, attend
from hpo.engines.torch_engine.kv_cache import KVShape


class KVRows:
    """A cache with one row for each owner, which is a prompt or a sample.

    The rows in use are always the first ones, so a decoding step attends over one slice of each layer.
    """

    def __init__(self, shape: KVShape) -> None:
        self.shape = shape
        self.owners: list[Any] = []
        self.rows, self.width = 0, 0
        # Each is [parts, rows, heads, width, head size]. A layer's keys and values are two parts of one tensor, which
        # halves the number of copies, unless their sizes differ.
        self.layers: list[Tensor] = []
        places = {}
        for layer, heads in shape.stored.items():
            first = len(self.layers)
            sizes = dict.fromkeys((heads.key_size, heads.value_size))
            for size in sizes:
                empty = 2 // len(sizes), 0, heads.keys, 0, size
                self.layers.append(torch.empty(empty, dtype=shape.dtype, device=shape.device))
            places[layer] = first, len(self.layers) - 1
        self._places = {layer: places[shape.source_of(layer)] for layer, heads in enumerate(shape.layers) if heads}

    def read(self, layer: int, rows: int | None = None, width: int | None = None) -> tuple[Tensor, Tensor]:
        """Return views of the keys and values that a layer attends to, each [rows, heads, width, head size]."""
        keys, values = self._places[layer]
        return self.layers[keys][0, :rows, :, :width], self.layers[values][-1, :rows, :, :width]

    def write(self, layer: int, rows: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Store each token's key and value at its row and place, unless they are an earlier layer's."""
        if layer in self.shape.stored:
            keys, values = self._places[layer]
            self.layers[keys][0][rows, :, places] = key
            self.layers[values][-1][rows, :, places] = value

    def resize(self, rows: int, width: int) -> None:
        """Reallocate the cache and keep what fits. Only one layer at a time is held twice."""
        if (rows, width) == (self.rows, self.width):
            return
        kept = (slice(None), slice(min(rows, len(self.owners))), slice(None), slice(min(width, self.width)))
        for number, old in enumerate(self.layers):
            # The rows start as zeros, because a masked NaN still spoils the product of weights and values.
            self.layers[number] = old.new_zeros(old.shape[0], rows, old.shape[2], width, old.shape[4])
            self.layers[number][kept] = old[kept]
        self.rows, self.width = rows, width

    def release(self, leaving: Collection[Hashable], longest: int) -> list[tuple[int, int]]:
        """Drop these owners, and move the last rows into the holes. No row holds more than `longest` tokens.

        Return each hole, with the row that moved into it.
        """
        staying = len(self.owners) - len(leaving)
        holes = [row for row in range(staying) if self.owners[row] in leaving]
        movers = [row for row in range(staying, len(self.owners)) if self.owners[row] not in leaving]
        moves = list(zip(holes, movers, strict=True))
        for hole, mover in moves:
            self.owners[hole] = self.owners[mover]
            for layer in self.layers:
                layer[:, hole, :, :longest] = layer[:, mover, :, :longest]
        del self.owners[staying:]
        return moves


class DecodeAttention:
    """Each sample's new token attends to its prompt and to its own tokens, and the two merge by log-sum-exp."""

    def __init__(
        self,
        prompts: KVRows,
        own: KVRows,
        prompt_lengths: Sequence[int],
        prompt_rows: Sequence[int],
        own_lengths: Sequence[int],
    ) -> None:
        """`prompt_lengths` has an entry for each row of `prompts`, and the other sequences one for each sample.

        `own_lengths` counts the tokens after the prompt, the new one included.
        """
        self._prompts, self._own = prompts, own
        self._longest_prompt, self._longest_own = max(prompt_lengths), max(own_lengths)
        # A sample's slot is its number among the samples of its prompt, whose queries attend in one call.
        taken: Counter[int] = Counter()
        slots = []
        for row in prompt_rows:
            slots.append(taken[row])
            taken[row] += 1
        self._slots_per_prompt = max(taken.values())
        device = own.shape.device
        # The numbers go to the device in one copy, because each copy makes the host wait for a GPU.
        numbers = torch.tensor([*prompt_lengths, *prompt_rows, *slots, *own_lengths], device=device)
        self._prompt_lengths = numbers[: len(prompt_lengths)]
        self._prompt_rows, self._slot, self._own_lengths = numbers[len(prompt_lengths) :].view(3, -1)
        self._rows, self._new_places = torch.arange(len(own_lengths), device=device), self._own_lengths - 1
        self._biases: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}
        self.positions = self._prompt_lengths[self._prompt_rows] + self._new_places

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        layer: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        samples, kv_heads, size = key.shape
        groups = len(self._prompt_lengths)
        # The query heads of one key head become rows of one matrix, so keys are not repeated for them either.
        queries = query.reshape(samples, kv_heads, -1, size)
        if (kind := (window, queries.shape[2])) not in self._biases:
            self._biases[kind] = self._build_biases(window, queries)
        prompt_bias, own_bias = self._biases[kind]

        self._own.write(layer, self._rows, self._new_places, key, value)
        own = self._own.read(layer, samples, self._longest_own)
        own_output, own_lse = attend(queries, own, own_bias, scale, softcap)

        by_prompt = queries.new_zeros(groups, kv_heads, self._slots_per_prompt, *queries.shape[2:])
        by_prompt[self._prompt_rows, :, self._slot] = queries
        prompts = self._prompts.read(layer, groups, self._longest_prompt)
        prompt_output, prompt_lse = (
            result.unflatten(2, (self._slots_per_prompt, -1))[self._prompt_rows, :, self._slot]
            for result in attend(by_prompt.flatten(2, 3), prompts, prompt_bias, scale, softcap)
        )
        prompt_share = torch.sigmoid(prompt_lse - own_lse)[..., None].to(query.dtype)
        output = own_output.lerp(prompt_output, prompt_share)
        if sinks is not None:  # A sink joins the merged softmax, so it is counted once.
            kept = torch.sigmoid(torch.logaddexp(prompt_lse, own_lse) - sinks.view(kv_heads, -1))
            output = (output * kept[..., None]).to(query.dtype)
        return output.reshape(*query.shape[:2], -1)

    def _build_biases(self, window: int | None, queries: Tensor) -> tuple[Tensor, Tensor]:
        prompt_places = torch.arange(self._longest_prompt, device=queries.device)
        own_places = torch.arange(self._longest_own, device=queries.device)
        prompt_masked = (prompt_places >= self._prompt_lengths[:, None])[:, None]  # [prompts, 1, places]
        own_masked = own_places >= self._own_lengths[:, None]
        if window is not None:
            own_masked |= own_places < self._own_lengths[:, None] - window
            first_seen = self.positions.new_zeros(len(self._prompt_lengths), self._slots_per_prompt)
            first_seen[self._prompt_rows, self._slot] = self.positions - window + 1
            first_seen = first_seen.repeat_interleave(queries.shape[2], dim=1)
            prompt_masked = prompt_masked | (prompt_places < first_seen[..., None])
        return prompt_masked[:, None].to(queries.dtype) * _MASKED, own_masked[:, None, None].to(queries.dtype) * _MASKED
