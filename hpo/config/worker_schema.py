"""The keys of the actor, the reference, the critic and the engine."""

from dataclasses import dataclass
from typing import Any

from hpo.config.agent_schema import AgentConfig, MultiTurnConfig
from hpo.config.keys import OpenSection, Section, hint, key, off, section
from hpo.registry import KL_ESTIMATORS, LOSS_AGGREGATIONS, POLICY_LOSSES
from hpo.traits import LossTraits

DTYPES = {"fp32": "float32", "float32": "float32", "bf16": "bfloat16", "bfloat16": "bfloat16"}
_BY_HEADS = "Workers that share each sequence, by heads"
_BY_POSITIONS = "Workers that share each sequence, by positions"
_FOLLOWS_ACTOR = "With both sizes null, they are the actor's"
_CHUNKED_HEAD = "logits are always computed a chunk at a time"
_EXPERTS_IN_BATCH = "the chosen experts travel with their batch, and never through a file"


@dataclass
class ModelSource(Section):
    """Which model to load."""

    path: str | None = key(None, "A Hugging Face model's folder or hub name. The critic's defaults to the actor's")
    trust_remote_code: bool = key(False, "Run the Python code that comes with the model")
    override_config: dict[str, Any] = key({}, "Changes to the model's config, such as rope_scaling")
    share_prefix: bool = key(True, "Compute once what several rows begin with. False packs each row by itself")
    use_remove_padding: bool = hint(True, "the model never sees padding")
    use_fused_kernels: bool = hint(False, _CHUNKED_HEAD)
    fused_kernel_options: dict[str, Any] = hint({}, _CHUNKED_HEAD)
    use_liger: bool = hint(False, "the model's own kernels are used")
    use_shm: bool = hint(False, "weights are read where they lie")


@dataclass
class ModelConfig(ModelSource):
    """A model that is trained."""

    enable_gradient_checkpointing: bool = key(True, "Recompute each layer in the backward pass, to save memory")
    lora_rank: int = key(0, "If above 0, train a LoRA adapter of this rank and freeze the rest", at_least=0)
    lora_alpha: float = key(16.0, "The adapter's output is scaled by this over the rank", above=0)
    target_modules: Any = key("all-linear", "The linear layers to adapt: all-linear, a list of names, or a regex")
    exclude_modules: Any = key(None, "Layers to leave out: a list of names, or a regex")
    lora_adapter_path: str | None = key(None, "A saved adapter to go on training, with its own rank, alpha and layers")
    enable_activation_offload: bool = hint(False, "activations stay on the device")
    tiled_mlp: dict[str, Any] = hint({}, "the token budget and sequence parallelism bound activations")
    vision: bool | None = key(
        None, "Show the model images. Null does, but to one that also serves as a text model only if a row has one"
    )

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.lora_adapter_path is not None


@dataclass
class RewardModelSource(ModelSource):
    input_tokenizer: str | None = key(
        "auto", "Null gives it the actor's token ids. Otherwise the text is rendered anew"
    )


@dataclass
class OptimizerConfig(Section):
    lr: float = key(1e-6, "AdamW's peak learning rate", at_least=0)
    betas: list[float] = key([0.9, 0.999], "AdamW's two decay rates", at_least=0, at_most=1)
    weight_decay: float = key(0.01, "AdamW's weight decay", at_least=0)
    lr_warmup_steps: int | None = key(-1, "Trainer steps over which the rate rises from 0. Below 0, the ratio is used")
    lr_warmup_steps_ratio: float = key(0.0, "The same, as a share of the run", at_least=0, at_most=1)
    lr_scheduler_type: str = key("constant", "The rate after warm-up", choices=("constant", "cosine"))
    min_lr_ratio: float = key(0.0, "Where the cosine ends, as a share of lr", at_least=0, at_most=1)
    num_cycles: float = key(0.5, "Periods of the cosine", above=0)


@dataclass
class FSDPConfig(Section):
    model_dtype: str = key(
        "auto", "The type of the weights. Auto is fp32 if they train, else that of dtype", choices=("auto", *DTYPES)
    )
    dtype: str = key("auto", "The type of the arithmetic. Auto is bf16 on GPU, fp32 on CPU", choices=("auto", *DTYPES))
    param_offload: bool = key(False, "Keep the weights in the host's memory between this role's phases")
    optimizer_offload: bool = key(False, "The same for the optimiser's state")
    offload_policy: bool = key(False, "Keep all shards on the host, step there, and fetch a layer at a time")
    fsdp_size: int = key(-1, "Workers that share one copy of the model. -1 is all", at_least=-1)
    forward_prefetch: bool = key(False, "Start gathering the next layer before this one runs")
    reshard_after_forward: bool = key(True, "False keeps gathered layers for the backward pass: faster, and larger")
    wrap_policy: dict[str, Any] = hint({}, "each layer is a unit of sharding")
    use_orig_params: bool = hint(False, "FSDP2 always keeps them")
    grad_offload: bool = hint(False, "gradients are freed after each update")
    reduce_dtype: str = key("fp32", "The type in which workers add up their gradients", choices=tuple(DTYPES))


