"""A game for the RAGEN recipe. recipe/ragen/README.md has the command that trains on it."""

import random

from recipe.ragen.games import Game, Outcome, register_game


@register_game("counter")
class Counter(Game):
    actions = ("Add", "Subtract")

    def __init__(self, distance=3):  # From the tag's env_config.
        self.distance = distance

    def reset(self, seed, validation=False):
        draw = random.Random(seed)
        self.value = draw.randint(10, 20)
        self.target = self.value + draw.choice([-1, 1]) * draw.randint(1, self.distance)

    def step(self, action):
        self.value += 1 if action == "Add" else -1
        won = self.value == self.target
        return Outcome(reward=float(won), done=won, success=won)

    def render(self):
        return f"The counter is at {self.value}. Bring it to {self.target}."
