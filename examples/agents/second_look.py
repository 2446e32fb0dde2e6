"""A whole agent: the model answers, then is asked to check. Only the second answer is rewarded.

python -m hpo.trainer.main_ppo --config-name quickstart \
    actor_rollout_ref.rollout.agent.path=examples/agents/second_look.py \
    data.max_response_length=128 actor_rollout_ref.rollout.agent.max_turn_tokens=12
"""

import re

from hpo.agents import Agent, Chat


class SecondLook(Agent):
    gives_rewards = True

    async def run(self, episode):
        chat = Chat(episode)
        await chat.reply()
        chat.add("user", "Check it, and give the number alone.")
        answer = await chat.reply(stop=["\n"])
        episode.reward(re.findall(r"\d+", answer)[-1:] == [episode.prompt.label])