@dataclass
class RoleConfig(Section):
    """The keys shared by every role that runs a model."""

    fsdp_config: FSDPConfig = section(FSDPConfig)
    ulysses_sequence_parallel_size: int | None = key(None, f"{_BY_HEADS}. {_FOLLOWS_ACTOR}", at_least=1)
    ring_attention_size: int | None = key(None, f"{_BY_POSITIONS}. {_FOLLOWS_ACTOR}", at_least=1)
    strategy: str = hint("fsdp", "several workers always use FSDP2", choices=("fsdp", "fsdp2", "fsdp_turbo"))
    use_torch_compile: bool = key(
        False, "Compile the model's layers. That takes a while at the first step, and a C++ compiler"
    )


@dataclass
class PoolConfig(Section):
    """The keys of a role that may run on its own workers, apart from the actor's."""

    enable_resource_pool: bool = key(False, "Give this role workers of its own, in addition to the trainer's")
    nnodes: int = key(1, "The machines that they are on", at_least=0)
    n_gpus_per_node: int | None = key(None, "Their number a machine. Null is the trainer's", at_least=1)


POOL_KEYS = ("enable_resource_pool", "nnodes", "n_gpus_per_node")


@dataclass
class TrainedRoleConfig(RoleConfig):
    """The keys shared by the actor and the critic. Where the critic's value is null, the actor's is used."""

    ppo_mini_batch_size: int | None = key(None, "Prompts an optimiser step. Null is 256, or the batch", at_least=1)
    ppo_mini_batch_samples: int | None = key(None, "The same in samples, which may split a group", at_least=1)
    use_dynamic_bsz: bool | None = key(None, "Batch by tokens. Null is true unless a micro-batch size is given")
    ppo_max_token_len_per_gpu: int | None = key(None, "Tokens a micro-batch. Null is 16384", at_least=1)
    ppo_micro_batch_size_per_gpu: int | None = key(None, "Full-length rows a micro-batch", at_least=1)
    ppo_micro_batch_size: int | None = key(None, "The same, counted over all workers", at_least=1)
    grad_clip: float = key(1.0, "The cap on the gradient's norm", above=0)


@dataclass
class LogProbBatching(Section):
    """The batching keys of a forward pass without gradients. Where a value is null, the actor's is used."""

    log_prob_use_dynamic_bsz: bool | None = key(None, "Batch this role's log-prob pass by tokens. Null is the actor's")
    log_prob_max_token_len_per_gpu: int | None = key(None, "Tokens a micro-batch of it", at_least=1)
    log_prob_micro_batch_size_per_gpu: int | None = key(None, "Full-length rows a micro-batch of it", at_least=1)
    log_prob_micro_batch_size: int | None = key(None, "The same, counted over all workers", at_least=1)


@dataclass
class PolicyLossConfig(OpenSection):
    plugin_keys_in = "kwargs"

    loss_mode: str = key("vanilla", "A registered policy loss")
    clip_cov_ratio: float = key(0.0002, "The share of tokens that clip_cov leaves out", above=0, at_most=1)
    clip_cov_lb: float = key(1.0, "It draws them from those whose covariance is above this")
    clip_cov_ub: float = key(5.0, "And below this")
    kl_cov_ratio: float = key(0.0002, "The share of tokens that kl_cov penalises", above=0, at_most=1)
    ppo_kl_coef: float = key(0.1, "The weight of that penalty", at_least=0)
    dro_beta: float | None = key(None, "The weight of dro's penalty on the squared log-ratio", above=0)
    kwargs: dict[str, Any] = key({}, "The parameters of a loss of your own")

    @property
    def traits(self) -> LossTraits:
        return POLICY_LOSSES.traits(self.loss_mode)

    @property
    def chooses_tokens(self) -> bool:
        return self.traits.chooses_tokens

    @property
    def fixed_aggregation(self) -> str | None:
        return self.traits.fixed_aggregation


@dataclass
class CheckpointConfig(Section):
    save_contents: list[str] = key(
        ["model", "optimizer", "extra"],
        "What a checkpoint holds. Resuming needs model and optimizer",
        choices=("model", "optimizer", "extra", "hf_model"),
    )
    async_save: bool = key(True, "Write checkpoints, the critic's too, while the run goes on")


