"""Placeholder for SGLang's compiled kernels: every name imports, and calling any of them fails loudly."""

import sys
import types

import torch

_LOOKED_UP_AT_IMPORT = (
    *("fused_sigmoid_gating_delta_rule_update", "fused_gdn_gating", "fused_sigmoid_mul", "fused_qk_gemma_rmsnorm"),
    *("fused_qk_gemma_rmsnorm_with_gate", "fused_qkvzba_split_reshape_cat_contiguous"),
)


def _lookup(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not available on this CPU")

    return missing


__getattr__ = _lookup
for _sub in ("mamba", "kvcacheio", "speculative", "flash_attn"):
    sys.modules[f"{__name__}.{_sub}"] = _m = types.ModuleType(f"{__name__}.{_sub}")
    _m.__getattr__ = _lookup
for _name in _LOOKED_UP_AT_IMPORT:
    setattr(torch.ops.sgl_kernel, f"{_name}_cpu", _lookup(_name))
