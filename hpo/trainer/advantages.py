"""From scores to advantages: the KL penalty, then the configured estimator."""

import inspect
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpo.algorithms.advantages import Estimate, compute_bi_level_gae_advantage_return, get_adv_estimator_fn
from hpo.algorithms.kl import get_kl_controller, kl_penalty
from hpo.config.schema import Config
from hpo.errors import HpoError
from hpo.protocol import DataProto
from hpo.trainer.batch import Episodes
from hpo.trainer.estimator_views import OneLine, Padded, view_for


class Advantages:
    def __init__(self, config: Config) -> None:
        self._config = config.algorithm
        self._compares_samples = config.compares_samples and config.actor_rollout_ref.rollout.n > 1
        self._estimator = get_adv_estimator_fn(self._config.adv_estimator)
        if config.needs_critic and self._config.bi_level_gae:
            self._estimator = partial(
                compute_bi_level_gae_advantage_return, high_level_gamma=self._config.high_level_gamma
            )
        self.kl_controller = get_kl_controller(self._config.kl_ctrl)

    def kl(self, episodes: Episodes) -> Tensor:
        kl = kl_penalty(episodes.flat("old_log_probs"), episodes.flat("ref_log_prob"), self._config.kl_penalty)
        return kl * episodes.flat("response_mask")

    def add_to(self, batch: DataProto) -> dict[str, float]:
        """Add token_level_rewards, advantages and returns to the batch. Returns the KL penalty's metrics."""
        episodes, columns, metrics = Episodes(batch), batch.non_tensor_batch, {}
        rewards, mask = episodes.flat("token_level_scores"), episodes.flat("response_mask")
        if self._config.use_kl_in_reward:
            kl, coefficient = self.kl(episodes), self.kl_controller.value
            mean_kl = (episodes.sums(kl) / episodes.sums(mask).clamp(min=1)).mean().item()
            rewards = rewards - coefficient * kl
            self.kl_controller.update(mean_kl, len(episodes.lengths))
            metrics = {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}
        columns["token_level_rewards"] = episodes.to_rows(rewards)
        if self._compares_samples:
            # A sample whose siblings all failed has nothing to be better than. Its raw score is no advantage.
            sizes = Counter(episodes.first("uid"))
            rewards = rewards * episodes.spread(torch.tensor([sizes[uid] > 1 for uid in episodes.first("uid")]))
        view = view_for(self._estimator, episodes)
        arguments = {"token_level_rewards": view.of(rewards), "response_mask": (seen_mask := view.of(mask).long())}
        results = self._estimate(episodes, view, arguments, has_values="values" in columns)
        for name, values in zip(("advantages", "returns"), results, strict=True):
            if values.shape != seen_mask.shape or not values[seen_mask.bool()].isfinite().all():
                shape = tuple(seen_mask.shape)
                raise HpoError(f"The {name} from {self._config.adv_estimator} must be finite, in the shape {shape}.")
            columns[name] = episodes.to_rows(torch.where(mask, view.flat(values, seen_mask), 0))
        return metrics

    def _estimate(self, episodes: Episodes, view: Padded, arguments: dict[str, Any], has_values: bool) -> Estimate:
        """Calls the estimator with whichever arguments it takes."""
        parameters = inspect.signature(self._estimator).parameters
        arguments = arguments | {"index": episodes.first("uid"), "config": self._config}
        if self._config.adv_estimator == "remax":
            arguments["reward_baselines"] = torch.from_numpy(episodes.first("reward_baseline")).float()
        if has_values:
            arguments |= {
                "values": view.of(episodes.flat("values")),
                "gamma": self._config.gamma,
                "lam": self._config.lam,
            }
        if "turn_ends" in parameters:
            arguments["turn_ends"] = view.of(episodes.flat("turn_ends"))
        if isinstance(view, OneLine):
            arguments["episode_ends"] = view.episode_ends()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        return self._estimator(**arguments)
