"""What a recurrent layer asks of a forward pass, which names its answer by passing `hpo_recurrence=`."""

from typing import Protocol

from torch import Tensor


class Recurrence(Protocol):
    """The two operations by which a recurrent layer mixes tokens. It knows which token follows which.

    Autocast is off during both. `layer` counts all of the model's layers, those with attention too.
    """

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: int) -> Tensor:
        """Apply a causal convolution to each channel of `inputs` [tokens, channels], with no activation.

        `weight` is [channels, width], and its last column multiplies the token itself. A row begins after zeros.
        The weight and the bias have the type of the inputs.
        """

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, layer: int
    ) -> Tensor:
        """Apply the gated delta rule, with the shapes of `gated_delta_rule`. A row begins with a state of zeros."""
