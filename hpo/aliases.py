"""verl's import paths and those of earlier releases, served from one table."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_MORE_OF_PROTOCOL = """deserialize_single_tensor deserialize_tensordict fold_batch_dim serialize_single_tensor
    serialize_tensordict unfold_batch_dim union_numpy_dict union_tensor_dict"""
_MORE_OF_CORE_ALGOS = """ADV_ESTIMATOR_REGISTRY POLICY_LOSS_REGISTRY compute_entropy_loss compute_policy_loss
    compute_grpo_vectorized_outcome_advantage compute_rewards compute_rloo_vectorized_outcome_advantage"""
# A package's entry covers the modules in it. An entry with a colon is for one name in a module.
ALIASES = {
    "hpo.config.budgets": "hpo.plan.budgets",
    "hpo.config.layout": "hpo.plan.layout",
    "hpo.config.memory": "hpo.plan.memory",
    "hpo.config.model_size": "hpo.families.size",
    "hpo.config.model_traits": "hpo.families.model_config",
    "hpo.config.passes": "hpo.plan.passes",
    "hpo.config.plan": "hpo.plan.description",
    "hpo.config.preflight": "hpo.plan.preflight",
    "hpo.config.role_memory": "hpo.plan.role_memory",
    "hpo.config.spellings": "hpo.config.verl_aliases",
    "hpo.config.unused": "hpo.plan.unused",
    "hpo.experimental.agent_loop": "hpo.agents.verl",
    "hpo.experimental.dataset": "hpo.compat.dataset",
    "hpo.experimental.dataset.sampler": "hpo.compat.dataset",
    "hpo.experimental.reward_loop": "hpo.compat.reward_loop",
    "hpo.experimental.reward_loop.reward_manager": "hpo.compat.reward_loop",
    "hpo.experimental.reward_loop.reward_manager.base": "hpo.compat.reward_loop",
    "hpo.experimental.reward_loop.reward_manager.registry": "hpo.compat.reward_loop",
    "hpo.models.attention": "hpo.attention.interface",
    "hpo.models.attention_blocks": "hpo.attention.blocks",
    "hpo.models.attention_varlen": "hpo.retired.attention",
    "hpo.models.cpu_tuning": "hpo.runtime.cpu_tuning",
    "hpo.models.determinism": "hpo.runtime.determinism",
    "hpo.models.exporting": "hpo.checkpoint.exporting",
    "hpo.models.flops": "hpo.parallel.flops",
    "hpo.models.micro_batches": "hpo.retired.micro_batches",
    "hpo.models.offload": "hpo.parallel.offload",
    "hpo.models.origin": "hpo.models.weight_fingerprint",
    "hpo.models.out_of_memory": "hpo.runtime.out_of_memory",
    "hpo.models.packing": "hpo.attention.packing",
    "hpo.models.process_groups": "hpo.parallel.process_groups",
    "hpo.models.ring": "hpo.parallel.ring",
    "hpo.models.sequence_parallel": "hpo.parallel.sequence_parallel",
    "hpo.models.shard_files": "hpo.checkpoint.shard_files",
    "hpo.models.sharding": "hpo.parallel.sharding",
    "hpo.models.training_state": "hpo.checkpoint.training_state",
    "hpo.models.ulysses": "hpo.parallel.ulysses",
    "hpo.tools.function_tool": "hpo.tools.functions",
    "hpo.trainer.advantages": "hpo.trainer.learn.advantages",
    "hpo.trainer.batch": "hpo.batch.building",
    "hpo.trainer.checkpoints": "hpo.checkpoint.checkpoints",
    "hpo.trainer.collector": "hpo.collect.collector",
    "hpo.trainer.compatibility": "hpo.checkpoint.compatibility",
    "hpo.trainer.config": "hpo.compat.config",
    "hpo.trainer.config.algorithm": "hpo.compat.config",
    "hpo.trainer.correction": "hpo.trainer.learn.correction",
    "hpo.trainer.estimator_views": "hpo.trainer.learn.estimator_views",
    "hpo.trainer.excerpts": "hpo.trainer.report.excerpts",
    "hpo.trainer.export": "hpo.checkpoint.export",
    "hpo.trainer.group_filters": "hpo.collect.group_filters",
    "hpo.trainer.groups": "hpo.batch.groups",
    "hpo.trainer.learned_reward": "hpo.rewards.learned_reward",
    "hpo.trainer.learner": "hpo.trainer.learn.learner",
    "hpo.trainer.manager_view": "hpo.rewards.manager_view",
    "hpo.trainer.metrics": "hpo.trainer.report.metrics",
    "hpo.trainer.mismatch": "hpo.trainer.report.mismatch",
    "hpo.trainer.reporter": "hpo.trainer.report.reporter",
    "hpo.trainer.resuming": "hpo.checkpoint.resuming",
    "hpo.trainer.reward_setup": "hpo.rewards.setup",
    "hpo.trainer.roles": "hpo.workers.role",
    "hpo.trainer.rollout": "hpo.collect.rollout",
    "hpo.trainer.run_directory": "hpo.checkpoint.run_directory",
    "hpo.trainer.schedule": "hpo.trainer.learn.schedule",
    "hpo.trainer.scoring": "hpo.rewards.scoring",
    "hpo.trainer.stopping": "hpo.runtime.stopping",
    "hpo.trainer.token_choice": "hpo.trainer.learn.token_choice",
    "hpo.utils.dataset": "hpo.compat.dataset",
    "hpo.utils.dataset.rl_dataset": "hpo.compat.dataset",
    "hpo.utils.metric": "hpo.compat.metric",
    "hpo.utils.metric.utils": "hpo.compat.metric",
    "hpo.utils.profiler": "hpo.agents.verl.timing",
    "hpo.utils.reward_score": "hpo.compat.reward_score",
    "hpo.utils.reward_score.math": "hpo.compat.reward_score.math_reward",
    "hpo.utils.rollout_trace": "hpo.agents.verl.timing",
    "hpo.utils.torch_functional": "hpo.compat.torch_functional",
    "hpo.workers.config": "hpo.compat.config",
    "hpo.workers.config.actor": "hpo.compat.config",
    "hpo.workers.profiler": "hpo.runtime.profiler",
    "hpo.workers.reward_manager": "hpo.rewards.managers",
    **{f"hpo.workers.reward_manager.{name}": "hpo.rewards.managers.built_in" for name in ("batch", "naive", "prime")},
    "hpo.workers.reward_manager.dapo": "recipe.dapo.reward",
    "hpo.workers.reward_manager.registry": "hpo.rewards.managers.abstract",
    "hpo.workers.rollout": "hpo.engines",
    "hpo.workers.rollout.torch_engine.earlier_turns": "hpo.retired.earlier_turns",
    "hpo.workers.rollout.torch_engine.thin_products": "hpo.engines.torch_engine.small_batch_matmul",
    "hpo.agents.conversation:decode": "hpo.agents.splicing:decode",
    "hpo.config.layout:ROLE_KEYS": "hpo.retired:ROLE_KEYS",
    "hpo.config.layout:model_of": "hpo.plan.roles:model_of",
    "hpo.config.plan:describe_plan": "hpo.retired:describe_plan",
    "hpo.data.lengths:doubtful_rows": "hpo.data.lengths:possibly_overlong_rows",
    "hpo.models.attention_blocks:BlockAttention": "hpo.retired.attention:BlockAttention",
    "hpo.models.attention_blocks:visible": "hpo.attention.kernels:visible",
    "hpo.models.lora:merged_weights": "hpo.retired:merged_weights",
    "hpo.models.origin:origin_of": "hpo.models.weight_fingerprint:fingerprint_of",
    "hpo.models.origin:origins_differ": "hpo.models.weight_fingerprint:fingerprints_differ",
    "hpo.models.shard_files:write_shards": "hpo.retired:write_shards",
    "hpo.models.sharding:fill_shards": "hpo.retired:fill_shards",
    **{f"hpo.protocol:{name}": f"hpo.compat.protocol:{name}" for name in _MORE_OF_PROTOCOL.split()},
    "hpo.tools.calls:describe_tools": "hpo.data.tool_use:describe_tools",
    "hpo.tracking.terminal:Setbacks": "hpo.tracking.terminal:NonFatalErrors",
    "hpo.trainer.assembly:run": "hpo.retired:run",
    "hpo.trainer.batch:Episodes": "hpo.batch.episodes:Episodes",
    "hpo.trainer.batch:trained_values": "hpo.retired:trained_values",
    **{f"hpo.trainer.ppo.core_algos:{name}": f"hpo.compat.core_algos:{name}" for name in _MORE_OF_CORE_ALGOS.split()},
    "hpo.workers.model_worker:FOR_LESS_STATE": "hpo.workers.model_worker:OUT_OF_MEMORY_ADVICE",
    "hpo.workers.model_worker:Load": "hpo.models.sliced_loading:SlicedLoader",
    "hpo.workers.reward_manager:DAPORewardManager": "recipe.dapo.reward:DAPORewardManager",
    "hpo.workers.reward_manager.abstract:RawRewardFn": "hpo.compat.reward_loop:RawRewardFn",
    "hpo.workers.reward_manager.registry:REWARD_MANAGER_REGISTRY": "hpo.registry:REWARD_MANAGERS.parts",
    "hpo.workers.rollout.replica:TokenOutput": "hpo.agents.verl.server_manager:TokenOutput",
    "hpo.workers.rollout.torch_engine.decode_attention:DecodeAttention": "hpo.retired.kv_rows:DecodeAttention",
    "hpo.workers.rollout.torch_engine.kv_cache:KVRows": "hpo.retired.kv_rows:KVRows",
    "hpo.workers.rollout.torch_engine.thin_products:use_thin_products": (
        "hpo.engines.torch_engine.small_batch_matmul:use_small_batch_matmul"
    ),
}
# What takes the place of those of verl's modules that hpo lacks. The first match wins.
_INSTEAD = {
    "hpo.utils.reward_score.prime_code": "default_compute_score on a source such as taco, with a sandbox set",
    "hpo.utils.reward_score.sandbox_fusion": "default_compute_score with sandbox_fusion_url, or hpo.sandbox.Sandbox",
    "hpo.utils.reward_score": "a copy of that scorer in your own reward file",
    "hpo.utils.torch_functional": "torch itself. hpo has the masked statistics, log-probs, entropy and padding",
    "hpo.utils.dataset": "a data.custom_cls whose items are rows with messages",
    "hpo.utils.tokenizer": "the tokenizer that your class is given",
    "hpo.utils.tracking": "trainer.logger, or read metrics.jsonl",
    "hpo.utils.import_utils": "hpo.plugins.import_object",
    "hpo.utils.fs": "pathlib, or huggingface_hub for a model",
    "hpo.utils.hdfs_io": "shutil, since hpo does not use HDFS",
    "hpo.experimental.reward_loop": "a subclass of RewardManagerBase, or hpo.workers.reward_manager",
    "hpo.trainer.ppo.ray_trainer": "a registered estimator, loss, group filter or role, since hpo has one loop",
    "hpo.trainer.ppo.metric_utils": "the run's metrics.jsonl, which has those metrics",
    "hpo.trainer.ppo.reward": "custom_reward_function.path and reward_model.reward_manager",
    "hpo.workers.fsdp_workers": "a registered role or model family",
    "hpo.workers.engine_workers": "a registered role or model family",
}
_ONLY_OF_ALIASES = ("hpo.experimental", "hpo.utils")  # Packages that hold nothing else.
_HAVE_ALIASED_NAMES = {old.partition(":")[0] for old in ALIASES if ":" in old}


def install_aliases() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def what_to_use(module: str) -> str:
    """Return advice for code that imports from this module something of verl's that hpo lacks."""
    instead = _instead_of(module) or "a copy of it in your own file"
    return f"If it is verl's, use {instead}. docs/migration.md lists the imports that hpo has."


