"""The one collector: it keeps groups in flight, filters and refills them, and bounds their staleness.

Each arrow points at what is waited for.

    training thread      event loop                                    elsewhere
    collect() ─────────► _wave() ──► a task for each group ─┬─► its prompt, tokenised on a thread
      │                  starts up to `max_staleness`       ├─► episode ──► the engine
      │                  batches beyond this one            │      └──────► its environment's or tool's thread
      │                                                     └─► the group's rewards, on a thread
      └─► rewards and filters that need the whole wave, on the training thread itself

A group's task wakes `_wave` when it ends. Groups that were started ahead go on after `collect` returns, but generate
only while the engine is not suspended for training.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Protocol

from hpo.batch.groups import Group, Sample
from hpo.collect.group_filters import GroupFilter
from hpo.collect.prompt_loader import PromptLoader
from hpo.collect.rollout import Rollout
from hpo.config.schema import Config
from hpo.data.custom_sampler import CustomSampler
from hpo.data.dataset import PromptDataset
from hpo.data.sampler import Draw, PromptSampler
from hpo.errors import HpoError
from hpo.rewards.failures import settle_failures
from hpo.rewards.manager_view import scored_view
from hpo.tracking.terminal import warn

_QUIET_BATCHES = 4  # A step may reject so many batches' worth of groups before that is worth a word.


@dataclass
class Collected:
    """A step's groups, in the order in which their prompts were drawn."""

    groups: list[Group] = field(default_factory=list)
    played: list[Group] = field(default_factory=list)  # Every group that was played, the rejected ones included.
    scored: list[Sample] = field(default_factory=list)  # Their samples, in the order in which they finished.
    draws: int = 0
    rejected: int = 0  # The groups that had to be replaced.
    epoch: int = 0
    error_rate: float = 0.0
    reward_seconds: float = 0.0  # The time spent waiting for rewards after generation had ended.
    rows: list[int] = field(default_factory=list)  # For each of `played`, its place in the data set.


