"""Starting a trial's actor, and the random rows that it trains on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from hpo.batch.batch import Batch
from hpo.check.trial import Trial
from hpo.models.loading import load_model_config
from hpo.plan.passes import Passes, resolve_passes
from hpo.plan.roles import ACTOR
from hpo.protocol import object_column
from hpo.single_controller import WorkerGroup
from hpo.trainer.launcher import Launcher, launcher_for
from hpo.workers.actor import ActorWorker
from hpo.workers.role import Role, Trained


@dataclass(frozen=True)
class Actor:
    """The trial's actor, as the training loop drives it."""

    launcher: Launcher
    role: Role
    passes: Passes

    @property
    def workers(self) -> WorkerGroup:
        return self.role.workers

    def update(self, batch: Batch, lr: float) -> Trained:
        """Take one optimiser step on the whole batch."""
        return self.role.train(batch, replace(self.passes.actor, mini_batch_prompts=len(batch)), lr)

    def log_probs(self, batch: Batch) -> Batch:
        return self.role.infer(ACTOR.method, batch, self.passes.old_log_prob)


@contextmanager
def started_actor(trial: Trial, worker_class: type[ActorWorker] = ActorWorker) -> Iterator[Actor]:
    trial.require_workers()
    config, layout = trial.config, trial.layout
    with ExitStack() as resources:
        launcher = launcher_for(config, layout, resources)
        launcher.check_shared(trial.folder)
        role = Role(launcher.start("actor", worker_class), config.data.max_response_length)
        yield Actor(launcher, role, resolve_passes(config, layout))


def batch_of(groups: Sequence[tuple[np.ndarray, Sequence[np.ndarray]]], advantages: Sequence[float]) -> Batch:
    """Return a training batch of prompts with their responses. Each row has one advantage."""
    rows = [(uid, prompt, response) for uid, (prompt, responses) in enumerate(groups) for response in responses]
    uids, prompts, responses = zip(*rows, strict=True)
    lengths = np.array([*map(len, responses)])
    batch = Batch()
    batch.uid, batch.episode, batch.episode_tokens = np.array(uids), np.arange(len(rows)), lengths
    batch.prompt_ids, batch.response_ids = object_column(prompts), object_column(responses)
    batch.response_mask = object_column(np.ones(length, np.bool_) for length in lengths)
    batch.advantages = object_column(np.full(n, each, np.float32) for n, each in zip(lengths, advantages, strict=True))
    return batch


def random_batch(vocabulary: int, prompts: Sequence[int], responses: Sequence[int]) -> Batch:
    """Return a random batch with these prompt and response lengths. It is the same batch in every process."""
    draw = np.random.default_rng(0)
    groups = [
        (draw.integers(vocabulary, size=prompt), [draw.integers(vocabulary, size=length) for length in responses])
        for prompt in prompts
    ]
    return batch_of(groups, draw.normal(size=len(prompts) * len(responses)).tolist())


def branching_rows(
    vocabulary: int, prompts: Sequence[int], response: int
) -> list[tuple[np.ndarray, Sequence[np.ndarray]]]:
    """Return random prompts with their responses, whose tree has each kind of branch that a job makes.

    The prompts begin alike. Each has samples of several lengths, of which one stops where another goes on, and a later
    turn, whose context keeps the start of a reply.
    """
    draw, groups = np.random.default_rng(0), list[tuple[np.ndarray, Sequence[np.ndarray]]]()
    system = draw.integers(vocabulary, size=min(prompts) // 2)
    for length in prompts:
        own, whole, half, one, later = (
            draw.integers(vocabulary, size=size)
            for size in (length - len(system), response, response // 2 + 1, 1, response // 4 + 1)
        )
        prompt = np.append(system, own)
        groups.append((prompt, [whole, half, one, whole[: response // 8 + 1]]))
        groups.append((np.append(prompt, half[: response // 4]), [later]))
    return groups


def uneven_batch(trial: Trial, prompt: int, response: int) -> Batch:
    """Return a batch with a prompt for each data-parallel rank (2 to 8), and rows of up to these lengths."""
    count = min(max(trial.job_layout.roles["actor"].data_parallel_size, 2), 8)
    prompts = [max(prompt * (count - number) // count, 1) for number in range(count)]
    groups = branching_rows(vocabulary_of(trial), prompts, response)
    return batch_of(groups, np.random.default_rng(1).normal(size=sum(len(rows) for _, rows in groups)).tolist())


def vocabulary_of(trial: Trial) -> int:
    return load_model_config(trial.model).get_text_config().vocab_size
