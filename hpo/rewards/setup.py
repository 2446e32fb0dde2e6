"""Building the configured reward function and manager, and checking at start-up that they suit the data."""

import inspect
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from hpo.config.schema import Config, RewardConfig
from hpo.data.message_parts import text_of
from hpo.data.readers import Record
from hpo.data.rendering import as_messages
from hpo.errors import ConfigError, DataError, as_config_error
from hpo.plugins import import_object
from hpo.rewards.functions import FunctionSource, RewardFunction, held_function
from hpo.rewards.in_processes import FunctionInProcesses
from hpo.rewards.managers import AbstractRewardManager, get_reward_manager_cls
from hpo.rewards.managers.abstract import only_calls_function
from hpo.rewards.managers.gdpo import GDPORewardManager
from hpo.rewards.managers.per_sample import PerSampleManager
from hpo.rewards.on_event_loop import FunctionOnEventLoop
from hpo.rewards.scorers import exact_match, programs, scorer_for
from hpo.sandbox import Sandbox

logger = logging.getLogger(__name__)

_MOST_DEFAULT_PROCESSES = 8


def _manager_class(config: Config) -> Any:
    name, file = config.reward_model.reward_manager, config.reward_model.manager_file
    if not isinstance(found := import_object(file, name) if file else get_reward_manager_cls(name), type) and file:
        raise ConfigError(f"{name} in {file} is not a class.")
    return found


def _calls_function(config: Config) -> bool:
    return only_calls_function(_manager_class(config))


