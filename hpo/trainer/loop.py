"""The one training loop. Every algorithm and recipe runs it; they differ only in the parts that they give it."""

import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hpo.batch.building import build_batch, registered_columns, run_columns
from hpo.collect.collector import Collected, EpisodeSource
from hpo.collect.probe import Probe
from hpo.collect.rollout import Rollout
from hpo.config.schema import Config
from hpo.errors import CheckpointError, HpoError, Interrupted
from hpo.runtime.stopping import StopRequested, drop_unread_output, is_closed_output
from hpo.seeding import seed_global_generators
from hpo.tracking.logger import Metrics
from hpo.tracking.terminal import warn
from hpo.trainer.learn.learner import Learner
from hpo.trainer.report.metrics import sample_metrics, timed
from hpo.trainer.report.progress import IdleAlarm
from hpo.trainer.report.reporter import Reporter
from hpo.trainer.run_state import Position, RunState
from hpo.workers.actor import ActorWeights

logger = logging.getLogger(__name__)

_MANY_SAMPLES = 512


class Validates(Protocol):
    def validate(self, step: int, report: Reporter) -> Metrics: ...


class _WholeStep(NamedTuple):
    """The last step whose updates are all done, which is what a stop saves."""

    metrics: Metrics
    position: Position
    optimizer_steps: list[int | None]


