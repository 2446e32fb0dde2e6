"""From scores to advantages: the KL penalty, then the configured estimator."""

import inspect
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.algorithms.advantages import Estimate, compute_bi_level_gae_advantage_return, get_adv_estimator_fn
from hpo.algorithms.correction import rollout_correction
from hpo.algorithms.kl import get_kl_controller, kl_penalty
from hpo.batch.batch import Batch
from hpo.batch.building import reward_part_column
from hpo.batch.episodes import Episodes
from hpo.batch.extras import as_columns
from hpo.config.schema import Config
from hpo.errors import ConfigError, HpoError
from hpo.plugins.parameters import own_parameters, takes
from hpo.protocol import object_column
from hpo.registry import ADVANTAGE_ESTIMATORS
from hpo.trainer.learn.correction import log_ratio_and_mask
from hpo.trainer.learn.estimator_views import OneLine, Padded, view_for


class Advantages:
    def __init__(self, config: Config) -> None:
        self._config, self._traits = config.algorithm, config.algorithm.traits
        self._compares_samples = self._traits.compares_samples and config.actor_rollout_ref.rollout.n > 1
        self._estimator = get_adv_estimator_fn(self._config.adv_estimator)
        if self._config.bi_level_gae and "bi_level_gae" in (self._traits.keys or ()):
            self._estimator = partial(
                compute_bi_level_gae_advantage_return, high_level_gamma=self._config.high_level_gamma
            )
        self._has_critic = config.needs_critic
        is_plugin = config.learns_from_rewards and not ADVANTAGE_ESTIMATORS.is_own(self._config.adv_estimator)
        given = self._config.adv_kwargs if is_plugin else {}
        self._own_parameters = own_parameters(self._estimator, given, "algorithm.adv_kwargs")
        if self._has_critic and not self._traits.needs_critic and not takes(self._estimator, "values"):
            raise ConfigError(f"critic.enable=true cannot hold: {self._config.adv_estimator} takes no `values`.")
        self._reads_old_log_probs = Batch.old_log_probs in self._traits.columns
        self.kl_controller = get_kl_controller(self._config.kl_ctrl)

    def kl(self, episodes: Episodes) -> Tensor:
        """Return each trained token's KL estimate against the reference, as a flat tensor."""
        kl = kl_penalty(episodes.flat(Batch.old_log_probs), episodes.flat(Batch.ref_log_prob), self._config.kl_penalty)
        return kl * episodes.flat(Batch.response_mask)

    def add_to(self, batch: Batch) -> dict[str, float]:
        """Add token_level_rewards, advantages and returns to the batch. Returns the KL penalty's metrics."""
        episodes, metrics = Episodes(batch), {}
        rewards, masks = batch.token_level_scores, batch.response_mask
        if self._config.use_kl_in_reward:
            kl, coefficient = self.kl(episodes), self.kl_controller.value
            mean_kl = (episodes.sums(kl) / episodes.totals(masks).clamp(min=1)).mean().item()
            rewards = episodes.to_rows(episodes.flat(Batch.token_level_scores) - coefficient * kl)
            self.kl_controller.update(mean_kl, len(episodes.lengths))
            metrics = {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}
        batch.token_level_rewards = rewards
        if self._compares_samples:
            # A sample whose siblings all failed has nothing to be better than. Its raw score is no advantage.
            lone, pairs = _lone_groups(episodes), zip(batch.uid, rewards, strict=True)
            rewards = object_column(np.zeros_like(row) if uid in lone else row for uid, row in pairs)
        view = view_for(self._estimator, episodes)
        if self._traits.sees_gaps:
            view.leave_gaps()
        seen_mask = view.of_rows(masks).long()
        results = self._estimate(
            batch, view, {"token_level_rewards": view.of_rows(rewards), "response_mask": seen_mask}
        )
        for column, values in zip((Batch.advantages, Batch.returns), results, strict=True):
            if values.shape != seen_mask.shape or not values[seen_mask.bool()].isfinite().all():
                shape = tuple(seen_mask.shape)
                raise HpoError(f"The {column} from {self._config.adv_estimator} must be finite, in the shape {shape}.")
        advantages, returns = results
        batch.advantages = view.to_rows(advantages, seen_mask, masks)
        batch.returns = batch.advantages if returns is advantages else view.to_rows(returns, seen_mask, masks)
        return metrics

    def _reward_parts(self, episodes: Episodes) -> Tensor:
        parts = np.stack([episodes.first(reward_part_column(name)) for name in self._config.gdpo_reward_keys], axis=1)
        if self._compares_samples:  # As with the score, a sample whose siblings all failed has no advantage.
            lone = _lone_groups(episodes)
            parts[[uid in lone for uid in episodes.first(Batch.uid)]] = 0
        return torch.from_numpy(parts)

    def _estimate(self, batch: Batch, view: Padded, arguments: dict[str, Any]) -> Estimate:
        """Call the estimator with its declared columns, and with those of verl's arguments that it takes."""
        episodes, parameters = view.episodes, inspect.signature(self._estimator).parameters

        def seen(column: str) -> Tensor:
            rows = batch.column(column)
            return view.of_rows(rows) if rows.dtype == object else torch.from_numpy(episodes.first(column)).float()

        arguments = arguments | {"index": episodes.first(Batch.uid), "config": self._config}
        if self._traits.needs_greedy_baseline:
            arguments["reward_baselines"] = seen(Batch.reward_baseline)
        if self._has_critic:
            arguments |= {"values": seen(Batch.values), "gamma": self._config.gamma, "lam": self._config.lam}
        if self._traits.needs_reward_parts:
            arguments["reward_parts"] = self._reward_parts(episodes)
        correction = self._config.rollout_correction
        if "rollout_is_weights" in parameters and correction.level and self._reads_old_log_probs:
            weights, _ = rollout_correction(
                *log_ratio_and_mask(episodes, Batch.old_log_probs), correction, episodes.lengths
            )
            arguments["rollout_is_weights"] = view.of(weights)
        if "turn_ends" in parameters:
            arguments["turn_ends"] = seen(Batch.turn_ends)
        if batch.has(Batch.extras) and "reward_extras" in parameters:
            arguments["reward_extras"] = as_columns(list(episodes.first(Batch.extras)))
        if batch.has(Batch.fields) and "non_tensor_batch" in parameters:
            rows = zip(episodes.first(Batch.extras), episodes.first(Batch.fields), strict=True)
            columns = as_columns([extras | fields for extras, fields in rows])
            arguments["non_tensor_batch"] = columns | {"uid": arguments["index"]}
        if isinstance(view, OneLine):
            arguments["episode_ends"] = view.episode_ends()
        arguments = {name: value for name, value in arguments.items() if takes(self._estimator, name)}
        declared = {column: seen(column) for column in (*self._traits.columns, *self._traits.numbers)}
        return self._estimator(**arguments | declared | self._own_parameters)


def _lone_groups(episodes: Episodes) -> set[Any]:
    return {uid for uid, size in Counter(episodes.first(Batch.uid)).items() if size == 1}
