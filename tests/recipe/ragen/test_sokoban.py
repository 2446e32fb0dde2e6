from collections import deque
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from time import sleep

import pytest

from hpo.errors import ConfigError
from recipe.ragen.games.sharing import built_once
from recipe.ragen.games.sokoban import Sokoban, levels, play

STEPS = {"Up": -1j, "Down": 1j, "Left": -1, "Right": 1}
USUAL, OTHER = "#_O√XPS", "W.GCBA@"
VARIANTS = {
    "default": ({}, USUAL),
    "simple": ({"num_boxes": 1}, USUAL),
    "larger": ({"dim_x": 8, "dim_y": 8, "num_boxes": 2, "search_depth": 10}, USUAL),
    "other symbols": ({"num_boxes": 1, "search_depth": 30, "grid_lookup": dict(enumerate(OTHER))}, OTHER),
    "oblong": ({"dim_x": 5, "dim_y": 8, "num_boxes": 1}, USUAL),
}


def read(text, symbols=USUAL):
    """The floor, targets, boxes and player, as complex numbers."""
    codes = {x + y * 1j: symbols.index(s) for y, line in enumerate(text.split("\n")) for x, s in enumerate(line)}
    floor, targets, boxes, (player,) = (
        frozenset(cell for cell, code in codes.items() if code in wanted)
        for wanted in (range(1, 7), (2, 3, 6), (3, 4), (5, 6))
    )
    return floor, targets, boxes, player


def solve(floor, targets, boxes, player):
    """The shortest win, as actions with the boxes and player after each."""
    queue, seen = deque([(boxes, player, ())]), {(boxes, player)}
    while queue:
        boxes, player, path = queue.popleft()
        if boxes == targets:
            return path
        for action, step in STEPS.items():
            ahead = player + step
            after = frozenset(box + step if box == ahead else box for box in boxes)
            if ahead in floor and after <= floor and len(after) == len(boxes) and (after, ahead) not in seen:
                seen.add((after, ahead))
                queue.append((after, ahead, (*path, (action, after, ahead))))
    pytest.fail("The level has no solution")


@pytest.mark.parametrize(("settings", "symbols"), VARIANTS.values(), ids=VARIANTS)
def test_a_solver_wins_every_level(settings, symbols):
    game, starts = Sokoban(**settings), set()
    for seed in range(100):
        game.reset(seed)
        starts.add(game.render())
        assert [len(line) for line in game.render().split("\n")] == [game.dim_y] * game.dim_x
        floor, targets, boxes, player = read(game.render(), symbols)
        assert len(boxes) == len(targets) == game.num_boxes and not boxes & targets
        assert all(0 < cell.imag < game.dim_x - 1 and 0 < cell.real < game.dim_y - 1 for cell in floor)
        path = solve(floor, targets, boxes, player)
        assert len(path) <= game.search_depth - 2 + 3
        for action, after, player in path:
            outcome, won = game.step(action), after == targets
            assert outcome.reward == pytest.approx(-0.1 + len(after & targets) - len(boxes & targets) + 10 * won)
            assert (outcome.done, outcome.success, outcome.effective) == (won, won, True)
            assert read(game.render(), symbols) == (floor, targets, after, player)
            boxes = after
    assert len(starts) > 90


def test_blocked_moves_a_box_pushed_off_and_the_step_limit(monkeypatch):
    floor = frozenset((1, column) for column in range(1, 7))
    level = levels.Level(floor, frozenset({(1, 1), (1, 3)}), frozenset({(1, 2), (1, 5)}), (1, 1))
    monkeypatch.setattr(play, "_shared_level", lambda *_: level)
    game = Sokoban(dim_x=3, dim_y=8, num_boxes=2, max_steps=4)
    for _ in range(2):  # Playing leaves the shared level as it was.
        game.reset(0)
        seen = [(game.step(action), game.render().split("\n")[1]) for action in ("Up", "Right", "Right", "Right")]
        assert [(round(o.reward, 6), o.effective, o.done, o.success, row) for o, row in seen] == [
            (-0.1, False, False, False, "#SXO_X_#"),
            (0.9, True, False, False, "#OP√_X_#"),
            (-1.1, True, False, False, "#O_SXX_#"),
            (-0.1, False, True, False, "#O_SXX_#"),
        ]


@pytest.mark.parametrize(("most_moves", "player", "box"), [(1, 3, 2), (2, 4, 3), (50, 6, 5)])
def test_reverse_play_pulls_as_far_as_its_moves_allow(most_moves, player, box):
    corridor = frozenset((1, column) for column in range(1, 7))
    assert levels._play_backwards(corridor, (1, 2), ((1, 1),), most_moves)[:2] == ((1, player), ((1, box),))


def test_settings_that_give_no_level_fail_at_start_up():
    game = Sokoban(dim_x=3, dim_y=7, num_boxes=2, search_depth=4)
    with pytest.raises(ConfigError, match=r"Found no 3x7 Sokoban level .* num_boxes"):
        game.prepare()


def test_a_group_shares_one_level():
    games, together = [Sokoban() for _ in range(16)], Barrier(16)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda game: (together.wait(), game.reset(987654)), games))
    assert len({id(game._level) for game in games}) == 1


def test_threads_wait_for_a_slow_build_and_old_results_are_dropped():
    built = []
    get = built_once(lambda key: (sleep(0.01), built.append(key)), keep=1)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(get, "aaaaaaaa"))
    get("b"), get("a")
    assert built == ["a", "b", "a"]


def test_the_legend_shows_the_symbols_in_use():
    lookup = {str(code): symbol for code, symbol in enumerate(OTHER)}
    wanted = "Symbols: W wall, . empty, G target, C box on target, B box, A player, @ player on target"
    assert Sokoban(grid_lookup=lookup).legend() == wanted
    assert Sokoban(grid_lookup={0: 8}).legend().startswith("Symbols: 8 wall, _ empty")
    names = dict(zip(OTHER, ("rock", "sand", "pit", "filled pit", "crate", "you", "you in a pit"), strict=True))
    assert Sokoban(grid_lookup=lookup, grid_vocab=names).legend().startswith("Symbols: W rock, . sand")
