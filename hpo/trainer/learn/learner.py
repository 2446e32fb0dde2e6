"""The learning half of a step: the frozen models' passes, the advantages, and the updates."""

from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field

import numpy as np
import torch

from hpo.algorithms.correction import mean_weight
from hpo.background import start_in_thread
from hpo.batch.batch import Batch, any_in_row
from hpo.batch.building import build_batch
from hpo.batch.episodes import Episodes
from hpo.batch.experts import share_in_batch
from hpo.batch.groups import Group, Sample
from hpo.config.schema import Config
from hpo.errors import HpoError
from hpo.plan.passes import Passes
from hpo.plan.roles import ACTOR, CRITIC, REFERENCE, role_spec
from hpo.plan.router_replay import MODE_KEY, records_experts
from hpo.seeding import derive_seed
from hpo.tracking.logger import Metrics
from hpo.trainer.learn.advantages import Advantages
from hpo.trainer.learn.correction import correct, log_ratio_and_mask, measure_correction
from hpo.trainer.learn.resampling import resample
from hpo.trainer.learn.schedule import learning_rate
from hpo.trainer.learn.teachers import Teachers
from hpo.trainer.learn.token_choice import add_chosen_tokens
from hpo.trainer.report.metrics import batch_metrics, engine_gap_metrics, policy_metrics, timed
from hpo.workers.role import Role, mini_batch_numbers

_ANSWER_SECONDS = 5


