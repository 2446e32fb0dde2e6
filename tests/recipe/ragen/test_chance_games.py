from collections import Counter

import pytest

from recipe.ragen.games import Outcome
from recipe.ragen.games.bandit import Bandit
from recipe.ragen.games.frozen_lake import FrozenLake

STEPS = {"Left": -1, "Down": 1j, "Right": 1, "Up": -1j}


def pull(game, seed, arm):
    game.reset(seed)
    return game.step(arm)


def test_bandit_payouts_and_order():
    game, seen = Bandit(), Counter()
    for seed in range(2000):
        assert pull(game, seed, "Phoenix") == Outcome(0.1, done=True, success=False)
        high = pull(game, seed, "Dragon")
        assert high.done and high.success and high == pull(Bandit(), seed, "Dragon")
        game.reset(seed)
        assert " and ".join(game.actions) in game.render()
        seen[game.actions[0], high.reward] += 1 / 2000
    wanted = {(first, paid): share / 2 for first in game.actions for paid, share in ((1, 0.25), (0, 0.75))}
    assert seen == pytest.approx(wanted, abs=0.03)


@pytest.mark.parametrize(("chance", "paid"), [(0, -2), (1, 3)])
def test_bandit_settings(chance, paid):
    scores = {"lo_arm_score": 0.5, "hi_arm_loscore": -2, "hi_arm_hiscore": 3, "hi_arm_hiscore_prob": chance}
    game = Bandit(lo_arm_name="Trader", hi_arm_name="Librarian", **scores)
    assert [pull(game, 0, arm).reward for arm in ("Trader", "Librarian")] == [0.5, paid]
    assert game.render() == f"Librarian paid {paid}."


def cells(game, symbols):
    lines = game.render().split("\n")
    return {x + y * 1j for y, line in enumerate(lines) for x, symbol in enumerate(line) if symbol in symbols}


def routes(game):
    """The actions that lead to each cell that can be reached."""
    ice, board, queue = cells(game, "P_"), cells(game, "_OG"), [*cells(game, "P")]
    found = {queue[0]: []}
    for cell in queue:
        for action, step in STEPS.items():
            if cell in ice and cell + step in board and cell + step not in found:
                found[cell + step] = [*found[cell], action]
                queue.append(cell + step)
    return found


@pytest.mark.parametrize("settings", [{}, {"size": 6, "p": 0.5}, {"size": 2, "p": 0}])
def test_every_lake_can_be_crossed(settings):
    game = FrozenLake(is_slippery=False, **settings)
    for seed in range(50):
        game.reset(seed)
        (goal,) = cells(game, "G")
        *before, last = [game.step(action) for action in routes(game)[goal]]
        assert all(outcome == Outcome() for outcome in before) and last == Outcome(1, done=True, success=True)
        assert cells(game, "√") == {goal} and not cells(game, "PG")


def test_holes_end_the_game_and_edges_block():
    game = FrozenLake(is_slippery=False)
    game.reset(0)
    hole, route = next((cell, route) for cell, route in routes(game).items() if cell in cells(game, "O"))
    assert [game.step(action) for action in route][-1] == Outcome(0, done=True, success=False)
    assert cells(game, "X") == {hole}

    game = FrozenLake(is_slippery=False, p=1, grid_lookup={"0": "@"})
    game.reset(next(seed for seed in range(99) if game.reset(seed) or game.render().startswith("@")))
    assert game.step("Up") == game.step("Left") == Outcome(effective=False)
    assert game.legend().startswith("Symbols: @ player, _ empty, O hole, G goal")


def test_slips_and_holes_come_at_their_rates():
    game, turns, holes = FrozenLake(), Counter(), 0
    for seed in range(2400):
        game.reset(seed)
        holes += len(cells(game, "O")) / 14 / 2400
        (start,), action = cells(game, "P"), game.actions[seed % 4]
        if 0 < start.real < 3 and 0 < start.imag < 3:
            game.step(action)
            turns[(cells(game, "PX√").pop() - start) / STEPS[action]] += 1
    shares = {turn: count / turns.total() for turn, count in turns.items()}
    assert shares == pytest.approx({1: 1 / 3, 1j: 1 / 3, -1j: 1 / 3}, abs=0.05)
    assert holes == pytest.approx(0.2, abs=0.015)
