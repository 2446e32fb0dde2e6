"""RMSNorm in one call. For a few tokens, the eight calls of transformers' own take longer than their arithmetic."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hpo.models.wrapping import wrap_for_inference


def fuse_norms(model: nn.Module) -> None:
    """Patch the float32 norms that have the code of Llama's. The patch acts only in inference mode."""
    for module in model.modules():
        if _code_of(type(module)) == _code_of(LlamaRMSNorm) and module.weight.dtype == torch.float32:
            wrap_for_inference(module, partial(_forward, module))


def _code_of(module_class: Any) -> tuple[Any, ...] | None:
    code = getattr(module_class.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _forward(norm: Any, hidden_states: Tensor) -> Tensor:
    return torch.rms_norm(hidden_states, hidden_states.shape[-1:], norm.weight, norm.variance_epsilon)
