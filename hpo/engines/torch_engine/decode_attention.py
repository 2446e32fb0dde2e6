"""The attention of one decoding step, which reads each page once, in place, for all the samples that see it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hpo.attention.kernels import precise_product
from hpo.engines.torch_engine.kv_cache import KVPages
from hpo.engines.torch_engine.page_tree import Reads
from hpo.recurrent.sequences import upload

_MASKED = -1e30  # A window may mask a whole page, which must then weigh nothing. With -inf it would be NaN.


class _Call(NamedTuple):
    """Pages that are read together. The tensors are [pages, seats], and a page has a seat for each of its readers."""

    slots: slice
    width: int  # The most tokens that a reader sees.
    samples: Tensor
    counts: Tensor  # How many of the page's tokens the reader sees. An empty seat sees none.
    distances: Tensor  # From the page's first token to the reader's new one.


class _Indices(NamedTuple):
    """What the layers with the same window and heads have in common."""

    queries: list[Tensor]  # For each call, the rows of [samples x key heads] that it takes.
    biases: list[Tensor]
    results: Tensor  # [samples x heads, most pages]: each head's results, among those of all calls.
    padding: Tensor  # The same shape, and -inf past a sample's last page.


class PagedAttention:
    """Each page gives a result for each of its readers, and a sample's results merge by their log-sum-exp."""

    def __init__(self, pages: KVPages, reads: Reads) -> None:
        self._pages, self._indices = pages, dict[tuple[int | None, ...], _Indices]()
        readers, by_slot = np.bincount(reads.slots), np.argsort(reads.slots, kind="stable")
        seat = np.empty_like(by_slot)
        seat[by_slot] = np.arange(len(seat)) - (readers.cumsum() - readers).repeat(readers)
        seats = np.concatenate([np.full(len(call), readers[call.start : call.stop].max()) for call in reads.calls])
        first_seat = seats.cumsum() - seats

        sizes = np.bincount(reads.paths)
        last = sizes.cumsum() - 1  # Each sample's new token is the last that it sees of its last page.
        positions = (reads.starts + reads.counts - 1)[last]
        by_sample = np.stack([positions, reads.slots[last], reads.counts[last] - 1, sizes])
        by_seat = np.zeros((3, seats.sum()), np.int64)
        by_seat[:, first_seat[reads.slots] + seat] = reads.paths, reads.counts, positions[reads.paths] - reads.starts
        table = np.minimum((last - sizes + 1)[:, None] + np.arange(sizes.max()), last[:, None])
        by_page = np.stack([first_seat[reads.slots], seats[reads.slots], seat])[:, table]

        parts = by_sample, by_seat, by_page  # They go to the device in one copy.
        joined = upload(np.concatenate([part.ravel() for part in parts]), pages.shape.device)
        of_samples, of_seats, self._table = (
            flat.view(part.shape) for flat, part in zip(joined.split([p.size for p in parts]), parts, strict=True)
        )
        self.positions, self._new_slots, self._new_places, self._sizes = of_samples
        self._calls = []
        for call in reads.calls:
            own = slice(first_seat[call.start], first_seat[call.start] + len(call) * seats[call.start])
            width = int(by_seat[1, own].max())
            self._calls.append(_Call(slice(call.start, call.stop), width, *of_seats[:, own].view(3, len(call), -1)))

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
        (samples, heads, size), kv_heads = query.shape, key.shape[1]
        if (kind := (window, heads, kv_heads)) not in self._indices:
            self._indices[kind] = self._build_indices(window, kv_heads, heads // kv_heads)
        indices = self._indices[kind]
        self._pages.write(layer, self._new_slots, self._new_places, key, value)

        # The query heads of one key head become rows of one matrix, so keys are not repeated for them either.
        queries, outputs, lses = query.reshape(samples * kv_heads, -1), [], []
        for call, rows, bias in zip(self._calls, indices.queries, indices.biases, strict=True):
            seated = queries.index_select(0, rows).view(len(bias), kv_heads, -1, size)
            output, lse = attend(seated, self._pages.read(layer, call.slots, call.width), bias, scale, softcap)
            outputs.append(output.flatten(0, 2))
            lses.append(lse.flatten())
        scores = torch.cat(lses)[indices.results].add_(indices.padding)
        if sinks is None:
            shares = scores.softmax(-1)
        else:  # A sink joins the merged softmax, so it is counted once.
            shares = torch.cat([scores, sinks.repeat(samples)[:, None]], dim=1).softmax(-1)[:, :-1]
        merged = embedding_bag(
            indices.results, torch.cat(outputs), mode="sum", per_sample_weights=shares.to(query.dtype)
        )
        return merged.view(samples, heads, -1)

    def _build_indices(self, window: int | None, kv_heads: int, group: int) -> _Indices:
        shape, queries, biases = self._pages.shape, [], []
        kv_head = torch.arange(kv_heads, device=shape.device)[:, None]
        for call in self._calls:
            queries.append((call.samples[:, None] * kv_heads + kv_head).flatten())
            places = torch.arange(call.width, device=shape.device)
            masked = places >= call.counts[..., None]
            if window is not None:
                masked |= places <= call.distances[..., None] - window
            biases.append((masked.to(shape.dtype) * _MASKED).repeat_interleave(group, dim=1)[:, None])
        # A call's results lie in the order [page, key head, seat, query head of that key head].
        first_seat, seats, seat = self._table[:, :, None, None]
        rows = (first_seat * kv_heads + seats * kv_head[..., None] + seat) * group
        results = rows + torch.arange(group, device=shape.device)[:, None]
        is_padding = torch.arange(results.shape[-1], device=shape.device) >= self._sizes[:, None]
        padding = torch.zeros(is_padding.shape, device=shape.device).masked_fill_(is_padding, -torch.inf)
        return _Indices(queries, biases, results.flatten(0, 2), padding.repeat_interleave(kv_heads * group, dim=0))


def attend(
    queries: Tensor,
    keys_and_values: Tensor | tuple[Tensor, Tensor],
    bias: Tensor,
    scale: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the attention of queries of [rows, heads, tokens, head size], and the log-sum-exp of its scores."""
    keys, values = keys_and_values
    # The fused kernel has no soft cap, and needs one head size.
    if queries.device.type == "cpu" and not softcap and keys.shape[-1] == values.shape[-1]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=bias, scale=scale
        )
    return attend_by_products(queries, keys, values, bias, scale, softcap)


def attend_by_products(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Attend by plain matrix products. With so few queries, the scores are small and need no fused kernel."""
    scores = precise_product(queries.flatten(0, 1), keys.flatten(0, 1).mT).unflatten(0, queries.shape[:2])
    scores = (scores.mul_(scale / softcap).tanh_().mul_(softcap) if softcap else scores.mul_(scale)).add_(bias)
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
