"""The user's job, cut down to what the checks run: its actor and its engine, on a small model."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from hpo.check.results import Skipped
from hpo.config.schema import Config
from hpo.config.worker_schema import ActorConfig, ModelConfig
from hpo.errors import ConfigError
from hpo.families.model_config import local_model_config
from hpo.plan.layout import Layout, resolve_layout

_RANK_OF_A_SAVED_ADAPTER = 16


@dataclass(frozen=True)
class Trial:
    job: Config  # The job's config, as the user gave it.
    job_layout: Layout
    config: Config  # The cut-down config that the checks run.
    folder: Path  # Holds the small model and the results that checks share. All workers can see it.

    @classmethod
    def of(cls, job: Config, layout: Layout, folder: Path) -> "Trial":
        config = Config(actor_rollout_ref=deepcopy(job.actor_rollout_ref), plugins=job.plugins)
        config.ray_kwargs, config.algorithm.adv_estimator = job.ray_kwargs, "grpo"
        config.data.max_prompt_length = job.data.max_prompt_length
        config.data.max_response_length = job.data.max_response_length
        config.trainer = replace(
            job.trainer,
            device=layout.device,
            n_gpus_per_node=layout.roles["actor"].pool.workers_per_node,
            default_local_dir=str(folder),
            val_only=False,
        )
        roles, plain = config.actor_rollout_ref, ActorConfig()
        model, actor = roles.model, roles.actor
        if model.lora_adapter_path:  # A saved adapter fits only the full model, so use a new one.
            model.lora_adapter_path, model.lora_rank = None, model.lora_rank or _RANK_OF_A_SAVED_ADAPTER
        model.path, model.override_config = str(folder / "model"), {}
        model.vision, actor.freeze_vision_tower = False, False  # The checks run on text.
        # Use one update with a loss that is easy to recompute. Include the entropy, which has its own backward code.
        actor.policy_loss, actor.loss_agg_mode, actor.use_kl_loss = plain.policy_loss, plain.loss_agg_mode, False
        actor.ppo_epochs, actor.ppo_mini_batch_size, actor.ppo_mini_batch_samples = 1, None, None
        actor.entropy_coeff, roles.rollout.rollout_filter_ratio = 0.1, None
        return cls(job, layout, config, folder)

    @property
    def layout(self) -> Layout:
        return resolve_layout(self.config, cluster_capability=self.job_layout.capability)

    @property
    def model(self) -> ModelConfig:
        return self.config.actor_rollout_ref.model

    @property
    def on_gpu(self) -> bool:
        return self.job_layout.device == "cuda"

    @property
    def dtype(self) -> str:
        """Return the dtype that the actor computes in."""
        return self.job_layout.compute_dtype(self.config.actor_rollout_ref.actor.fsdp_config)

    def without_engine(self) -> "Trial":
        """Return a copy of the trial that needs only the actor's workers."""
        config = deepcopy(self.config)
        roles = config.actor_rollout_ref
        roles.hybrid_engine, roles.rollout.enable_resource_pool, roles.rollout.name = True, False, "torch"
        return replace(self, config=config)

    def alone(self) -> "Trial":
        """Return a copy of the trial with one worker."""
        trial = self.without_engine()
        trainer, actor = trial.config.trainer, trial.config.actor_rollout_ref.actor
        trainer.nnodes = trainer.n_gpus_per_node = actor.ulysses_sequence_parallel_size = actor.ring_attention_size = 1
        if trainer.launcher == "ray" and self.job_layout.cluster is None:
            trainer.launcher = "auto"
        return trial

    def lengths(self, on_gpu: tuple[int, int], on_cpu: tuple[int, int]) -> tuple[int, int]:
        """Return the job's lengths of a prompt and a response, cut to a check's limits and to the context."""
        data, limits = self.config.data, on_gpu if self.on_gpu else on_cpu
        prompt, response = min(data.max_prompt_length, limits[0]), min(data.max_response_length, limits[1])
        model = local_model_config(self.model) or {}
        positions = model.get("max_position_embeddings") or model.get("n_positions") or self.config.longest_row
        context = min(positions, self.config.longest_row)
        prompt = min(prompt, max(context - response, context // 2))
        return prompt, min(response, context - prompt)

    def require_workers(self) -> None:
        if obstacle := next(self.layout.obstacles(), None):
            raise Skipped(obstacle)


@contextmanager
def scratch_folder(job: Config) -> Iterator[Path]:
    """Yield a new folder on the file system that the job's checkpoints go to, and that its nodes must share."""
    directory = Path(job.trainer.default_local_dir).expanduser().absolute()
    try:
        parent = next(folder for folder in (directory, *directory.parents) if folder.exists())
        scratch = TemporaryDirectory(prefix=".hpo-check-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise ConfigError(f"trainer.default_local_dir: nothing can be written to {directory}: {error}") from error
    with scratch as folder:
        yield Path(folder)
