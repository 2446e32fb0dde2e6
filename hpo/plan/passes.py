"""Which passes a step runs over its batch, and how each is cut up. The plan and the trainer both read them here."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hpo.config.engines import log_prob_excess
from hpo.config.schema import Config, RewardConfig
from hpo.config.worker_schema import CriticConfig, LogProbBatching, TrainedRoleConfig
from hpo.errors import ConfigError
from hpo.families.model_config import local_model_config, packing_obstacle
from hpo.plan.layout import Layout, Placement, SequenceSplit
from hpo.plan.roles import ACTOR, CRITIC, REFERENCE, REWARD_MODEL, RoleSpec, model_of, roles_of

_DEFAULT_TOKEN_BUDGET = 16384
_DEFAULT_MINI_BATCH = 256
_OF_OLD_PASS = frozenset({"old_log_probs", "sum_pi_squared"})  # The columns that the pass of the old log-probs adds.


@dataclass(frozen=True)
class Batching:
    """The size of a micro-batch, in tokens or in rows."""

    share_prefix: bool
    max_tokens: int | None = None
    max_rows: int | None = None
    key: str = ""  # The key that sets the size, for messages.
    split: SequenceSplit = field(default_factory=SequenceSplit)  # The ranks that run one micro-batch together.
    is_padded: bool = False  # Whether rows are padded to the longest, and not packed.
    pads_up_to: float = math.inf  # A longer row would change the results of those beside it, so it runs alone.

    def unpacked(self, workers: int = 1, pads_up_to: float = math.inf) -> "Batching":
        """Return what this becomes for a model on the plain path. It is the same on any number of `workers`."""
        return replace(self, share_prefix=False, is_padded=True, pads_up_to=pads_up_to)


@dataclass(frozen=True)
class Updates:
    """How one role trains on a step's batch."""

    mini_batch_prompts: int
    mini_batches: int
    epochs: int
    batching: Batching
    mini_batch_samples: int | None = None  # If set, it takes the place of the prompts.

    @property
    def optimizer_steps(self) -> int:
        return self.mini_batches * self.epochs


@dataclass(frozen=True)
class Passes:
    actor: Updates
    critic: Updates
    old_log_prob: Batching
    reference: Batching
    values: Batching
    reward_model: Batching
    # With one update a batch, the old log-probs are the update's own, detached. This is why they cannot be.
    old_pass_because: str | None
    # Whether a token's loss depends on the old log-probs of other rows, even of those that are skipped.
    looks_at_every_row: bool
    # A plug-in loss may have a gradient where the advantage is zero, so it must declare scales_with_advantage.
    skips_zero_advantage: bool
    # What the comparison with the engine's log-probs allows for, where those are of a truncated distribution.
    log_prob_excess: float
    # Whether the old log-probs come before the advantages, and so for every row.
    advantages_need_old_log_probs: bool = False
    of_other_roles: dict[str, Batching] = field(default_factory=dict)  # Those of teachers and plug-ins' roles.
    # Why the actor's rows cannot be packed. It is None too if the model's config is not on this machine.
    plain_because: str | None = None

    def of(self, role: str) -> Batching:
        """Return the batching of that role's pass without gradients."""
        built_in = {"actor": self.old_log_prob, "reference": self.reference, "critic": self.values}
        return (built_in | {"reward model": self.reward_model} | self.of_other_roles)[role]

    @property
    def needs_old_log_probs(self) -> bool:
        return self.old_pass_because is not None


class _Sizes(NamedTuple):
    """What the user set for one pass, and under which keys."""

    dynamic: bool | None
    tokens: int | None
    rows: int | None
    tokens_key: str
    rows_key: str


