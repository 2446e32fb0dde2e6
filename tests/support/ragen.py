"""RAGEN's commands at a small size, and a tiny model that knows its format."""

import random

from recipe.ragen.loading import load_ragen_config
from recipe.ragen.match import Match
from recipe.ragen.prompts import Prompter
from recipe.ragen.settings import new_game, read_settings, read_tag
from tests.support.recipes import fitted_model

PROXY = "agent_proxy"
SHOPPING = [
    "custom_envs.WebShop.env_config.dataset=generated",
    f"{PROXY}.max_actions_per_turn=3",
    f"{PROXY}.enable_think=false",
]


def groups(split, size, **counts):
    name = f"es_manager.{split}"
    mix = [f"{name}.env_configs.tags=[{','.join(counts)}]", f"{name}.env_configs.n_groups={[*counts.values()]}"]
    return [f"{name}.env_groups={sum(counts.values())}", f"{name}.group_size={size}", *mix]


def settings_of(*overrides):
    return read_settings(load_ragen_config(overrides).actor_rollout_ref.rollout.agent.kwargs)


def fitted_shopper(tokenizer, folder):
    """For the first training problem, it finds the product, and buys it half of the time."""
    settings = settings_of(*SHOPPING)
    tag = read_tag(settings, "WebShop")
    match = Match(new_game("WebShop", tag), tag.max_actions_per_traj, settings.seed.train, validation=False)
    prompt, product = Prompter(settings.agent_proxy, tag).messages(match, []), match.game.goal.product
    found = f"<answer>search[{product.title}]||click[{product.asin}]"
    rows = [{"prompt": prompt, "demonstration": f"{found}{end}</answer>"} for end in ("", "||click[buy now]")]
    return fitted_model(tokenizer, rows, folder, 150)


def fitted_player(tokenizer, folder):
    """It answers in the format, with Up or with an action that no game knows."""
    settings = settings_of()
    draw, rows = random.Random(0), []
    for seed in range(60):
        tag = read_tag(settings, name := draw.choice(["SimpleSokoban", "FrozenLake", "Bandit"]))
        settings.agent_proxy.enable_think = thinks = seed % 3 > 0
        match = Match(new_game(name, tag), 10, seed, validation=False)
        actions = draw.choices(["Up", "Q"], k=draw.randint(1, 2))
        replies = [f"{'<think>k</think>' * thinks}<answer>{action}</answer>" for action in actions]
        for _ in replies[1:]:
            match.play([])
        rows.append(
            {"prompt": Prompter(settings.agent_proxy, tag).messages(match, replies), "demonstration": replies[-1]}
        )
    return fitted_model(tokenizer, rows, folder, 200)
