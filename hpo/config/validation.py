"""Checks of values, alone and together, that need neither the model nor the data."""

import math
import re
from collections.abc import Iterator
from typing import Any

from hpo import registry
from hpo.config.agent_schema import command_words
from hpo.config.engines import EXTERNAL_ENGINE_NAMES, RESERVED_ARGUMENTS, TORCH_ENGINE_NAMES
from hpo.config.generation_schema import OUTPUT_SUFFIXES, GenerationConfig
from hpo.config.keys import KeyInfo, Section, value_at, walk
from hpo.config.schema import Config
from hpo.config.sft_schema import SFTConfig, is_supervised_key
from hpo.config.verl_aliases import why_value_is_refused
from hpo.config.worker_schema import DTYPES
from hpo.errors import ConfigError, did_you_mean
from hpo.syntax.choosing import AUTO

_FLOAT32_MAX = 3.4e38
_SHELL_OPERATORS = ("|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1")
_PART_KEYS: dict[str, registry.Registry] = {
    "algorithm.adv_estimator": registry.ADVANTAGE_ESTIMATORS,
    "actor_rollout_ref.actor.policy_loss.loss_mode": registry.POLICY_LOSSES,
    "reward_model.reward_manager": registry.REWARD_MANAGERS,
    "actor_rollout_ref.rollout.name": registry.ENGINES,
    "actor_rollout_ref.rollout.agent.name": registry.AGENTS,
    "actor_rollout_ref.rollout.multi_turn.format": registry.SYNTAXES,
}


def validate(config: Config) -> None:
    """Raise one error that lists everything wrong."""
    problems = [*value_problems(config), *_job_problems(config)]
    if not problems:
        of_parts = [] if config.plugins else [*unknown_parts(config), *missing_settings(config)]
        problems = [*_combination_problems(config), *of_parts]
    if problems:
        raise ConfigError("\n".join(problems))


def value_problems(section: Section) -> list[str]:
    """Return a message for each value that its key's declaration rules out."""
    return [problem for name, value, info in walk(section) for problem in _value_problems(name, value, info)]


def unknown_parts(config: Config) -> Iterator[str]:
    """Yield a message for each chosen component that is not registered. Plug-ins may still register it on import."""
    for name, parts in _PART_KEYS.items():
        chosen = value_at(config, name)
        agent = config.actor_rollout_ref.rollout.agent
        if parts is registry.AGENTS and (chosen is None or agent.path or agent.agent_loop_config_path):
            continue
        if parts is registry.REWARD_MANAGERS and config.reward_model.manager_file:
            continue
        other_names = {registry.ENGINES: TORCH_ENGINE_NAMES, registry.SYNTAXES: (AUTO,)}.get(parts, ())
        if chosen not in (*parts.built_in, *other_names) and chosen not in parts.names():
            yield f"{name}: {parts.describe_unknown(chosen)}"
    for chosen in config.algorithm.group_filters:
        if chosen not in registry.GROUP_FILTERS.names():
            yield f"algorithm.group_filters: {registry.GROUP_FILTERS.describe_unknown(chosen)}"


def _value_problems(name: str, value: Any, info: KeyInfo) -> Iterator[str]:
    if info.is_off and value != info.default:
        yield f"{name}={value} is not supported: {info.meaning}."
    for item in value if isinstance(value, list) else [value]:
        if info.choices and (reason := why_value_is_refused(name, item)):
            yield f"{name}={item} is not supported: {reason}."
        elif info.choices and item is not None and item not in info.choices:
            yield f"{name}={item} is not one of {', '.join(info.choices)}.{did_you_mean(item, info.choices)}"
        elif isinstance(item, int | float):
            yield from _range_problems(name, item, info)


def _range_problems(name: str, number: float, info: KeyInfo) -> Iterator[str]:
    if math.isnan(number):
        yield f"{name} is not a number."
    if info.at_least is not None and number < info.at_least:
        yield f"{name}={number} must be at least {info.at_least}."
    if info.above is not None and number <= info.above:
        yield f"{name}={number} must be above {info.above}."
    if info.at_most is not None and number > info.at_most:
        yield f"{name}={number} must be at most {info.at_most}."


