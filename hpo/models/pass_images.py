"""The pictures of one rank's pass. The tower runs once for each, however many rows and micro-batches show it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpo.attention.packing import PackedRows
from hpo.images.picture import Picture
from hpo.images.token_ids import by_key
from hpo.models.image_encoder import ImageEncoder, towers_of
from hpo.recurrent.sequences import upload


class _Kept(NamedTuple):
    """The features of a picture that a later micro-batch shows too."""

    features: Tensor
    # It serves until the last of them, and adds up their gradients. So the tower also runs backward only once.
    stand_in: Tensor


class PassImages:
    def __init__(self, encoder: ImageEncoder, most_tokens: int, is_sharded: bool = False, shares: bool = True) -> None:
        """A tower that trains keeps its activations between micro-batches for pictures of up to `most_tokens`.

        Without `shares`, it runs each time that a row shows a picture, which is the reference.
        """
        self.shares = shares
        self.encoder, self.most_tokens, self.is_sharded = encoder, most_tokens, is_sharded
        self.kept: dict[int, _Kept] = {}

    def by_micro_batch(self, shown: Sequence[Iterable[Picture]]) -> Iterator["MicroBatchImages"]:
        """Yield the images of each micro-batch, given the pictures that each shows. They must run in this order."""
        tables = [by_key(pictures) for pictures in shown]
        last_use = {key: number for number, table in enumerate(tables) for key in table}
        for number, table in enumerate(tables):
            yield MicroBatchImages(self, table, {key for key in (*self.kept, *table) if last_use[key] > number})


class MicroBatchImages:
    def __init__(self, whole: PassImages, pictures: Mapping[int, Picture], shown_later: Set[int]) -> None:
        self._pass, self._encoder, self._pictures, self._shown_later = whole, whole.encoder, pictures, shown_later

    def placed(self, packed: PackedRows) -> PackedRows:
        """Return the rows with the positions and the attention that their pictures call for."""
        if not self._pictures:
            return packed
        ids = packed.input_ids.cpu().numpy()
        packed = replace(packed, both_ways=self._encoder.both_ways(ids))
        if not self._encoder.vision.has_grid_positions:
            return packed
        positions = np.empty((3, len(ids)), np.int64)
        for places in map(packed.places, range(len(packed.paths))):
            positions[:, places] = self._encoder.positions(ids[places], self._pictures)
        return replace(packed, position_ids=upload(positions, packed.input_ids.device))

    def embedded(self, ids: Tensor) -> dict[str, Any]:
        """Return the language model's inputs for this rank's tokens. Only the pictures among those are encoded."""
        kept = self._pass.kept
        inputs = self._encoder.embedded(
            ids.cpu().numpy(), partial(self._features, device=ids.device), ids.device, self._pass.shares
        )
        ended = [kept.pop(key) for key in list(kept) if key not in self._shown_later]
        owed = {each.features: each.stand_in.grad for each in ended if each.stand_in.grad is not None}
        if self._pass.is_sharded and torch.is_grad_enabled():
            # FSDP reduces the gradients that exist, so every rank needs the tower's, even if it has seen no picture.
            weights = (each for tower in towers_of(self._encoder.model) for each in tower.parameters())
            owed |= {each: each.new_zeros(()).expand_as(each) for each in weights if each.requires_grad}
        if owed:
            inputs["inputs_embeds"] = _AddGradients.apply(inputs["inputs_embeds"], list(owed.values()), *owed)
        return inputs

    def _features(self, key: int, device: torch.device) -> Tensor:
        kept, is_shown_later = self._pass.kept, self._pass.shares and key in self._shown_later
        if key not in kept:
            features = self._encoder.features(self._pictures[key], device)
            held = features.shape[1] + sum(each.features.shape[1] for each in kept.values())
            if not is_shown_later or (features.requires_grad and held > self._pass.most_tokens):
                return features
            kept[key] = _Kept(
                features, features.detach().float().requires_grad_() if features.requires_grad else features
            )
        return kept[key].stand_in if is_shown_later else kept[key].features


class _AddGradients(torch.autograd.Function):
    """Returns its first input. The backward pass through it also gives some other tensors the given gradients."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0], None, *ctx.gradients
