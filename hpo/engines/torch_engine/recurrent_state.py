"""The states of a hybrid model's recurrent layers, and the two ways in which the torch engine advances them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hpo.recurrent.delta_rule import gated_delta_rule
from hpo.recurrent.sequences import Sequences, upload
from hpo.recurrent.torch_form import delta_rule_step

Part = tuple[str, int]  # Which state this is, and of which layer.
_TAIL, _STATE = "tail", "state"  # A convolution's last inputs, and the delta rule's matrices.


class StateRows:
    """The recurrent states of the running samples, one in each row. A model with none allocates nothing."""

    def __init__(self) -> None:
        self.rows = 0
        self.parts: dict[Part, Tensor] = {}

    def part(self, name: Part, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return all rows of one state. The layer's first call tells its shape."""
        if name not in self.parts:
            self.parts[name] = torch.zeros(self.rows, *shape, dtype=dtype, device=device)
        return self.parts[name]

    def resize(self, rows: int) -> None:
        """Reallocate the states and keep the rows that fit. Only one layer at a time is held twice."""
        if rows == self.rows:
            return
        kept, self.rows = min(rows, self.rows), rows
        for name, old in self.parts.items():
            self.parts[name] = old.new_zeros(rows, *old.shape[1:])
            self.parts[name][:kept] = old[:kept]

    def move(self, moves: Iterable[tuple[int, int]]) -> None:
        """For each pair of rows, overwrite the first with the second."""
        for hole, mover in moves:
            for part in self.parts.values():
                part[hole] = part[mover]

    def clear(self, rows: slice) -> None:
        for part in self.parts.values():
            part[rows] = 0

    def read(self, row: int) -> dict[Part, Tensor]:
        return {name: part[row].clone() for name, part in self.parts.items()}

    def write(self, row: int, states: Mapping[Part, Tensor]) -> None:
        for name, state in states.items():
            self.part(name, state.shape, state.dtype, state.device)[row] = state


class _InRows:
    """A `Recurrence` that continues from some rows of the states, and leaves the new states in their place."""

    def __init__(self, states: StateRows, rows: slice) -> None:
        self._states, self._rows = states, rows

    def _tails(self, inputs: Tensor, weight: Tensor, layer: int) -> Tensor:
        channels, width = weight.shape
        return self._states.part((_TAIL, layer), (width - 1, channels), inputs.dtype, inputs.device)[self._rows]

    def _matrices(self, key: Tensor, value: Tensor, layer: int) -> Tensor:
        shape = value.shape[1], key.shape[2], value.shape[2]
        return self._states.part((_STATE, layer), shape, torch.float32, value.device)[self._rows]


class PrefillRecurrence(_InRows):
    """Each row gets a run of tokens. The runs lie end to end, and have these lengths."""

    def __init__(self, states: StateRows, rows: slice, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(states, rows)
        self._sequences = Sequences(lengths, device)
        self._places: dict[int, tuple[Tensor, ...]] = {}

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: int) -> Tensor:
        # One plain convolution serves all runs, if each lies behind its own tail.
        tails = self._tails(inputs, weight, layer)
        if (history := tails.shape[1]) not in self._places:
            self._places[history] = tuple(upload(index, inputs.device) for index in self._lay_out(history))
        old_tails, tokens, new_tails = self._places[history]
        line = inputs.new_empty(len(inputs) + old_tails.numel(), inputs.shape[1])
        line[old_tails], line[tokens] = tails, inputs
        tails.copy_(line[new_tails])
        outputs = torch.nn.functional.conv1d(line.T[None], weight[:, None], bias, groups=len(weight))
        return outputs[0].T[tokens - history]

    def _lay_out(self, history: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the places in the line of each run's old tail, of each token, and of each run's new tail."""
        lengths = self._sequences.lengths
        runs, ends = np.arange(len(lengths)), lengths.cumsum()
        old_tails = (ends - lengths + history * runs)[:, None] + np.arange(history)
        return old_tails, np.arange(ends[-1]) + history * np.repeat(runs + 1, lengths), old_tails + lengths[:, None]

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, layer: int
    ) -> Tensor:
        states = self._matrices(key, value, layer)
        output, final = gated_delta_rule(query, key, value, log_decay, beta, self._sequences, states)
        assert final is not None
        states.copy_(final)
        return output


class DecodeRecurrence(_InRows):
    """Each row gets one token."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: int) -> Tensor:
        tails = self._tails(inputs, weight, layer)
        windows = torch.cat([tails, inputs[:, None]], dim=1)
        tails.copy_(windows[:, 1:])
        outputs = (windows.float() * weight.T).sum(1)  # A convolution's kernel also adds up in float32.
        return (outputs if bias is None else outputs + bias).to(inputs.dtype)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, layer: int
    ) -> Tensor:
        states = self._matrices(key, value, layer)
        output, advanced = delta_rule_step(query, key, value, log_decay, beta, states)
        states.copy_(advanced)
        return output
