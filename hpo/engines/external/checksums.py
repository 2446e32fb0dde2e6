"""Telling whether an engine holds exactly the weights that it was sent, without generating.

An engine fuses weights, transposes them, pads them with zeros and shards them. None of that changes the sum of a
layer's bit patterns. Unlike a sum of the values, that sum is exact, so even the smallest update shows.
"""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpo.engines.external.text_only import is_for_text, unused_towers
from hpo.errors import EngineError
from hpo.models.loading import stored_tensors

logger = logging.getLogger(__name__)

_CHUNK = 1 << 24  # Values summed at a time, since summing makes an int64 copy.
_BUFFER, _HEAD = " (buffer)", "lm_head.weight"
_DERIVED = (".W_UK_T", ".W_UV")  # vLLM keeps these halves of latent attention's kv_b_proj as parameters too.


def checksum(tensor: Tensor) -> int:
    flat = tensor.detach().reshape(-1)
    bits = flat.view(torch.uint8 if flat.itemsize == 1 else torch.int16)
    return int(sum(part.sum(dtype=torch.int64) for part in bits.split(_CHUNK)))


def of_model(model: torch.nn.Module) -> dict[str, int]:
    """Return the checksum of each of the model's weights and saved buffers. This runs on each of the engine's ranks."""
    sums = {name: checksum(weight) for name, weight in model.named_parameters()}
    for name, buffer in model.named_buffers():
        owner, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(owner)._non_persistent_buffers_set:
            sums[name + _BUFFER] = checksum(buffer)
    return sums


def _part(name: str) -> str:
    layer = re.search(r"\.(\d+)\.", name)
    if re.search(r"vis(ion|ual)|projector|connector", name):
        return f"vision layer {layer[1]}" if layer else "the vision tower's embeddings and projector"
    return f"layer {layer[1]}" if layer else "the embeddings and the head"


class WeightCheck:
    """A comparison, layer by layer, of the weights that were sent with those that the engine holds.

    A part that differs at the first update is skipped from then on: the engine converts it, as in quantisation.
    """

    def __init__(self, model: Any, ranks: int, shows_images: bool = False) -> None:
        # With more ranks than KV heads, several ranks hold each head, unless the engine pads the heads with zeros.
        self._kv_copies = [copies for copies in range(1, ranks + 1) if ranks % copies == 0]
        names = stored_tensors(model).keys()
        # An engine has buffers of its own too. Those that count have the names of the model's.
        self._buffers = tuple(
            f".{name.rpartition('.')[2]}{_BUFFER}" for name, _ in model.named_buffers() if name in names
        )
        # A layer whose keys are also its values has their projection twice in an engine.
        self._held_twice = {
            name for name in names if ".k_proj." in name and name.replace(".k_proj.", ".v_proj.") not in names
        }
        embedding = model.get_input_embeddings().weight
        self._embedding = next((name for name, weight in model.named_parameters() if weight is embedding), None)
        self._is_tied, self._sent_embedding = _HEAD not in names, 0
        self._towers = unused_towers(model, shows_images)  # SGLang builds these, but they are never updated.
        self._sent, self._sent_kv = Counter[str](), Counter[str]()
        self.checked_parts: set[str] | None = None

    def note(self, bucket: Mapping[str, Tensor]) -> None:
        for name, weight in bucket.items():
            self._sent[_part(name)] += (total := checksum(weight) * (2 if name in self._held_twice else 1))
            self._sent_embedding = total if name == self._embedding else self._sent_embedding
            self._sent_kv[_part(name)] += total if re.search(r"\.[kv]_proj\.", name) else 0

    def forget(self) -> None:
        self._sent, self._sent_kv = Counter(), Counter()

    def _counts(self, held: str) -> bool:
        if held.endswith(_DERIVED):
            return False
        return is_for_text(held, self._towers) and (not held.endswith(_BUFFER) or held.endswith(self._buffers))

    def verify(self, by_rank: Sequence[Mapping[str, int]]) -> None:
        """Compare `of_model` from each rank with what was noted since the last call."""
        held: Counter[str] = Counter()
        for name in filter(self._counts, by_rank[0]):
            sums = [rank[name] for rank in by_rank]
            held[_part(name)] += sums[0] if len(set(sums)) == 1 else sum(sums)  # Replicated, or else sharded.
        sent, kv = self._sent, self._sent_kv
        if self._is_tied and _HEAD in by_rank[0] and any(name.endswith("embed_tokens.weight") for name in by_rank[0]):
            sent[_part(_HEAD)] += self._sent_embedding  # This engine has a copy of the embedding for its head.
        self.forget()
        matching = {
            part
            for part, total in sent.items()
            if any(held[part] == total + (copies - 1) * kv[part] for copies in self._kv_copies)
        }
        if self.checked_parts is None and matching:
            self.checked_parts = matching
            if others := sorted(sent.keys() - matching):
                logger.warning(
                    f"Warning: the engine holds {len(others)} of the model's {len(sent)} parts, such as {others[0]}, "
                    "in another form than it was sent, so their updates cannot be checked. That is expected with "
                    "quantisation. Otherwise, watch rollout/logprob_diff_mean."
                )
        if wrong := sorted((self.checked_parts or set(sent)) - matching):
            raise EngineError(f"After the weight update, the engine differs from the actor in {', '.join(wrong)}.")
