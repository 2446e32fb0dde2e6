"""One step's learning on hand-made groups, inline or on a pool of Ray's processes."""

import numpy as np
import torch

from hpo.batch.building import build_batch, run_columns
from hpo.batch.groups import Group
from hpo.parallel import sharding
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.plan.roles import teacher_roles
from hpo.seeding import derive_seed
from hpo.single_controller import InlineWorkerGroup
from hpo.trainer.learn.advantages import Advantages
from hpo.trainer.learn.learner import Learner
from hpo.workers.actor import ActorWorker
from hpo.workers.critic import CriticWorker
from hpo.workers.reference import ReferenceWorker
from hpo.workers.role import Role
from hpo.workers.teacher import TeacherWorker
from tests.support import scripted
from tests.support.runs import ACTOR, MODEL, quick_config

ALL_TERMS = [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.3", f"{ACTOR}.entropy_coeff=0.1"]
GAE = "algorithm.adv_estimator=gae"


def make_groups(scores=([1, 0, 0.5], [1, 1, 1], [0, 2, 0])):
    random = np.random.default_rng(0)
    shapes = [(12, [1, 9, 4]), (5, [3, 3, 7]), (9, [8, 2, 5])]
    groups = [
        scripted.group(
            str(number), random.integers(256, size=prompt), [random.integers(256, size=n) for n in lengths], each
        )
        for number, ((prompt, lengths), each) in enumerate(zip(shapes, scores, strict=True))
    ]
    for group in groups:
        group.baseline = scripted.sample(group.uid, [([1], [1])], 0.25)
    return groups


def multi_row_groups():
    """Episodes with an observation in the middle, and with a context that starts over."""
    observed = scripted.sample("a", [([1, 2, 3], [4, 5]), ([1, 2, 3, 4, 5, 6, 7], [8])], 1)
    restarted = scripted.sample("a", [([1, 2, 3], [9]), ([20, 21], [22, 23, 24, 25])], 0)
    return [Group("a", [observed, restarted, scripted.sample("a", [([1, 2, 3], [30, 31])], 3)])]


class Probe:
    """Lets a test look into a worker, whatever its layout."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.recorded = []

    def run(self, function):
        return function(self)

    def whole(self, tensors):
        return torch.cat([sharding.gather(tensor, self.device).double().flatten().cpu() for tensor in tensors])

    @torch.no_grad()
    def perturb(self, only=""):
        for name, weight in self.module.named_parameters():
            if only in name:
                noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(derive_seed(name)))
                sharding.local(weight).add_(0.05 * noise[sharding.own_rows(weight)].to(weight.device))

    def _step(self, lr):
        self.recorded.append(self.whole(torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters))
        return super()._step(lr)


class ProbedActor(Probe, ActorWorker):
    pass


class ProbedReference(Probe, ReferenceWorker):
    pass


class ProbedCritic(Probe, CriticWorker):
    pass


class Step:
    def __init__(self, folder, *overrides, groups=None, step=1, pool=None):
        base = ["data.train_batch_size=3", "data.max_prompt_length=12", "data.max_response_length=10"]
        base += ["trainer.device=cpu", f"trainer.n_gpus_per_node={pool.world_size if pool else 1}"]
        self.config = config = quick_config(
            [f"{MODEL}.path={folder}", "algorithm.adv_estimator=grpo", *base, *overrides]
        )
        self.layout = layout = resolve_layout(config)
        start = pool.colocate if pool else InlineWorkerGroup
        wanted = {ProbedActor: True, ProbedReference: config.needs_reference_model, ProbedCritic: config.needs_critic}
        actor, reference, critic = (Role(start(cls, config, layout), 10) if on else None for cls, on in wanted.items())
        self.roles = {"actor": actor, "reference": reference, "critic": critic}
        self.actor, self.reference, self.critic = (
            role and not pool and role.workers.worker for role in self.roles.values()
        )
        # So that KL, values and both halves of an adapter are not trivially zero.
        for role, only in ((actor, "lora_B"), (reference, ""), (critic, "")):
            if role:
                role.workers.execute_all_sync("perturb", only)
        reference = reference or (actor if config.needs_reference else None)
        teachers = {
            each.name: Role(start(TeacherWorker, config, layout, each.name), 10) for each in teacher_roles(config)
        }
        passes = resolve_passes(config, layout)
        self.learner = Learner(config, passes, 10, actor, reference, critic, Advantages(config), teachers)
        if groups != []:
            self.learn(groups or make_groups(), step)

    def learn(self, groups, step):
        self.batch, self.metrics = build_batch(groups, (), run_columns(self.config)), {}
        for phase in (self.learner.score, self.learner.estimate_advantages, self.learner.update):
            phase(self.batch, step, self.metrics)

    def on_ranks(self, function, role="actor"):
        return self.roles[role].workers.execute_all_sync("run", function)

    @property
    def gradients(self):
        """Each optimiser step's, before clipping."""
        trained = [role for role in ("actor", "critic") if self.roles[role]]
        return {role: self.on_ranks(lambda worker: worker.recorded, role)[-1] for role in trained}

    def gradient(self, role="actor"):
        return torch.cat(self.gradients[role])

    def weights(self, role="actor"):
        return self.on_ranks(lambda worker: worker.whole(worker.module.parameters()), role)[-1]