def _job_problems(config: Config) -> Iterator[str]:
    if isinstance(config, SFTConfig):
        defaults = {name: value for name, value, _ in walk(SFTConfig())}
        for name, value, _ in walk(config):
            if value != defaults[name] and not is_supervised_key(name):
                instead = "data.max_length caps a row" if name.endswith("_length") else "nothing is sampled or rewarded"
                yield f"{name} is not supported in SFT, where {instead}."
    if isinstance(config, GenerationConfig):
        if not (config.data.output_path or "").lower().endswith(OUTPUT_SUFFIXES):
            yield f"data.output_path must name the file to write, which ends in {' or '.join(OUTPUT_SUFFIXES)}."
        if config.trainer.val_only:
            yield "trainer.val_only=true is for training. `hpo generate` samples from data.train_files."


def _agent_problems(config: Config) -> Iterator[str]:
    agent, key = config.actor_rollout_ref.rollout.agent, "actor_rollout_ref.rollout.agent"
    if agent.command is not None:
        if agent.path or agent.name not in (None, "command_agent"):
            yield f"{key}.command and {key}.{'path' if agent.path else 'name'} both choose the agent. Set one."
        try:
            words = command_words(agent.command)
        except ValueError as error:
            yield f"{key}.command cannot be split into words: {error}."
        else:
            if not words:
                yield f"{key}.command is empty."
            if operators := [word for word in agent.command.split() if word in _SHELL_OPERATORS and word in words]:
                yield f"{key}.command has {operators[0]}, and runs without a shell. Quote it, or use sh -c '...'."
    if config.sandbox.url and config.sandbox.local:
        yield "Set sandbox.url or sandbox.local, not both."
    if config.sandbox.url and not config.sandbox.url.lower().startswith(("http://", "https://")):
        yield "sandbox.url must start with http:// or https://."


