"""What a run will do, in words. Printed at start-up, and all that a dry run does."""

import math
from collections.abc import Iterator
from typing import Any

from hpo.config.engines import EXTERNAL_ENGINE_NAMES, reports_truncated_log_probs
from hpo.config.generation_schema import GenerationConfig
from hpo.config.redaction import redact, redact_text
from hpo.config.schema import Config
from hpo.config.sft_schema import SFTConfig
from hpo.config.validation import unknown_parts
from hpo.errors import printable
from hpo.families.adapter import FAMILIES
from hpo.families.model_config import local_model_config
from hpo.families.vision import VISIONS
from hpo.plan.agents import describe_agent
from hpo.plan.distillation import describe_distillation
from hpo.plan.images import describe_images
from hpo.plan.layout import Layout, Placement, cluster_address
from hpo.plan.memory import describe_memory
from hpo.plan.passes import Batching, Passes
from hpo.plan.precision import stored_dtype, trains_all_weights
from hpo.plan.preflight import obstacles
from hpo.plan.roles import role_spec, roles_with_models, teacher_roles
from hpo.plan.router_replay import describe_replay
from hpo.plan.run_plan import RunPlan
from hpo.plan.sft import describe_sft, describe_sft_step
from hpo.plan.unused import unused_keys
from hpo.plan.wording import count, micro_batch_size, run_length
from hpo.registry import ADVANTAGE_ESTIMATORS, POLICY_LOSSES, REWARD_MANAGERS


def describe(plan: RunPlan) -> str:
    config, layout, passes = plan.config, plan.layout, plan.passes
    model = local_model_config(config.actor_rollout_ref.model)
    unused = unused_keys(config, layout, passes)
    sections = {
        "Run": _run(config),
        "Workers": _workers(config, layout),
        "Each step": _each_step(config, passes) if config.trains else (),
        "Images": describe_images(config, plan.images),
        "Fast paths": _fast_paths(config, passes, is_checked=model is not None),
        "Unused here": [f"{', '.join(keys)}: {reason}" for reason, keys in unused.items()],
        "Warnings": _warnings(config, layout, model),
    }
    if config.trainer.dry_run:
        sections["Memory at full length"] = describe_memory(config, layout, passes)
        sections["Not checked in a dry run"] = _not_checked(config, model)
        sections["A real run here would stop"] = obstacles(config, layout)
    filled = {title: list(lines) for title, lines in sections.items()}
    return "\n".join("\n  ".join([title, *lines]) for title, lines in filled.items() if lines)


def _run(config: Config) -> Iterator[str]:
    trainer, actor = config.trainer, config.actor_rollout_ref.actor
    model = config.actor_rollout_ref.model.path or "a model that is not yet named"
    if isinstance(config, SFTConfig):
        yield from describe_sft(config, model)
        return
    if isinstance(config, GenerationConfig):
        yield f"Draw {count(config.actor_rollout_ref.rollout.n, 'sample')} a prompt from {model}, without training."
    elif trainer.val_only and config.distillation.enabled:
        yield f"Validate {model} once, without training, and measure its distillation loss."
    elif trainer.val_only:
        yield f"Validate {model} once, without training. The actor is loaded only for a checkpoint or an adapter."
    else:
        yield f"Train {model} for {run_length(trainer)}."
        if config.learns_from_rewards:
            yield (
                f"Advantages by {config.algorithm.adv_estimator}; {actor.policy_loss.loss_mode} loss, "
                f"{actor.policy_loss.fixed_aggregation or actor.loss_agg_mode}; learning rate {actor.optim.lr:g}."
            )
        yield from describe_distillation(config)
    yield from _own_parameters(config)
    yield from describe_agent(config)
    yield from _rewards(config)
    if isinstance(config, GenerationConfig):
        yield f"The samples and their scores go to {config.data.output_path}."
    else:
        saves = f"a checkpoint every {count(trainer.save_freq, 'step')}" if trainer.save_freq > 0 else "no checkpoints"
        yield f"Results go to {trainer.default_local_dir}, with {saves}."


def _own_parameters(config: Config) -> Iterator[str]:
    algorithm, loss, data = config.algorithm, config.actor_rollout_ref.actor.policy_loss, config.data
    parts = {
        "The estimator gets": not ADVANTAGE_ESTIMATORS.is_own(algorithm.adv_estimator) and algorithm.adv_kwargs,
        "The loss gets": not POLICY_LOSSES.is_own(loss.loss_mode) and loss.kwargs,
        "Your data classes get": bool(data.custom_cls.path or data.sampler.class_path) and data.custom_kwargs,
    }
    for opening, own in parts.items():
        if own:
            yield printable(f"{opening} {', '.join(f'{name}={value}' for name, value in redact(own).items())}.")


