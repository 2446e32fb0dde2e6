"""Every configuration key, under verl's names. The keys of models and engines are in `worker_schema.py`."""

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from hpo.config.agent_schema import SandboxConfig
from hpo.config.correction import RolloutCorrectionConfig
from hpo.config.distillation_schema import DistillationConfig
from hpo.config.keys import OpenSection, Section, hint, key, off, section
from hpo.config.worker_schema import (
    DTYPES,
    ActorRolloutRefConfig,
    CriticConfig,
    ModelConfig,
    PoolConfig,
    RewardModelSource,
    RoleConfig,
)
from hpo.registry import ADVANTAGE_ESTIMATORS, KL_ESTIMATORS
from hpo.traits import EstimatorTraits

JobKind = Literal["rl", "sft", "generate"]
# The keys under `trainer` that may send a run's files outside its directory.
OUTPUT_FOLDERS = ("export_dir", "tensorboard_dir", "rollout_data_dir", "validation_data_dir", "profile_dir")


@dataclass
class DatasetClassConfig(Section):
    path: str | None = key(None, "A .py file or a module with a data set class, which makes the rows from the files")
    name: str | None = key(None, "That class")


@dataclass
class SamplerConfig(Section):
    class_path: str | None = key(None, "A .py file or a module with a sampler class, which chooses the prompts")
    class_name: str | None = key(None, "That class")


@dataclass
class DataConfig(OpenSection):
    plugin_keys_in = "custom_kwargs"

    train_files: list[str] = key([], "Files (Parquet, JSON, CSV, TSV), folders, patterns or hub data sets")
    val_files: list[str] = key([], "The same, for validation. Without them there is none")
    train_batch_size: int = key(1024, "Prompts a step", at_least=1)
    gen_batch_size: int | None = key(None, "Prompts that count as one draw for the group filter's cap", at_least=1)
    val_batch_size: int | None = key(None, "Validation prompts in flight at once. Null is all", at_least=1)
    max_prompt_length: int = key(512, "Tokens, counted after the chat template", at_least=1)
    max_response_length: int = key(512, "Tokens", at_least=1)
    filter_overlong_prompts: bool = key(False, "Leave out rows whose prompt is too long")
    truncation: str = key("error", "Which part of a long prompt to cut", choices=("error", "left", "right", "middle"))
    prompt_key: str = key("prompt", "The column of prompts")
    label_key: str | None = key(None, "A plain column of ground truths, in place of reward_model.ground_truth")
    reward_fn_key: str = key("data_source", "The column that names a row's source")
    image_key: str = key("images", "The column that lists a row's images, one for each <image> in its prompt")
    apply_chat_template: bool = key(True, "A string prompt is one user message. False takes it as it is")
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Arguments of the chat template, such as enable_thinking")
    return_raw_chat: bool = key(True, "Give reward managers the prompt's messages as raw_prompt")
    shuffle: bool = key(True, "Take the prompts in a new order each epoch")
    seed: int | None = key(None, "The seed of that order. Null is trainer.seed", at_least=0)
    train_max_samples: int = key(-1, "Use only the first so many rows. -1 is all", at_least=-1)
    val_max_samples: int = key(-1, "The same, for validation", at_least=-1)
    filter_overlong_prompts_workers: int | None = hint(1, "the tokenizer has its own threads")
    dataloader_num_workers: int = hint(8, "rows are read once, at start-up")
    use_shm: bool = hint(False, "rows are read once, at start-up")
    return_multi_modal_inputs: bool = hint(True, "each worker processes the images that it needs")
    mm_processor_kwargs: dict[str, Any] = key({}, "Settings of the model's image processor, such as max_pixels")
    image_patch_size: int | None = key(
        None, "Images are first fitted to a grid of twice this. Null is the model's own, if it has one", at_least=1
    )
    max_image_pixels: int = key(64_000_000, "A larger image file is refused", at_least=1, at_most=89_000_000)
    fetch_image_urls: bool = key(False, "Download the images that rows and observations name by an HTTP URL")
    custom_cls: DatasetClassConfig = section(DatasetClassConfig)
    sampler: SamplerConfig = section(SamplerConfig)
    custom_kwargs: dict[str, Any] = key({}, "Keys of your own, which those two classes read from their config")


