"""Models that give a number for each trained token of ragged rows: a policy's log-prob, or a critic's value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpo.models.attention import hidden_states, packed_attention
from hpo.models.chunked_head import chunked_head, log_probs_and_entropy
from hpo.models.loading import is_packed
from hpo.models.packing import joined, pack


@dataclass(frozen=True)
class Rows:
    """A micro-batch. Rows with equal `prefixes` have their prompt computed once."""

    prompts: Sequence[np.ndarray]
    responses: Sequence[np.ndarray]
    prefixes: Sequence[int]
    mask: Tensor  # [rows, longest response], true on the trained tokens. Results have this shape, and 0 elsewhere.

    def trained_among_responses(self) -> Tensor:
        """`mask` without its padding: one entry for each response token, row after row."""
        return torch.cat([row[: len(response)] for row, response in zip(self.mask, self.responses, strict=True)])

    def spread(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)


class TokenModel(nn.Module):
    """Runs the rows packed where that is exact, and otherwise one by one through the model's own forward pass."""

    def __init__(self, model: Any, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.compute_dtype = compute_dtype
        self.tokens_computed = 0

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self.compute_dtype, enabled=self.compute_dtype.itemsize == 2)

    def _packed_states(self, rows: Rows) -> Tensor:
        """The hidden state that predicts each trained token."""
        packed = pack(rows.prompts, rows.responses, rows.prefixes, self.model.device)
        self.tokens_computed += len(packed.input_ids)
        attention = packed_attention(packed.groups, self.model.device)
        with self._autocast():
            hidden = hidden_states(self.model, packed.input_ids, packed.position_ids, attention)
        return hidden.index_select(0, packed.predictors[rows.trained_among_responses()])

    def _plain_outputs(self, rows: Rows, field: str) -> Tensor:
        """That field of the model's output, at the places that predict the trained tokens."""
        outputs = []
        for prompt, response, mask in zip(rows.prompts, rows.responses, rows.mask, strict=True):
            ids = joined([prompt, response], self.model.device)
            self.tokens_computed += len(ids)
            with self._autocast():
                output = self.model(input_ids=ids[None], use_cache=False)[field]
            outputs.append(output[0, len(prompt) - 1 : -1][mask[: len(response)]])
        return torch.cat(outputs)


class PolicyModel(TokenModel):
    def forward(self, rows: Rows, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-prob of each trained token and the entropy there, under the whole temperature-scaled distribution."""
        labels = joined(rows.responses, self.model.device)[rows.trained_among_responses()]
        if is_packed(self.model):
            weight = self.model.get_output_embeddings().weight
            log_probs, entropy = chunked_head(
                self._packed_states(rows), weight, labels, temperature, self.compute_dtype
            )
        else:
            logits = self._plain_outputs(rows, "logits").float() / temperature
            log_probs, entropy = log_probs_and_entropy(logits.log_softmax(-1), labels)
        return rows.spread(log_probs), rows.spread(entropy)


class ValueModel(TokenModel):
    def __init__(self, model: Any, compute_dtype: torch.dtype) -> None:
        super().__init__(model, compute_dtype)
        # At zero, the first advantages are the plain returns, and no seed has a say in them.
        self.value_head = nn.Linear(model.config.hidden_size, 1, device=model.device, dtype=torch.float32)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, rows: Rows) -> Tensor:
        """The value of the state before each trained token."""
        states = self._packed_states(rows) if is_packed(self.model) else self._plain_outputs(rows, "last_hidden_state")
        return rows.spread(self.value_head(states.float())[:, 0])