def _rewards(config: Config) -> Iterator[str]:
    function = config.custom_reward_function
    scorer = f"{function.name} of {function.path}" if function.path else "the default scorers"
    reward = config.reward_model
    if not reward.enable:
        is_known_to_call_it = function.path or reward.reward_manager in REWARD_MANAGERS.built_in
        yield f"Rewards by the {reward.reward_manager} manager{f', with {scorer}' if is_known_to_call_it else ''}."
    elif reward.reward_manager in REWARD_MANAGERS.built_in:
        yield f"Rewards by the model {reward.model.path}. Validation uses {scorer} instead, if the rows allow."
    else:
        yield f"Rewards by the {reward.reward_manager} manager, with {scorer} and {reward.model.path}'s rm_scores."
    if reward.error_score is not None:
        yield f"A sample whose reward fails gets the score {reward.error_score:g}."


def _workers(config: Config, layout: Layout) -> Iterator[str]:
    has_engine = config.kind != "sft"
    found_none = config.trainer.device == "auto" and layout.device == "cpu"
    place = "inline in the controller's process"
    if layout.launcher == "ray":
        place = f"on the Ray cluster at {layout.cluster}" if layout.cluster else "on a private Ray cluster"
    yield f"{count(layout.workers, 'worker')} on {layout.device}{' (no GPU was found)' * found_none}, {place}."
    if layout.launcher == "ray" and config.ray_kwargs.runs_verls_environment:
        yield "runtime_env.py_executable is left out, since it builds verl's environment. Workers use this Python."
    elif layout.launcher == "ray" and config.ray_kwargs.py_executable:
        command = printable(redact_text(str(config.ray_kwargs.py_executable)))
        yield f"Ray starts them with `{command}`, which must have hpo installed."
    for pool in layout.pools if layout.launcher == "ray" else ():
        placed = [role for role, placement in layout.roles.items() if placement.pool == pool]
        roles = ", ".join([*placed, *["engine"] * (has_engine and pool == layout.engine_pool)])
        yield f"{count(pool.nodes, 'node')} x {count(pool.workers_per_node, 'worker')} for: {roles}."
    if layout.engine_is_apart:
        unit, generating = "GPU" if layout.device == "cuda" else "worker", layout.engine_pool.workers
        training = count(layout.workers - generating, f"training {unit}")
        yield f"{training} and {count(generating, f'generating {unit}')}."
    for role, placement in layout.roles.items():
        yield f"The {role}: {'; '.join(_role(config, role, placement))}."
    yield from _engine(config, layout) if has_engine else ()
    yield from _precision(config, layout)


def _precision(config: Config, layout: Layout) -> Iterator[str]:
    by_role = {}
    for role in (spec.name for spec in roles_with_models(config)):
        stored = stored_dtype(config, layout, role)
        rounding = " with stochastic rounding" * (stored == "bfloat16" and trains_all_weights(config, role))
        computed = layout.compute_dtype(role_spec(role).settings(config).fsdp_config)
        by_role[role] = f"in {stored}{rounding}, arithmetic in {computed}."
    yield f"Weights {by_role['actor']}"
    yield from (f"The {role}'s weights {text}" for role, text in by_role.items() if text != by_role["actor"])