@dataclass
class RouterReplayConfig(Section):
    mode: str = key(
        "disabled",
        "Train a mixture of experts with the experts of the old log-probs' pass (R2), or the engine's (R3)",
        choices=("disabled", "R2", "R3"),
    )
    record_file: str | None = off(None, _EXPERTS_IN_BATCH)
    replay_file: str | None = off(None, _EXPERTS_IN_BATCH)


@dataclass
class ReferenceRouterReplayConfig(RouterReplayConfig):
    mode: str = off("disabled", "the reference is a fixed distribution, so it always follows its own routers")


@dataclass
class ActorConfig(TrainedRoleConfig):
    ppo_epochs: int = key(1, "Passes over each batch", at_least=1)
    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    loss_agg_mode: str = key("token-mean", "How token losses become one number", choices=LOSS_AGGREGATIONS)
    loss_scale_factor: int | None = key(None, "The -norm mode's divisor. Null is the response length", at_least=1)
    clip_ratio: float = key(0.2, "PPO's clip, on each side that is null", at_least=0)
    clip_ratio_low: float | None = key(None, "The ratio is clipped at 1 minus this", at_least=0)
    clip_ratio_high: float | None = key(None, "The ratio is clipped at 1 plus this", at_least=0)
    clip_ratio_c: float = key(3.0, "The second clip, for negative advantages", above=1)
    tau_pos: float = key(1.0, "How fast sapo's gate closes, for positive advantages", above=0)
    tau_neg: float = key(1.05, "The same for negative ones", above=0)
    entropy_coeff: float = key(0.0, "The weight of the entropy bonus")
    use_kl_loss: bool = key(False, "Add the KL from the reference to the loss")
    kl_loss_coef: float = key(0.001, "Its weight", at_least=0)
    kl_loss_type: str = key("low_var_kl", "Its estimator", choices=KL_ESTIMATORS)
    optim: OptimizerConfig = section(OptimizerConfig)
    checkpoint: CheckpointConfig = section(CheckpointConfig)
    router_replay: RouterReplayConfig = section(RouterReplayConfig)
    ulysses_sequence_parallel_size: int = key(1, _BY_HEADS, at_least=1)
    ring_attention_size: int = key(1, _BY_POSITIONS, at_least=1)
    entropy_checkpointing: bool = hint(False, _CHUNKED_HEAD)
    entropy_from_logits_with_chunking: bool = hint(False, _CHUNKED_HEAD)
    calculate_entropy: bool = hint(False, "entropy is always logged")
    use_prefix_grouper: bool = hint(False, "model.share_prefix does that, and is on by default")
    freeze_vision_tower: bool = key(False, "Train neither the vision tower nor its projector, in the critic too")
    calculate_sum_pi_squared: bool = hint(False, "it is computed whenever the estimator reads it")

    @property
    def global_batch_info(self) -> dict[str, Any]:
        """Return an empty dict for verl-style losses to pass to `agg_loss`, since their caller rescales the result."""
        return {}


@dataclass
class ReferenceConfig(PoolConfig, RoleConfig, LogProbBatching):
    router_replay: ReferenceRouterReplayConfig = section(ReferenceRouterReplayConfig)
    entropy_checkpointing: bool = hint(False, _CHUNKED_HEAD)
    entropy_from_logits_with_chunking: bool = hint(False, _CHUNKED_HEAD)


@dataclass
class CriticConfig(PoolConfig, TrainedRoleConfig):
    enable: bool | None = key(None, "True gives an estimator of your own a critic. A built-in one must agree with it")
    model: ModelConfig = section(ModelConfig)
    optim: OptimizerConfig = section(OptimizerConfig, lr=1e-5)
    ppo_epochs: int | None = key(None, "Passes over each batch. Null is the actor's", at_least=1)
    cliprange_value: float = key(0.5, "How far a value may move from the old one and gain by it", at_least=0)
    forward_max_token_len_per_gpu: int | None = key(None, "Tokens a micro-batch of the pass for values", at_least=1)
    forward_micro_batch_size_per_gpu: int | None = key(None, "Full-length rows a micro-batch of it", at_least=1)
    forward_micro_batch_size: int | None = key(None, "The same, counted over all workers", at_least=1)


@dataclass
class ValidationSamplingConfig(Section):
    n: int = key(1, "Samples a validation prompt", at_least=1)
    do_sample: bool = key(False, "False is greedy")
    temperature: float = key(0.0, "0 is greedy", at_least=0)
    top_p: float = key(1.0, "As in training", above=0, at_most=1)
    top_k: int = key(-1, "As in training", at_least=-1)


