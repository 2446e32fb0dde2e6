"""Other spellings of keys, and verl's keys for things that hpo does not have."""

from hpo.config.keys import is_under

_ACTOR, _REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
_ULYSSES = "ulysses_sequence_parallel_size"

# The first match wins, and a prefix carries everything under it along.
ALIASES = {
    f"{_ACTOR}.optim.clip_grad": f"{_ACTOR}.grad_clip",
    f"{_ACTOR}.optim.warmup_style": f"{_ACTOR}.optim.lr_scheduler_type",
    f"{_ACTOR}.fsdp_config.{_ULYSSES}": f"{_ACTOR}.{_ULYSSES}",
    f"{_REF}.fsdp_config.{_ULYSSES}": f"{_REF}.{_ULYSSES}",
    "actor_rollout_ref.rollout.prompt_length": "data.max_prompt_length",
    "actor_rollout_ref.rollout.response_length": "data.max_response_length",
    "actor_rollout_ref.rollout.agent.default_agent_loop": "actor_rollout_ref.rollout.agent.name",
    "async_training.staleness_threshold": "async_training.max_staleness",
    "rollout.nnodes": "actor_rollout_ref.rollout.nnodes",
    "rollout.n_gpus_per_node": "actor_rollout_ref.rollout.n_gpus_per_node",
    "critic.optim.clip_grad": "critic.grad_clip",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    f"critic.model.fsdp_config.{_ULYSSES}": f"critic.{_ULYSSES}",
    "critic.model.fsdp_config": "critic.fsdp_config",
    "ray_init": "ray_kwargs.ray_init",
    "data.trust_remote_code": "actor_rollout_ref.model.trust_remote_code",
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward.reward_kwargs": "reward_model.reward_kwargs",
    "reward.num_workers": "reward_model.num_workers",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model": "reward_model",
    "reward_model.model.fsdp_config": "reward_model.fsdp_config",
    "global_profiler.steps": "trainer.profile_steps",
    "trainer.max_critic_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
}

REFUSED = {
    f"{_ACTOR}.megatron": "hpo has no Megatron backend",
    f"{_REF}.megatron": "hpo has no Megatron backend",
    "critic.megatron": "hpo has no Megatron backend",
    "global_profiler": "hpo has torch's profiler alone. Set trainer.profile_steps",
    "reward.reward_manager": "register the manager, name its file in plugins=[...] and choose it by name",
    "reward_model.megatron": "hpo has no Megatron backend",
    "reward.sandbox_fusion": "hpo has no code sandbox",
    "reward_model.sandbox_fusion": "hpo has no code sandbox",
    "sandbox_fusion": "hpo has no code sandbox",
}


def canonical(name: str) -> str:
    for alias, real in ALIASES.items():
        if is_under(name, alias):
            return real + name.removeprefix(alias)
    return name


def refusal(name: str) -> str | None:
    return next((reason for prefix, reason in REFUSED.items() if is_under(name, prefix)), None)
