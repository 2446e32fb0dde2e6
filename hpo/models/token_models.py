"""Models that give a number for each trained token of ragged rows: a log-prob, a value or a reward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpo.attention.interface import hidden_states
from hpo.attention.packing import joined, pack
from hpo.attention.prefix_tree import PrefixTree
from hpo.models.chunked_head import LogitTransform, chunked_head, log_probs_and_entropy
from hpo.models.loading import is_packed
from hpo.models.padding import is_causal, padded_groups
from hpo.models.pass_images import MicroBatchImages
from hpo.models.rope_limits import RopeLimits
from hpo.models.row_routing import PassTokens, RowRouting
from hpo.parallel.sequence_parallel import SequenceShare, scattered, share_of
from hpo.plan.layout import SequenceSplit
from hpo.protocol import pad_rows


@dataclass(frozen=True)
class Rows:
    """A micro-batch."""

    prompts: Sequence[np.ndarray]
    responses: Sequence[np.ndarray]
    prefixes: PrefixTree | Sequence[int]  # Their tree, or labels: rows with equal ones share what they begin with.
    mask: Tensor  # [rows, longest response], true at trained tokens. Results have this shape, and are 0 elsewhere.
    split: SequenceSplit = field(default_factory=SequenceSplit)  # All ranks of the split get the same rows.
    # Each response token's temperature, where NaN means the run's temperature. Empty if all tokens use the run's.
    temperatures: Sequence[np.ndarray] = ()
    routing: RowRouting | None = None  # Records or replays the experts. Without it, the routers are left alone.
    images: MicroBatchImages | None = None  # In a run that shows the model images, even if these rows have none.

    def trained_among_responses(self) -> Tensor:
        """Return `mask` without its padding: one entry for each response token, in row order."""
        return torch.cat([row[: len(response)] for row, response in zip(self.mask, self.responses, strict=True)])

    def spread(self, values: Tensor) -> Tensor:
        return scattered(values, self.mask)


@dataclass(frozen=True)
class HeadQuery:
    """What a pass wants of each trained token's distribution, beyond that token's log-prob and the entropy."""

    other_ids: Tensor | None = None  # [rows, longest response, k]: more tokens whose log-probs are wanted.
    # From the log-softmax of some tokens to a few numbers for each. They have no gradient.
    summarise: Callable[[Tensor], Tensor] | None = None


class TokenModel(nn.Module):
    """A wrapper that runs rows packed if that is exact, and otherwise padded, through the model's own forward."""

    def __init__(self, model: Any, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.compute_dtype = compute_dtype
        self.tokens_computed = 0

    def float32_heads(self) -> list[nn.Module]:
        """Return the modules that stay in float32, whatever `compute_dtype` is."""
        return []

    @cached_property
    def pads_up_to(self) -> float:
        """The length of the longest row that may run beside others on the plain path."""
        return self._rope.longest_unchanged if is_causal(self.model.config) else 0

    @cached_property
    def _rope(self) -> RopeLimits:
        return RopeLimits(self.model)

    def _autocast(self, rows: Rows) -> torch.autocast:
        return torch.autocast(rows.mask.device.type, self.compute_dtype, enabled=self.compute_dtype.itemsize == 2)

    def _packed_states(self, rows: Rows) -> tuple[Tensor, SequenceShare]:
        """Return the hidden states that predict the trained tokens in this rank's share, and the share itself."""
        packed = pack(rows.prompts, rows.responses, rows.prefixes, rows.mask.device)
        packed = rows.images.placed(packed) if rows.images else packed
        share = share_of(packed, packed.predictors[rows.trained_among_responses()], rows.split)
        self.tokens_computed += len(share.input_ids)
        routed: AbstractContextManager[None] = nullcontext()
        if rows.routing:
            places = {row: packed.places(row) for row in range(len(rows.prompts))}
            length = len(share.input_ids) * rows.split.size
            routed = rows.routing.during(
                self.model, PassTokens(places, length, rows.mask.device, share.group, share.tokens)
            )
        with routed, self._autocast(rows):
            embedded = rows.images.embedded(share.input_ids) if rows.images else None
            hidden = hidden_states(
                self.model, share.input_ids, share.position_ids, share.attention, share.recurrence, embedded
            )
        return hidden.index_select(0, share.places), share

    def _padded(self, texts: Sequence[np.ndarray], pad_id: int = 0) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the rows of each forward pass on the plain path, and their ids on the host, padded on the right."""
        for members in padded_groups([*map(len, texts)], self.pads_up_to):
            ids = pad_rows((texts[row].astype(np.int64) for row in members), pad_id)
            self.tokens_computed += ids.numel()
            with self._rope.afresh():
                yield members, ids

    def _plain_outputs(self, rows: Rows, field: str) -> Tensor:
        """Run the rows unpacked, and return `field` of the output at the positions that predict trained tokens."""
        outputs, texts = {}, [np.concatenate(row) for row in zip(rows.prompts, rows.responses, strict=True)]
        for members, ids in self._padded(texts):
            starts = np.array([len(rows.prompts[row]) - 1 for row in members])
            drops_logits = field == "logits" and self.model._supports_logits_to_keep()
            options = {"logits_to_keep": ids.shape[1] - int(starts.min())} if drops_logits else {}
            routed: AbstractContextManager[None] = nullcontext()
            if rows.routing:
                places = {row: line * ids.shape[1] + np.arange(len(texts[row])) for line, row in enumerate(members)}
                routed = rows.routing.during(self.model, PassTokens(places, ids.numel(), rows.mask.device))
            with routed, self._autocast(rows):  # No token sees the padding that follows it, so no mask is needed.
                output = self.model(input_ids=ids.to(rows.mask.device), use_cache=False, **options)[field]
            for row, own, start in zip(members, output.unbind(), starts - ids.shape[1], strict=True):
                length = len(rows.responses[row])
                outputs[row] = own[start : start + length][rows.mask[row, :length]]
        return torch.cat([outputs[row] for row in range(len(texts))])


class PolicyModel(TokenModel):
    @cached_property
    def _transform(self) -> LogitTransform:
        return LogitTransform.of(self.model)

    def forward(self, rows: Rows, temperature: float, query: HeadQuery | None = None) -> tuple[Tensor, ...]:
        """Return each trained token's log-prob and entropy, under the full temperature-scaled distribution.

        `temperature` applies to the tokens that have none in `rows.temperatures`. With a query's `other_ids`, the
        log-probs gain a last dimension in which theirs follow the token's own. Its summaries are a third result.
        """
        trained = rows.trained_among_responses()
        labels = joined(rows.responses, rows.mask.device)[trained]
        query, summaries = query or HeadQuery(), list[Tensor]()
        if query.other_ids is not None:
            labels = torch.cat([labels[:, None], query.other_ids[rows.mask]], dim=1)

        def observe(log_softmax: Tensor) -> None:
            if query.summarise:
                summaries.append(query.summarise(log_softmax.detach()))

        of_tokens = None
        if rows.temperatures:
            filled = np.nan_to_num(np.concatenate(list(rows.temperatures)), nan=temperature)
            of_tokens = torch.from_numpy(filled).to(rows.mask.device)[trained]
        if is_packed(self.model):
            (states, share), weight = self._packed_states(rows), self.model.get_output_embeddings().weight
            divisor = temperature if of_tokens is None else of_tokens[share.wanted]
            observe(states.new_empty(0, len(weight), dtype=torch.float32))  # So that a share of no tokens has a shape.
            labels, dtype = labels[share.wanted], self.compute_dtype
            own = chunked_head(states, weight, labels, divisor, dtype, None, self._transform, observe)
            results = [*map(share.whole, [*own, torch.cat(summaries)] if summaries else own)]
        else:
            logits = self._plain_outputs(rows, "logits").float() / (
                temperature if of_tokens is None else of_tokens[:, None]
            )
            observe(log_softmax := logits.log_softmax(-1))
            results = [*log_probs_and_entropy(log_softmax, labels), *summaries]
        return tuple(map(rows.spread, results))


class ValueModel(TokenModel):
    @torch.no_grad()
    def __init__(self, model: Any, compute_dtype: torch.dtype, trained_head: nn.Linear | None = None) -> None:
        super().__init__(model, compute_dtype)
        # A new head starts at zero, so the first advantages are the plain returns and depend on no seed.
        device = "cpu" if model.device.type == "meta" else model.device
        self.value_head = nn.Linear(model.config.get_text_config().hidden_size, 1, device=device, dtype=torch.float32)
        for name, weight in self.value_head.named_parameters():
            start = getattr(trained_head, name, None)
            weight.copy_(torch.zeros_like(weight) if start is None else start)

    def float32_heads(self) -> list[nn.Module]:
        return [self.value_head]

    def forward(self, rows: Rows) -> Tensor:
        """Return the value of the state before each trained token."""
        if not is_packed(self.model):
            return rows.spread(self.value_head(self._plain_outputs(rows, "last_hidden_state").float())[:, 0])
        states, share = self._packed_states(rows)
        return rows.spread(share.whole(self.value_head(states.float())[:, 0]))


class ScoreModel(TokenModel):
    """A classifier with one label. Each row ends in a placeholder token that only marks the end of the text."""

    def __init__(self, model: Any, compute_dtype: torch.dtype, marks_response: bool) -> None:
        super().__init__(model, compute_dtype)
        self._marks_response = marks_response  # Whether the response gets token type 1, as a BERT pair's second text.
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)

    @cached_property
    def pads_up_to(self) -> float:
        """A classifier finds the end of a text by its pad token, so without one each row runs alone."""
        return 0 if self._pad_id is None or self._pad_id < 0 else super().pads_up_to

    def forward(self, rows: Rows) -> Tensor:
        """Return the score of the text before each row's last token, which must be the row's only trained token."""
        if is_packed(self.model):
            states, share = self._packed_states(rows)
            head = self.model.score  # Applied in float32, since bfloat16 would round close scores to the same value.
            scores = states.float() @ head.weight[0].float() + (0 if head.bias is None else head.bias.float())
            return rows.spread(share.whole(scores))
        scores, device = {}, rows.mask.device
        texts = [np.concatenate(row)[:-1] for row in zip(rows.prompts, rows.responses, strict=True)]
        for members, ids in self._padded(texts, self._pad_id or 0):
            positions = np.arange(ids.shape[1])
            marks = {"attention_mask": [positions < len(texts[row]) for row in members]}
            if self._marks_response:
                marks["token_type_ids"] = [positions >= len(rows.prompts[row]) for row in members]
            inputs = {name: joined(each, device).view_as(ids) for name, each in marks.items()}
            with self._autocast(rows):
                logits = self.model(input_ids=ids.to(device), **inputs).logits.float()
            # A classifier gives one score for the row, or one for each token.
            scores |= {row: own.flatten()[: len(texts[row])][-1] for row, own in zip(members, logits, strict=True)}
        return torch.stack([scores[row] for row in range(len(texts))])[:, None] * rows.mask
