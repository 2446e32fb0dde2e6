"""The pictures of the torch engine's contexts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpo.engines.sample import Sample
from hpo.images.picture import Picture
from hpo.images.token_ids import by_key
from hpo.models.image_encoder import ImageEncoder

_KEPT_TOKENS = 8192  # The features of the latest pictures stay, for contexts that show them after another text.


class Prefill(NamedTuple):
    """What a prefill with pictures needs besides its ids."""

    positions: np.ndarray
    both_ways: tuple[range, ...] = ()
    embedded: dict[str, Any] | None = None


class PrefillImages:
    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self._features: dict[int, Tensor] = {}  # The least recently used come first.

    def forget(self) -> None:
        self._features.clear()

    def prefill(self, samples: Sequence[Sample], known: Sequence[int], device: torch.device) -> Prefill:
        """Prepare the pass over these samples' contexts, of which so many leading tokens are cached."""
        pictures = by_key(picture for sample in samples for picture in sample.request.images)
        new = [(sample.context, count) for sample, count in zip(samples, known, strict=True)]
        ids = np.concatenate([context[count:] for context, count in new])
        embedded = self._encoder.embedded(ids, lambda key: self._features_of(pictures[key], device), device)
        while sum(each.shape[1] for each in self._features.values()) > _KEPT_TOKENS:
            del self._features[next(iter(self._features))]
        positions = np.concatenate(
            [self._encoder.positions(context, pictures)[..., count:] for context, count in new], -1
        )
        return Prefill(positions, self._encoder.both_ways(np.concatenate([context for context, _ in new])), embedded)

    def position_shift(self, sample: Sample) -> int:
        """Return by how much the positions of a sample's new tokens differ from their places."""
        positions = self._encoder.positions(sample.context, by_key(sample.request.images))
        return int(positions.max()) + 1 - len(sample.context)

    def _features_of(self, picture: Picture, device: torch.device) -> Tensor:
        known = self._features.pop(picture.key, None)
        self._features[picture.key] = self._encoder.features(picture, device) if known is None else known
        return self._features[picture.key]
