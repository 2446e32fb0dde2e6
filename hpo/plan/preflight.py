"""What a run needs from this machine. A dry run reports what is missing, and a real run stops at it."""

import glob
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from hpo.config.distillation_schema import TEACHERS_KEY
from hpo.config.schema import Config
from hpo.config.sources import source_kind
from hpo.errors import missing_extra
from hpo.families.model_config import is_local_path, local_model_config, split_obstacle
from hpo.plan.agents import agent_obstacles
from hpo.plan.images import image_obstacles
from hpo.plan.layout import Layout
from hpo.plan.roles import model_of, role_spec, teacher_roles
from hpo.plan.router_replay import replay_obstacles
from hpo.plugins import names_a_file


def obstacles(config: Config, layout: Layout) -> list[str]:
    missing = [*_missing_models(config), *_missing_files(config), *_missing_packages(config), *agent_obstacles(config)]
    replay = replay_obstacles(config, layout.engine, layout.device)
    return list(dict.fromkeys([*layout.obstacles(), *missing, *replay, *lasting_obstacles(config, layout)]))


def lasting_obstacles(config: Config, layout: Layout) -> list[str]:
    """Return what would stop the job on any machine. A dry run fails for these too."""
    return [
        *_unsplittable_models(config, layout),
        *image_obstacles(config, layout.engine),
        *replay_obstacles(config, layout.engine, "cuda"),
        *_overwritten_model(config),
    ]


def _overwritten_model(config: Config) -> Iterator[str]:
    target, model = config.trainer.export_dir, config.actor_rollout_ref.model.path
    if target and model and Path(target).expanduser().resolve() == Path(model).expanduser().resolve():
        yield f"trainer.export_dir={target} would overwrite the model that the run starts from."


def _unsplittable_models(config: Config, layout: Layout) -> Iterator[str]:
    """Yield why a model cannot use sequence parallelism. The workers check a model that is not downloaded yet."""
    for role, placement in layout.roles.items():
        model = local_model_config(model_of(config, role)) if placement.split.size > 1 else None
        ulysses, ring = placement.split.ulysses, placement.split.ring
        if model and (problem := split_obstacle(model, ulysses, role_spec(role).key, ring)):
            yield problem


def _missing_models(config: Config) -> Iterator[str]:
    paths = {"actor_rollout_ref.model.path": config.actor_rollout_ref.model.path}
    if config.needs_critic and config.critic.model.path:
        paths["critic.model.path"] = config.critic.model.path
    if config.reward_model.enable:
        paths["reward_model.model.path"] = config.reward_model.model.path
    for name, teacher in config.distillation.teachers.items() if teacher_roles(config) else ():
        paths[f"{TEACHERS_KEY}.{name}.model_path"] = teacher.model_path
    for name, path in paths.items():
        if path is None:
            advice = " To try hpo without a model or data of your own, use --config-name quickstart."
            yield f"{name} is not set.{advice * (config.kind != 'sft')}"
        elif problem := model_obstacle(name, path):
            yield problem
    adapters = {"actor_rollout_ref": config.actor_rollout_ref.model.lora_adapter_path}
    adapters["critic"] = config.critic.model.lora_adapter_path if config.needs_critic else None
    for name, path in adapters.items():
        if path and is_local_path(path) and not (Path(path).expanduser() / "adapter_config.json").is_file():
            yield f"{name}.model.lora_adapter_path: {path} is not a folder with an adapter_config.json."


def model_obstacle(key: str, path: str) -> str | None:
    """Say why a model's path cannot be loaded, as far as that shows without the hub."""
    if shards := verl_shards(Path(path).expanduser()):
        return (
            f"{key}: {path} is a verl checkpoint, which hpo cannot read. Make a Hugging Face folder of it with "
            f"verl's own `python -m verl.model_merger merge --local_dir {shards} ...`, and name that."
        )
    if is_local_path(path) and not (Path(path).expanduser() / "config.json").is_file():
        return f"{key}: {path} is not a folder with a config.json."
    return None


def verl_shards(path: Path) -> Path | None:
    """Return the folder of verl's own weight files, if `path` is that folder, lies above it, or is its huggingface/."""
    if any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin")):
        return None
    steps = sorted(path.glob("global_step_*/actor"), key=lambda step: (len(str(step)), step), reverse=True)
    for folder in (path, path / "actor", *steps, *[path.parent] * (path.name == "huggingface")):
        if any(folder.glob("model_world_size_*_rank_*.pt")) or (folder / "dist_ckpt").is_dir():
            return folder
    return None


def _names_no_data(source: str) -> bool:
    path = Path(source).expanduser()
    matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    return source_kind(source) == "file" and not path.exists() and not any(matches)


def _files(*sources: str | None) -> list[str]:
    return [source for source in sources if source and names_a_file(source)]


def _missing_files(config: Config) -> Iterator[str]:
    data = config.data
    if not data.train_files and not config.trainer.val_only:
        yield "data.train_files is not set."
    rollout = config.actor_rollout_ref.rollout
    tools = rollout.multi_turn
    tool_sources = [re.sub(r":\w+$", "", source) for source in tools.tools]
    absent = [s for s in data.train_files + data.val_files if _names_no_data(s) and not data.custom_cls.path]
    files = {
        "data.train_files": [s for s in data.train_files if s in absent and not config.trainer.val_only],
        "data.val_files": [s for s in data.val_files if s in absent],
        "data.custom_cls.path": _files(data.custom_cls.path),
        "data.sampler.class_path": _files(data.sampler.class_path),
        "plugins": _files(*config.plugins),
        "custom_reward_function.path": _files(config.custom_reward_function.path),
        "reward_model.manager_path": _files(config.reward_model.manager_file),
        "actor_rollout_ref.rollout.agent.path": _files(rollout.agent.path),
        "actor_rollout_ref.rollout.agent.agent_loop_config_path": [
            *filter(None, [rollout.agent.agent_loop_config_path])
        ],
        "actor_rollout_ref.rollout.multi_turn": [
            *_files(*tool_sources, tools.function_tool_path),
            *filter(None, [tools.tool_config_path, tools.interaction_config_path]),
        ],
    }
    for name, sources in files.items():
        for source in sources:
            if not Path(source).expanduser().is_file():
                reason = "is a folder. List its files" if Path(source).expanduser().is_dir() else "does not exist"
                yield f"{name}: {source} {reason}."


def _missing_packages(config: Config) -> Iterator[str]:
    trackers = [name for name in config.trainer.logger if name not in ("console", "file")]
    needs = [(name, name, f"trainer.logger={name}") for name in trackers]
    sources = [] if config.data.custom_cls.path else config.data.train_files + config.data.val_files
    needs += [("datasets", "hub", f"{s} is not a file here, and the hub") for s in sources if source_kind(s) == "hub"]
    for module, extra, purpose in needs:
        if importlib.util.find_spec(module) is None:
            yield missing_extra(module, extra, purpose)
