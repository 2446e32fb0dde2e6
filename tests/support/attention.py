"""Plain attention with an explicit mask, and stand-ins for the variable-length kernels of a GPU."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from hpo.attention.kernels import PRODUCTS, Kernel
from hpo.attention.packing import pack

CPU = torch.device("cpu")


def pack_texts(texts):
    return pack([text[:1] for text in texts], [text[1:] for text in texts], [0] * len(texts), CPU)


def pack_groups(shapes):
    """Pack rows from (prompt length, response lengths), in which only a group's prompt is shared."""
    return pack_texts(
        [
            np.repeat([group, 1000 + row], [prompt, length])
            for group, (prompt, lengths) in enumerate(shapes)
            for row, length in enumerate(lengths)
        ]
    )


def visible_pairs(packed, window):
    """Which keys each packed token sees, worked out row by row."""
    allowed = torch.zeros(len(packed.input_ids), len(packed.input_ids), dtype=torch.bool)
    for row in range(len(packed.paths)):
        places = torch.from_numpy(packed.places(row))
        ones = torch.ones(len(places), len(places), dtype=torch.bool)
        allowed[places[:, None], places] = ones.tril().triu(1 - (window or len(places)))
    return allowed


def dense_attention(q, k, v, mask, scale, softcap=None, sinks=None):
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


class ManyBlocks(Kernel):
    """This kernel takes calls as a GPU's does, and computes their blocks one by one in any type."""

    name = "many blocks"
    is_variable_length = has_softcap = True

    def forward(self, q, k, v, call, scoring):
        parts = [PRODUCTS.forward(q[own], k[seen], v[seen], one, scoring) for own, seen, one in self.blocks(call)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def backward(self, grad, q, k, v, output, lse, call, scoring):
        parts = [
            PRODUCTS.backward(grad[own], q[own], k[seen], v[seen], output[own], lse[own], one, scoring)
            for own, seen, one in self.blocks(call)
        ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def blocks(self, call):
        query_offsets, key_offsets, most_queries, most_keys = call.lengths
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert most_queries >= query_offsets.diff().max() and most_keys >= key_offsets.diff().max()
        for own, seen in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
            yield slice(*own), slice(*seen), replace(call, lengths=None)
