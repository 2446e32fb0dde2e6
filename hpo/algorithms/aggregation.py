"""Reducing per-token losses to one number that does not depend on how the rows are split into micro-batches."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hpo.algorithms.masked import masked_sum
from hpo.registry import LOSS_AGGREGATIONS

LossAndMetrics = tuple[Tensor, dict[str, float]]
PolicyLoss = Callable[..., LossAndMetrics]


@dataclass(frozen=True)
class LossTotals:
    """The loss denominators of a whole mini-batch, which make the losses of its micro-batches add up to its loss."""

    tokens: float
    sequences: float
    response_length: int
    # For each row being computed, the number of trained tokens in its whole episode, which may span several rows.
    sequence_tokens: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> "LossTotals":
        """Return the totals for the case where `mask` covers the whole mini-batch."""
        counts = mask.sum(-1)
        return cls(float(counts.sum()), float((counts > 0).sum()), mask.shape[-1], counts)


def agg_loss(
    loss_mat: Tensor,
    loss_mask: Tensor,
    loss_agg_mode: str,
    totals: LossTotals | None = None,
    dp_size: int = 1,
    batch_num_tokens: float | None = None,
    global_batch_size: float | None = None,
    loss_scale_factor: int | None = None,
) -> Tensor:
    """Sum these rows' token losses, and divide by the mode's denominator from `totals` (by default, these rows').

    The further arguments are verl's. `dp_size` multiplies the result, and each other one replaces a total.
    """
    given = {"tokens": batch_num_tokens, "sequences": global_batch_size, "response_length": loss_scale_factor}
    changes: dict[str, Any] = {name: float(value) for name, value in given.items() if value is not None}
    needed = "tokens" if loss_agg_mode == "token-mean" else "sequences"
    if dp_size > 1 and loss_agg_mode != "token-sum" and totals is None and needed not in changes:
        raise ValueError(f"With dp_size above 1, {loss_agg_mode} needs batch_num_tokens or global_batch_size.")
    weights = token_weights(loss_agg_mode, replace(totals or LossTotals.of(loss_mask), **changes)) * dp_size
    return (masked_sum(loss_mat, loss_mask, axis=-1) * weights.to(loss_mat)).sum()


def token_weights(loss_agg_mode: str, totals: LossTotals) -> Tensor:
    """Return, for each row, the weight that one of its tokens has in the mini-batch's loss."""
    own = totals.sequence_tokens.double()
    match loss_agg_mode:
        case "token-mean":
            divisor = torch.full_like(own, totals.tokens)
        case "seq-mean-token-sum":
            divisor = torch.full_like(own, totals.sequences)
        case "seq-mean-token-mean":
            divisor = own * totals.sequences
        case "seq-mean-token-sum-norm":
            divisor = torch.full_like(own, totals.sequences * totals.response_length)
        case "token-sum":
            divisor = torch.ones_like(own)
        case _:
            raise ValueError(f"Unknown loss_agg_mode {loss_agg_mode!r}. Known: {', '.join(LOSS_AGGREGATIONS)}")
    return torch.where(divisor > 0, 1 / divisor, 0)


def policy_loss_share(
    loss_fn: PolicyLoss, tensors: dict[str, Tensor], loss_agg_mode: str, config: Any, totals: LossTotals
) -> LossAndMetrics:
    """Return a micro-batch's share of the mini-batch's loss. A `loss_fn` that does not take `totals` is rescaled."""
    parameters = inspect.signature(loss_fn).parameters
    settings = {"loss_agg_mode": loss_agg_mode, "config": config}
    if "rollout_is_weights" in parameters and "rollout_is_weights" not in tensors:
        settings["rollout_is_weights"] = None
    if "totals" in parameters:
        return loss_fn(**tensors, **settings, totals=totals)

    def rescaled(rows: slice) -> LossAndMetrics:
        part = {name: tensor[rows] for name, tensor in tensors.items()}
        loss, metrics = loss_fn(**part, **settings)
        used = token_weights(loss_agg_mode, LossTotals.of(part["response_mask"])).sum()
        wanted = token_weights(loss_agg_mode, replace(totals, sequence_tokens=totals.sequence_tokens[rows])).sum()
        return loss * float(wanted / used if used else 0), metrics

    mask = tensors["response_mask"]
    if torch.equal(mask.sum(-1).long(), totals.sequence_tokens.long()):
        return rescaled(slice(None))
    # Some episodes continue in other rows, so each row needs its own scale factor.
    loss = torch.stack([rescaled(slice(row, row + 1))[0] for row in range(len(mask))]).sum()
    return loss, rescaled(slice(None))[1]