def resolve_passes(config: Config, layout: Layout) -> Passes:
    roles, critic, correction = config.actor_rollout_ref, config.critic, config.algorithm.rollout_correction
    actor, prompts = roles.actor, config.trained_prompts

    def placement(role: RoleSpec) -> Placement:
        return layout.roles.get(role.name, layout.roles[ACTOR.name])

    models = {name: local_model_config(model_of(config, name)) for name in layout.roles}
    plain_because = {name: packing_obstacle(model) for name, model in models.items() if model}
    actor_sizes = _update_sizes(actor, ACTOR.key, placement(ACTOR))

    def batching(role: RoleSpec, own: _Sizes) -> Batching:
        shares = roles.model.share_prefix and role.model(config).share_prefix
        packed = _batching(own, actor_sizes, shares, config, placement(role).split)
        return packed.unpacked() if plain_because.get(role.name) else packed

    def log_prob_batching(role: RoleSpec) -> Batching:
        return batching(role, _log_prob_sizes(role.settings(config), role.key, placement(role)))

    def updates(own: TrainedRoleConfig, epochs: int, micro_batches: Batching) -> Updates:
        role = own if own.ppo_mini_batch_size or own.ppo_mini_batch_samples else actor
        default = prompts if config.kind == "sft" else _DEFAULT_MINI_BATCH
        size, samples = min(role.ppo_mini_batch_size or default, prompts), role.ppo_mini_batch_samples
        count = math.ceil(prompts * roles.rollout.n / samples if samples else prompts / size)
        return Updates(size, count, epochs, micro_batches, samples)

    actor_updates = updates(actor, actor.ppo_epochs, batching(ACTOR, actor_sizes))
    critic_batching = batching(CRITIC, _update_sizes(critic, CRITIC.key, placement(CRITIC)))
    others = [role for role in roles_of(config) if role not in (ACTOR, REFERENCE, CRITIC, REWARD_MODEL)]
    has_other_terms = actor.entropy_coeff != 0 or (actor.use_kl_loss and actor.kl_loss_coef != 0)
    every_row_has_a_gradient = has_other_terms or config.distillation.enabled
    chooses_tokens = config.learns_from_rewards and actor.policy_loss.chooses_tokens
    return Passes(
        actor=actor_updates,
        critic=updates(critic, critic.ppo_epochs or actor.ppo_epochs, critic_batching),
        old_log_prob=batching(ACTOR, _log_prob_sizes(roles.rollout, "actor_rollout_ref.rollout", placement(ACTOR))),
        reference=log_prob_batching(REFERENCE),
        values=batching(CRITIC, _values_sizes(critic, placement(CRITIC))),
        reward_model=batching(REWARD_MODEL, _reward_sizes(config.reward_model, placement(REWARD_MODEL))),
        old_pass_because=_why_old_pass(config, actor_updates),
        looks_at_every_row=correction.needs_whole_batch or correction.needs_mean_weight or chooses_tokens,
        skips_zero_advantage=not every_row_has_a_gradient and actor.policy_loss.traits.scales_with_advantage,
        log_prob_excess=log_prob_excess(layout.engine, roles.rollout),
        advantages_need_old_log_probs=config.learns_from_rewards
        and (config.algorithm.use_kl_in_reward or not _OF_OLD_PASS.isdisjoint(config.algorithm.traits.columns)),
        of_other_roles={role.name: log_prob_batching(role) for role in others},
        plain_because=plain_because.get(ACTOR.name),
    )


def _why_old_pass(config: Config, updates: Updates) -> str | None:
    correction, loss = config.algorithm.rollout_correction, config.actor_rollout_ref.actor.policy_loss
    if config.algorithm.use_kl_in_reward and config.learns_from_rewards:
        return "the reward has a KL term"
    if not _OF_OLD_PASS.isdisjoint(config.declared_columns):
        return "the estimator or the loss reads them"
    if correction.needs_whole_batch or correction.needs_mean_weight:
        return "this rollout correction looks beyond one token"
    if loss.chooses_tokens and config.learns_from_rewards:
        return f"{loss.loss_mode} chooses tokens by their log-probs"
    if config.actor_rollout_ref.actor.router_replay.mode == "R2" and updates.optimizer_steps > 1:
        return "it records the experts for the batch's several updates"
    if not config.has_ratio and not correction.is_on:
        return None
    return "a batch has several updates" if updates.optimizer_steps > 1 and not correction.bypass_mode else None


