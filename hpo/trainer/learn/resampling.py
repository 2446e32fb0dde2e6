"""PF-PPO (Zhang et al., 2024), which trains on episodes that are drawn from the batch by their scores."""

import numpy as np

from hpo.batch.batch import Batch
from hpo.batch.episodes import Episodes
from hpo.config.schema import PFPPOConfig


def resampling_weights(scores: np.ndarray, settings: PFPPOConfig) -> np.ndarray:
    """Return each episode's chance in one draw. If no episode has any weight, all are equally likely."""
    if settings.reweight_method == "pow":
        weights = (
            np.abs(scores) / (np.abs(scores).max() or 1)
        ) ** settings.weight_pow  # Scaled, so as not to overflow.
    elif settings.reweight_method == "max_min":
        weights = ((scores == scores.max()) | (scores == scores.min())).astype(np.float64)
    else:
        weights = np.where(scores == scores.max(), 0.4, 0.1)
    return weights / weights.sum() if weights.any() else np.full(len(scores), 1 / len(scores))


def resample(batch: Batch, settings: PFPPOConfig, seed: int) -> None:
    """Replace the batch's episodes by as many draws. The copies of an episode share all their tokens in a pass."""
    episodes = Episodes(batch)
    chances = resampling_weights(episodes.totals(batch.token_level_scores).numpy(), settings)
    drawn = np.sort(np.random.default_rng(seed).choice(len(chances), len(chances), p=chances))
    rows_of = np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch.episode)) + 1)
    numbers = np.arange(len(drawn)).repeat([len(rows_of[each]) for each in drawn])
    # Each draw takes the place of an episode in its group, so that the mini-batches keep their sizes.
    uids = episodes.first(Batch.uid)[numbers]
    batch.non_tensor_batch = batch[np.concatenate([rows_of[each] for each in drawn])].non_tensor_batch
    batch.episode, batch.uid = numbers, uids
