"""Playing a verl agent loop as an `Agent`."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from hpo.agents.agent import Agent
from hpo.agents.episode import Episode, EpisodeFailed, LimitReached
from hpo.agents.trajectory import Trajectory
from hpo.agents.verl.agent_loop import AgentLoopBase, AgentLoopOutput, DictConfigWrap, ToolListWrap
from hpo.agents.verl.server_manager import Sampling, ServerManager, samples_in
from hpo.config.schema import Config
from hpo.data.rendering import PromptRenderer
from hpo.engines.engine import Generation
from hpo.sandbox import Sandbox
from hpo.tools.loading import load_tools

logger = logging.getLogger(__name__)

_TELLING_CHARACTERS = 32


class LoopAgent(Agent):
    def __init__(self, loop_class: type[AgentLoopBase], kwargs: Mapping[str, Any]) -> None:
        self._class, self._kwargs, self._has_warned = loop_class, dict(kwargs), False

    def prepare(self, config: Config, tokenizer: Any) -> None:
        self._config: Any = copy.deepcopy(config)
        rollout: Any = self._config.actor_rollout_ref.rollout
        data = config.data
        rollout.prompt_length, rollout.response_length = data.max_prompt_length, data.max_response_length
        rollout.multi_turn.format = PromptRenderer(tokenizer, data, tool_format=rollout.multi_turn.format).syntax_name
        if tools := load_tools(rollout.multi_turn, Sandbox(**asdict(config.sandbox))):
            self._kwargs["tools"] = ToolListWrap([*tools.values()])
        if init_class := getattr(self._class, "init_class", None):  # Up to verl 0.6, loops set themselves up in this.
            init_class(config=self._config, tokenizer=tokenizer, processor=None, **self._kwargs)

    async def run(self, episode: Episode) -> None:
        server, params = ServerManager(episode), episode.params
        loop = self._class(
            trainer_config=DictConfigWrap(self._config),
            server_manager=server,
            tokenizer=episode.tokenizer,
            processor=None,
            dataset_cls=None,
            data_config=DictConfigWrap(self._config.data),
            **self._kwargs,
        )
        sampling = {"temperature": params.temperature, "top_p": params.top_p, "top_k": params.top_k}
        # Loops append to `raw_prompt`, which the group shares.
        row = copy.deepcopy(episode.prompt.fields | {"raw_prompt": [*episode.prompt.messages]})
        try:
            result = await loop.run(sampling | {"repetition_penalty": 1.0, "logprobs": True}, **row)
        except LimitReached:
            for context, generation in server.earlier_turns():
                episode.add_turn(context, generation)
            raise
        outputs = result if isinstance(result, list) else [result]
        if not outputs or not all(isinstance(each, AgentLoopOutput) for each in outputs):
            raise EpisodeFailed(f"{self._class.__name__}.run must return an AgentLoopOutput, not {result!r:.200}.")
        recorded = set[Generation]()
        try:
            for output in outputs:
                self._train(episode, output, server.samplings, recorded)
        finally:  # The transcript may be full before the last output.
            _take_results(episode, outputs[-1])

    def metrics(self, groups: Sequence[Sequence[Trajectory]], validation: bool) -> dict[str, float]:
        values: dict[str, list[float]] = {}
        for trajectory in (each for group in groups for each in group if not validation):
            for name, value in trajectory.info.get("agent_loop_metrics", {}).items():
                values.setdefault(f"agent_loop/{name}/mean", []).append(value)
        return {name: float(np.mean(each)) for name, each in values.items()}

    def _train(
        self, episode: Episode, output: AgentLoopOutput, samplings: list[Sampling], recorded: set[Generation]
    ) -> None:
        """Record the samples that the output marks, but for those that an earlier output has had."""
        if len(output.response_mask) != len(output.response_ids):
            raise EpisodeFailed("An AgentLoopOutput's response_mask and response_ids differ in length.")
        ids = np.array([*output.prompt_ids, *output.response_ids], np.int64)
        mask = np.array([*[0] * len(output.prompt_ids), *output.response_mask], np.bool_)
        found, unexplained = [*_marked(samplings, ids, mask)], mask.copy()
        for sampling, marks in found:
            unexplained[len(sampling.context) :][: len(marks)] = False
        if unexplained.any():
            found = [*self._by_text(episode, samplings, ids[mask & (ids >= 0)])]
        for sampling, marks in found:
            if sampling.generation not in recorded:
                recorded.add(sampling.generation)
                episode.add_turn(*sampling, trained=marks)

    def _by_text(
        self, episode: Episode, samplings: list[Sampling], marked: np.ndarray
    ) -> Iterator[tuple[Sampling, np.ndarray]]:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{self._class.__name__} marks tokens that were not sampled as they stand in its output. The samples "
                "that it quotes are trained instead, each in the context that it was sampled in."
            )
        text = episode.tokenizer.decode(marked, skip_special_tokens=True)
        for sampling in samplings:
            ids = sampling.generation.token_ids
            said = episode.tokenizer.decode(ids, skip_special_tokens=True).strip()
            start = text.rfind(said[:_TELLING_CHARACTERS])  # The loop may have cut the end of its last sample.
            if said and start >= 0 and (said in text or said.startswith(text[start:].rstrip())):
                yield sampling, np.ones(len(ids), np.bool_)


def _marked(samplings: list[Sampling], ids: np.ndarray, mask: np.ndarray) -> Iterator[tuple[Sampling, np.ndarray]]:
    for sampling, length in samples_in(samplings, ids):
        if (marks := np.trim_zeros(mask[len(sampling.context) :][:length], "b")).any():
            yield sampling, marks


def _take_results(episode: Episode, output: AgentLoopOutput) -> None:
    trajectory, extra = episode.trajectory, dict(output.extra_fields)
    if output.reward_score is not None and trajectory.turns:
        episode.reward(output.reward_score)
    trajectory.extras |= extra.pop("reward_extra_info", None) or {}
    metrics = output.metrics if isinstance(output.metrics, dict) else asdict(output.metrics)
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    trajectory.info |= {"num_turns": output.num_turns, **extra, "agent_loop_metrics": numbers}
