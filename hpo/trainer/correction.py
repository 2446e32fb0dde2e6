"""Rollout correction on the controller, where a sequence is a whole episode and a mean is over the whole batch."""

import numpy as np
from torch import Tensor

from hpo.algorithms.correction import correction_metrics, rollout_correction
from hpo.config.correction import RolloutCorrectionConfig
from hpo.protocol import DataProto, object_column
from hpo.tracking.logger import Metrics
from hpo.trainer.batch import Episodes


def correct(batch: DataProto, settings: RolloutCorrectionConfig) -> None:
    """Add the weights, and take rejected tokens out of the mask and so out of the denominators."""
    episodes, columns = Episodes(batch), batch.non_tensor_batch
    weights, kept = rollout_correction(*_log_ratio_and_mask(episodes, "old_log_probs"), settings)
    columns["rollout_is_weights"] = episodes.to_rows(weights)
    columns["response_mask"] = object_column([row.astype(np.bool_) for row in episodes.to_rows(kept)])
    columns["episode_tokens"] = kept.sum(-1).numpy()[columns["episode"]]


def measure_correction(rows: DataProto, settings: RolloutCorrectionConfig) -> Metrics:
    """From the trainer's `log_probs` for these rows."""
    log_ratio, mask = _log_ratio_and_mask(Episodes(rows), "log_probs")
    return correction_metrics(log_ratio, mask, rollout_correction(log_ratio, mask, settings))


def _log_ratio_and_mask(episodes: Episodes, column: str) -> tuple[Tensor, Tensor]:
    return episodes.padded(column) - episodes.padded("rollout_log_probs"), episodes.padded("response_mask")
