"""Phrases that the parts of a plan share."""

from hpo.config.schema import TrainerConfig
from hpo.plan.passes import Batching


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('batch', 'pass')) else 's'}"


def run_length(trainer: TrainerConfig) -> str:
    epochs = count(trainer.total_epochs, "epoch")
    steps = trainer.total_training_steps
    return f"{count(steps, 'step')} (or {epochs}, if they end first)" if steps else epochs


def micro_batch_size(batching: Batching, longest_row: int) -> str:
    budget = batching.max_tokens
    size = count(budget, "token") if budget else count(batching.max_rows or 0, "row")
    alone = " A longer row runs alone." if budget and budget < longest_row else ""
    return f"A micro-batch holds up to {size} ({batching.key}).{alone}"
