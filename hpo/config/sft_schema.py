"""The keys of supervised fine-tuning. They are those of an RL job without sampling and rewards, and a few more."""

from dataclasses import dataclass
from typing import ClassVar

from hpo.config.keys import hint, is_under, key, section
from hpo.config.schema import Config, DataConfig, JobKind, TrainerConfig
from hpo.config.worker_schema import ActorConfig, ActorRolloutRefConfig, OptimizerConfig, RolloutConfig

DEFAULT_BATCH, DEFAULT_LR = 256, 1e-3
_ACTOR = "actor_rollout_ref.actor"
_KEYS_BY_GROUP = {
    "data": """train_files val_files train_batch_size filter_overlong_prompts truncation prompt_key image_key
        apply_chat_template apply_chat_template_kwargs shuffle seed train_max_samples val_max_samples val_batch_size
        dataloader_num_workers use_shm mm_processor_kwargs image_patch_size max_image_pixels fetch_image_urls max_length
        messages_key response_key use_messages prompt_dict_keys response_dict_keys min_score tools_key
        enable_thinking_key enable_thinking_default pad_mode ignore_input_ids_mismatch custom_cls custom_kwargs""",
    "actor_rollout_ref": "model nccl_timeout rollout.multi_turn.format",
    _ACTOR: """fsdp_config ulysses_sequence_parallel_size ring_attention_size strategy use_torch_compile use_dynamic_bsz
        ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu ppo_micro_batch_size grad_clip optim checkpoint
        freeze_vision_tower entropy_checkpointing entropy_from_logits_with_chunking""",
}
_SUPERVISED_KEYS = ("trainer", "plugins", "ray_kwargs", "unused_keys") + tuple(  # noqa: RUF005
    f"{group}.{name}" for group, names in _KEYS_BY_GROUP.items() for name in names.split()
)
_ONLY_FOR_RL = ("critic_warmup", "log_val_generations", "rollout_data_dir", "validation_data_dir", "val_confidence")


def is_supervised_key(name: str) -> bool:
    is_listed = any(is_under(name, each) for each in _SUPERVISED_KEYS)
    return is_listed and name.removeprefix("trainer.") not in _ONLY_FOR_RL


@dataclass
class SFTDataConfig(DataConfig):
    train_batch_size: int = key(DEFAULT_BATCH, "Rows a step. The default shrinks to a smaller data set", at_least=1)
    val_batch_size: int | None = key(None, "Validation rows tokenised at once. Null is train_batch_size", at_least=1)
    filter_overlong_prompts: bool = key(False, "Leave out the rows that are over max_length")
    truncation: str = key("error", "Which part of a long row to cut", choices=("error", "left", "right", "middle"))
    prompt_key: str = key("prompt", "In a row without messages, the column of the prompt. `question` serves too")
    max_length: int = key(1024, "Tokens of a reply and its context together", at_least=2)
    messages_key: str = key("messages", "The column of whole chats")
    response_key: str | None = key(
        None, "The column of the response. Null is responses, response, completion or answer"
    )
    use_messages: bool | None = key(None, "Null reads a row's messages if it has any, unless other columns are named")
    prompt_dict_keys: list[str] = key([], "The path to the prompt, if its column holds objects")
    response_dict_keys: list[str] = key([], "The same for the response")
    min_score: float | None = key(None, "Of the samples from `hpo generate`, train on those with at least this score")
    tools_key: str = key("tools", "The column of tool schemas")
    enable_thinking_key: str = key("enable_thinking", "The column that gives the chat template enable_thinking")
    enable_thinking_default: bool | None = key(None, "Its value for a row without one. Null leaves it to the template")
    pad_mode: str = hint("no_padding", "the model never sees padding", choices=("no_padding", "right", "left_right"))
    ignore_input_ids_mismatch: bool = hint(False, "each reply is trained in the context that it has at inference")

    @property
    def names_columns(self) -> bool:
        """Whether a key asks for a prompt and a response."""
        has_paths = self.prompt_dict_keys or self.response_dict_keys
        return bool(self.response_key or has_paths or self.prompt_key != SFTDataConfig.prompt_key)


@dataclass
class SFTTrainerConfig(TrainerConfig):
    seed: int = key(1, "The seed of all randomness", at_least=0)
    total_epochs: int = key(4, "Passes over the data", at_least=1)
    val_before_train: bool = key(False, "Validate the initial model, as step 0")
    test_freq: int = key(-1, "Validate every so many steps, or after_each_epoch. The last step always does")
    save_freq: int = key(-1, "Save a checkpoint every so many steps, or after_each_epoch. The last step always does")
    experiment_name: str = key("sft", "The run's name, for trackers and the default run directory")
    test_each_epoch: bool = key(False, "The same as test_freq=after_each_epoch")
    save_each_epoch: bool = key(False, "The same as save_freq=after_each_epoch")


def _roles() -> ActorRolloutRefConfig:
    actor = ActorConfig(optim=OptimizerConfig(lr=DEFAULT_LR), use_dynamic_bsz=True, ppo_max_token_len_per_gpu=8192)
    # No engine starts. Naming the built-in one keeps the needs of an installed one out of the plan.
    return ActorRolloutRefConfig(actor=actor, rollout=RolloutConfig(name="torch"))


@dataclass
class SFTConfig(Config):
    kind: ClassVar[JobKind] = "sft"

    data: SFTDataConfig = section(SFTDataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(_roles)
    trainer: SFTTrainerConfig = section(SFTTrainerConfig)

    @property
    def longest_row(self) -> int:
        return self.data.max_length

    @property
    def longest_prompt(self) -> int:
        return self.data.max_length // 2  # Only the memory estimate asks, and a row's replies may begin anywhere.