@dataclass
class KLControlConfig(Section):
    type: str = key("fixed", "Whether the coefficient follows the measured KL", choices=("fixed", "adaptive"))
    kl_coef: float = key(0.001, "The weight of the KL in the reward, or its first value", at_least=0)
    target_kl: float = key(0.1, "The KL that an adaptive coefficient steers to", above=0)
    horizon: int = key(10000, "Samples over which it adapts", at_least=1)


@dataclass
class FilterGroupsConfig(Section):
    enable: bool = key(False, "Replace each group whose samples all have the same metric")
    metric: str | None = key(None, "seq_reward (also for null), seq_final_reward, or an extra of the reward")
    reward_range: list[float] = key([], "[low,high] keeps a group if its mean is strictly between, varied or not")
    max_num_gen_batches: int = key(0, "Stop the run when a step needs more draws than this. 0 is no cap")


@dataclass
class PFPPOConfig(Section):
    reweight_method: str = key("pow", "How a score becomes a weight", choices=("pow", "max_min", "max_random"))
    weight_pow: float = key(2.0, "pow weighs an episode by its absolute score to this power", at_least=0)


@dataclass
class AlgorithmConfig(OpenSection):
    plugin_keys_in = "adv_kwargs"

    adv_estimator: str = key("gae", "A registered advantage estimator. Of the built-in ones, only gae trains a critic")
    gamma: float = key(1.0, "The discount a token", at_least=0, at_most=1)
    lam: float = key(1.0, "GAE's lambda", at_least=0, at_most=1)
    bi_level_gae: bool = key(False, "Run GAE over an episode's turns, and then over each turn's tokens")
    high_level_gamma: float = key(0.95, "Its discount a turn", at_least=0, at_most=1)
    norm_adv_by_std_in_grpo: bool = key(True, "Divide by the group's standard deviation. False is Dr. GRPO")
    use_kl_in_reward: bool = key(False, "Subtract the KL from the reference at each token")
    kl_penalty: str = key("kl", "The estimator of that KL", choices=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
    group_filters: list[str] = key([], "Registered group filters of your own, which groups must pass too")
    gdpo_reward_keys: list[str] = key([], "The extras of the reward that each get an advantage under gdpo")
    gdpo_reward_weights: list[float] = key([], "The weights of those advantages. Without any, each is 1")
    use_pf_ppo: bool = key(False, "Before the update, draw the batch's episodes again, weighted by their scores")
    pf_ppo: PFPPOConfig = section(PFPPOConfig)
    adv_kwargs: dict[str, Any] = key({}, "The parameters of an estimator of your own")

    @property
    def traits(self) -> EstimatorTraits:
        return ADVANTAGE_ESTIMATORS.traits(self.adv_estimator)


@dataclass
class OverlongBufferConfig(Section):
    enable: bool = key(False, "The dapo manager lowers the score of a response that ends near the length cap")
    len: int = key(0, "The tokens before the cap over which the penalty grows", at_least=0)
    penalty_factor: float = key(0.0, "The penalty at the cap", at_least=0)
    log: bool = hint(False, "the penalty is always logged")


@dataclass
class RewardConfig(PoolConfig, RoleConfig):
    reward_manager: str = key("naive", "A registered reward manager, or a class in manager_path")
    reward_kwargs: dict[str, Any] = key({}, "Arguments of the manager's constructor")
    overlong_buffer: OverlongBufferConfig = section(OverlongBufferConfig)
    timeout: float = key(60.0, "Seconds a sample, not counting start-up and queueing", above=0)
    max_error_rate: float = key(0.2, "The share of a step's samples that may fail", at_least=0, at_most=1)
    num_workers: int | None = key(None, "Processes of a plain reward function. Null is one a core, to 8", at_least=1)
    max_concurrency: int = key(64, "Calls of an async reward function in flight at once", at_least=1)
    enable: bool = key(False, "Score the samples with a learned reward model")
    model: RewardModelSource = section(RewardModelSource)
    max_length: int | None = key(None, "Cut its input to the last so many tokens. Null cuts nothing", at_least=2)
    use_dynamic_bsz: bool | None = key(None, "Batch its pass by tokens. Null is the actor's")
    forward_max_token_len_per_gpu: int | None = key(None, "Tokens a micro-batch of it", at_least=1)
    micro_batch_size_per_gpu: int | None = key(None, "Full-length rows a micro-batch of it", at_least=1)
    micro_batch_size: int | None = key(None, "The same, counted over all workers", at_least=1)
    rollout: dict[str, Any] = hint({}, "the reward model runs in a worker, not in an engine")
    use_reward_loop: bool = hint(True, "groups are always scored as they finish, where the manager allows it")
    launch_reward_fn_async: bool = hint(False, "groups are always scored as they finish, where the manager allows it")
    on_error: str = key("drop", "For a sample whose reward fails: drop it, stop the run, or a number as its score")
    manager_path: str | None = key(None, "A .py file or a module that defines the manager's class")
    manager_source: str | None = key(
        None, "verl's switch for manager_path. Null uses that if it is set", choices=("register", "importlib")
    )

    @property
    def manager_file(self) -> str | None:
        """Return where the manager's class is imported from, or None if it is a registered one."""
        return None if self.manager_source == "register" else self.manager_path

    @property
    def error_score(self) -> float | None:
        return None if self.on_error in ("drop", "stop") else float(self.on_error)


@dataclass
class CustomRewardFunctionConfig(Section):
    path: str | None = key(None, "A .py file or a module. Null is the default scorer of each data_source")
    name: str = key("compute_score", "The function in it, plain or async")
    reward_kwargs: dict[str, Any] = key({}, "More arguments of that function")


@dataclass
class AsyncTrainingConfig(Section):
    max_staleness: int = key(0, "Weight syncs by which a trained token may lag. 0 is synchronous", at_least=0)
    partial_rollout: bool = key(False, "Samples in flight pause at a sync. Otherwise it waits for them to end")


@dataclass
class TrainerConfig(Section):
    dry_run: bool = key(False, "Check the configuration, print the plan and exit")
    seed: int = key(0, "The seed of all randomness", at_least=0)
    device: str = key("auto", "Auto is cuda if there is a GPU", choices=("auto", "cpu", "cuda"))
    launcher: str = key("auto", "Auto is inline for one worker", choices=("auto", "inline", "ray"))
    nnodes: int = key(1, "Machines", at_least=1)
    n_gpus_per_node: int | None = key(None, "Workers a machine. Null is all GPUs, or 1 on CPU", at_least=1)
    placement_timeout: float = key(20.0, "Seconds to wait for a Ray cluster to have room for the job", above=0)
    max_restarts: int = key(0, "Times to go on from the latest checkpoint after a worker fails", at_least=0)
    max_skipped_updates: int = key(
        5, "Stop after this many updates in a row were skipped for a non-finite gradient", at_least=1
    )
    total_epochs: int = key(30, "Passes over the data", at_least=1)
    total_training_steps: int | None = key(None, "Stop after this step, if the epochs last that long", at_least=1)
    critic_warmup: int = key(0, "The first step that updates the actor", at_least=0)
    val_before_train: bool = key(True, "Validate the initial model, as step 0")
    val_only: bool = key(False, "Validate once and stop")
    test_freq: int = key(-1, "If above 0, validate every so many steps and after the last")
    save_freq: int = key(-1, "If above 0, save a checkpoint every so many steps and after the last")
    max_actor_ckpt_to_keep: int | None = key(None, "Checkpoints kept, the critic's with them. Null is all", at_least=1)
    resume_mode: str = key("auto", "Auto follows the latest checkpoint", choices=("auto", "resume_path", "disable"))
    resume_from_path: str | None = key(None, "The global_step_N folder that resume_path loads")
    export_final: bool = key(True, "Write the trained policy to final/")
    export_dir: str | None = key(None, "A folder that gets the files of final/ too, beside what it holds")
    export_dtype: str = key("auto", "The type of final/ and hf_model. Auto is as stored", choices=("auto", *DTYPES))
    keep_hf_checkpoints: bool = key(False, "Also keep each checkpoint's hf_model as global_stepN_hf, never pruned")
    project_name: str = key("hpo", "The project, for trackers and the default run directory")
    experiment_name: str = key("default", "The run's name, likewise")
    default_local_dir: str = key("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run directory")
    logger: list[str] = key(
        ["console"],
        "File is metrics.jsonl, and always on",
        choices=("console", "file", "wandb", "tensorboard", "mlflow", "swanlab"),
    )
    tensorboard_dir: str | None = key(None, "Null is $TENSORBOARD_DIR, or else tensorboard/ in the run directory")
    log_val_generations: int = key(0, "Validation samples shown in each logger", at_least=0)
    rollout_data_dir: str | None = key(None, "A folder for each step's samples, as {step}.jsonl")
    validation_data_dir: str | None = key(None, "A folder for each validation's samples, as {step}.jsonl")
    profile_steps: list[int] = key([], "Steps of which each process writes a torch profiler trace", at_least=1)
    default_hdfs_dir: str | None = off(None, "hpo writes checkpoints to default_local_dir only")
    balance_batch: bool = hint(True, "ranks are always balanced, which changes no result")
    use_legacy_worker_impl: str = hint("auto", "there is one kind of worker")
    profile_dir: str | None = key(None, "The folder of those traces. Null is profile/ in the run directory")
    profile_ranks: list[int] = key([], "The ranks of each pool that write one. Without any, all do", at_least=0)
    profile_all_ranks: bool = key(False, "All ranks write one, whatever profile_ranks says")
    profile_contents: list[str] = key(
        [], "What a trace holds. Without any, cpu and cuda", choices=("cpu", "cuda", "memory", "shapes", "stack")
    )
    val_confidence: float | None = key(
        None, "Add intervals of this level, such as 0.95, to validation's headline figures", above=0, at_most=0.999
    )


@dataclass
class RayConfig(Section):
    ray_init: dict[str, Any] = key({}, "Arguments of ray.init, such as address or runtime_env. Nulls are left out")
    timeline_json_file: str | None = off(None, "use Ray's own `ray timeline` command")

    @property
    def py_executable(self) -> str | None:
        runtime_env = self.ray_init.get("runtime_env")
        return runtime_env.get("py_executable") if isinstance(runtime_env, dict) else None

    @property
    def runs_verls_environment(self) -> bool:
        """Return whether `py_executable` has uv build verl's environment, in which hpo is not installed."""
        return bool(re.search(r"\buv\b.* run .*--extra[ =](fsdp|megatron)\b", str(self.py_executable)))

    @property
    def init_arguments(self) -> dict[str, Any]:
        if not self.runs_verls_environment:
            return self.ray_init
        return self.ray_init | {"runtime_env": self.ray_init["runtime_env"] | {"py_executable": None}}


@dataclass
class Config(Section):
    kind: ClassVar[JobKind] = "rl"

    data: DataConfig = section(DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(ActorRolloutRefConfig)
    critic: CriticConfig = section(CriticConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    reward_model: RewardConfig = section(RewardConfig)
    custom_reward_function: CustomRewardFunctionConfig = section(CustomRewardFunctionConfig)
    async_training: AsyncTrainingConfig = section(AsyncTrainingConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    plugins: list[str] = key([], ".py files or modules that every process imports, for their @register calls")
    ray_kwargs: RayConfig = section(RayConfig)
    sandbox: SandboxConfig = section(SandboxConfig)
    distillation: DistillationConfig = section(DistillationConfig)
    unused_keys: list[str] = key([], "The keys of verl's that were given and do nothing here. Loading fills this in")

    def showing_images(self) -> Self:
        """Return the configuration for data that has images. Only `model.vision=false` keeps them from the model."""
        roles = self.actor_rollout_ref
        model = replace(roles.model, vision=roles.model.vision is not False)
        return replace(self, actor_rollout_ref=replace(roles, model=model))

    @property
    def trains(self) -> bool:
        return self.kind != "generate" and not self.trainer.val_only

    @property
    def learns_from_rewards(self) -> bool:
        """Return whether there are advantages and a policy loss. SFT has none, and distillation may do without."""
        distillation = self.distillation
        return self.kind == "rl" and (distillation.distillation_loss.use_task_rewards or not distillation.enabled)

    @property
    def has_ratio(self) -> bool:
        """Return whether a term of the actor's loss compares the policy with the one that sampled."""
        of_rewards = self.learns_from_rewards and self.actor_rollout_ref.actor.policy_loss.traits.has_ratio
        return of_rewards or (self.distillation.enabled and self.distillation.distillation_loss.use_policy_gradient)

    @property
    def declared_columns(self) -> tuple[str, ...]:
        """Return the batch columns that the advantage estimator and the policy loss have asked for."""
        declared = self.algorithm.traits.columns + self.actor_rollout_ref.actor.policy_loss.traits.columns
        return declared if self.learns_from_rewards else ()

    @property
    def declared_numbers(self) -> tuple[str, ...]:
        """Return the reward extras and row columns that the estimator and the loss have asked for as tensors."""
        declared = self.algorithm.traits.numbers + self.actor_rollout_ref.actor.policy_loss.traits.numbers
        return declared if self.learns_from_rewards else ()

    @property
    def needs_reference(self) -> bool:
        has_kl_term = self.algorithm.use_kl_in_reward or self.actor_rollout_ref.actor.use_kl_loss
        return (has_kl_term and self.learns_from_rewards) or "ref_log_prob" in self.declared_columns

    @property
    def needs_reference_model(self) -> bool:
        """Return whether a separate reference model is needed. With LoRA, the actor with its adapter off serves."""
        return self.needs_reference and not self.actor_rollout_ref.model.uses_lora

    @property
    def needs_critic(self) -> bool:
        is_asked_for = bool(self.critic.enable) and not ADVANTAGE_ESTIMATORS.is_own(self.algorithm.adv_estimator)
        return self.learns_from_rewards and (self.algorithm.traits.needs_critic or is_asked_for)

    @property
    def critic_model(self) -> ModelConfig:
        """Return `critic.model`, which falls back on the actor's model if it has no path of its own."""
        own, policy = self.critic.model, self.actor_rollout_ref.model
        if own.vision is None and policy.vision is not None:
            own = replace(own, vision=policy.vision)
        if own.path is not None:
            return own
        return replace(
            own,
            path=policy.path,
            trust_remote_code=own.trust_remote_code or policy.trust_remote_code,
            override_config=policy.override_config | own.override_config,
        )

    @property
    def context_length(self) -> int:
        """Return the most tokens that an engine holds for one request, whether or not they are trained."""
        both = self.data.max_prompt_length + self.data.max_response_length
        return self.actor_rollout_ref.rollout.max_model_len or both

    @property
    def longest_row(self) -> int:
        """Return a trained row's maximum length. Episodes enforce it, so the plan and memory estimate rely on it."""
        return min(self.context_length, self.data.max_prompt_length + self.data.max_response_length)

    @property
    def longest_prompt(self) -> int:
        return self.data.max_prompt_length

    @property
    def validation_is_greedy(self) -> bool:
        sampling = self.actor_rollout_ref.rollout.val_kwargs
        return not sampling.do_sample or sampling.temperature == 0 or sampling.top_k == 1

    @property
    def trained_prompts(self) -> int:
        """Return how many of a step's prompts remain after `rollout_filter_ratio`."""
        return int(self.data.train_batch_size * (self.actor_rollout_ref.rollout.rollout_filter_ratio or 1) + 1e-9)

    @property
    def engine_has_own_pool(self) -> bool:
        return self.actor_rollout_ref.rollout.enable_resource_pool or not self.actor_rollout_ref.hybrid_engine

    @property
    def engine_reports_experts(self) -> bool:
        """Return whether the engine must say which experts it chose, for training to replay them."""
        return self.actor_rollout_ref.actor.router_replay.mode == "R3"

    @property
    def compares_samples(self) -> bool:
        return self.learns_from_rewards and self.algorithm.traits.compares_samples

    @property
    def needs_greedy_baseline(self) -> bool:
        return self.learns_from_rewards and self.algorithm.traits.needs_greedy_baseline
