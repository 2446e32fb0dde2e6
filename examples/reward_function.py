"""A custom reward function: full marks for the right last number, and a little for coming close.

    python -m hpo.trainer.main_ppo --config-name quickstart \
        custom_reward_function.path=examples/reward_function.py \
        custom_reward_function.reward_kwargs.partial_credit=0.2
"""

import re
from typing import Any

NUMBER = re.compile(r"-?[0-9][0-9,]*(?:\.[0-9]+)?")


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], partial_credit: float = 0.1
) -> dict[str, float]:
    numbers = NUMBER.findall(solution_str)
    if not numbers:
        return {"score": 0.0, "acc": 0.0}
    truth = float(ground_truth)
    error = abs(float(numbers[-1].replace(",", "")) - truth) / max(abs(truth), 1)
    # `score` is trained on. Every key is logged, and validation reports `acc` as its headline.
    return {"score": 1.0 if error == 0 else partial_credit / (1 + error), "acc": float(error == 0)}
