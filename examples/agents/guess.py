"""An environment that needs no data.

python -m hpo.trainer.main_ppo --config-name quickstart actor_rollout_ref.rollout.agent.path=examples/agents/guess.py \
    data.train_files=generated:blank/guess/64 data.val_files=generated:blank/guess/16 \
    data.max_response_length=128 actor_rollout_ref.rollout.agent.max_turn_tokens=8 \
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=4
"""

import random
import re

from hpo.agents import Environment, Step


class GuessTheNumber(Environment):
    def reset(self, prompt, seed):
        self.secret = random.Random(seed).randint(1, 9)
        return "Guess my number, from 1 to 9."

    def step(self, action):
        found = re.search("[1-9]", action)
        if not found:
            return Step("Say a digit.", reward=-0.1)
        if int(found[0]) == self.secret:
            return Step(reward=1, done=True)
        return Step("Higher." if int(found[0]) < self.secret else "Lower.")
