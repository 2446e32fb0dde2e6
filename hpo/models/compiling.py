"""`use_torch_compile`: one compiled form of a layer, which serves every layer like it and every number of tokens."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hpo.attention.interface import IMPLEMENTATION, language_model
from hpo.families.adapter import FAMILIES, Family
from hpo.parallel.sharding import layers_of

logger = logging.getLogger(__name__)

_BACKEND = "inductor"
_MOST_FORMS = 64  # Roles, kinds of layer, and passes with and without gradients each need their own.


def compile_layers(model: Any) -> None:
    """Compile each layer, apart from what depends on the micro-batch's tree or on its routing."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_FORMS)
    AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(AttentionInterface()[IMPLEMENTATION]))
    recurrent = (FAMILIES.find(model.config.get_text_config().model_type) or Family).recurrent_modules
    compiler = _Compiler()
    for layer in layers_of(language_model(model)):
        for name, module in layer.named_children():
            if type(module).__name__ in recurrent or name in ("experts", "router") or hasattr(module, "experts"):
                _leave_eager(module)
        layer.forward = compiler.compiled(layer.forward)


def _leave_eager(module: nn.Module) -> None:
    module._compiled_call_impl = torch.compiler.disable(module._call_impl)  # Unlike `forward`, this has the hooks too.


class _Compiler:
    def __init__(self) -> None:
        self._has_failed = False

    def compiled(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        fast = torch.compile(eager, dynamic=True, backend=_BACKEND)

        def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            # An engine may share the model, and torch would compile a form of its own for a single token.
            if not (self._has_failed or torch.is_inference_mode_enabled() or hidden_states.shape[1] == 1):
                try:
                    return fast(hidden_states, *args, **kwargs)
                except torch._dynamo.exc.BackendCompilerFailed as error:
                    self._has_failed = True
                    reason = str(error).partition("\n\n")[0]
                    logger.warning(f"Warning: use_torch_compile failed, so the layers are not compiled. {reason}")
            return eager(hidden_states, *args, **kwargs)

        return forward