@dataclass
class RolloutConfig(PoolConfig, LogProbBatching):
    name: str = key("auto", "torch (also hf), vllm or sglang. Auto is an installed one on GPU, else torch")
    n: int = key(1, "Samples a prompt", at_least=1)
    temperature: float = key(1.0, "Divides the logits of the engine, the actor and the reference", above=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability", above=0, at_most=1)
    top_k: int = key(-1, "Sample from so many of the likeliest tokens. -1 and 0 are all", at_least=-1)
    ignore_eos: bool = key(False, "Go on after an end-of-sequence token")
    stop: list[str] = key([], "Strings that end a response, and are kept in it")
    stop_token_ids: list[int] = key([], "Tokens that end a response, besides the model's own", at_least=0)
    max_model_len: int | None = key(None, "A cap on prompt and response together", at_least=2)
    val_kwargs: ValidationSamplingConfig = section(ValidationSamplingConfig)
    dtype: str = key("auto", "The engine's type. Auto is that of the actor's arithmetic", choices=("auto", *DTYPES))
    max_num_seqs: int = key(256, "Samples decoded at once", at_least=1)
    max_num_batched_tokens: int = key(8192, "Prompt tokens prefilled at once", at_least=1)
    kv_cache_gib: float | None = key(None, "The KV cache's budget a worker. Null is 4 on CPU", above=0)
    gpu_memory_utilization: float = key(0.5, "The engine's share of a GPU's memory", above=0, at_most=1)
    free_cache_engine: bool = key(True, "Release the KV cache, and any copy of the weights, while training")
    enable_rollout_routing_replay: bool | None = key(None, "If set, it must say whether router_replay.mode is R3")
    agent: AgentConfig = section(AgentConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    rollout_filter_ratio: float | None = key(None, "Train on this share of a step's groups", above=0, at_most=1)
    rollout_filter_type: str = key("std", "Those whose scores vary most, or least", choices=("std", "std_rev"))
    rollout_filter_metric: str | None = key(None, "The extra of the reward that it ranks by. Null is the score")
    over_sample_rate: float = off(0.0, "dropping the slowest samples would select against long answers")
    update_weights_bucket_megabytes: float = key(256.0, "Weights that are gathered and sent at a time", above=0)
    logprob_diff_warning: float | None = key(None, "Warn above this mean. Null is 0.001, or 0.05 in bf16", above=0)
    tensor_model_parallel_size: int = key(1, "GPUs of one replica of vLLM or SGLang", at_least=1)
    enable_chunked_prefill: bool = key(True, "They may prefill a long prompt in pieces")
    enable_prefix_caching: bool = key(
        True, "Reuse the keys and values of what contexts begin with, across groups and turns"
    )
    enforce_eager: bool = key(False, "They use no CUDA graphs: a quicker start, and slower decoding")
    disable_log_stats: bool = key(True, "False has them write their throughput to engine-N.log")
    load_format: str = key("dummy", "How they read weights at start-up. Dummy reads none, as the actor's follow")
    engine_kwargs: dict[str, Any] = key({}, "More of their arguments, under vllm or sglang. Nulls are left out")
    mode: str = hint("async", "every engine is asynchronous", choices=("async", "sync"))
    calculate_log_probs: bool = hint(False, "the engine always reports log-probs")
    layered_summon: bool = hint(False, "weights are always gathered a bucket at a time")
    multi_stage_wake_up: bool = hint(False, "the weights always wake before the KV cache")
    cudagraph_capture_sizes: list[int] = hint([], "the engine picks them, unless engine_kwargs says otherwise")
    checkpoint_engine: dict[str, Any] = hint({}, "weights reach every engine by one path")
    limit_images: int | None = key(None, "The most images in one request to vLLM or SGLang", at_least=1)

    @property
    def agent_name(self) -> str:
        """Return the name of the agent for rows that name none. It is unused if `agent.path` picks the agent."""
        default = "tool_agent" if self.multi_turn.uses_tools else "single_turn_agent"
        return self.agent.name or ("command_agent" if self.agent.command else default)

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


@dataclass
class ActorRolloutRefConfig(Section):
    model: ModelConfig = section(ModelConfig)
    actor: ActorConfig = section(ActorConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    ref: ReferenceConfig = section(ReferenceConfig)
    nccl_timeout: float = key(600.0, "Seconds that a worker waits for the others in one exchange", above=0)
    hybrid_engine: bool = key(True, "False is rollout.enable_resource_pool=true")
