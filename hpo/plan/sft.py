"""What the plan says of supervised fine-tuning."""

from collections.abc import Iterator

from hpo.config.sft_schema import DEFAULT_LR, SFTConfig
from hpo.plan.passes import Passes
from hpo.plan.wording import count, micro_batch_size, run_length


def describe_sft(config: SFTConfig, model: str) -> Iterator[str]:
    trainer, actor = config.trainer, config.actor_rollout_ref.actor
    if trainer.val_only:
        yield f"Measure the loss of {model} on data.val_files once, without training."
        return
    yield f"Fine-tune {model} on the replies in the data, for {run_length(trainer)}."
    yield f"The loss is the mean over a batch's reply tokens; learning rate {actor.optim.lr:g}."
    if actor.optim.lr == DEFAULT_LR and not config.actor_rollout_ref.model.uses_lora:
        yield "That is verl's default, and is high for training all weights. 1e-5 is usual (optim.lr)."
    saves = "a checkpoint after the last step"
    if not actor.checkpoint.save_contents:
        saves = "no checkpoints"
    elif trainer.save_each_epoch or trainer.save_freq > 0:
        saves += (
            " and after each epoch" if trainer.save_each_epoch else f" and every {count(trainer.save_freq, 'step')}"
        )
    yield f"Results go to {trainer.default_local_dir}, with {saves}."


def describe_sft_step(config: SFTConfig, passes: Passes) -> Iterator[str]:
    data = config.data
    yield f"One optimiser step on {count(data.train_batch_size, 'row')} of up to {count(data.max_length, 'token')}."
    yield micro_batch_size(passes.actor.batching, config.longest_row)
