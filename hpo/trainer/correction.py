"""Rollout correction on the controller, where a sequence is a whole episode and a mean is over the whole batch."""

from torch import Tensor

from hpo.algorithms.correction import correction_metrics, rollout_correction
from hpo.config.correction import RolloutCorrectionConfig
from hpo.protocol import DataProto
from hpo.tracking.logger import Metrics
from hpo.trainer.batch import Episodes


def correct(batch: DataProto, settings: RolloutCorrectionConfig) -> None:
    """Add the weights, and take rejected tokens out of the mask and so out of the denominators."""
    episodes, columns = Episodes(batch), batch.non_tensor_batch
    weights, kept = rollout_correction(*_log_ratio_and_mask(episodes, "old_log_probs"), settings, episodes.lengths)
    columns["rollout_is_weights"] = episodes.to_rows(weights)
    columns["response_mask"] = episodes.to_rows(kept)
    columns["episode_tokens"] = episodes.sums(kept).long().numpy()[columns["episode"]]


def measure_correction(rows: DataProto, settings: RolloutCorrectionConfig) -> Metrics:
    """From the trainer's `log_probs` for these rows."""
    log_ratio, mask = _log_ratio_and_mask(episodes := Episodes(rows), "log_probs")
    return correction_metrics(log_ratio, mask, rollout_correction(log_ratio, mask, settings, episodes.lengths))


def _log_ratio_and_mask(episodes: Episodes, column: str) -> tuple[Tensor, Tensor]:
    return episodes.flat(column) - episodes.flat("rollout_log_probs"), episodes.flat("response_mask")