@dataclass
class Learner:
    """The loop calls `score`, `estimate_advantages` and `update` in turn. Each adds its columns to the same batch."""

    config: Config
    passes: Passes
    total_steps: int
    actor: Role
    reference: Role | None
    critic: Role | None
    advantages: Advantages
    other_roles: Mapping[str, Role] = field(default_factory=dict)  # The teachers and plug-ins' roles, by name.

    @property
    def teachers(self) -> Teachers | None:
        is_on = self.config.distillation.enabled
        return Teachers(self.config, self.passes, self.actor, self.other_roles) if is_on else None

    def score(self, batch: Batch, step: int, metrics: Metrics) -> None:
        """Add what the advantages and the losses need from the models as they are now."""
        if self.config.engine_reports_experts and not batch.has(Batch.experts):
            raise HpoError(
                f"{MODE_KEY}=R3 needs the engine's experts, and no episode has any. An agent that builds its own "
                "trajectory must give `add_turn` the generations of `episode.generate`."
            )
        if batch.has(Batch.old_log_probs):  # A filter has had them computed, by `final_rewards`.
            metrics |= self._against_engine(batch, step)
        elif self.passes.advantages_need_old_log_probs:
            self._add_old_log_probs(batch, np.ones(len(batch), dtype=bool), step, metrics)
        for name, role in {REFERENCE.name: self.reference, CRITIC.name: self.critic, **self.other_roles}.items():
            spec = role_spec(name)
            if role and spec.column and not batch.has(spec.column):
                with timed(metrics, spec.timing or name):
                    batch.add(spec.column, role.infer(spec.method, batch, self.passes.of(name)).column(spec.column))
        if self.teachers and step >= self.config.trainer.critic_warmup:
            with timed(metrics, "teacher"):
                self.teachers.score(batch)

    def estimate_advantages(self, batch: Batch, step: int, metrics: Metrics) -> None:
        if self.config.learns_from_rewards:
            with timed(metrics, "adv"):
                metrics |= self.advantages.add_to(batch)
        metrics |= batch_metrics(batch, version=step - 1)
        if self.config.learns_from_rewards and self.config.algorithm.use_pf_ppo:
            resample(batch, self.config.algorithm.pf_ppo, derive_seed(self.config.trainer.seed, "pf_ppo", step))

    def update(self, batch: Batch, step: int, metrics: Metrics) -> None:
        """Train the critic, and then the actor on the rows that have a gradient."""
        if self.critic:
            lr = metrics["critic/lr"] = learning_rate(self.config.critic.optim, step - 1, self.total_steps)
            with timed(metrics, "update_critic"):
                metrics |= self.critic.train(batch, self.passes.critic, lr).metrics
        updates_actor = step >= self.config.trainer.critic_warmup
        runs = np.full(len(batch), updates_actor)  # The rows that the actor's update has to compute.
        if self.passes.skips_zero_advantage:
            runs &= any_in_row(batch.advantages)
        needs_all_rows = self.passes.looks_at_every_row and bool(runs.any())
        in_first_update = mini_batch_numbers(batch, self.passes.actor) == 0
        if not batch.has(Batch.old_log_probs):
            if self.passes.needs_old_log_probs and runs.any():
                self._add_old_log_probs(batch, runs | needs_all_rows, step, metrics)
            elif not (runs & in_first_update).any():
                # Nothing needs them, but the engine is compared with the trainer at every step. One row will do.
                metrics |= self._against_engine(self._with_log_probs(batch[:1], metrics), step)
        if needs_all_rows:
            runs = self._add_batch_wide_terms(batch, runs, step)
        if updates_actor:
            outputs = self._update_actor(batch, runs, step, metrics)
            if not batch.has(Batch.old_log_probs) and (runs & in_first_update).any():
                # The first update's forward pass stood in for the pass of the old log-probs.
                metrics |= self._against_engine(batch[runs & in_first_update].union(outputs), step)

    def compare_with_engine(self, rows: Batch, step: int, metrics: Metrics) -> None:
        """Run the log-prob check alone on these rows. A later pass replaces its figures, if that has fresh tokens."""
        metrics |= engine_gap_metrics(self._with_log_probs(rows, metrics), step - 1, self.passes.log_prob_excess)

    def final_rewards(self, groups: Sequence[Group]) -> dict[Sample, float]:
        """Return each usable sample's reward after the KL penalty. The samples keep the log-probs, for `score`."""
        if not (samples := [sample for group in groups for sample in group.usable]):
            return {}
        assert self.reference is not None
        batch = build_batch(groups)
        computed = self.actor.infer(self._old_pass_method, batch, self.passes.old_log_prob)
        computed.old_log_probs = computed.log_probs
        computed.union(self.reference.infer(REFERENCE.method, batch, self.passes.reference))
        batch.union(computed)
        for row, episode in enumerate(batch.episode):
            samples[episode].computed.append(computed[row].non_tensor_batch)
        episodes = Episodes(batch)
        penalties = self.advantages.kl_controller.value * episodes.sums(self.advantages.kl(episodes))
        return {sample: sample.score - penalty for sample, penalty in zip(samples, penalties.tolist(), strict=True)}

    def optimizer_steps(self) -> list[int | None]:
        """Return how many optimiser steps each rank of each trained role has begun."""
        return [count for role in (self.actor, self.critic) if role for count in role.workers.optimizer_steps()]

    def check_unchanged_since(self, optimizer_steps: list[int | None]) -> None:
        """After an error, raise unless the workers can still save the state that they had at those counts."""
        asking = start_in_thread(self.optimizer_steps)
        if not wait([asking], _ANSWER_SECONDS).done:  # It waits in a collective for a rank that has failed.
            raise HpoError("A worker does not answer.")
        if asking.exception():
            raise HpoError("A worker that held its weights is gone.")
        if asking.result() != optimizer_steps:
            raise HpoError("The error came in the middle of the next step's work on the weights.")

    def _add_batch_wide_terms(self, batch: Batch, runs: np.ndarray, step: int) -> np.ndarray:
        """Work out what no micro-batch could by itself, and return the rows that still have a gradient."""
        correction, loss = self.config.algorithm.rollout_correction, self.config.actor_rollout_ref.actor.policy_loss
        if correction.needs_whole_batch:
            correct(batch, correction)
            runs = runs & any_in_row(batch.response_mask)
        if correction.needs_mean_weight:
            log_ratio, mask = log_ratio_and_mask(Episodes(batch), Batch.old_log_probs)
            lengths = torch.tensor([*map(len, batch.response_ids)])
            batch.meta_info["mean_weight"] = mean_weight(log_ratio, mask, correction, lengths)
        if not self.config.learns_from_rewards:
            return runs
        if loss.traits.chooses_tokens:
            seed = derive_seed(self.config.trainer.seed, "chosen tokens", step)
            add_chosen_tokens(batch, mini_batch_numbers(batch, self.passes.actor), loss, seed)
        return runs | any_in_row(batch.chosen) if loss.traits.penalises_chosen else runs

    def _add_old_log_probs(self, batch: Batch, wanted: np.ndarray, step: int, metrics: Metrics) -> None:
        rows = self._with_log_probs(batch[wanted], metrics, self._old_pass_method)
        metrics |= self._against_engine(rows, step)
        kept = {Batch.old_log_probs: rows.log_probs}
        if rows.has(Batch.sum_pi_squared):
            kept[Batch.sum_pi_squared] = rows.sum_pi_squared
        if records_experts(self.config, self.passes):
            share_in_batch(rows)  # Rounding may have routed a token differently in two micro-batches.
            kept[Batch.experts] = rows.experts
        for name, values in kept.items():
            batch.add(name, np.full(len(batch), None))
            batch.column(name)[wanted] = values

    @property
    def _old_pass_method(self) -> str:
        return "compute_log_prob_and_experts" if records_experts(self.config, self.passes) else ACTOR.method

    def _with_log_probs(self, rows: Batch, metrics: Metrics, method: str = ACTOR.method) -> Batch:
        with timed(metrics, "old_log_prob"):
            computed = self.actor.infer(method, rows, self.passes.old_log_prob)
        # A filter's pass may have left these columns already. It ran on another tree, so it has rounded differently.
        for name in computed.non_tensor_batch:
            rows.add(name, computed.column(name))
        return rows

    def _against_engine(self, rows: Batch, step: int) -> Metrics:
        metrics = policy_metrics(rows, step - 1, self.passes.log_prob_excess)
        if (correction := self.config.algorithm.rollout_correction).is_on or self.config.async_training.max_staleness:
            metrics |= measure_correction(rows, correction)
        return metrics

    def _update_actor(self, batch: Batch, runs: np.ndarray, step: int, metrics: Metrics) -> Batch:
        """Return the log-probs and the entropy of the first update's rows, from before any weight moved."""
        actor = self.config.actor_rollout_ref.actor
        lr = metrics["actor/lr"] = learning_rate(actor.optim, step - 1, self.total_steps)
        with timed(metrics, "update_actor"):
            trained = self.actor.train(batch, self.passes.actor, lr, runs)
        metrics |= trained.metrics
        if actor.use_kl_loss and self.config.learns_from_rewards:
            metrics["actor/kl_coef"] = actor.kl_loss_coef
        metrics["perf/tokens_computed"] = trained.tokens
        metrics["perf/tokens_saved"] = trained.tokens_saved
        peak_flop_rate = sum(self.actor.workers.peak_flop_rate())
        metrics["perf/mfu"] = trained.flops / metrics["timing_s/update_actor"] / peak_flop_rate
        return trained.outputs
