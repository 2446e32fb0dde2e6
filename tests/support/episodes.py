"""Agents played through the controller's own `Rollout`, against a model whose replies a test writes."""

import inspect
from contextlib import closing

from hpo.agents import Prompt, StopReason
from hpo.agents.choosing import Agents
from hpo.collect.rollout import Rollout
from hpo.data.message_parts import images_in
from hpo.data.rendering import PromptRenderer
from hpo.registry import AGENTS, REWARD_MANAGERS
from hpo.rewards.scoring import Scorer
from tests.support import scripted, tiny
from tests.support.runs import ROLLOUT, quick_config

AGENT, TURNS = f"{ROLLOUT}.agent", f"{ROLLOUT}.multi_turn"


class Speaker(scripted.ScriptedEngine):
    """`script` is each turn's reply, or a function of the request. Text gets the end token; ids are as they are."""

    takes_images = True

    def __init__(self, script, tokenizer):
        super().__init__(script)
        self._tokenizer = tokenizer

    async def generate(self, request):
        self.requests.append(request)
        turn = int(request.request_id.split("/")[2])
        reply = self.script(request) if callable(self.script) else self.script[turn % len(self.script)]
        reply = await reply if inspect.isawaitable(reply) else reply
        ids = [*self._tokenizer.encode(reply, add_special_tokens=False), tiny.END] if isinstance(reply, str) else reply
        room = request.params.max_tokens
        return scripted.generation(ids[:room], self.version, StopReason.LENGTH if len(ids) > room else StopReason.STOP)


def register(part):
    AGENTS.parts[name := f"test-{id(part)}"] = part
    return f"{AGENT}.name={name}"


def play(tokenizer, part, script, *overrides, reward=lambda **_: 7.0, config=None, draw=0, vision=None, **fields):
    """One group, on `messages` or else the question "Q?". Returns its samples and the engine's requests."""
    config = config or quick_config([*([register(part)] if part else []), "data.max_response_length=4000", *overrides])
    rollout = config.actor_rollout_ref.rollout
    renderer = PromptRenderer(
        tokenizer, config.data, None, rollout.agent.escape_control_tokens, vision, rollout.multi_turn.format
    )
    messages = fields.pop("messages", [{"role": "user", "content": "Q?"}])
    columns = {"data_source": "toy", "reward_model": {"ground_truth": "12"}, "extra_info": {}} | fields
    prompt = Prompt(
        renderer.encode_texts([renderer.render(messages)])[0], columns, "row 1", messages, images=images_in(messages)
    )
    manager = REWARD_MANAGERS.get(config.reward_model.reward_manager)(tokenizer, compute_score=reward)
    engine, scorer = Speaker(script, tokenizer), Scorer(manager, config.reward_model, tiny.END)
    with closing(
        Rollout(
            config, engine, Agents(config, tokenizer), scorer, frozenset({tiny.END, tokenizer.eos_token_id}), renderer
        )
    ) as rollout:
        group = rollout.wait_for(rollout.play(draw, prompt))
        scorer.score_if_batch_scope([group])
    return group.samples, engine.requests


def trained_text(tokenizer, sample):
    return [tokenizer.decode(row.response_ids[row.sampled]) for row in sample.trajectory.rows]


def whole_text(tokenizer, sample):
    return [tokenizer.decode([*row.prompt_ids, *row.response_ids]) for row in sample.trajectory.rows]
