"""Checking the engine's log-probs against the trainer's, before and after a real update."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from hpo.background import BackgroundLoop
from hpo.batch.batch import Batch, joined
from hpo.check.engine_driver import EngineDriver
from hpo.check.engine_sleep import MeasuringActor, SleepCheck
from hpo.check.results import Result, Status, measured
from hpo.check.steps import Actor, started_actor, uneven_batch
from hpo.check.trial import Trial
from hpo.engines import EngineSetup
from hpo.models.loading import load_model_config, load_tokenizer
from hpo.trainer.report.metrics import policy_metrics
from hpo.trainer.report.mismatch import mismatch_threshold

_MOST_UPDATES = 10
_CLEAR_MOVE = 5  # An update must move the log-probs by this many times the bound, so that stale weights surely fail.
_START_ADVICE = (
    "The engine computes something else from the same weights. Remove any quantisation from "
    "actor_rollout_ref.rollout.engine_kwargs, leave rollout.dtype at auto, or set rollout.name=torch."
)
_UPDATE_ADVICE = (
    "If the engine agreed at the start, its weights or its cache are stale. Set "
    "actor_rollout_ref.rollout.enable_prefix_caching=false or free_cache_engine=false, or use another rollout.name."
)


def run(trial: Trial) -> Iterator[Result]:
    config, layout, bound = trial.config, trial.layout, _bound(trial)
    with started_actor(trial, MeasuringActor) as actor:
        prompt, response = trial.lengths(on_gpu=(1024, 64), on_cpu=(96, 16))
        first_batch = uneven_batch(trial, prompt, response)
        prompts = list(dict(zip(first_batch.uid, first_batch.prompt_ids, strict=True)).values())
        actor.update(first_batch, lr=0)  # Make the trainer allocate all its memory before the engine starts.
        sleep = SleepCheck(trial, actor)
        setup = EngineSetup(config=config, layout=layout, tokenizer=load_tokenizer(trial.model), weights_follow=True)
        started = actor.launcher.start_engine(setup, actor.workers)
        with closing(EngineDriver(trial, actor, started, BackgroundLoop("hpo-check"))) as engine:
            engine.suspend()
            yield from sleep.results(engine, prompts, response)
            rows = engine.round_of(0, prompts, response)
            text = f"{layout.engine}'s log-probs differ from the trainer's by {{}} on average"
            yield measured("engine", text, _gap(actor, rows, version=0), bound, _START_ADVICE)
            moved = _update_clearly(trial, actor, rows, _CLEAR_MOVE * bound)
            gap = _gap(actor, engine.round_of(1, prompts, response), version=1)
    if gap <= bound and not moved >= _CLEAR_MOVE * bound:
        text = f"no update moved the log-probs by more than {moved:.3g}, so old weights would not show"
        yield Result("engine's update", Status.SKIPPED, text)
    else:
        text = f"after an update that moved the log-probs by {moved:.3g}, they differ by {{}}"
        yield measured("engine's update", text, gap, bound, _UPDATE_ADVICE)


def _bound(trial: Trial) -> float:
    """Return the allowed log-prob gap. Experts double it, since rounding flips a random router's many near ties."""
    text = load_model_config(trial.model).get_text_config()
    has_experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    return mismatch_threshold(trial.config, trial.layout) * (2 if has_experts else 1)


def _gap(actor: Actor, rows: Batch, version: int) -> float:
    rows.union(actor.log_probs(rows))
    metrics = policy_metrics(rows, version, actor.passes.log_prob_excess)
    return metrics.get("rollout/logprob_diff_mean", np.nan)  # The metric is missing if no token has this version.


def _update_clearly(trial: Trial, actor: Actor, rows: Batch, enough: float) -> float:
    """Train at a rising learning rate until the log-probs have moved by `enough` on average. Return the distance."""
    lr = 0.1 / load_model_config(trial.model).get_text_config().hidden_size
    start, moved = rows.trained_values(Batch.log_probs), 0.0
    for number in range(_MOST_UPDATES):
        actor.update(rows, lr * 3**number)
        moved = float(np.abs(joined(actor.log_probs(rows).log_probs) - start).mean())
        if not moved < enough:
            break
    return moved
