"""Running a model's vision tower, and putting its features among the embeddings of the text."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpo.attention.interface import language_model
from hpo.config.schema import DataConfig
from hpo.config.worker_schema import ModelSource
from hpo.errors import ConfigError
from hpo.families.vision import Vision
from hpo.images.picture import Picture
from hpo.images.token_ids import grid_positions, keys_and_indices, runs_of
from hpo.models.image_processing import load_vision
from hpo.recurrent.sequences import upload


def towers_of(model: Any) -> list[nn.Module]:
    """Return the modules beside the language model, such as the vision tower and its projector."""
    text = language_model(model)
    return [] if text is model.base_model else [part for part in model.base_model.children() if part is not text]


class ImageEncoder:
    def __init__(self, model: Any, vision: Vision, processor: Any) -> None:
        self.model, self.vision, self._processor = model, vision, processor

    @classmethod
    def of(cls, model: Any, source: ModelSource, data: DataConfig) -> "ImageEncoder | None":
        """Return the encoder of a model that was built from `source`, or None if the run shows it no images."""
        loaded = load_vision(source, data) if towers_of(model) or source.get("vision") else None
        return loaded and cls(model, *loaded)

    def features(self, picture: Picture, device: torch.device) -> Tensor:
        """Return [kinds of feature, tokens, hidden size]. A picture runs alone, so no other changes how it rounds."""
        inputs = self._processor(images=[picture.to_pil()], return_tensors="pt")
        dtype = next(towers_of(self.model)[0].parameters()).dtype
        inputs = {
            name: each.to(device, dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
            if isinstance(each, Tensor)
        }
        features = torch.stack([each.flatten(0, -2) for each in self.vision.encode(self.model.base_model, inputs)])
        if features.shape[1] != picture.tokens:
            raise ConfigError(
                f"The {self.model.config.model_type} model makes {features.shape[1]} tokens of a {picture.width} x "
                f"{picture.height} image, and the prompt has room for {picture.tokens}. All roles need the same image "
                "processor, and its settings must suit the model."
            )
        return features

    def embedded(
        self, ids: np.ndarray, features_of: Callable[[int], Tensor], device: torch.device, shares: bool = True
    ) -> dict[str, Any]:
        """Return the language model's inputs for these ids, which may hold any part of a picture.

        It asks for a picture's features once or, without `shares`, each time that the picture is shown.
        """
        embeddings = language_model(self.model).get_input_embeddings()(upload(ids.clip(min=0), device))
        if not len(places := np.flatnonzero(ids < 0)):
            return {"inputs_embeds": embeddings[None]}
        keys, indices = keys_and_indices(ids[places])
        if shares:
            distinct, numbers = np.unique(keys, return_inverse=True)
        else:
            is_first = np.concatenate([[True], np.diff(ids[places]) != -1])
            distinct, numbers = keys[is_first], is_first.cumsum() - 1
        features = [features_of(key).to(embeddings.dtype) for key in distinct.tolist()]
        starts = np.cumsum([0, *(each.shape[1] for each in features)])
        targets, sources = upload(np.stack([places, starts[numbers] + indices]), device)
        first, *deeper = torch.cat(features, dim=1).index_select(1, sources)
        is_image = torch.zeros(1, len(ids), dtype=torch.bool, device=device).index_fill_(1, targets, True)
        inputs = {"inputs_embeds": embeddings.index_copy(0, targets, first)[None]}
        return inputs | self.vision.deeper_arguments(is_image, deeper)

    def positions(self, ids: np.ndarray, pictures: Mapping[int, Picture]) -> np.ndarray:
        """Return a whole row's positions, as [tokens] or [3, tokens]."""
        if not self.vision.has_grid_positions:
            return np.arange(len(ids))
        return grid_positions(ids, pictures, lambda picture: self.vision.columns(picture.width, picture.height))

    def both_ways(self, ids: np.ndarray) -> tuple[range, ...]:
        """Return the runs of these tokens that attend in both directions."""
        return tuple(runs_of(ids < 0)) if self.vision.attends_both_ways else ()