class EpisodeSource(Protocol):
    """What the loop and its checkpoints need of a collector."""

    def collect(self, later_steps: float = ...) -> Collected | None: ...

    def metrics(self, step: Collected) -> dict[str, float]: ...

    @property
    def data_checksum(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Collector:
    """Groups are taken strictly in the order of their draws, so that a long answer is never selected against.

    That order bounds staleness too. At most `max_staleness` batches are started beyond the one being taken, so each
    is trained on within that many updates of its first token. Synchronous training starts none.
    """

    def __init__(
        self,
        config: Config,
        dataset: PromptDataset,
        sampler: PromptSampler,
        rollout: Rollout,
        filters: Sequence[GroupFilter] = (),
    ) -> None:
        self._config, self._dataset, self._sampler, self._rollout = config, dataset, sampler, rollout
        self._replacing = [each for each in filters if each.scope != "batch"]
        self._selecting = [each for each in filters if each.scope == "batch"]
        self._batch_size = config.data.train_batch_size
        self._episodes_a_group = config.actor_rollout_ref.rollout.n + config.needs_greedy_baseline
        self._draws_per_round = config.data.gen_batch_size or self._batch_size
        self._run_ahead = 0
        # Starting a replacement the moment a reward rejects a group lets timing decide what the engine batches.
        timing_is_free = config.async_training.max_staleness > 0 or not rollout.engine.reproducible
        self._prompts = PromptLoader(dataset, all_at_once=not timing_is_free)
        judged_at_once = {rollout.scorer.scope, *(each.scope for each in self._replacing)} == {"group"}
        self._refills_at_once = timing_is_free and judged_at_once
        self._started: deque[tuple[Draw, asyncio.Task[Group]]] = deque()
        self._to_restart: deque[Draw] = deque()  # The draws that were in flight when the checkpoint was written.

    def collect(self, later_steps: float = math.inf) -> Collected | None:
        """Return the next step's groups, or None when the data runs out before there are enough."""
        step = Collected()
        self._run_ahead = int(min(self._config.async_training.max_staleness, later_steps)) * self._batch_size
        while (wanted := self._batch_size - len(step.groups)) > 0:
            self._rollout.resume()
            began = time.perf_counter()
            wave = self._rollout.wait_for(self._wave(wanted, step))
            if wave is None:
                return None
            self._rollout.scorer.score_if_batch_scope(wave)
            step.reward_seconds += time.perf_counter() - max(began, *(group.generated_at for group in wave))
            step.error_rate = self._check_errors(step)
            step.played += wave
            step.groups += (passed := _passing(wave, self._replacing))
            if not self._refills_at_once:
                self._count_rejected(step, len(wave) - len(passed))
        if (
            isinstance(self._sampler, CustomSampler)
            and self._sampler.is_curriculum
            and any(g.usable for g in step.played)
        ):
            self._sampler.update(scored_view(step.played, step.rows, self._rollout.scorer.pad_token_id))
        step.groups = _passing(step.groups, self._selecting)
        if not any(group.usable for group in step.groups):
            raise HpoError("No sample of this step is left to train on: all were filtered out or lost their baseline.")
        return step

    async def _wave(self, wanted: int, step: Collected) -> list[Group] | None:
        """Take `wanted` groups and wait for them, and for any replacements that can start meanwhile."""
        taken: list[asyncio.Task[Group]] = []
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        outstanding = 0
        while wanted or outstanding:
            if wanted and step.draws < self._max_draws():
                if (task := self._take(step)) is None:
                    await _cancel(taken)
                    return None
                task.add_done_callback(finished.put_nowait)
                taken.append(task)
                wanted, outstanding = wanted - 1, outstanding + 1
            elif outstanding:
                group = (await finished.get()).result()
                outstanding -= 1
                step.scored += group.samples_and_baseline
                if any(sample.error for sample in group.samples_and_baseline):
                    self._check_errors(step, still_to_come=outstanding)
                if self._refills_at_once and not _passing([group], self._replacing):
                    wanted += 1
                    self._count_rejected(step, 1)
            elif taken:
                break
            else:
                raise self._too_few_passed(step)
        return [task.result() for task in taken]

    def _take(self, step: Collected) -> "asyncio.Task[Group] | None":
        while len(self._started) <= self._run_ahead:
            draw = self._to_restart.popleft() if self._to_restart else self._sampler.draw()
            if draw is None:
                break
            task = asyncio.create_task(self._rollout.play(draw.number, self._prompts.load(draw.row)))
            # When the engine fails, all do. The first error ends the run, and asyncio need not print the others.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._started.append((draw, task))
        if not self._started:
            return None
        draw, task = self._started.popleft()
        step.draws, step.epoch = step.draws + 1, draw.epoch
        step.rows.append(draw.row)
        return task

    def _check_errors(self, step: Collected, still_to_come: int = 0) -> float:
        expected = len(step.scored) + still_to_come * self._episodes_a_group
        return settle_failures(step.scored, self._config.reward_model, expected)

    def _count_rejected(self, step: Collected, groups: int) -> None:
        """Warn each time that the count doubles, since by default only the data's end would stop the drawing."""
        quiet = _QUIET_BATCHES * self._batch_size
        before, step.rejected = step.rejected, step.rejected + groups
        if (step.rejected // quiet).bit_length() > (before // quiet).bit_length():
            judged = len(step.scored) // self._episodes_a_group
            warn(
                f"the group filter has rejected {step.rejected:,} of this step's {judged:,} groups so far, and the "
                f"step needs {self._batch_size:,} that pass. The prompts may be too easy or too hard, or the reward "
                "constant. algorithm.filter_groups.max_num_gen_batches caps the draws."
            )

    def _max_draws(self) -> float:
        rounds = self._config.algorithm.filter_groups.max_num_gen_batches
        return rounds * self._draws_per_round if self._replacing and rounds > 0 else math.inf

    def _too_few_passed(self, step: Collected) -> HpoError:
        return HpoError(
            f"Only {len(step.groups)} of {step.draws} groups passed the filter ({len(step.groups) / step.draws:.0%}), "
            f"and a step needs {self._batch_size}. The prompts may be too easy or too hard for this model. "
            "To draw more, raise algorithm.filter_groups.max_num_gen_batches."
        )

    def metrics(self, step: Collected) -> dict[str, float]:
        metrics = {"training/epoch": step.epoch, "reward/error_rate": step.error_rate}
        metrics["training/samples_played"] = sum(len(group.samples) for group in step.played)
        metrics["training/samples_trained"] = trained = sum(len(group.usable) for group in step.groups)
        usable = sum(len(group.usable) for group in step.played)
        metrics["training/samples_filtered"] = usable - trained
        metrics["training/samples_dropped"] = metrics["training/samples_played"] - usable
        if compared := [
            group.usable for group in step.played if len(group.usable) > 1 and not group.usable[0].is_unscored
        ]:
            metrics["training/equal_group_ratio"] = fmean(len({each.score for each in own}) == 1 for own in compared)
        if self._replacing:
            metrics["train/num_gen_batches"] = math.ceil(step.draws / self._draws_per_round)
            metrics["train/filter_pass_rate"] = self._batch_size / step.draws
        for each in self._selecting:
            metrics |= each.metrics(step.played, step.groups)
        return metrics | self._rollout.agent_metrics(step.played, validation=False)

    @cached_property
    def data_checksum(self) -> int:
        return self._dataset.checksum()

    def state_dict(self) -> dict[str, Any]:
        in_flight = [*(draw for draw, _ in self._started), *self._to_restart]
        return {"sampler": self._sampler.state_dict(), "in_flight": [list(draw) for draw in in_flight]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state["sampler"])
        self._to_restart = deque(Draw(*draw) for draw in state["in_flight"])


def _passing(groups: list[Group], filters: Sequence[GroupFilter]) -> list[Group]:
    for each in filters:
        groups = [group for group, is_kept in zip(groups, each.keep(groups), strict=True) if is_kept]
    return groups


async def _cancel(tasks: list[asyncio.Task[Group]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
