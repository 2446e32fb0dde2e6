"""The classes that a verl agent loop subclasses and returns, under verl's names."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpo.agents.chat_log import Message
from hpo.agents.verl.server_manager import ServerManager
from hpo.data.message_parts import images_in
from hpo.images.picture import Picture
from hpo.registry import AGENTS

register = AGENTS.register
AsyncLLMServerManager = ServerManager
Ids = list[int]
LogProbs = list[float] | None


class DictConfigWrap(NamedTuple):
    config: Any


class ToolListWrap(NamedTuple):
    tools: list[Any]


class MergeResult(NamedTuple):
    token_ids: Ids


@dataclass(kw_only=True)
class AgentLoopMetrics:
    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    compute_score: float = 0.0
    num_preempted: int = -1


@dataclass(kw_only=True)
class AgentLoopOutput:
    prompt_ids: Ids
    response_ids: Ids
    response_mask: Ids  # 1 on the tokens to train.
    reward_score: float | None = None
    num_turns: int = 0
    metrics: AgentLoopMetrics | dict[str, Any] = field(default_factory=dict)
    extra_fields: dict[str, Any] = field(default_factory=dict)
    # hpo has these from the engine and the episode, and does not read the loop's copies.
    response_logprobs: LogProbs = None
    routed_experts: Any = None
    multi_modal_data: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    mm_processor_output: Any = None


class AgentLoopBase(ABC):
    """One episode's loop. It samples with `self.server_manager.generate`, and returns the tokens to train."""

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: ServerManager,
        tokenizer: Any,
        processor: Any = None,
        dataset_cls: Any = None,
        data_config: DictConfigWrap | None = None,
        **kwargs: Any,
    ) -> None:
        self.config, self.server_manager = trainer_config.config, server_manager
        self.tokenizer, self.processor, self.dataset_cls = tokenizer, processor, dataset_cls
        self.rollout_config, self.data_config = self.config.actor_rollout_ref.rollout, self.config.data
        self.apply_chat_template_kwargs = self.data_config.apply_chat_template_kwargs
        self.mm_processor_kwargs = self.data_config.mm_processor_kwargs
        self.loop = asyncio.get_running_loop()

    @abstractmethod
    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput | list[AgentLoopOutput]:
        """Play the episode. `kwargs` are the row's columns, with its messages as `raw_prompt`."""

    async def process_multi_modal_info(self, messages: list[Message]) -> dict[str, Any]:
        images = [each.to_pil() if isinstance(each, Picture) else each for each in images_in(messages)]
        return {"images": images} if images else {}

    process_vision_info = process_multi_modal_info

    async def apply_chat_template(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        images: list[Any] | None = None,
        videos: None = None,
        remove_system_prompt: bool = False,
    ) -> Ids:
        tokens = self.server_manager.chat_tokens
        if remove_system_prompt:
            return await tokens.without_opening(messages, images)
        return await tokens.whole(messages, tools, images)

    async def ct_build_initial_tokens(
        self, messages: list[Message], tools: list[Any] | None = None, images: list[Any] | None = None, **media: Any
    ) -> Ids:
        return await self.server_manager.chat_tokens.whole(messages, tools, images)

    async def ct_merge_assistant_token(
        self,
        runtime_token_ids: Ids,
        assistant_token_ids: Ids,
        response_mask: Ids,
        response_logprobs: LogProbs = None,
        assistant_logprobs: LogProbs = None,
    ) -> tuple[MergeResult, Ids, LogProbs]:
        if assistant_logprobs is not None:
            response_logprobs = [*(response_logprobs or ()), *assistant_logprobs]
        mask = [*response_mask, *[1] * len(assistant_token_ids)]
        return MergeResult([*runtime_token_ids, *assistant_token_ids]), mask, response_logprobs

    async def ct_merge_context_msg(
        self,
        previous_messages: list[Message],
        updated_messages: list[Message],
        runtime_token_ids: Ids,
        response_mask: Ids,
        response_logprobs: LogProbs = None,
        tools: list[Any] | None = None,
    ) -> tuple[MergeResult, Ids, LogProbs]:
        tokens = self.server_manager.chat_tokens
        added = await tokens.after_reply(updated_messages, len(previous_messages), runtime_token_ids[-1], tools)
        log_probs = None if response_logprobs is None else [*response_logprobs, *[0.0] * len(added)]
        return MergeResult([*runtime_token_ids, *added]), [*response_mask, *[0] * len(added)], log_probs

    ct_merge_non_assistant_msg = ct_merge_context_msg