def _update_sizes(role: TrainedRoleConfig, name: str, placement: Placement) -> _Sizes:
    rows_key = f"{name}.ppo_micro_batch_size_per_gpu"
    rows = _rows_a_worker(role.ppo_micro_batch_size_per_gpu, role.ppo_micro_batch_size, rows_key, placement)
    tokens_key = f"{name}.ppo_max_token_len_per_gpu"
    return _Sizes(role.use_dynamic_bsz, role.ppo_max_token_len_per_gpu, rows, tokens_key, rows_key)


def _log_prob_sizes(role: LogProbBatching, name: str, placement: Placement) -> _Sizes:
    rows_key = f"{name}.log_prob_micro_batch_size_per_gpu"
    rows = _rows_a_worker(role.log_prob_micro_batch_size_per_gpu, role.log_prob_micro_batch_size, rows_key, placement)
    tokens_key = f"{name}.log_prob_max_token_len_per_gpu"
    return _Sizes(role.log_prob_use_dynamic_bsz, role.log_prob_max_token_len_per_gpu, rows, tokens_key, rows_key)


def _values_sizes(critic: CriticConfig, placement: Placement) -> _Sizes:
    """Return the sizes of the critic's pass without gradients. Any that are not set are those of its update."""
    sizes, rows_key = _update_sizes(critic, "critic", placement), "critic.forward_micro_batch_size_per_gpu"
    if tokens := critic.forward_max_token_len_per_gpu:
        sizes = sizes._replace(tokens=tokens, tokens_key="critic.forward_max_token_len_per_gpu")
    rows = _rows_a_worker(critic.forward_micro_batch_size_per_gpu, critic.forward_micro_batch_size, rows_key, placement)
    return sizes._replace(rows=rows, rows_key=rows_key) if rows else sizes


def _reward_sizes(role: RewardConfig, placement: Placement) -> _Sizes:
    rows_key, tokens_key = "reward_model.micro_batch_size_per_gpu", "reward_model.forward_max_token_len_per_gpu"
    rows = _rows_a_worker(role.micro_batch_size_per_gpu, role.micro_batch_size, rows_key, placement)
    return _Sizes(role.use_dynamic_bsz, role.forward_max_token_len_per_gpu, rows, tokens_key, rows_key)


def _rows_a_worker(per_worker: int | None, over_all: int | None, key: str, placement: Placement) -> int | None:
    if per_worker and over_all:
        raise ConfigError(f"Set {key} or {key.removesuffix('_per_gpu')}, not both.")
    return max(over_all // placement.data_parallel_size, 1) if over_all else per_worker


def _batching(own: _Sizes, actor: _Sizes, share_prefix: bool, config: Config, split: SequenceSplit) -> Batching:
    if _is_dynamic(own, actor):
        tokens, key = (own.tokens, own.tokens_key) if own.tokens else (actor.tokens, actor.tokens_key)
        return Batching(share_prefix, (tokens or _DEFAULT_TOKEN_BUDGET) * split.size, key=key, split=split)
    rows, key = (own.rows, own.rows_key) if own.rows else (actor.rows, actor.rows_key)
    if rows is None:
        raise ConfigError(f"With dynamic batching off, {own.rows_key} must be set.")
    if not share_prefix:
        return Batching(share_prefix, max_rows=rows, key=key, split=split)
    # The same memory as that many padded rows, which holds more rows once they share a prompt.
    return Batching(share_prefix, rows * config.longest_row, key=key, split=split)


def _is_dynamic(own: _Sizes, actor: _Sizes) -> bool:
    if own.dynamic is not None:
        return own.dynamic
    if actor.dynamic:
        return True
    if own.rows or own.tokens:
        return not own.rows
    return actor.dynamic is None and actor.rows is None
