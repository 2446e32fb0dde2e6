"""verl's SFT keys, old spellings included, as names for those of the schema."""

import re
from typing import Any

from hpo.config.dialect import Dialect
from hpo.config.keys import is_under
from hpo.config.sft_schema import SFTConfig, is_supervised_key
from hpo.config.verl_aliases import ENTROPY_HINTS

_ACTOR, _MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
_BESIDE_FSDP = ("ulysses_sequence_parallel_size", "ring_attention_size", "strategy", "use_torch_compile")
_MICRO_BATCH = f"{_ACTOR}.ppo_micro_batch_size"

# In both tables the first match wins, and a spelling covers every key under it.
_SPELLINGS = {
    "model.freeze_vision_tower": f"{_ACTOR}.freeze_vision_tower",
    "model": _MODEL,
    **{f"engine.{name}": f"{_ACTOR}.{name}" for name in (*_BESIDE_FSDP, *ENTROPY_HINTS)},
    "engine.nccl_timeout": "actor_rollout_ref.nccl_timeout",
    "engine": f"{_ACTOR}.fsdp_config",
    "optim.clip_grad": f"{_ACTOR}.grad_clip",
    "optim": f"{_ACTOR}.optim",
    "checkpoint": f"{_ACTOR}.checkpoint",
    "data.use_dynamic_bsz": f"{_ACTOR}.use_dynamic_bsz",
    "data.max_token_len_per_gpu": f"{_ACTOR}.ppo_max_token_len_per_gpu",
    "data.micro_batch_size_per_gpu": f"{_MICRO_BATCH}_per_gpu",
    "data.micro_batch_size": _MICRO_BATCH,
    "data.num_workers": "data.dataloader_num_workers",
    "data.tool_format": "actor_rollout_ref.rollout.multi_turn.format",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
}
OLD_SPELLINGS = {
    "model.partial_pretrain": "model.path",
    "model.strategy": "engine.strategy",
    "model.fsdp_config.cpu_offload": "engine.offload_policy",
    "model.fsdp_config.offload_params": "engine.param_offload",
    "model.fsdp_config": "engine",
    "optim.lr_scheduler": "optim.lr_scheduler_type",
    "optim.warmup_steps_ratio": "optim.lr_warmup_steps_ratio",
    "ulysses_sequence_parallel_size": "engine.ulysses_sequence_parallel_size",
    "use_remove_padding": "model.use_remove_padding",
    "data.multiturn.enable": "data.use_messages",
    "data.multiturn": "data",
    "data.balance_dp_token": "trainer.balance_batch",
    "trainer.checkpoint": "checkpoint",
    "trainer.resume_path": "trainer.resume_from_path",
}
# The defaults of verl's older trainer, where they differ.
OLD_DEFAULTS = {
    f"{_ACTOR}.optim.lr": 1e-5,
    f"{_ACTOR}.optim.betas": [0.9, 0.95],
    f"{_ACTOR}.optim.lr_warmup_steps_ratio": 0.1,
    f"{_ACTOR}.optim.lr_scheduler_type": "cosine",
    f"{_ACTOR}.use_dynamic_bsz": False,
}


def _renamed(name: str, table: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in table.items() if is_under(name, old)), name)


class SFTDialect(Dialect):
    schema = SFTConfig
    base_names = ("sft_trainer_engine", "sft_trainer")
    backends = (("engine", "fsdp"), ("optim", "fsdp"), ("model", "hf_model"))

    def canonical(self, name: str) -> str:
        return super().canonical(_renamed(_renamed(name, OLD_SPELLINGS), _SPELLINGS))

    def respelt(self, text: str) -> str:
        spellings = {real: typed for typed, real in _SPELLINGS.items()}
        return re.sub(r"\b\w+(?:\.\w+)+", lambda found: _renamed(found[0], spellings), text)

    def takes(self, name: str) -> bool:
        return is_supervised_key(name)

    def adjusted(self, values: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for action in ("save", "test"):
            if values.get(f"trainer.{action}_freq") == "after_each_epoch":
                changes |= {f"trainer.{action}_freq": -1, f"trainer.{action}_each_epoch": True}
        if str(values.get("data.enable_thinking_default")).lower() == "none":
            changes["data.enable_thinking_default"] = None
        has_size = values.get(_MICRO_BATCH) or values.get(f"{_MICRO_BATCH}_per_gpu")
        if values.get(f"{_ACTOR}.use_dynamic_bsz") is False and not has_size:
            changes[f"{_MICRO_BATCH}_per_gpu"] = 4
        return values | changes
