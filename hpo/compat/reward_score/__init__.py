"""`utils.reward_score`: hpo's scorers under verl's names and signatures. They compare plain numbers by value."""

from contextlib import nullcontext
from typing import Any

from hpo.rewards import scorers
from hpo.sandbox import Sandbox


def default_compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    sandbox_fusion_url: str | None = None,
    concurrent_semaphore: Any = None,
    memory_limit_mb: int | None = None,
    **_: Any,
) -> Any:
    """Score by the row's source. Programs need `sandbox_fusion_url`, and hold `concurrent_semaphore` while they run."""
    sandbox = Sandbox(url=sandbox_fusion_url, memory_limit_mb=memory_limit_mb or 1024) if sandbox_fusion_url else None
    with concurrent_semaphore if sandbox and concurrent_semaphore else nullcontext():
        return scorers.default_compute_score(data_source, solution_str, ground_truth, extra_info, sandbox)


_default_compute_score = default_compute_score  # Its name before verl 0.4.