def _instead_of(module: str) -> str | None:
    return next((instead for key, instead in _INSTEAD.items() if f"{module}.".startswith(f"{key}.")), None)


def _moved_to(module: str) -> str | None:
    if module in ALIASES:
        return ALIASES[module]
    package, _, leaf = module.rpartition(".")
    return f"{target}.{leaf}" if package and (target := _moved_to(package)) else None


def _aliased_name(module: str, name: str) -> Any:
    if (target := ALIASES.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(target)


class _Alias(ModuleType):
    """An alias is a module under its old path. It holds no objects, so nothing is defined or registered twice."""

    def _target(self) -> ModuleType:
        return importlib.import_module(str(_moved_to(self.__name__)))

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" and not hasattr(self._target(), name):
            return [each for each in dir(self) if not each.startswith("_")]
        if name != "__file__" and hasattr(self._target(), name):
            return getattr(self._target(), name)
        return _aliased_name(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The import system's own attributes stay here. A patch must reach the code that really runs.
        if name.startswith("__") or isinstance(value, _Alias):
            super().__setattr__(name, value)
        else:
            setattr(self._target(), name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Importing `package.name` hides the package's function of that name, so the module stands in for it."""
        return getattr(self, self.__name__.rpartition(".")[2])(*args, **kwargs)

    def __delattr__(self, name: str) -> None:
        delattr(self._target(), name)

    def __dir__(self) -> list[str]:
        prefix = f"{self.__name__}:"
        return [*dir(self._target()), *(old.removeprefix(prefix) for old in ALIASES if old.startswith(prefix))]


class _AliasLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: Any) -> None:
        module.__doc__ = module._target().__doc__


class _LoaderWithAliasedNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_aliased_name, module.__name__)


def _spec_or_none(name: str) -> ModuleSpec | None:
    with suppress(ModuleNotFoundError):  # Its parent is no package.
        return find_spec(name)
    return None


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("hpo."):
            return None
        if name in _ONLY_OF_ALIASES:
            return ModuleSpec(name, None, is_package=True)
        if (moved_to := _moved_to(name)) and (real := _spec_or_none(moved_to)):
            is_package = real.submodule_search_locations is not None or any(k.startswith(f"{name}.") for k in ALIASES)
            return ModuleSpec(name, _AliasLoader(), is_package=is_package)
        if _instead_of(name) or name.startswith(tuple(f"{package}." for package in _ONLY_OF_ALIASES)):
            # With a name on the error, `from package import module` would replace it by one without the advice.
            raise ModuleNotFoundError(f"No module named {name!r}. {what_to_use(name)}")
        if name in _HAVE_ALIASED_NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _LoaderWithAliasedNames(name, str(spec.origin))
            return spec
        return None
