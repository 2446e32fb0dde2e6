"""What an advantage estimator or a policy loss needs from a run.

The plan and the trainer read these traits, and never a part's name. A plug-in passes its own when it registers. Those
of the built-in parts are listed here, so that a plan can be made without importing torch.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class EstimatorTraits:
    needs_critic: bool = False  # It gets `values`, `gamma` and `lam`, and its returns train a critic.
    needs_greedy_baseline: bool = False  # Each prompt gets one more, greedy, episode. It gets `reward_baselines`.
    compares_samples: bool = False  # Its baseline is the other samples of the prompt, so a lone sample has none.
    columns: tuple[str, ...] = ()  # The batch's columns that it gets, as keyword arguments.
    sees_gaps: bool = True  # Its mask has a gap between an episode's rows, by which it can tell turns apart.
    keys: tuple[str, ...] | None = None  # The estimator-specific keys under `algorithm` that it reads. None is any.
    needs_reward_parts: bool = False  # It gets `reward_parts`: each episode's extras of `algorithm.gdpo_reward_keys`.
    numbers: tuple[str, ...] = ()  # Reward extras or row columns that it gets as keywords, with a number an episode.


@dataclass(frozen=True, kw_only=True)
class LossTraits:
    has_ratio: bool = True  # It compares the policy with the old one, so several updates need the old log-probs.
    scales_with_advantage: bool = False  # A row of zero advantage has no gradient, so that row need not run.
    fixed_aggregation: str | None = None  # The aggregation in its formula, which overrides `loss_agg_mode`.
    chooses_tokens: bool = False  # It gets the column `chosen`, from `choose_tokens`.
    penalises_chosen: bool = False  # Those tokens have a gradient even where the advantage is zero.
    columns: tuple[str, ...] = ()  # The batch's columns that it gets, as keyword arguments.
    keys: tuple[str, ...] | None = None  # The loss-specific keys under `actor` that it reads. None is any.
    numbers: tuple[str, ...] = ()  # Reward extras or row columns that it gets as keywords, with a number a row.


# For these, an observation between two turns takes no time.
_ESTIMATOR = EstimatorTraits(sees_gaps=False, keys=())
_BY_GROUP = replace(_ESTIMATOR, compares_samples=True)
_GRPO = replace(_BY_GROUP, keys=("norm_adv_by_std_in_grpo",))
_TOKEN_BASELINE = replace(_BY_GROUP, columns=("old_log_probs", "sum_pi_squared"))
BUILT_IN_ESTIMATORS = {
    "gae": replace(_ESTIMATOR, needs_critic=True, keys=("gamma", "lam", "bi_level_gae", "high_level_gamma")),
    "gdpo": replace(_GRPO, needs_reward_parts=True),
    "gpg": _BY_GROUP,
    "grpo": _GRPO,
    "grpo_passk": _GRPO,
    "opo": _BY_GROUP,
    "optimal_token_baseline": replace(_TOKEN_BASELINE, sees_gaps=True),
    "reinforce_plus_plus": replace(_ESTIMATOR, keys=("gamma",)),
    "reinforce_plus_plus_baseline": _BY_GROUP,
    "reinforce_baseline": _BY_GROUP,
    "remax": replace(_ESTIMATOR, needs_greedy_baseline=True),
    "rloo": _BY_GROUP,
    "tir_optimal_token_baseline": _TOKEN_BASELINE,
}

_CLIPS = ("clip_ratio", "clip_ratio_low", "clip_ratio_high")
_CLIP_COV = tuple(f"policy_loss.clip_cov_{name}" for name in ("ratio", "lb", "ub"))
_KL_COV = ("policy_loss.kl_cov_ratio", "policy_loss.ppo_kl_coef")
_LOSS = LossTraits(scales_with_advantage=True, keys=_CLIPS)
_DUAL_CLIP = replace(_LOSS, keys=(*_CLIPS, "clip_ratio_c"))
BUILT_IN_LOSSES = {
    "cispo": _LOSS,
    "clip_cov": replace(_LOSS, chooses_tokens=True, keys=_CLIPS + _CLIP_COV),
    "dppo_kl": _DUAL_CLIP,
    "dppo_tv": _DUAL_CLIP,
    "dro": LossTraits(keys=("policy_loss.dro_beta",)),
    "geo_mean": replace(_LOSS, fixed_aggregation="seq-mean-token-mean"),
    "gpg": replace(_LOSS, has_ratio=False, keys=()),
    "gspo": _LOSS,
    "kl_cov": replace(_LOSS, chooses_tokens=True, penalises_chosen=True, keys=_KL_COV),
    "sapo": replace(_LOSS, fixed_aggregation="seq-mean-token-mean", keys=("tau_pos", "tau_neg")),
    "vanilla": _DUAL_CLIP,
}
