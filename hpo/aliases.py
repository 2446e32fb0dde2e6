"""verl's import paths and those of earlier releases, served from one table."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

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
    "hpo.trainer.advantages": "hpo.trainer.learn.advantages",
    "hpo.trainer.batch": "hpo.batch.building",
    "hpo.trainer.checkpoints": "hpo.checkpoint.checkpoints",
    "hpo.trainer.collector": "hpo.collect.collector",
    "hpo.trainer.compatibility": "hpo.checkpoint.compatibility",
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
    "hpo.utils.profiler": "hpo.agents.verl.timing",
    "hpo.utils.rollout_trace": "hpo.agents.verl.timing",
    "hpo.workers.profiler": "hpo.runtime.profiler",
    "hpo.workers.reward_manager": "hpo.rewards.managers",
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
    "hpo.tools.calls:describe_tools": "hpo.data.tool_use:describe_tools",
    "hpo.tracking.terminal:Setbacks": "hpo.tracking.terminal:NonFatalErrors",
    "hpo.trainer.assembly:run": "hpo.retired:run",
    "hpo.trainer.batch:Episodes": "hpo.batch.episodes:Episodes",
    "hpo.trainer.batch:trained_values": "hpo.retired:trained_values",
    "hpo.workers.model_worker:FOR_LESS_STATE": "hpo.workers.model_worker:OUT_OF_MEMORY_ADVICE",
    "hpo.workers.model_worker:Load": "hpo.models.sliced_loading:SlicedLoader",
    "hpo.workers.rollout.replica:TokenOutput": "hpo.agents.verl.server_manager:TokenOutput",
    "hpo.workers.rollout.torch_engine.decode_attention:DecodeAttention": "hpo.retired.kv_rows:DecodeAttention",
    "hpo.workers.rollout.torch_engine.kv_cache:KVRows": "hpo.retired.kv_rows:KVRows",
    "hpo.workers.rollout.torch_engine.thin_products:use_thin_products": (
        "hpo.engines.torch_engine.small_batch_matmul:use_small_batch_matmul"
    ),
}
_ONLY_OF_ALIASES = ("hpo.experimental", "hpo.utils")  # Packages that hold nothing else.
_HAVE_ALIASED_NAMES = {old.partition(":")[0] for old in ALIASES if ":" in old}


def install_aliases() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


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


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("hpo."):
            return None
        if name in _ONLY_OF_ALIASES:
            return ModuleSpec(name, None, is_package=True)
        if moved_to := _moved_to(name):
            real = find_spec(moved_to)
            return real and ModuleSpec(name, _AliasLoader(), is_package=real.submodule_search_locations is not None)
        if name in _HAVE_ALIASED_NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _LoaderWithAliasedNames(name, str(spec.origin))
            return spec
        return None