def _combination_problems(config: Config) -> Iterator[str]:
    data, trainer, rollout = config.data, config.trainer, config.actor_rollout_ref.rollout
    for name in ("actor_rollout_ref.actor", "critic"):
        role = value_at(config, name)
        if (role.ppo_mini_batch_size or 0) > data.train_batch_size:
            yield (
                f"{name}.ppo_mini_batch_size={role.ppo_mini_batch_size} is larger than "
                f"data.train_batch_size={data.train_batch_size}. Both count prompts."
            )
        if role.ppo_mini_batch_size and role.ppo_mini_batch_samples:
            yield f"Set {name}.ppo_mini_batch_size or .ppo_mini_batch_samples, not both."
        if len(role.optim.betas) != 2 or 1 in role.optim.betas:
            yield f"{name}.optim.betas takes two numbers below 1."
    for name in ("actor_rollout_ref.actor", "actor_rollout_ref.ref", "critic", "reward_model"):
        precision = value_at(config, name).fsdp_config
        if (DTYPES.get(precision.model_dtype), DTYPES.get(precision.dtype)) == ("bfloat16", "float32"):
            yield f"{name}.fsdp_config.dtype=fp32 needs model_dtype=fp32."
    for name in ("actor_rollout_ref.model.target_modules", "critic.model.target_modules"):
        for each, may_be_empty in ((name, False), (name.replace("target", "exclude"), True)):
            names = value_at(config, each)
            is_text = isinstance(names, str) or (isinstance(names, list) and all(isinstance(n, str) for n in names))
            if not (is_text if names else may_be_empty):
                yield f"{each} takes a list of layer names or one regex, not {names!r}."
            elif isinstance(names, str) and not _is_regex(names):
                yield f"{each}={names} is not a valid regex."
    estimator, estimators = config.algorithm.adv_estimator, registry.ADVANTAGE_ESTIMATORS
    traits_are_known = estimator in (*estimators.built_in, *estimators.parts)  # Checked again after plug-ins load.
    if traits_are_known and config.learns_from_rewards and config.critic.enable not in (None, config.needs_critic):
        why = "there is a critic with gae, and only with gae"
        if estimator not in estimators.built_in:
            why = f"{estimator} is registered with needs_critic=True"
        yield f"critic.enable={config.critic.enable} cannot hold: {why}."
    for name in ("actor_rollout_ref.rollout", "actor_rollout_ref.ref", "critic", "reward_model"):
        role = value_at(config, name)  # verl leaves nnodes at 0 while there is no pool.
        if role.nnodes == 0 and (config.engine_has_own_pool if role is rollout else role.enable_resource_pool):
            yield f"{name}.nnodes=0 must be at least 1, since that role has a pool of its own."
    for name in ("data.train_max_samples", "data.val_max_samples"):
        if value_at(config, name) == 0:
            yield f"{name}=0 would leave no rows. Use -1 for all."
    if not config.trained_prompts and config.trains:
        yield (
            f"actor_rollout_ref.rollout.rollout_filter_ratio={rollout.rollout_filter_ratio} would keep none of a "
            f"step's {data.train_batch_size} groups."
        )
    for group, path, name in (("data.custom_cls", "path", "name"), ("data.sampler", "class_path", "class_name")):
        if bool(value_at(config, group)[path]) != bool(value_at(config, group)[name]):
            yield f"{group}.{path} and {group}.{name} are needed together."
    yield from _agent_problems(config)
    if "" in rollout.stop:
        yield "actor_rollout_ref.rollout.stop holds an empty string."
    if rollout.max_model_len is not None and rollout.max_model_len <= data.max_prompt_length:
        yield "actor_rollout_ref.rollout.max_model_len must be above data.max_prompt_length, to leave room to respond."
    if trainer.val_only and not data.val_files:
        yield "trainer.val_only=true needs data.val_files."
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path."
    if trainer.export_dir is not None and not trainer.export_final:
        yield "trainer.export_dir needs trainer.export_final=true."
    if trainer.keep_hf_checkpoints and "hf_model" not in config.actor_rollout_ref.actor.checkpoint.save_contents:
        yield "trainer.keep_hf_checkpoints needs hf_model in actor_rollout_ref.actor.checkpoint.save_contents."
    if (bounds := config.algorithm.filter_groups.reward_range) and (len(bounds) != 2 or bounds[0] >= bounds[1]):
        yield f"algorithm.filter_groups.reward_range={bounds} takes two numbers, the lower one first."
    if rollout.enable_rollout_routing_replay not in (None, config.engine_reports_experts):
        yield (
            f"actor_rollout_ref.rollout.enable_rollout_routing_replay={rollout.enable_rollout_routing_replay} cannot "
            "hold: the engine reports its experts with actor_rollout_ref.actor.router_replay.mode=R3, and only then."
        )
    yield from config.algorithm.rollout_correction.problems()
    yield from config.distillation.problems()
    yield from _loss_problems(config)
    yield from _reward_problems(config)
    yield from _engine_argument_problems(rollout.engine_kwargs)


def _is_regex(text: str) -> bool:
    try:
        return bool(re.compile(text))
    except re.error:
        return False


def missing_settings(config: Config) -> Iterator[str]:
    """Yield what the chosen estimator and loss need of the other keys. Plug-ins may still change which those are."""
    algorithm, loss = config.algorithm, config.actor_rollout_ref.actor.policy_loss
    if not config.learns_from_rewards:
        return
    if loss.loss_mode == "dro" and loss.dro_beta is None and registry.POLICY_LOSSES.is_own("dro"):
        yield "The dro loss needs actor_rollout_ref.actor.policy_loss.dro_beta."
    name, estimators = algorithm.adv_estimator, registry.ADVANTAGE_ESTIMATORS
    if not algorithm.traits.needs_reward_parts or (name in estimators.built_in and not estimators.is_own(name)):
        return
    parts, weights = algorithm.gdpo_reward_keys, algorithm.gdpo_reward_weights
    if not parts:
        yield f"{name} needs algorithm.gdpo_reward_keys: names in the reward function's result."
    elif weights and len(weights) != len(parts):
        yield f"algorithm.gdpo_reward_weights has {len(weights)} weights for {len(parts)} gdpo_reward_keys."
    if config.reward_model.on_error not in ("drop", "stop"):
        yield f"{name} reads the parts of a reward, so reward_model.on_error cannot be a score. Set drop or stop."
    if name == "gdpo" and name in estimators.built_in and algorithm.use_kl_in_reward:
        yield "gdpo reads no KL penalty from the reward. Set actor_rollout_ref.actor.use_kl_loss=true in its place."


