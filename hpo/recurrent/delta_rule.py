"""The gated delta rule on sequences of any lengths: by flash-linear-attention where that works, and else by torch."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from hpo.errors import HpoError
from hpo.recurrent.sequences import Sequences
from hpo.recurrent.torch_form import torch_kernel

logger = logging.getLogger(__name__)

Kernel = Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Sequences, Tensor | None, bool], tuple[Tensor, Tensor | None]
]

_TRIAL_LENGTHS = (70, 1, 131, 5)  # These end inside the first, second and third chunk of 64.
_TOLERANCE = 0.05  # Rounding to bfloat16 moves a sequence's result by about 1%, and a lost state by tens of percent.


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    wants_states: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Return each token's output, shaped like `value`, and if it is wanted each sequence's final state.

    `query` and `key` are [tokens, key heads, key size], and are not yet normalised. `value` is [tokens, value heads,
    value size], with a whole number of value heads for each key head. `log_decay` and `beta` are [tokens, value heads].
    States are float32 [sequences, value heads, key size, value size], start at zero by default, and carry gradients.
    """
    kernel = best_kernel(value.device, value.dtype, value.shape[1], key.shape[2], value.shape[2])
    return kernel(query, key, value, log_decay, beta, sequences, initial_states, wants_states)


def fla_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None,
    wants_states: bool,
) -> tuple[Tensor, Tensor | None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # Older releases need as many key heads as value heads.
    query, key = (part.repeat_interleave(value.shape[1] // part.shape[1], dim=1) for part in (query, key))
    output, states = chunk_gated_delta_rule(
        q=query[None],
        k=key[None],
        v=value[None],
        g=log_decay[None],
        beta=beta[None],
        initial_state=initial_states,
        output_final_state=wants_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=sequences.offsets,
        cu_seqlens_cpu=sequences.host_offsets,  # Without this copy, it reads the offsets back from the GPU.
    )
    return output[0], states


@cache
def best_kernel(device: torch.device, dtype: torch.dtype, heads: int, key_size: int, value_size: int) -> Kernel:
    """Return the fastest kernel that gives correct results here. Triton compiles one for each shape of the state."""
    if device.type != "cuda" or dtype.itemsize > 2:
        return torch_kernel
    try:
        check_kernel(fla_kernel, device, dtype, heads, key_size, value_size)
        return fla_kernel
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton fails in many ways on a GPU or a release that it does not suit.
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "fla":
            _warn_once("is not installed", "Install it with: pip install 'hpo[linear-attention]'")
        else:
            _warn_once("does not work here", str(error))
        return torch_kernel


@cache
def _warn_once(problem: str, detail: str) -> None:
    logger.warning(
        "flash-linear-attention %s, so the delta rule runs in plain torch, which is slower. %s", problem, detail
    )


def check_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, key_size: int, value_size: int
) -> None:
    """Raise unless the kernel's outputs, final states and gradients match those of the torch form in float32."""
    # The first call happens inside a layer, so these hooks hide the test's tensors from its activation checkpoint.
    own_tensors = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_tensors:
        generator, tokens = torch.Generator().manual_seed(0), sum(_TRIAL_LENGTHS)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device)

        query, key, value, output_gradient = (
            normal(tokens, heads, size).to(dtype) for size in (key_size, key_size, value_size, value_size)
        )
        # The decay is slow, so that a state which is lost or crosses to the next sequence changes the results.
        log_decay, beta = -0.02 * normal(tokens, heads).abs(), normal(tokens, heads).sigmoid().to(dtype)
        states, states_gradient = (normal(len(_TRIAL_LENGTHS), heads, key_size, value_size) for _ in range(2))
        inputs, gradients = [query, key, value, log_decay, beta, states], [output_gradient, states_gradient]
        got = _results(kernel, inputs, gradients)
        want = _results(torch_kernel, [each.float() for each in inputs], [each.float() for each in gradients])
    for name in want:
        # Compare sequence by sequence, because a fault in a short one would vanish in the overall norm.
        sizes = _TRIAL_LENGTHS if len(want[name]) == tokens else 1
        for mine, exact in zip(got[name].split(sizes), want[name].split(sizes), strict=True):
            scale = torch.maximum(exact.norm(), want[name].square().mean().sqrt() * exact.numel() ** 0.5)
            if not (mine - exact).norm() <= _TOLERANCE * scale:
                raise HpoError(f"It disagrees with the torch form on {device} in {name}.")


def _results(kernel: Kernel, inputs: list[Tensor], gradients: list[Tensor]) -> dict[str, Tensor]:
    query, key, value, log_decay, beta, states = leaves = [each.detach().requires_grad_() for each in inputs]
    output, final = kernel(query, key, value, log_decay, beta, Sequences(_TRIAL_LENGTHS, key.device), states, True)
    assert final is not None
    results = output, final, *torch.autograd.grad((output, final), leaves, gradients)
    sources = "queries", "keys", "values", "decay", "betas", "initial states"
    names = "the output", "the final states", *(f"the gradient of the {source}" for source in sources)
    return {name: result.detach().float() for name, result in zip(names, results, strict=True)}