def _engine(config: Config, layout: Layout) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    replicas = count(layout.engine_pool.workers // layout.workers_per_replica, "replica")
    if layout.engine in EXTERNAL_ENGINE_NAMES and rollout.tensor_model_parallel_size > 1:
        replicas += f" of tensor parallel size {rollout.tensor_model_parallel_size}"
    yield f"The {layout.engine} engine: {replicas}, {'apart from' if layout.engine_is_apart else 'beside'} the actor."
    if reports_truncated_log_probs(layout.engine, rollout):
        yield "With these settings its log-probs are after top-k and top-p. rollout/logprob_diff allows for that."


def _role(config: Config, role: str, placement: Placement) -> Iterator[str]:
    workers, split = placement.pool.workers, placement.split
    spec = role_spec(role)
    shards = spec.settings(config).fsdp_config.fsdp_size
    if spec.is_served_by_actor(config):
        yield "the actor with its adapter off"
    elif 0 < shards < workers:
        yield f"{workers // shards} copies, each in {count(shards, 'shard')}"
    else:
        yield f"in {workers} shards" if workers > 1 else "whole"
    model = spec.trained_model(config)
    if model and model.uses_lora:
        yield f"LoRA from {model.lora_adapter_path}" if model.lora_adapter_path else f"LoRA of rank {model.lora_rank}"
    if split.size > 1:
        yield f"{split.size} workers share each sequence (Ulysses {split.ulysses} x ring {split.ring})"
        yield f"data parallel size {placement.data_parallel_size}"


def _each_step(config: Config, passes: Passes) -> list[str]:
    if isinstance(config, SFTConfig):
        return [*describe_sft_step(config, passes)]
    return [*_step(config, passes), *describe_replay(config, passes), *_tokens(config, passes.actor.batching)]


def _step(config: Config, passes: Passes) -> Iterator[str]:
    prompts, n, updates = config.data.train_batch_size, config.actor_rollout_ref.rollout.n, passes.actor
    yield f"{count(prompts, 'prompt')} x {count(n, 'sample')} = {count(prompts * n, 'sample')}."
    if config.needs_greedy_baseline:
        yield "One more, greedy, sample a prompt is ReMax's baseline."
    if (filtering := config.algorithm.filter_groups).enable:
        outside = "mean is not strictly between {:g} and {:g}".format(*filtering.reward_range or (0, 0))
        yield f"A group whose {outside if filtering.reward_range else 'samples all score the same'} is replaced."
    if (kept := config.trained_prompts) < prompts:
        most = "least" if config.actor_rollout_ref.rollout.rollout_filter_type == "std_rev" else "most"
        yield f"Only the {count(prompts := kept, 'group')} whose scores vary {most} are trained on."
    if filters := config.algorithm.group_filters:
        yield f"Groups must pass {' and '.join(filters)}."
    if config.algorithm.use_pf_ppo and config.learns_from_rewards:
        yield f"The episodes to train on are drawn with replacement, by {config.algorithm.pf_ppo.reweight_method}."
    yield from _asynchrony(config)
    size = f"{count(updates.mini_batch_prompts, 'prompt')} ({count(updates.mini_batch_prompts * n, 'sample')})"
    remainder = prompts % updates.mini_batch_prompts
    if samples := min(updates.mini_batch_samples or 0, prompts * n):
        size, remainder = count(samples, "sample"), prompts * n % samples
    yield (
        f"{count(updates.optimizer_steps, 'optimiser step')}: {count(updates.epochs, 'pass')} over "
        f"{count(updates.mini_batches, 'mini-batch')} of {size}{f', the last of {remainder}' if remainder else ''}."
    )
    if config.needs_critic:
        yield f"The critic takes {count(passes.critic.optimizer_steps, 'optimiser step')}."


def _asynchrony(config: Config) -> Iterator[str]:
    ahead, correction = config.async_training, config.algorithm.rollout_correction
    if ahead.max_staleness:
        turns = "while the actor trains" if config.engine_has_own_pool else "taking turns with training"
        yield f"Generation runs up to {count(ahead.max_staleness, 'step')} ahead, {turns}."
        yield f"At a weight sync, samples in flight {'pause and go on' if ahead.partial_rollout else 'are waited for'}."
    if correction.bypass_mode:
        yield f"The engine's log-probs are the old ones (bypass mode), with the {correction.loss_type} loss."
    if correction.level:
        low, high = correction.bounds
        yield f"Rollout correction by {correction.form}: {correction.level} weights within [{low:g}, {high:g}]."
    if correction.rollout_rs:
        yield f"Tokens are rejected by {correction.rollout_rs} at {correction.rollout_rs_threshold}."


def _tokens(config: Config, batching: Batching) -> Iterator[str]:
    data, n, budget = config.data, config.actor_rollout_ref.rollout.n, batching.max_tokens
    prompt, response = data.max_prompt_length, config.longest_row - data.max_prompt_length
    separate = config.trained_prompts * n * (prompt + response)
    lengths = f"At full length ({prompt:,} + {response:,})"
    if batching.share_prefix and budget:
        pieces = math.ceil(n / max((budget - prompt) // response, 1))
        shared = config.trained_prompts * (pieces * prompt + n * response)
        yield f"{lengths}, a pass runs {shared:,} tokens, where separate rows would be {separate:,}."
        yield "It runs fewer where prompts or turns begin alike. perf/tokens_computed has each step's real count."
        if pieces > 1:
            yield (
                f"A full-length group is over the budget, so it is split in {pieces}, each with the prompt. "
                f"A budget of {prompt + n * response:,} tokens would keep it whole."
            )
    else:
        yield f"{lengths}, a pass runs {separate:,} tokens."
    yield micro_batch_size(batching, config.longest_row)


def _fast_paths(config: Config, passes: Passes, is_checked: bool) -> Iterator[str]:
    def line(name: str, off_because: str | None, otherwise: str = "on") -> str:
        return f"{name}: {f'off, because {off_because}' if off_because else otherwise}"

    batching, plain_because = passes.actor.batching, passes.plain_because
    by_model = "on" if is_checked else "not checked, since the model's config is not on this machine"
    unshared = None if batching.share_prefix else "share_prefix is false"
    yield line("Shared prefix", plain_because or unshared, by_model)
    yield line(f"Packing, chunked head{', one prefill a group' * (config.kind != 'sft')}", plain_because, by_model)
    yield line("Dynamic token budget", None if batching.max_tokens else "the micro-batch size is fixed")
    if config.kind == "rl":
        yield line("Skipping the old log-prob pass", passes.old_pass_because)
        yield line("Skipping rows of zero advantage", None if passes.skips_zero_advantage else _why_every_row(config))


def _why_every_row(config: Config) -> str:
    loss = config.actor_rollout_ref.actor.policy_loss
    if config.distillation.enabled:
        return "the teacher's loss touches them"
    if loss.traits.scales_with_advantage:
        return "a KL or entropy term touches them"
    return f"{f'the {loss.loss_mode}' if loss.loss_mode in POLICY_LOSSES.built_in else 'a plug-in'} loss may use them"


def _warnings(config: Config, layout: Layout, model: dict[str, Any] | None) -> Iterator[str]:
    estimator, rollout = config.algorithm.adv_estimator, config.actor_rollout_ref.rollout
    if rollout.n == 1 and config.compares_samples:
        yield f"{estimator} compares a prompt's samples, and with actor_rollout_ref.rollout.n=1 it has no baseline."
    if rollout.n == 1 and config.trained_prompts < config.data.train_batch_size:
        yield "No score varies in a group of one, so rollout_filter_ratio keeps each step's first prompts."
    if config.data.val_files and rollout.val_kwargs.n > 1 and config.validation_is_greedy:
        yield (
            f"Validation is greedy, so its {rollout.val_kwargs.n} samples of a prompt repeat one answer and give no "
            "pass@k. For that, set actor_rollout_ref.rollout.val_kwargs.do_sample=true and .temperature."
        )
    corrects = config.algorithm.rollout_correction.is_on
    if config.async_training.max_staleness and not corrects:
        yield "Stale samples are trained as if they were fresh. See algorithm.rollout_correction."
    if corrects and reports_truncated_log_probs(layout.engine, rollout):
        yield "The engine's log-probs are after top-k and top-p, so rollout correction's weights come out too low."
    ranks, workers = rollout.tensor_model_parallel_size, layout.engine_pool.workers_per_node
    if layout.engine in EXTERNAL_ENGINE_NAMES and workers > 1 and workers % ranks:
        yield f"On GPUs this job is refused, since tensor parallel size {ranks} does not divide a node's {workers}."
    if any("\\n" in text for text in rollout.stop):
        yield "A stop string holds a backslash and an n. For a newline, use a YAML file or the shell's $'\\n'."
    if config.trainer.max_restarts and config.trainer.save_freq <= 0:
        yield "Without trainer.save_freq, a restart after a worker's failure begins the run again."
    teachers = {role.name: local_model_config(role.model(config)) for role in teacher_roles(config)}
    for name, own in {"model": model, **teachers}.items():
        longest, positions = config.longest_row, (own or {}).get("max_position_embeddings")
        if isinstance(positions, int) and longest > positions:
            yield f"Rows may reach {longest:,} tokens, and the {name}'s max_position_embeddings is {positions:,}."


def _not_checked(config: Config, model: dict[str, Any] | None) -> Iterator[str]:
    if config.kind == "sft":
        yield "The data's rows and their number, and the model's weights."
    else:
        yield "The data's rows and their number, the model's weights, and the code of rewards and agents."
    if teacher_roles(config):
        yield "Whether each teacher has the actor's tokens."
    if model is None:
        yield "Whether this model takes the fast paths: its config is not on this machine."
    elif config.plugins and not FAMILIES.find(model.get("model_type")):
        yield "Whether the plug-ins register this model's family, which would turn the fast paths on."
    if model is None or config.data.custom_cls.path:  # A dry run does not read such a class's rows.
        families = ", ".join(VISIONS.names())
        yield f"Whether the model can take images, if the rows have any. These families can: {families}."
    if cluster_address(config):
        yield "The Ray cluster, whose GPUs decide trainer.device=auto and trainer.n_gpus_per_node=null."
    for problem in unknown_parts(config):
        yield f"Whether the plug-ins register the part that {problem.partition(':')[0]} names, and what it needs."
