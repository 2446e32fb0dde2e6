"""Checking the actor's log-probs and gradient: against plain transformers, with FSDP2, and on several ranks."""

import gc
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hpo import atomic
from hpo.batch.batch import Batch
from hpo.check.bounds import error_bound
from hpo.check.one_device import on_one_device
from hpo.check.results import Result, Skipped, measured
from hpo.check.steps import started_actor, uneven_batch
from hpo.check.trial import Trial
from hpo.errors import OutOfMemory
from hpo.families.adapter import FAMILIES
from hpo.models import lora
from hpo.models.loading import class_with_lm_head, load_model_config, loading_part, own_device
from hpo.parallel.process_groups import leave_world
from hpo.parallel.sharding import gather, total_norm
from hpo.runtime.out_of_memory import on_out_of_memory
from hpo.seeding import derive_seed
from hpo.single_controller.base.decorator import Execute, register
from hpo.single_controller.environment import environment, interface_variables
from hpo.workers.actor import ActorWorker

_ONE_WORKER, _LOOPBACK = "one worker", "127.0.0.1"
_FOLD = 4093  # A prime, so that it does not divide the length of a weight's rows.
_FAST_PATH_ADVICE = (
    "If the attention check failed too, follow its advice. Otherwise try actor_rollout_ref.model.share_prefix=false, "
    "and then actor_rollout_ref.actor.fsdp_config.dtype=fp32."
)
_FSDP_ADVICE = "Try another version of torch. A job with one worker does not use FSDP2."
_RANKS_ADVICE = (
    "Set ulysses_sequence_parallel_size and ring_attention_size to 1. If that does not help, the exchange between the "
    "workers is at fault: on GPUs, try NCCL_P2P_DISABLE=1, and NCCL_IB_DISABLE=1 across nodes."
)


@dataclass(frozen=True)
class Outcome:
    """What one update on the trial's batch computed."""

    log_probs: np.ndarray
    gradient: np.ndarray  # The gradient, compressed by `_folded`.

    def log_prob_error(self, exact: "Outcome") -> float:
        return float(np.abs(self.log_probs - exact.log_probs).mean())

    def gradient_error(self, exact: "Outcome") -> float:
        return float(np.linalg.norm(self.gradient - exact.gradient) / np.linalg.norm(exact.gradient))


def fast_path(trial: Trial) -> Iterator[Result]:
    ours, exact = _remembered(trial, _ONE_WORKER, _of_one_worker), _of_plain_transformers(trial, "float32")
    advice = _FAST_PATH_ADVICE
    if (family := load_model_config(trial.model).model_type) not in FAMILIES.built_in and FAMILIES.find(family):
        advice = f"The plug-in's adapter of the {family} family may leave out something that the model does. {advice}"
    for name, error, size in (
        ("log-probs", Outcome.log_prob_error, "{} on average"),
        ("gradient", Outcome.gradient_error, "{} of its norm"),
    ):
        text = f"on rows that branch, the difference from plain transformers in float32 is {size}"
        yield measured(name, text, error(ours, exact), _bound(trial, error), advice)


def fsdp(trial: Trial) -> Iterator[Result]:
    alone = _remembered(trial, _ONE_WORKER, _of_one_worker)
    gc.collect()
    with environment(MASTER_ADDR=_LOOPBACK, MASTER_PORT="0", **interface_variables(_LOOPBACK)):
        try:
            sharded, backend = _of_hpo(trial.alone(), _ShardedAlone), dist.get_backend()
        finally:
            leave_world()
    text = f"FSDP2 over {backend}, on one device, changes the gradient by {{}} of its norm"
    yield measured("fsdp", text, sharded.gradient_error(alone), _bound(trial), _FSDP_ADVICE)


def ranks(trial: Trial) -> Iterator[Result]:
    workers = trial.job_layout.roles["actor"].pool.workers
    several = _of_hpo(trial.without_engine(), _Recording)
    alone = _remembered(trial, _ONE_WORKER, _of_one_worker)
    text = f"the gradient of {workers} workers differs from that of one by {{}} of its norm"
    yield measured("ranks", text, several.gradient_error(alone), _bound(trial), _RANKS_ADVICE)


def _bound(trial: Trial, error: Callable[[Outcome, Outcome], float] = Outcome.gradient_error) -> float:
    plain = partial(_of_plain_transformers, trial)
    return error_bound(trial.dtype, lambda: error(plain("bfloat16"), plain("float32")))


