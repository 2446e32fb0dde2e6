"""Running a manager in verl's newer form, whose async `run_single` scores one sample."""

import asyncio
import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hpo.background import BackgroundLoop, in_daemon_thread
from hpo.config.schema import Config
from hpo.errors import ConfigError, user_traceback
from hpo.plugins.parameters import may_read
from hpo.protocol import DataProto, object_column
from hpo.rewards.functions import Failure, RewardFunction
from hpo.rewards.in_processes import FunctionInProcesses
from hpo.rewards.managers.built_in import NaiveRewardManager
from hpo.rewards.on_event_loop import FunctionOnEventLoop

_OF_A_REWARD_MODEL = ("reward_router_address", "reward_model_tokenizer")  # hpo's has no server to address.


class PerSampleManager(NaiveRewardManager):
    scope = "group"

    def __init__(self, manager_class: Any, config: Config, tokenizer: Any, function: RewardFunction) -> None:
        super().__init__(tokenizer, 0, function, config.data.reward_fn_key)
        self._name, self._timeout = manager_class.__name__, config.reward_model.timeout
        _check(manager_class, config)
        places = config.reward_model.max_concurrency
        if config.custom_reward_function.path and isinstance(function, FunctionInProcesses):
            places = min(places, function.concurrency)  # A wait for a process must not count toward the time limit.
        self._places = asyncio.Semaphore(places)
        manager_class._class_initialized = False  # An earlier run in this process may have had other settings.

        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            return await in_daemon_thread(lambda: function(*args, **kwargs))

        async def build() -> Any:  # On the loop, since such a manager keeps the loop that it was built on.
            as_written = awaitable if isinstance(function, FunctionOnEventLoop) else function
            absent = {name: None for name in _OF_A_REWARD_MODEL if name in inspect.signature(manager_class).parameters}
            return manager_class(
                config=_as_verl_has_it(config), tokenizer=tokenizer, compute_score=as_written, **absent
            )

        self._loop = BackgroundLoop("hpo-reward-manager")
        try:
            self._manager = self._loop.run(build())
        except BaseException:
            self.close()
            raise

    def score_rows(self, data: DataProto) -> list[Any]:
        infos = [info or {} for info in data.non_tensor_batch.get("extra_info", [None] * len(data))]
        # verl's managers copy these two columns into extra_info, where hpo has put the values already.
        data.non_tensor_batch["__num_turns__"] = object_column(info.get("num_turns", 2) for info in infos)
        data.non_tensor_batch["reward_scores"] = object_column(info.get("rollout_reward_scores", {}) for info in infos)
        futures = [self._loop.submit(self._score(data[row : row + 1])) for row in range(len(data))]
        return [future.result() for future in futures]

    async def _score(self, sample: DataProto) -> Any:
        async with self._places:
            limit = asyncio.timeout(self._timeout)
            try:
                async with limit:
                    result = await self._manager.run_single(sample)
            except (Exception, SystemExit) as error:
                late = f"{self._name}.run_single timed out after {self._timeout:g} s (reward_model.timeout)."
                return Failure(late if limit.expired() else user_traceback(error))
        if not isinstance(result, Mapping) or "reward_score" not in result:
            return Failure(f"{self._name}.run_single must return a dict with reward_score, not {result!r:.200}")
        return {**(result.get("reward_extra_info") or {}), "score": result["reward_score"]}

    def close(self) -> None:
        self._loop.close()


def _check(manager_class: Any, config: Config) -> None:
    name = manager_class.__name__
    if hasattr(manager_class, "assemble_rm_scores"):
        raise ConfigError(f"hpo would not call {name}.assemble_rm_scores. For a reward a token, write a batch manager.")
    if config.reward_model.overlong_buffer.enable and not may_read(manager_class, "overlong_buffer_cfg"):
        raise ConfigError(f"The {name} manager has no overlong buffer. Set reward_model.reward_manager=dapo.")


def _as_verl_has_it(config: Config) -> DictConfig:
    """Return the configuration with the reward's keys also under `reward`, where such managers look for them."""
    tree = asdict(config)
    reward = tree["reward_model"]
    if reward["overlong_buffer"]["enable"]:
        buffer = {"overlong_buffer_cfg": reward["overlong_buffer"], "max_resp_len": config.data.max_response_length}
        reward["reward_kwargs"] = buffer | reward["reward_kwargs"]
    tree["reward"] = reward | {"reward_model": reward, "custom_reward_function": tree["custom_reward_function"]}
    return OmegaConf.create(tree)
