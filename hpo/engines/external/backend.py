"""The interface that the server needs from vLLM or SGLang. All methods run on the server's event loop."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpo.engines.engine import SamplingParams
from hpo.engines.external.transport import Shipment
from hpo.images.picture import Picture


@dataclass(frozen=True)
class Progress:
    """New tokens of one request."""

    tokens: list[int]
    log_probs: list[float]
    ending: str | None  # The finish reason, in the last message only: "stop", "length" or another of the engine's.
    cached_tokens: int  # The number of prompt tokens that came from the prefix cache.
    # In the last message, if they were asked for: the experts of each token but the last, the prompt's included, in all
    # layers. Their shape is the engine's own, and they may be missing after an abort.
    experts: np.ndarray | None = None


class Backend(ABC):
    @abstractmethod
    def generate(
        self,
        name: str,
        prompt: list[int],
        params: SamplingParams,
        wants_experts: bool = False,
        images: Sequence[Picture] = (),
    ) -> AsyncGenerator[Progress, None]:
        """Yield a request's new tokens. With stop strings, yield them as they are sampled, for the server to check.

        The prompt's ids are hpo's own, so those of its `images` are negative.
        """

    @abstractmethod
    async def abort(self, names: list[str]) -> None:
        """End these requests with the tokens that they have. A request that is not yet in the engine may be missed."""

    @abstractmethod
    async def sleep(self) -> None: ...

    @abstractmethod
    async def wake_weights(self) -> None: ...

    @abstractmethod
    async def wake_cache(self) -> None: ...

    @abstractmethod
    async def begin_update(self) -> None: ...

    @abstractmethod
    async def load(self, shipment: Shipment) -> None: ...

    @abstractmethod
    async def end_update(self) -> None:
        """Finish loading, and forget all cached prefixes and features of images."""

    @abstractmethod
    async def run_on_model(self, function: str) -> list[Any]:
        """Call `module:function` on each rank's model, and return the results, which must be JSON-serialisable."""
