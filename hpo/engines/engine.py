"""The interface that every engine has."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.config.schema import Config
from hpo.config.worker_schema import DTYPES
from hpo.families.vision import VISION_KEY, takes_images
from hpo.images.picture import Picture
from hpo.models.loading import stored_config
from hpo.plan.layout import Layout
from hpo.registry import ENGINES

register_engine = ENGINES.register
NO_IMAGES = f"A request has images, and the engine was started without a vision tower ({VISION_KEY})."


class StopReason(StrEnum):
    STOP = "stop"  # The sample ended with a stop token or string, which is kept.
    LENGTH = "length"  # The sample reached the length limit. No end token is added.
    ABORT = "abort"


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = -1
    stop_token_ids: frozenset[int] = frozenset()  # The complete set: an engine adds no stop tokens of its own.
    stop: tuple[str, ...] = ()
    seed: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationRequest:
    """A request for one sample."""

    request_id: str
    prompt_ids: np.ndarray
    params: SamplingParams
    group: str = ""  # Requests of one group go to the same replica, where they can share a prefill.
    episode: str | None = None  # Identifies the episode, so that its next turn can reuse this turn's KV cache.
    may_go_on: bool = False  # Whether the episode may have another turn after this one.
    wants_experts: bool = False  # Whether the result must say which experts each token went to.
    # The pictures that the prompt shows, in order. Their tokens have the negative ids of `hpo.images.token_ids`.
    images: tuple[Picture, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Generation:
    token_ids: np.ndarray
    # Log-probs under the full distribution at the request's temperature (1 if greedy), before top-k and top-p. For
    # vLLM's exception, see `reports_truncated_log_probs`.
    log_probs: np.ndarray
    versions: np.ndarray  # The version of the weights that sampled each token.
    stop_reason: StopReason
    # If the request wants them, the experts of the prompt's tokens and of all generated ones but the last, which never
    # went through the model: [tokens, layers that have experts, experts per token], in a small signed type. They are -1
    # where the engine does not know them.
    experts: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    config: Config
    layout: Layout
    tokenizer: Any
    actor_model: Any = None  # The actor's transformers model, if it is unsharded and in this process.
    weights_follow: bool = False  # Whether `load_weights` precedes any request, so weights need not be read from disk.
    replica: int = 0

    @cached_property
    def shows_images(self) -> bool:
        model = self.config.actor_rollout_ref.model
        return takes_images(stored_config(model), model)


class Engine(ABC):
    """A generator of samples from one version of the policy's weights at a time. All methods run on one event loop.

    Around each update the trainer calls `pause`, `sleep`, `wake`, `load_weights` and `resume`, in that order.
    """

    # Whether the same requests, arriving together, always give bit-identical results. If so, the collector makes sure
    # that timing does not affect which requests arrive together.
    reproducible: bool = False
    takes_images: bool = False  # Whether it reads `GenerationRequest.images`. If not, it is sent none.

    def __init__(self, setup: EngineSetup) -> None:
        self.setup = setup
        self.version = 0

    @abstractmethod
    async def generate(self, request: GenerationRequest) -> Generation:
        """Sample a continuation. Cancelling the call drops the request."""

    @abstractmethod
    async def abort(self, request_ids: Collection[str] | None = None) -> None:
        """End these requests, or all if None. Each `generate` call returns the tokens that it has so far."""

    @abstractmethod
    async def pause(self) -> None:
        """Return once nothing is being computed. Requests keep their tokens, and new ones wait."""

    @abstractmethod
    async def resume(self) -> None:
        """Continue the requests, with the weights that are loaded now."""

    @abstractmethod
    async def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], version: int) -> None:
        """Load new weights while paused, and discard everything that was computed with the old ones."""

    @abstractmethod
    async def sleep(self) -> None:
        """Free device memory while paused. The weights may be lost until the next `load_weights`."""

    @abstractmethod
    async def wake(self) -> None:
        """Allocate the weights' memory again. The cache's memory may wait until `resume`."""

    async def close(self) -> None:
        await self.abort()


def engine_dtype(config: Config, layout: Layout) -> torch.dtype:
    roles = config.actor_rollout_ref
    return getattr(torch, DTYPES.get(roles.rollout.dtype) or layout.compute_dtype(roles.actor.fsdp_config))


def get_engine_cls(name: str) -> type[Engine]:
    return ENGINES.get(name)