def _loss_problems(config: Config) -> Iterator[str]:
    loss, correction = config.actor_rollout_ref.actor.policy_loss, config.algorithm.rollout_correction
    if loss.clip_cov_lb >= loss.clip_cov_ub:
        yield "actor_rollout_ref.actor.policy_loss.clip_cov_lb must be below clip_cov_ub."
    if correction.is_on and config.kind == "rl" and not (config.learns_from_rewards or config.has_ratio):
        yield (
            "algorithm.rollout_correction corrects a policy gradient, and this distillation has none. "
            "Set distillation.distillation_loss.use_policy_gradient=true, or leave the correction out."
        )
    is_bypassed = correction.bypass_mode and correction.loss_type == "ppo_clip"
    if is_bypassed and config.learns_from_rewards and not loss.traits.has_ratio:
        yield (
            f"The {loss.loss_mode} loss has no ratio for bypass mode to correct with. "
            "Set rollout_correction.loss_type=reinforce."
        )


def _engine_argument_problems(by_engine: dict[str, Any]) -> Iterator[str]:
    for engine, arguments in by_engine.items():
        name = f"actor_rollout_ref.rollout.engine_kwargs.{engine}"
        if arguments == {}:  # verl's files have an empty group for each of its engines.
            continue
        if engine not in EXTERNAL_ENGINE_NAMES or not isinstance(arguments, dict | None):
            yield f"{name}: an argument goes under its engine's name, as in engine_kwargs.vllm.block_size=32."
            continue
        for reserved, value in (arguments or {}).items():
            if reserved in RESERVED_ARGUMENTS and value is not None:
                key = RESERVED_ARGUMENTS[reserved]
                yield f"{name}.{reserved} is set by hpo.{f' Use actor_rollout_ref.{key}.' if key else ''}"


def _reward_problems(config: Config) -> Iterator[str]:
    reward, function = config.reward_model, config.custom_reward_function
    try:
        is_usable = abs(reward.error_score or 0) <= _FLOAT32_MAX
    except (TypeError, ValueError):
        is_usable = False
    if not is_usable:
        yield f"reward_model.on_error={reward.on_error} must be drop, stop or a finite number."
    if function.path is None and (function.reward_kwargs or function.name != "compute_score"):
        yield "custom_reward_function.name and .reward_kwargs need custom_reward_function.path."
    if reward.manager_source == "importlib" and not reward.manager_path:
        yield "reward_model.manager_source=importlib needs reward_model.manager_path."
    if reward.manager_file and reward.reward_manager in registry.REWARD_MANAGERS.built_in:
        yield f"reward_model.reward_manager (reward.reward_manager.name) must name a class in {reward.manager_file}."
    if reward.enable and reward.model.path is None:
        yield "reward_model.enable=true needs reward_model.model.path."
    if function.path is None and reward.reward_manager == "batch" and not reward.enable:
        yield "reward_model.reward_manager=batch needs a custom_reward_function that takes a whole batch."
    if reward.reward_kwargs and reward.reward_manager in ("naive", "prime"):
        yield (
            f"The {reward.reward_manager} manager takes no reward_model.reward_kwargs. "
            "Arguments of a reward function go in custom_reward_function.reward_kwargs."
        )
    buffer, cap = reward.overlong_buffer, reward.reward_kwargs.get("max_resp_len") or config.data.max_response_length
    if buffer.enable and not (isinstance(cap, int) and 0 < buffer.len <= cap):
        yield f"reward_model.overlong_buffer.len={buffer.len} must be from 1 to the response length, {cap}."
    if buffer.enable and buffer.penalty_factor == 0:
        yield "reward_model.overlong_buffer.penalty_factor is 0, so the buffer would do nothing."
    if buffer.enable and reward.reward_manager in registry.REWARD_MANAGERS.built_in:
        yield f"The {reward.reward_manager} manager has no overlong buffer. Set reward_model.reward_manager=dapo."
