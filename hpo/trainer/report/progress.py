"""Warning when a run goes on and on without learning anything."""

from hpo.tracking.logger import Metrics
from hpo.tracking.terminal import warn

_FIRST_WARNING, _BACK_OFF = 5, 10  # In steps. A few idle ones are usual with sparse rewards.


class IdleAlarm:
    """Counts the steps in a row that give the policy nothing to learn from."""

    def __init__(self) -> None:
        self._steps = self._idle_steps = 0
        self._warn_at = _FIRST_WARNING
        self._reason = ""

    def check(self, step: int, metrics: Metrics) -> None:
        if "actor/grad_norm" not in metrics:  # The critic is warming up, or this is SFT.
            return
        self._steps += 1
        reason = _why_idle(metrics)
        if reason is None:
            self._idle_steps, self._warn_at = 0, _FIRST_WARNING
            return
        self._idle_steps += 1
        # Rejecting everything is never bad luck, so that is told at once.
        if self._idle_steps == self._warn_at or (reason == _REJECTED and self._reason != reason):
            steps = f"the {self._idle_steps} steps up to {step}" if self._idle_steps > 1 else f"step {step}"
            warn(f"the policy learned nothing from {steps}. {reason}")
        if self._idle_steps == self._warn_at:
            self._warn_at *= _BACK_OFF
        self._reason = reason

    def finish(self) -> None:
        """Warn of a run that was idle throughout, and too short for `check` to say so."""
        if 0 < self._steps == self._idle_steps < _FIRST_WARNING and self._reason != _REJECTED:
            warn(f"the policy learned nothing from any step. {self._reason}")


_REJECTED = (
    "Rollout correction rejected every token (rollout_corr/masked_fraction). "
    "Widen the thresholds under algorithm.rollout_correction, or lower async_training.max_staleness."
)


def _why_idle(metrics: Metrics) -> str | None:
    if "distillation/loss" not in metrics and metrics["critic/advantages/max"] == metrics["critic/advantages/min"] == 0:
        return "Every advantage was 0, as when a prompt's samples all score the same. Check the reward."
    if metrics.get("rollout_corr/masked_fraction") == 1:
        return _REJECTED
    return "The actor's gradient was 0." if metrics["actor/grad_norm"] == 0 else None
