"""The attention classes and kernels of earlier releases, on top of today's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hpo.attention import kernel_choice, kernels
from hpo.attention.merging import TreeAttention
from hpo.attention.packing import Segment, places_of


@dataclass(frozen=True)
class Sequences:
    key_index: Tensor  # The packed index of every key, sequence after sequence.
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor
    key_offsets: Tensor

    def kernel_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        return self.query_offsets, self.key_offsets, max(self.query_lengths), max(self.key_lengths)


Kernel = Callable[[Tensor, Tensor, Tensor, Sequences, float, int | None], Tensor]


class BlockAttention(TreeAttention):
    def __init__(self, segments: Sequence[Segment]) -> None:
        super().__init__(segments, kernel_choice.kernel_for)


class VarlenAttention:
    """This gives its kernel each segment as a sequence, with a copy of all the keys that the segment sees."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, kernel: Kernel | None = None) -> None:
        seen, self._kernel = [(*segment.context, segment.own) for segment in segments], kernel
        lengths = [len(segment.queries) for segment in segments], [sum(map(len, spans)) for spans in seen]
        starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths]
        index = places_of([span for spans in seen for span in spans], device)
        self._sequences = Sequences(index, *lengths, starts[0], starts[1])

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, layer: int
    ) -> Tensor:
        kernel, index = self._kernel or best_kernel(query.device, query.dtype), self._sequences.key_index
        return kernel(query, key[index], value[index], self._sequences, scale, window)


def _on_sequences(kernel: kernels.Kernel) -> Kernel:
    def attend(q: Tensor, k: Tensor, v: Tensor, seqs: Sequences, scale: float, window: int | None) -> Tensor:
        sides = (pairwise(accumulate(each, initial=0)) for each in (seqs.query_lengths, seqs.key_lengths))
        segments = [Segment(range(*queries), range(*keys)) for queries, keys in zip(*sides, strict=True)]
        return TreeAttention(segments, kernel)(q, k, v, scale, window, 0)

    return attend


_KERNELS: dict[kernels.Kernel, Kernel] = {
    each: _on_sequences(each) for each in (kernels.FLASH_ATTN, kernels.TORCH_FLASH, kernels.PRODUCTS)
}
flash_attn_kernel, torch_kernel, sdpa_kernel = _KERNELS.values()


def best_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    return _KERNELS[kernel_choice.best_kernel(device, dtype)]


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    kernel_choice.check_attention(
        partial(VarlenAttention, device=device, kernel=kernel), kernel.__name__, device, dtype
    )
