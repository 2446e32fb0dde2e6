"""The parts of a job that plays episodes: its agents, its rewards and its engine."""

from contextlib import ExitStack, closing
from functools import cached_property

from hpo.agents.choosing import Agents
from hpo.checkpoint.resuming import Resume
from hpo.collect.rollout import Rollout
from hpo.data.dataset import PromptDataset
from hpo.data.readers import Record
from hpo.data.rendering import PromptRenderer
from hpo.engines import EngineSetup
from hpo.errors import ConfigError, DataError
from hpo.models.loading import end_token_ids
from hpo.plan.roles import REWARD_MODEL
from hpo.plan.run_plan import RunPlan
from hpo.rewards.learned_reward import LearnedReward, RewardInputs
from hpo.rewards.managers import AbstractRewardManager
from hpo.rewards.scoring import NoScorer, Scorer
from hpo.rewards.setup import (
    build_reward_manager,
    check_rows_can_be_scored,
    check_rows_suit_manager,
    rules_can_validate,
    start_reward_function,
    why_unscored,
)
from hpo.tracking.terminal import warn
from hpo.trainer.job import Job
from hpo.workers.actor import ActorWeights
from hpo.workers.role import Role


class SamplingJob(Job):
    def __init__(self, plan: RunPlan, resources: ExitStack) -> None:
        super().__init__(plan, resources)
        config = self._config
        self._agents = resources.enter_context(closing(Agents(config, self._tokenizer)))
        function = resources.enter_context(closing(start_reward_function(config)))
        self._manager = build_reward_manager(config, self._tokenizer, function)
        if isinstance(self._manager, AbstractRewardManager):
            resources.callback(self._manager.close)
        padding = (self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0)
        self._pad_token_id = next(token for token in padding if token is not None)
        self._rules = Scorer(self._manager, config.reward_model, self._pad_token_id)
        self._escapes = config.actor_rollout_ref.rollout.agent.escape_control_tokens
        reward = config.reward_model
        self._reward_inputs = RewardInputs(reward, self._tokenizer, self._escapes) if reward.enable else None
        self._validation_rules: Scorer | None = self._rules  # None if the reward model scores the validation too.

    def _dataset(self, records: list[Record], training: bool, kind: str | None = None) -> PromptDataset:
        check_rows_suit_manager(records, self._manager, self._config.data.prompt_key)
        remark = self._choose_scorer(records, training)
        has_own_reward = self._reward_inputs or self._config.custom_reward_function.path
        if has_own_reward and all(map(self._agent_gives_rewards, records)):
            remark = (
                f"The agent rewards them all, so the reward {'model' if self._reward_inputs else 'function'} is unused."
            )
        dataset = PromptDataset(
            records,
            self._tokenizer,
            self._config.data,
            lambda row: self._agents.for_row(row).prompt_tools(),
            self._vision,
            self._tool_format,
        )
        self._describe_data(dataset, kind or ("Training" if training else "Validation"), "prompts", remark)
        return dataset

    def _choose_scorer(self, records: list[Record], training: bool) -> str | None:
        """Settle what scores these rows, and check that it can. Return a remark for the user, or None."""
        unrewarded = [record for record in records if self._agent_gives_rewards(record) is False]
        if self._reward_inputs:
            if training:
                return None
            if not rules_can_validate(records, self._config):
                self._validation_rules = None
            return f"The reward {'function' if self._validation_rules else 'model'} scores them."
        if not (reason := why_unscored(unrewarded, self._config)):
            return check_rows_can_be_scored(unrewarded, self._config)
        nothing = NoScorer(self._manager, self._config.reward_model, self._pad_token_id)
        if training:
            self._rules = nothing
        else:
            self._validation_rules = nothing
        if any(record.fields["reward_model"].get("ground_truth") is not None for record in unrewarded):
            warn(f"some rows have a ground truth, but none is scored. {reason}")
        return f"They are not scored, since no reward function is set and the default ones do not suit them ({reason})"

    def _agent_gives_rewards(self, record: Record) -> bool | None:
        try:
            return self._agents.for_row(record.fields).gives_rewards
        except ConfigError as error:
            raise DataError(f"{record.place}: agent_name: {error}") from None

    @cached_property
    def _scorer(self) -> Scorer:
        """The scorer for training episodes."""
        if not self._reward_inputs:
            return self._rules
        role = self._role(REWARD_MODEL, self._reward_inputs.marks_response)
        learned = LearnedReward(self._reward_inputs, role, self._passes.reward_model)
        return Scorer(self._manager, self._config.reward_model, self._pad_token_id, learned.score)

    def _rollout(self, actor: Role | None, scorer: Scorer) -> Rollout:
        """Start the engine and the episodes' event loop. Without an actor, the engine reads the weights itself."""
        config, model = self._config, self._config.actor_rollout_ref.model
        self._say_if_not_packed()
        setup = EngineSetup(config=config, layout=self._layout, tokenizer=self._tokenizer, weights_follow=bool(actor))
        engine = self._launcher.start_engine(setup, actor.workers if actor else None)
        renderer = PromptRenderer(self._tokenizer, config.data, None, self._escapes, self._vision, self._tool_format)
        rollout = Rollout(config, engine, self._agents, scorer, end_token_ids(model, self._tokenizer), renderer)
        self._make_room = rollout.make_room
        return self._resources.enter_context(closing(rollout))

    def _fixed_rollout(self, resume: Resume | None, scorer: Scorer, actor: Role | None = None) -> Rollout:
        """Start an engine whose weights never change. Only a checkpoint or an adapter needs an actor to load them."""
        if not (actor or resume or self._config.actor_rollout_ref.model.lora_adapter_path):
            return self._rollout(None, scorer)
        actor = actor or self._trained_actor(resume)
        rollout = self._rollout(actor, scorer)
        self._give_weights(rollout, actor, resume.state.step if resume else 0)
        return rollout

    @staticmethod
    def _give_weights(rollout: Rollout, actor: Role, version: int) -> None:
        rollout.suspend()
        rollout.resume_with(ActorWeights(actor.workers), version)
