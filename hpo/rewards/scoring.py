"""Calling a reward manager on episodes, and deciding when too many have failed."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hpo.background import in_daemon_thread
from hpo.batch.groups import Group, Sample, all_samples, failed_parts
from hpo.config.schema import RewardConfig
from hpo.errors import ConfigError, RewardError, user_traceback
from hpo.interrupting import interruptible
from hpo.protocol import pad_rows
from hpo.rewards.manager_view import padded_view
from hpo.rewards.managers.abstract import only_calls_function

_GROUPS_AT_ONCE = 64
ModelScores = Callable[[Sequence[Sample]], Mapping[Sample, float]]


class _OutOfTime(BaseException):
    """A manager's timeout. It is a BaseException so that the manager's own `except Exception` misses it."""


class Scorer:
    def __init__(
        self, manager: Any, config: RewardConfig, pad_token_id: int, learned: ModelScores | None = None
    ) -> None:
        self._manager, self._config, self.pad_token_id = manager, config, pad_token_id
        # The scope is not inherited, because a subclass may compare rows across groups.
        self.scope = vars(type(manager)).get("scope", "batch")
        if self.scope not in ("group", "batch"):
            raise ConfigError(f"The scope of {type(manager).__name__} must be 'group' or 'batch', not {self.scope!r}.")
        self._only_responses = vars(type(manager)).get("reads_only_responses", False)
        self._learned = learned
        if learned:  # A reward model takes a whole batch at once, and may share the actor's devices.
            self.scope = "batch"
        # A `RewardFunction` times each sample by itself.
        self._times_itself = only_calls_function(type(manager))
        self._places = asyncio.Semaphore(max(_GROUPS_AT_ONCE, config.max_concurrency))
        self._samples_in_scoring = 0

    async def score_if_group_scope(self, group: Group) -> None:
        """Score a group on another thread while generation goes on, if the manager's scope is a group."""
        if self.scope != "group":
            return
        async with self._places:
            self._samples_in_scoring += len(group.samples_and_baseline)  # The group may queue behind all the others.
            seconds = self._time_limit(self._samples_in_scoring)
            try:
                await asyncio.wait_for(in_daemon_thread(lambda: self._score(group.samples_and_baseline)), seconds)
            except TimeoutError:
                raise self._timed_out(seconds) from None
            finally:
                self._samples_in_scoring -= len(group.samples_and_baseline)

    def score_if_batch_scope(self, groups: Sequence[Group]) -> None:
        """Score a batch on the caller's thread. On the main thread, a manager may then use `signal`, as under verl."""
        if self.scope != "batch":
            return
        samples = all_samples(groups)
        unrewarded = [sample for sample in _unscored(samples) if sample.trajectory.turn_rewards() is None]
        model_scores = self._learned(unrewarded) if self._learned else None
        seconds = self._time_limit(len(samples))
        try:
            with _interrupted_after(seconds):
                self._score(samples, model_scores)
        except _OutOfTime:
            raise self._timed_out(seconds) from None

    def _time_limit(self, samples: int) -> float | None:
        return None if self._times_itself else min(self._config.timeout * samples, 1e6)

    def _timed_out(self, seconds: float | None) -> RewardError:
        name = type(self._manager).__name__
        return RewardError(f"The reward manager {name} timed out after {seconds:g} s (reward_model.timeout a sample).")

    def _score(self, samples: Sequence[Sample], model_scores: Mapping[Sample, float] | None = None) -> None:
        """Score samples through the manager. Agent and reward-model rewards reach it as `rm_scores`, as under verl."""
        given: dict[Sample, np.ndarray] = {}
        for sample in (unscored := _unscored(samples)):
            if (rewards := sample.trajectory.turn_rewards()) is not None:
                given[sample] = sample.trajectory.on_transcript(rewards)
            elif model_scores is not None:
                given[sample] = np.zeros(sample.trajectory.length_with(), np.float32)
                given[sample][-1] = model_scores[sample]
        if given:
            self._ask_manager(list(given), pad_rows(given.values()))
        if others := [sample for sample in unscored if sample not in given]:
            self._ask_manager(others)

    def _ask_manager(self, unscored: Sequence[Sample], given: torch.Tensor | None = None) -> None:
        data = padded_view(unscored, self.pad_token_id, self._only_responses)
        if given is not None:
            data.batch["rm_scores"] = given
        takes_flag = len(inspect.signature(self._manager).parameters) > 1
        try:
            result = self._manager(data, return_dict=True) if takes_flag else self._manager(data)
        except (Exception, SystemExit) as error:
            if self._times_itself and isinstance(error, RewardError):
                raise  # Not one sample's failure: the function cannot run at all.
            for sample in unscored:
                sample.error = user_traceback(error)
        else:
            self._hand_out(result if isinstance(result, dict) else {"reward_tensor": result}, unscored)

    def _hand_out(self, result: dict[str, Any], samples: Sequence[Sample]) -> None:
        name, lengths = type(self._manager).__name__, [sample.trajectory.length_with() for sample in samples]
        tensor, shape = result.get("reward_tensor"), (len(samples), max(lengths))
        if not isinstance(tensor, torch.Tensor) or tensor.shape != shape:
            got = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise RewardError(
                f"The reward manager {name} must return a tensor of the responses' shape {shape}, not {got}."
            )
        extras = result.get("reward_extra_info") or {}
        for key, values in extras.items():
            if not hasattr(values, "__len__") or len(values) != len(samples):
                raise RewardError(
                    f"reward_extra_info[{key!r}] of {name} must have one value for each of {len(samples)} rows."
                )
        rewards, errors = tensor.detach().float().cpu().numpy(), result.get("reward_errors") or [None] * len(samples)
        for row, (sample, length) in enumerate(zip(samples, lengths, strict=True)):
            scores = rewards[row, :length].copy()
            scores[-1] += rewards[row, length:].sum()  # A reward that was put on the padding still counts.
            sample.add_extras({key: values[row] for key, values in extras.items()})
            sample.error = errors[row]
            if sample.error is None:
                sample.accept(sample.trajectory.on_trained_tokens(scores))


class NoScorer(Scorer):
    """For a job that can do without rewards, on rows that nothing can score. An agent's own rewards still count."""

    def _ask_manager(self, unscored: Sequence[Sample], given: torch.Tensor | None = None) -> None:
        if given is not None:
            return super()._ask_manager(unscored, given)
        for sample in unscored:
            sample.leave_unscored()


def _unscored(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.token_scores is None and sample.error is None]


def check_error_rate(samples: Sequence[Sample], max_rate: float, at_least_out_of: int = 0) -> float:
    """Return the share of samples that failed. Raise if it is too high even if all samples still to come succeed."""
    failed = [sample for sample in samples if sample.error is not None]
    total = max(len(samples), at_least_out_of, 1)
    if len(failed) / total > max_rate or len(failed) == total:
        raise RewardError(
            f"The {failed_parts(failed)} failed for {len(failed)} of {len(samples)} samples "
            f"(reward_model.max_error_rate={max_rate}). The first, from {failed[0].prompt.place}:\n{failed[0].error}"
        )
    return len(failed) / total


@contextmanager
def _interrupted_after(seconds: float | None) -> Iterator[None]:
    """Raise `_OutOfTime` in the block, if it runs on the main thread."""
    if seconds is None:
        yield
        return
    with interruptible(_OutOfTime) as interrupt:
        timer = threading.Timer(seconds, interrupt)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