def _remembered(trial: Trial, name: str, compute: Callable[[Trial], Outcome]) -> Outcome:
    """Return an outcome that several checks compare with. The first call computes it on one device, and saves it."""
    path = trial.folder / f"{name}.json"
    if not path.exists():
        gc.collect()  # Free any earlier model, which reference cycles keep alive.
        try:
            outcome = on_one_device(trial, compute)
        except OutOfMemory as error:
            if name == _ONE_WORKER and trial.job_layout.roles["actor"].pool.workers == 1:
                raise  # The job itself would not fit.
            raise Skipped("even the small model is too large for a gradient on one device to compare with") from error
        atomic.write_text(path, json.dumps([each.tolist() for each in astuple(outcome)]))
    return Outcome(*map(np.array, json.loads(path.read_text())))


def _batch(trial: Trial) -> Batch:
    return uneven_batch(trial, *trial.lengths(on_gpu=(1024, 512), on_cpu=(192, 64)))


def _folded(weights: Mapping[str, Tensor], device: torch.device) -> np.ndarray:
    """Compress each gradient into `_FOLD` sums, which are cheap to send and keep an error's relative size."""
    sums = []
    for _, weight in sorted(item for item in weights.items() if item[1].requires_grad):
        flat = gather(torch.zeros_like(weight) if weight.grad is None else weight.grad, device).flatten()
        sums.append(torch.nn.functional.pad(flat, (0, -len(flat) % _FOLD)).view(-1, _FOLD).sum(0, dtype=torch.float32))
    return torch.cat(sums).cpu().double().numpy()


class _Recording(ActorWorker):
    def _step(self, lr: float) -> dict[str, float]:
        """Record the gradient, and skip the optimiser, whose state would double the memory."""
        self._gradient = _folded(dict(self.module.model.named_parameters()), self.device)
        return {}

    @register(execute_mode=Execute.RANK_ZERO)
    def gradient(self) -> np.ndarray:
        return self._gradient


class _ShardedAlone(_Recording):
    is_sharded = True

    def _step(self, lr: float) -> dict[str, float]:
        """Also run the norm's and the weight sync's collectives, as FSDP2 may skip its own in a group of one."""
        total_norm([weight.grad for weight in self.parameters if weight.grad is not None], self.device)
        for _ in self.weight_buckets():
            pass
        return super()._step(lr)


def _of_hpo(trial: Trial, worker_class: type[_Recording]) -> Outcome:
    with started_actor(trial, worker_class) as actor:
        log_probs = actor.update(_batch(trial), lr=0).outputs.log_probs
        return Outcome(np.concatenate(list(log_probs)), actor.workers.gradient())


def _of_one_worker(trial: Trial) -> Outcome:
    return _of_hpo(trial, _Recording)


def _of_plain_transformers(trial: Trial, dtype: str) -> Outcome:
    return _remembered(trial, dtype, partial(_row_by_row, dtype=dtype))


@on_out_of_memory("in plain transformers", "")
def _row_by_row(trial: Trial, dtype: str) -> Outcome:
    roles, device, rows = trial.config.actor_rollout_ref, own_device(trial.job_layout.device), _batch(trial)
    loader = class_with_lm_head(load_model_config(trial.model))
    with loading_part(trial.model, "weights") as source:
        model = loader.from_pretrained(**source, dtype=dtype, attn_implementation="eager")
    if trial.model.uses_lora:
        lora.add_adapter(model, trial.model, derive_seed(trial.config.trainer.seed, "lora", "actor"))
    model.to(device).eval()
    log_probs = []
    for row, (prompt, response) in enumerate(zip(rows.prompt_ids, rows.response_ids, strict=True)):
        ids = torch.from_numpy(np.concatenate([prompt, response])).to(device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        every = (logits.float() / roles.rollout.temperature).log_softmax(-1)
        chosen, entropy = every.gather(1, ids[len(prompt) :, None])[:, 0], -(every.exp() * every).sum(-1)
        gain = float(rows.advantages[row][0]) * chosen + roles.actor.entropy_coeff * entropy
        (-gain.sum() / int(rows.episode_tokens.sum())).backward()
        log_probs.append(chosen.detach().cpu().numpy())
    return Outcome(np.concatenate(log_probs), _folded(dict(model.named_parameters()), device))
