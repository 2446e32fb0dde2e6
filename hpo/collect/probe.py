"""A few fresh tokens for the log-prob check, when generation has run so far ahead that a batch holds none."""

from concurrent.futures import Future

import numpy as np

from hpo.agents import Prompt
from hpo.batch.batch import Batch
from hpo.batch.building import build_batch
from hpo.batch.groups import Group, Sample
from hpo.collect.rollout import Rollout


class Probe:
    """Supplies tokens that the current weights sampled, since only those show whether engine and trainer agree."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._prompt: Prompt | None = None
        self._sampling: Future[Sample] | None = None

    def start(self, step: int) -> None:
        """Ask for the tokens before the step's new episodes can queue up in front of them."""
        if self._prompt is not None:  # A run's first batch is always fresh.
            self._sampling = self._rollout.start_probe(step, self._prompt)

    def fresh_rows(self, batch: Batch, version: int) -> Batch | None:
        """Return a row with tokens of this version, or None if every row of the batch has some."""
        sampling, self._sampling = self._sampling, None
        # A prompt that the engine has seen under earlier weights would also show a stale prefix cache.
        row = np.argmin([*map(len, batch.prompt_ids)])
        images = batch.images[row] if batch.has(Batch.images) else ()
        self._prompt = Prompt(batch.prompt_ids[row], {}, "the log-prob check", images=images)
        is_fresh = np.array([(versions == version).any() for versions in batch.versions])
        if is_fresh.any():
            if sampling is not None:
                sampling.cancel()
            return None if is_fresh.all() else batch[np.flatnonzero(is_fresh)[:1]]
        if sampling is None:
            return None
        sample = self._rollout.wait_for_result(sampling)
        sample.leave_unscored()
        return build_batch([Group(sample.uid, [sample])])