@dataclass
class Trainer:
    config: Config
    rollout: Rollout | None  # SFT has no engine.
    collector: EpisodeSource
    learner: Learner
    validator: Validates | None
    state: RunState
    report: Reporter
    profiling: Callable[[int], AbstractContextManager[None]]  # It is called with the step's number.
    workers: int = 1  # The number of workers in all pools.
    step: int = 0  # The steps finished, which is also the version of the weights.
    watching: Callable[[], AbstractContextManager[None]] = nullcontext  # It raises when a worker dies.

    def __post_init__(self) -> None:
        self._probe = Probe(self.rollout) if self.rollout and self.config.async_training.max_staleness else None
        self._extra_columns = registered_columns(self.config)
        self._run_columns = run_columns(self.config)
        self._idle_alarm = IdleAlarm()
        self._last: _WholeStep | None = None

    def fit(self, logged: Metrics | None = None) -> Metrics:
        """Train to the last step, and return its metrics. `logged` are those of the step that the run resumes from."""
        with self._saving_on_stop(), self.watching(), _start_up_objects_frozen(self.config):
            if self.step == 0 and self.validator and self.config.trainer.val_before_train:
                self.report.metrics(0, self.validator.validate(0, self.report))
            elif self.validator and logged and self._is_due(self.config.trainer.test_freq, "testing", logged):
                # The last run was stopped during this validation, so repeat it.
                self.report.metrics(self.step, self.validator.validate(self.step, self.report))
            metrics: Metrics = {}
            began = time.perf_counter()
            while self.step < self.learner.total_steps and (trained := self._train_step()):
                metrics = trained
                metrics["timing_s/total"] = time.perf_counter() - began
                self._finish_step(metrics)
                self._idle_alarm.check(self.step, metrics)
            if self.step < self.learner.total_steps:
                self._end_early(metrics)
            self._idle_alarm.finish()
            self.state.wait()
        return metrics

    def _train_step(self) -> Metrics | None:
        step = self.step + 1
        metrics: Metrics = {"training/global_step": step}
        seed_global_generators(self.config.trainer.seed, "step", step)
        with self.profiling(step), timed(metrics, "step"):
            with timed(metrics, "gen" if self.rollout else "data"):
                if self._probe:
                    self._probe.start(step)
                collected = self.collector.collect(later_steps=self.learner.total_steps - step)
                if collected is None:
                    return None
                batch = build_batch(collected.groups, self._extra_columns, self._run_columns)
                fresh = self._probe.fresh_rows(batch, version=self.step) if self._probe else None
                if self.rollout:
                    self.rollout.suspend()
            self._measure_episodes(collected, metrics)
            if fresh is not None:
                self.learner.compare_with_engine(fresh, step, metrics)
            self.learner.score(batch, step, metrics)
            self.learner.estimate_advantages(batch, step, metrics)
            self.learner.update(batch, step, metrics)
            self.step, self._last = step, _WholeStep(metrics, self.state.position(), self.learner.optimizer_steps())
            self.report.training_samples(step, collected)  # Before the sync, since the step counts even if that fails.
            if self.rollout:
                with timed(metrics, "update_weights"):
                    self.rollout.resume_with(ActorWeights(self.learner.actor.workers), version=step)
        metrics["perf/time_per_step"] = seconds = metrics["timing_s/step"]
        metrics["perf/throughput"] = metrics["perf/total_num_tokens"] / seconds / self.workers
        return metrics

    def _measure_episodes(self, collected: Collected, metrics: Metrics) -> None:
        samples = [sample for group in collected.groups for sample in group.usable]
        metrics |= self.collector.metrics(collected) | sample_metrics(samples, self.config.data.max_prompt_length)
        if self.rollout:
            metrics["timing_s/gen"] -= collected.reward_seconds
            metrics["timing_s/reward"] = collected.reward_seconds
        else:
            del metrics["prompt_length/clip_ratio"]  # A chat's prompt has no cap of its own.

    def _is_due(self, every: int, phase: str, metrics: Metrics, is_last: bool = False) -> bool:
        """Return whether to validate or save at this step. A phase that the metrics show to be done is not repeated."""
        is_its_turn = every > 0 and (is_last or self.step == self.learner.total_steps or self.step % every == 0)
        return is_its_turn and f"timing_s/{phase}" not in metrics

    def _finish_step(self, metrics: Metrics, is_last: bool = False) -> None:
        """Validate, save and log."""
        if self.validator and self._is_due(self.config.trainer.test_freq, "testing", metrics, is_last):
            metrics |= self.validator.validate(self.step, self.report)
        if self._is_due(self.config.trainer.save_freq, "save_checkpoint", metrics, is_last):
            with timed(metrics, "save_checkpoint"):
                self.state.save(self.step, metrics)
        self.report.metrics(self.step, metrics)
        self.state.check()

    def _end_early(self, metrics: Metrics) -> None:
        if self.step == 0:
            raise HpoError("The data ran out before one batch had passed the group filter, so nothing was trained.")
        logger.info(f"The last epoch ended after step {self.step}.")
        if metrics:
            self._finish_step(metrics, is_last=True)

    @contextmanager
    def _saving_on_stop(self) -> Iterator[None]:
        """Save the last whole step when the block is stopped or fails. The error still ends the run."""
        try:
            yield
        except StopRequested:
            self._save_last_step(logging.INFO)
            raise
        except (Interrupted, CheckpointError):  # The user will not wait, or saving is what has failed.
            raise
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            lost_reader = is_closed_output(error)
            drop_unread_output()
            if lost_reader:
                warn("the output was closed, so the run stops.")
            try:
                self._save_last_step(logging.WARNING, check_weights=True)
            except Exception as failure:
                warn(f"step {self.step} could not be saved. {failure}")
            if lost_reader:
                raise Interrupted(signal.SIGPIPE) from error
            raise

    def _save_last_step(self, level: int, check_weights: bool = False) -> None:
        if self._last is None:
            return
        metrics, position, optimizer_steps = self._last
        if self.rollout:
            self.rollout.abandon_episodes()
        if "timing_s/save_checkpoint" not in metrics:
            if check_weights:
                self.learner.check_unchanged_since(optimizer_steps)
            with timed(metrics, "save_checkpoint"):
                self.state.save(self.step, metrics, position)
            self.report.metrics(self.step, metrics)
        self.state.wait()
        logger.log(level, f"Step {self.step} is saved in {self.state.checkpoints.path(self.step)}.")


@contextmanager
def _start_up_objects_frozen(config: Config) -> Iterator[None]:
    """Keep the garbage collector off what exists so far. A large step would have it scan all of torch many times."""
    if config.data.train_batch_size * config.actor_rollout_ref.rollout.n < _MANY_SAMPLES:
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
