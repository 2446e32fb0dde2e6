"""The terms in which an adapter says what a layer is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Heads(NamedTuple):
    """The heads of one layer, as the attention function receives them."""

    queries: int  # The number of query heads.
    keys: int  # The number of key heads, which is also that of the value heads.
    key_size: int  # The size of one query head or key head.
    value_size: int
    has_own_keys: bool = True  # If not, the layer attends to the keys and values of an earlier one.


class Experts(NamedTuple):
    """The mixture of experts in one layer. A dense layer has none."""

    number: int = 0
    per_token: int = 0
    width: int = 0  # The intermediate size of one expert.


@dataclass(frozen=True)
class Block:
    """A part of a model, such as a layer's attention or its MLP. Parts are joined with `+`."""

    # The input and output width of each linear layer, by its name within the layer, such as `self_attn.q_proj`.
    linear: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    parameters: int = 0  # Those that are not in a linear layer: norms, stacked experts, convolutions and so on.
    activations: int = 0  # What a token leaves for the backward pass.
    state: int = 0  # The float32 numbers that a recurrence carries along a sequence.
    tail: int = 0  # The past inputs that a convolution carries along a sequence, counted over all channels.
    unfused: int = 0  # The float32 numbers that a token also leaves if the recurrence runs in plain torch.

    def __add__(self, other: "Block") -> "Block":
        return Block(
            {**self.linear, **other.linear},
            self.parameters + other.parameters,
            self.activations + other.activations,
            self.state + other.state,
            self.tail + other.tail,
            self.unfused + other.unfused,
        )
