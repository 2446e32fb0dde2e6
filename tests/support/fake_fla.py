"""A stand-in for flash-linear-attention's delta rule, with the arguments and the checks of fla-core 0.6."""

import sys
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from hpo.recurrent import delta_rule


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    assert len(q) == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3] and scale is None
    assert cu_seqlens.device == q.device and cu_seqlens.dtype == torch.int64 and not cu_seqlens_cpu.is_cuda
    assert initial_state is None or (initial_state.dtype, len(initial_state)) == (torch.float32, len(cu_seqlens) - 1)
    outputs, states = [], []
    for number, (start, stop) in enumerate(pairwise(cu_seqlens_cpu.tolist())):
        output, state = torch_chunk_gated_delta_rule(
            *(part[:, start:stop] for part in (q, k, v, g, beta)),
            initial_state=None if initial_state is None else initial_state[number : number + 1],
            output_final_state=True,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, dim=1), torch.cat(states) if output_final_state else None


@contextmanager
def installed(function=chunk_gated_delta_rule):
    """Within this block hpo chooses its kernel anew, and finds `function` in the package. None leaves no package."""
    name = "fla.ops.gated_delta_rule"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, function and SimpleNamespace(chunk_gated_delta_rule=function))
        for remembers in ("best_kernel", "_warn_once"):
            patch.setattr(delta_rule, remembers, cache(getattr(delta_rule, remembers).__wrapped__))
        yield
