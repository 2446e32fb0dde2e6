import os
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from hpo.errors import ConfigError
from recipe.ragen.games import GAMES

LAKE_NAMES = {"P": "player", "_": "empty", "O": "hole", "G": "goal", "X": "player in hole", "√": "player on goal"}
PLAY = """
import random, sys
from recipe.ragen.games import GAMES

games = [GAMES.get(name)() for name in ("bandit", "frozen_lake", "webshop")]
assert not {"torch", "gymnasium", "bm25s", "rapidfuzz", "Stemmer"} & set(sys.modules)
games[2:] = GAMES.get("sokoban")(num_boxes=2), GAMES.get("webshop")(dataset="generated")
untouched = random.getstate()
for game in games:
    for seed in range(-2, 10):
        game.reset(seed, validation=seed % 2 == 0)
        draw = random.Random(seed)
        for turn in range(10):
            print(ascii(text := game.render()))
            links = text.rpartition("search[<words>], ")[2].split(", ") if "click[" in text else []
            outcome = game.step(draw.choice(game.actions or links or [f"search[{text[:60]}]"]))
            print(outcome)
            if outcome.done:
                break
assert random.getstate() == untouched
"""


def test_games_start_light_and_play_alike_in_every_process():
    def play(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", PLAY], env=environment, cwd=Path(__file__).parents[3])

    first = play("1")
    assert b"'success_purchase': 1.0" in first and first == play("2")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bandit", {"lo_arm_name": ""}),
        ("bandit", {"lo_arm_name": 3}),
        ("bandit", {"hi_arm_name": "phoenix"}),
        ("bandit", {"lo_arm_score": "0.1"}),
        ("bandit", {"hi_arm_hiscore": float("nan")}),
        ("bandit", {"hi_arm_hiscore_prob": 1.5}),
        ("sokoban", {"dim_x": 6.5}),
        ("sokoban", {"dim_x": 4, "dim_y": 4}),
        ("sokoban", {"dim_y": None}),
        ("sokoban", {"num_boxes": True}),
        ("sokoban", {"num_boxes": 8}),
        ("sokoban", {"max_steps": 0}),
        ("sokoban", {"search_depth": 3, "num_boxes": 2}),
        ("sokoban", {"grid_lookup": "#_O"}),
        ("sokoban", {"grid_lookup": {7: "Z"}}),
        ("sokoban", {"grid_lookup": {0: "X"}}),
        ("sokoban", {"grid_lookup": {0: None}}),
        ("sokoban", {"grid_lookup": {0: ""}}),
        ("sokoban", {"grid_vocab": {"#": "wall"}}),
        ("frozen_lake", {"grid_vocab": LAKE_NAMES, "grid_lookup": {0: "@"}}),
        ("frozen_lake", {"grid_vocab": LAKE_NAMES, "grid_lookup": {2: "G", 3: "O"}}),
        ("frozen_lake", {"size": 1}),
        ("frozen_lake", {"p": -0.1}),
        ("frozen_lake", {"is_slippery": "no"}),
        ("webshop", {"dataset": "smal"}),
        ("webshop", {"data_dir": 3}),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, settings):
    with pytest.raises(ConfigError, match=rf"env_config\.{next(iter(settings))} "):
        GAMES.get(name)(**settings)


def test_settings_may_be_omegaconf_nodes():
    settings = OmegaConf.create({"grid_lookup": {0: "P"}, "grid_vocab": LAKE_NAMES})
    assert GAMES.get("frozen_lake")(**settings).legend() == GAMES.get("frozen_lake")().legend()


@pytest.mark.parametrize(
    ("name", "module"),
    [("frozen_lake", "gymnasium"), ("webshop", "bm25s"), ("webshop", "rapidfuzz"), ("webshop", "Stemmer")],
)
def test_a_missing_extra_is_reported_at_start_up(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    game = GAMES.get(name)()
    with pytest.raises(ConfigError, match=rf"needs the {module} package.*\[ragen\]"):
        game.prepare()
