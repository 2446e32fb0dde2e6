"""Recording and replaying the experts that a model's routers choose.

Routers weigh their experts in many ways, but each one chooses them with a top-k over all experts. Only that call is
watched or answered here, so the model's own code still computes the weights, and the router keeps its gradient.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from hpo.errors import ConfigError
from hpo.models.loading import checkpointed

_ROUTER_NAMES = ("router", "gate")
_hooking = threading.Lock()


class _Current(threading.local):
    """Each thread has its own pass, because the engine may decode from the model that the actor is running."""

    routing: "Routing | None" = None


_current = _Current()


@dataclass(frozen=True)
class Routers:
    """What a model has to route with."""

    layers: int  # The number of layers that have experts.
    most_experts: int

    @property
    def dtype(self) -> torch.dtype:
        """Return the smallest signed type that holds every expert's index."""
        return torch.int8 if self.most_experts <= 128 else torch.int16


def routers_of(model: Any) -> Routers:
    """Find the model's routers, and let a `Routing` follow them from now on. Raise if there are none."""
    with _hooking:
        if not hasattr(model, "hpo_routers"):
            model.hpo_routers = _hook_routers(model)
    return model.hpo_routers


def _hook_routers(model: Any) -> Routers:
    blocks = [block for block in model.modules() if isinstance(getattr(block, "experts", None), nn.Module)]
    if not blocks:
        raise ConfigError(f"Router replay needs a mixture of experts, and {type(model).__name__} has no experts.")
    found = []
    for block in blocks:
        router = next((part for name, part in block.named_children() if name in _ROUTER_NAMES), None)
        count = len(block.experts) if isinstance(block.experts, nn.ModuleList) else None
        count = getattr(block.experts, "num_experts", count)
        if router is None or not count:
            raise _cannot_follow(model, f"hpo cannot find the router and the experts' count in {type(block).__name__}")
        found.append((block, router, count))
    for layer, (block, router, count) in enumerate(found):
        router.register_forward_pre_hook(partial(_before_router, layer, count))
        # Some blocks take the top-k themselves, so the watch lasts until the experts run. A list of experts is never
        # called as a module, and then it lasts to the end of the block.
        block.experts.register_forward_pre_hook(_after_router, prepend=True)
        block.register_forward_hook(_after_router, prepend=True)
    return Routers(len(found), max(count for _, _, count in found))


def _cannot_follow(model: Any, why: str) -> ConfigError:
    return ConfigError(
        f"Router replay does not support {type(model).__name__}: {why}. "
        "Set actor_rollout_ref.actor.router_replay.mode=disabled."
    )


def _before_router(layer: int, count: int, *_: Any) -> None:
    if _current.routing is not None:
        _current.routing.watch(layer, count)


def _after_router(*_: Any) -> None:
    if _current.routing is not None:
        _current.routing.stop_watching()


class Routing:
    """The routing of one forward pass. Its tensors are [tokens, layers that have experts, experts per token].

    The tokens are those of the pass's `input_ids`, flattened. Nothing here makes the host wait for the device.
    """

    def __init__(self, model: Any, replayed: Tensor | None = None) -> None:
        """Prepare a pass in which each token goes to its `replayed` experts, or routes freely where those are -1."""
        self._model, self._routers = model, routers_of(model)
        self._replayed = replayed
        self._own: dict[int, Tensor] = {}
        self._watch: _TopKWatch | None = None
        if replayed is not None:
            if replayed.shape[1] != self._routers.layers:
                counts = f"it has experts in {self._routers.layers} layers, and {replayed.shape[1]} were recorded"
                raise _cannot_follow(model, counts)
            _follow_recomputation(model)

    @contextmanager
    def active(self) -> Iterator["Routing"]:
        """Apply to the routers that this thread runs within the block."""
        outer, _current.routing = _current.routing, self
        try:
            yield self
        finally:
            self.stop_watching()  # An error, or the early end of a recomputation, may have come inside a router.
            _current.routing = outer

    def watch(self, layer: int, count: int) -> None:
        self.stop_watching()
        self._watch = _TopKWatch(count, None if self._replayed is None else self._replayed[:, layer], layer)
        self._watch.__enter__()

    def stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.__exit__(None, None, None)
            if watch.own is not None:
                self._own[watch.layer] = watch.own.to(self._routers.dtype)

    def experts(self) -> Tensor:
        """Return the experts that the routers chose by themselves, on the model's device."""
        if missing := set(range(self._routers.layers)) - self._own.keys():
            why = "does not choose its experts by a top-k over all of them"
            if self._replayed is not None:
                why = f"does not choose {self._replayed.shape[2]} experts a token by a top-k over all of them"
            raise _cannot_follow(self._model, f"its router {min(missing)} {why}")
        return torch.stack([self._own[layer] for layer in range(self._routers.layers)], dim=1)

    def overruled(self) -> Tensor:
        """Return for each token whether, in any layer, its router chose other experts than the replayed ones."""
        assert self._replayed is not None
        differs = (self.experts().sort().values != self._replayed.sort().values).any(-1)
        return (differs & (self._replayed[..., 0] >= 0)).any(-1)


@contextmanager
def recording(model: Any) -> Iterator[Routing]:
    """Note the experts of the one forward pass that this thread runs within the block. Read them with `experts()`."""
    with Routing(model).active() as routing:
        yield routing


class _TopKWatch(TorchFunctionMode):
    """Sees the torch calls of one router, on the thread that entered it, and handles the top-k over all experts."""

    def __init__(self, count: int, replayed: Tensor | None, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.own: Tensor | None = None
        self._count, self._replayed = count, replayed
        self._masked: Tensor | None = None
        self._before_mask: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            return self._top_k(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in (torch.masked_fill, Tensor.masked_fill):
            self._masked, self._before_mask = result, args[0]
        return result

    def _top_k(self, input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        result = torch.topk(input, k, dim, *args, **kwargs)
        # A router with groups ranks those first. With a single group that also spans all experts, but decides nothing.
        if dim not in (-1, input.dim() - 1) or input.shape[-1] != self._count:
            return result
        if self._replayed is not None and self._replayed.shape != (input.numel() // self._count, k):
            return result
        self.own = result.indices.reshape(-1, k)
        if self._replayed is None:
            return result
        indices = torch.where(self._replayed[:, :1] >= 0, self._replayed.long(), self.own).view_as(result.indices)
        # A replayed expert may lie in a group that the router has now masked out, and must still get its real score.
        scores = self._before_mask if input is self._masked else input
        assert scores is not None
        return torch.return_types.topk((scores.gather(-1, indices), indices))


def _follow_recomputation(model: Any) -> None:
    """Have gradient checkpointing recompute each layer under the routing of its forward pass."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and getattr(layer.forward, "func", None) is checkpointed:
            layer.forward = partial(_checkpointed_with_routing, *layer.forward.args)


def _checkpointed_with_routing(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    routing = _current.routing

    def routed(*args: Any, **kwargs: Any) -> Any:
        # The recomputation comes after the pass has ended, and on a GPU it runs on autograd's thread.
        with routing.active() if routing else nullcontext():
            return forward(*args, **kwargs)

    return checkpointed(routed, *args, **kwargs)