def start_reward_function(config: Config) -> RewardFunction:
    custom, reward = config.custom_reward_function, config.reward_model
    processes = reward.num_workers or min(os.cpu_count() or 1, _MOST_DEFAULT_PROCESSES)
    source, timeout, sandbox = FunctionSource(), reward.timeout, Sandbox(**asdict(config.sandbox))
    if custom.path is not None:
        plugins, held = tuple(config.plugins), held_function(custom.path)
        source = FunctionSource(custom.path, custom.name, custom.reward_kwargs, plugins, config.trainer.seed, held)
    elif sandbox.url or sandbox.local:
        processes = min(processes, sandbox.concurrency)
        source = FunctionSource(kwargs={"sandbox": replace(sandbox, max_concurrent=sandbox.concurrency // processes)})
        timeout += programs.MOST_CASES * sandbox.timeout  # A program that never ends is wrong, and no failed reward.
    function = source.load()
    manager = _manager_class(config)
    if _calls_function(config) and hasattr(manager, "argument_names") and (custom.path or not reward.enable):
        passed_on = reward.reward_kwargs if reward.reward_manager == "batch" else ()
        names, by_position = [*manager.argument_names, *passed_on], getattr(manager, "calls_by_position", False)
        positional, keywords = (names, {}) if by_position else ([], dict.fromkeys(names))
        try:
            inspect.signature(function.func).bind(*positional, **keywords | function.keywords)
        except TypeError as error:
            kind = "arguments" if by_position else "keywords"
            raise ConfigError(
                f"The {reward.reward_manager} manager calls {source.name} in {source.location} with the {kind} "
                f"{', '.join([*names, *custom.reward_kwargs])}, and that fails: {error}."
            ) from None
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function.func).__call__)
    idle_key, kind = ("num_workers", "async") if is_async else ("max_concurrency", "not async")
    if reward[idle_key] != RewardConfig()[idle_key]:
        logger.info(f"reward_model.{idle_key} is unused, because {source.name} is {kind}.")
    if is_async:
        return FunctionOnEventLoop(source, reward.timeout, reward.max_concurrency)
    return FunctionInProcesses(source, timeout, processes)


def build_reward_manager(config: Config, tokenizer: Any, function: RewardFunction) -> Any:
    name = config.reward_model.reward_manager
    arguments = {
        "tokenizer": tokenizer,
        "num_examine": 0,
        "compute_score": function,
        "reward_fn_key": config.data.reward_fn_key,
    }
    manager_class = _manager_class(config)
    if hasattr(manager_class, "run_single") and "__call__" not in dir(manager_class):
        with as_config_error(f"Building the {name} reward manager"):
            return PerSampleManager(manager_class, config, tokenizer, function)
    if manager_class is GDPORewardManager:
        arguments["experiment_name"] = config.trainer.experiment_name
    takes, buffer = inspect.signature(manager_class).parameters, config.reward_model.overlong_buffer
    if "overlong_buffer_cfg" in takes:
        arguments["overlong_buffer_cfg"] = _Settings(asdict(buffer))
        arguments |= {"max_resp_len": config.data.max_response_length} if "max_resp_len" in takes else {}
    elif buffer.enable:
        raise ConfigError(f"The {name} manager has no overlong buffer. Set reward_model.reward_manager=dapo.")
    with as_config_error(f"Building the {name} reward manager"):
        return manager_class(**arguments | config.reward_model.reward_kwargs)


class _Settings(dict[str, Any]):
    """A dict whose keys are also attributes, which is how managers written for verl read their settings."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def prepare_manager(manager: Any) -> None:
    if isinstance(manager, AbstractRewardManager):
        with as_config_error(f"Preparing {type(manager).__name__}"):
            manager.prepare()


def check_rows_suit_manager(records: Sequence[Record], manager: Any, prompt_key: str) -> None:
    if not isinstance(manager, AbstractRewardManager) or type(manager).check_row is AbstractRewardManager.check_row:
        return
    for record in records:
        prompt = "\n".join(map(text_of, as_messages(record.fields[prompt_key])))
        try:
            manager.check_row(record.fields, prompt)
        except DataError as error:
            raise DataError(f"{record.place}: {error}") from None
        except Exception:
            with as_config_error(f"{record.place}: checking the row"):  # Entered only on failure: rows are many.
                raise


def rules_can_validate(records: Sequence[Record], config: Config) -> bool:
    """Return whether the reward function can score these rows. If so, validation prefers it to the reward model."""
    if not _calls_function(config):
        return False  # Such a manager is given the model's scores, and decides for itself.
    if config.custom_reward_function.path is not None:
        check_rows_can_be_scored(records, config)
        return True
    try:
        check_rows_can_be_scored(records, config)
    except DataError:
        return False
    return config.reward_model.reward_manager != "batch"


def why_unscored(records: Sequence[Record], config: Config) -> str | None:
    """Say why the default scorers cannot take these rows, if the job neither asks for a reward nor needs one."""
    algorithm, rollout = config.algorithm, config.actor_rollout_ref.rollout
    has_filter = algorithm.filter_groups.enable or algorithm.group_filters or rollout.rollout_filter_ratio is not None
    if config.learns_from_rewards or (has_filter and config.trains) or config.custom_reward_function.path:
        return None
    try:
        check_rows_can_be_scored(records, config)
    except DataError as error:
        return str(error)
    return None


def check_rows_can_be_scored(records: Sequence[Record], config: Config) -> str | None:
    """Raise for a row that the reward cannot use. Return a remark for the user, or None."""
    if not _calls_function(config):
        return None  # There is no telling which columns any other manager reads.
    uses_defaults = config.custom_reward_function.path is None
    unlabelled = [record for record in records if record.fields["reward_model"].get("ground_truth") is None]
    if unlabelled and (uses_defaults or len(unlabelled) < len(records)):
        raise DataError(
            f"{unlabelled[0].place}: reward_model.ground_truth is missing. For a plain column, set data.label_key."
        )
    if uses_defaults:
        _check_default_scorers(records, config)
    if unlabelled:
        return "No row has a reward_model.ground_truth (or data.label_key), so the reward function gets None."
    return None


def _check_default_scorers(records: Sequence[Record], config: Config) -> None:
    sources, sandbox = set[str](), Sandbox(**asdict(config.sandbox))
    for record in records:
        source, truth = record.fields[config.data.reward_fn_key], record.fields["reward_model"]["ground_truth"]
        try:
            if source in programs.DATA_SOURCES:
                programs.read_cases(truth)
            elif source.startswith(exact_match.SOURCE_PREFIX):
                exact_match.accepted_answers(truth)
            elif not isinstance(truth, str | int | float):
                raise DataError(f"a default scorer needs text or a number as the truth, not {truth!r:.60}.")
            if source not in sources:
                sources.add(source)
                scorer_for(source, sandbox)
        except (ConfigError, DataError) as error:
            raise DataError(f"{record.place}: {error}") from None
