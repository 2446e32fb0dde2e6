"""The gated delta rule in plain torch and float32, for one token and for whole sequences.

Each value head has a state S of [key size, value size]. With a query q and a key k of unit length, a token does this:

    S = exp(log_decay) S;   u = beta (v - S'k);   S = S + k u';   output = S'q / sqrt(key size)
"""

import torch
from torch import Tensor

from hpo.recurrent.sequences import Sequences


def delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance each sequence by one token. Return the outputs and new states, shaped as in `gated_delta_rule`."""
    query, key = (part[..., None, :] for part in _normalised(query, key, value.shape[1]))
    states = states * log_decay.float().exp()[..., None, None]
    written = beta.float()[..., None, None] * (value.float()[..., None, :] - key @ states)
    states = torch.addcmul(states, key.mT, written)
    return (query @ states).squeeze(-2).to(value.dtype), states


def torch_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None,
    wants_states: bool,
) -> tuple[Tensor, Tensor | None]:
    """Work a chunk at a time. What does not depend on the state is computed for all chunks at once."""
    chunks, heads = sequences.chunks, value.shape[1]

    def in_chunks(part: Tensor) -> Tensor:
        """Return [chunks, heads, chunk size, ...]. A padding token of zeros neither decays the state nor writes."""
        padded = part.new_zeros(sum(chunks.per_step) * chunks.size, *part.shape[1:]).index_copy(0, chunks.places, part)
        return padded.unflatten(0, (-1, chunks.size)).transpose(1, 2).contiguous()

    parts = *_normalised(query, key, heads), value.float(), log_decay.float()[..., None], beta.float()[..., None]
    q, k, v, g, b = map(in_chunks, parts)
    from_start = g.cumsum(-2).exp()
    # This is the decay from token j to token i. A difference of running sums would lose digits after a strong decay.
    between = g.expand(-1, -1, -1, chunks.size).tril(-1).cumsum(-2).exp().tril()
    # Each u depends linearly on the chunk's earlier ones and on its first state S, so u = fresh - recalled S.
    coupling, sources = b * (k @ k.mT) * between, b * torch.cat([v, from_start * k], dim=-1)
    solved = torch.linalg.solve_triangular(coupling, sources, upper=False, unitriangular=True)
    fresh, recalled = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    by_chunk = (
        fresh,
        recalled,
        q * from_start,
        (q @ k.mT) * between,
        k.mT * between[..., -1:, :],
        from_start[..., -1:, :],
    )

    if initial_states is None:
        states = v.new_zeros(chunks.per_step[0], heads, k.shape[-1], v.shape[-1])
    else:
        states = initial_states.index_select(0, chunks.longest_first)
    outputs, ended = [], []
    for fresh, recalled, reads, scores, writes, decay in zip(
        *(part.split(chunks.per_step) for part in by_chunk), strict=True
    ):
        if len(fresh) < len(states):
            states, finished = states.split([len(fresh), len(states) - len(fresh)])
            ended += [finished] * wants_states
        written = fresh - recalled @ states
        outputs.append(reads @ states + scores @ written)
        states = decay * states + writes @ written
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places).to(value.dtype)
    return output, torch.cat([states, *reversed(ended)]).index_select(0, chunks.ranks) if wants_states else None


def _normalised(query: Tensor, key: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Return scaled unit queries and unit keys in float32, with one of each for every value head."""
    query, key = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (query.float(), key.float()))
    if (copies := heads // key.shape[1]) > 1:
        query, key = (part.repeat_interleave(copies, dim=1) for part in (query, key))
    return query * key.shape[-1] ** -0.5, key
