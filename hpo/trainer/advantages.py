"""From scores to advantages: the KL penalty, then the configured estimator."""

import inspect
from collections import Counter
from functools import partial

import torch

from hpo.algorithms.advantages import compute_bi_level_gae_advantage_return, get_adv_estimator_fn
from hpo.algorithms.kl import get_kl_controller, kl_penalty
from hpo.algorithms.masked import masked_mean
from hpo.config.schema import Config
from hpo.errors import HpoError
from hpo.protocol import DataProto
from hpo.trainer.batch import Episodes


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

    def kl(self, episodes: Episodes) -> torch.Tensor:
        kl = kl_penalty(episodes.padded("old_log_probs"), episodes.padded("ref_log_prob"), self._config.kl_penalty)
        return kl * episodes.padded("response_mask")

    def add_to(self, batch: DataProto) -> dict[str, float]:
        """Add token_level_rewards, advantages and returns to the batch. Returns the KL penalty's metrics."""
        episodes, metrics = Episodes(batch), {}
        rewards, mask = episodes.padded("token_level_scores"), episodes.padded("response_mask").long()
        if self._config.use_kl_in_reward:
            kl = self.kl(episodes)
            coefficient, mean_kl = self.kl_controller.value, masked_mean(kl, mask, axis=-1).mean().item()
            rewards = rewards - coefficient * kl
            self.kl_controller.update(mean_kl, len(mask))
            metrics = {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}
        batch.non_tensor_batch["token_level_rewards"] = episodes.to_rows(rewards)
        if self._compares_samples:
            # A sample whose siblings all failed has nothing to be better than. Its raw score is no advantage.
            sizes = Counter(episodes.first("uid"))
            rewards = rewards * torch.tensor([[sizes[uid] > 1] for uid in episodes.first("uid")])
        arguments = {
            "token_level_rewards": rewards,
            "response_mask": mask,
            "index": episodes.first("uid"),
            "config": self._config,
        }
        if self._config.adv_estimator == "remax":
            arguments["reward_baselines"] = torch.from_numpy(episodes.first("reward_baseline")).float()
        if "values" in batch.non_tensor_batch:
            arguments |= {"values": episodes.padded("values"), "gamma": self._config.gamma, "lam": self._config.lam}
        parameters = inspect.signature(self._estimator).parameters
        if "turn_ends" in parameters:
            arguments["turn_ends"] = episodes.padded("turn_ends")
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        for name, values in zip(("advantages", "returns"), self._estimator(**arguments), strict=True):
            if values.shape != mask.shape or not values[mask.bool()].isfinite().all():
                raise HpoError(
                    f"The {name} from {self._config.adv_estimator} must be finite, in the shape {tuple(mask.shape)}."
                )
            batch.non_tensor_batch[name] = episodes.to_rows(torch.where(mask.bool(), values, 0))
        return metrics
