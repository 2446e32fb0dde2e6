"""Tools under `@function_tool`, in a file and on an environment."""

import json

import pytest

from hpo.agents import Environment, Step, function_tool
from hpo.errors import ConfigError
from tests.support.episodes import TURNS, play, whole_text
from tests.support.runs import ROLLOUT

FILE = '''
from hpo.tools.function_tool import function_tool

@function_tool("twice")
def double(number: int):
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number, 0.5

def helper():
    raise AssertionError
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Guess(Environment):
    looks = 0

    @function_tool
    def look(self, at: str):
        """Looks at something.

        Args:
            at: What to look at.
        """
        self.looks += 1
        return f"{at} seen {self.looks} times"

    def step(self, action):
        return Step(reward=float(self.looks), done=True, info={"acc": action == "12"})


@pytest.fixture
def tool_file(tmp_path):
    (tmp_path / "tools.py").write_text(FILE)
    return f"{TURNS}.function_tool_path={tmp_path / 'tools.py'}"


def test_a_marked_function_has_its_own_name_and_its_reward_reaches_the_reward_function(tokenizer, tool_file):
    script = [call("twice", number=21), call("helper"), "done"]
    (sample,), _ = play(
        tokenizer, None, script, tool_file, reward=lambda extra_info, **_: sum(extra_info["tool_rewards"])
    )
    (text,) = whole_text(tokenizer, sample)
    assert "42" in text and "Known: twice." in text and sample.score == 0.5


def test_an_environment_has_its_own_tools_and_the_configured_ones(tokenizer, tool_file):
    script = [call("look", at="it"), call("twice", number=6), call("look", at="it"), "12"]
    samples, _ = play(tokenizer, Guess, script, tool_file, f"{ROLLOUT}.n=2")
    for sample in samples:  # Each episode's calls reach its own instance.
        (text,) = whole_text(tokenizer, sample)
        assert "Looks at something" in text and "it seen 2 times" in text and '"self"' not in text
        assert sample.score == 2 and sample.extras == {"acc": True, "tool_calls": 3, "tool_mistakes": 0}


def test_an_episode_of_calls_alone_scores_0_and_never_reaches_the_reward_function(tokenizer):
    (sample,), _ = play(tokenizer, Guess, [call("look", at=1)], f"{TURNS}.max_assistant_turns=2")
    assert (sample.score, sample.extras["tool_mistakes"], sample.trajectory.limit) == (0, 1, "turns")


def test_tools_that_could_never_be_called_are_refused(tokenizer, tmp_path):
    with pytest.raises(ConfigError, match="need a chat"):
        play(tokenizer, type("Raw", (Guess,), {"raw_text": True}), ["12"])
    (tmp_path / "none.py").write_text("def plain(): ...")
    with pytest.raises(ConfigError, match="no function under @function_tool"):
        play(tokenizer, None, ["12"], f"{TURNS}.function_tool_path={tmp_path / 'none.py'}")
