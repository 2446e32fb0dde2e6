import json
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.config.agent_schema import MultiTurnConfig
from hpo.errors import ConfigError
from hpo.tools import ToolError
from hpo.tools.calculator import calculator
from hpo.tools.calls import read_calls, shorten
from hpo.tools.loading import load_tools
from tests.support import tiny
from tests.support.episodes import TURNS, play, trained_text, whole_text

CALCULATOR = f"{TURNS}.tools=hpo.tools.calculator"
WITH_TOOLS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + tiny.CHATML
VERL_CLASSES = """
    from hpo.interactions.base import BaseInteraction
    from hpo.tools.base_tool import BaseTool
    from hpo.tools.schemas import ToolResponse

    class Check(BaseTool):
        async def create(self, instance_id=None, truth=None, **kwargs):
            self.config["events"].append(("create", truth, kwargs["create_kwargs"], self.tool_schema.function.name))
            return "id", ToolResponse()

        async def execute(self, instance_id, parameters, **kwargs):
            self.config["events"].append(("execute", instance_id, kwargs))
            return ToolResponse(text=str(1 / parameters["x"])), 0.25, {}

        async def calc_reward(self, instance_id, **kwargs):
            return 2

        async def release(self, instance_id, **kwargs):
            pathlib.Path(__file__).with_name("events").write_text(repr(self.config["events"]))

    class CriticInteraction(BaseInteraction):
        async def generate_response(self, instance_id, messages, truth, **kwargs):
            return messages[-1]["content"] == truth, "Again.", 0.5, {}

    import pathlib
"""


def call(name="calculator", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def recording(seen):
    return lambda extra_info, **_: seen.update(extra_info) or 1


def tool_replies(tokenizer, reply, *overrides):
    seen = {}
    play(tokenizer, None, [reply, "done"], *overrides, reward=recording(seen))
    return [message["content"] for message in seen["messages"] if message["role"] == "tool"]


def test_tools_go_through_the_template_and_only_the_models_turns_are_trained():
    tokenizer, asking = tiny.make_tokenizer(WITH_TOOLS), call(expression="3 * 4")
    (sample,), _ = play(tokenizer, None, [asking, "12"], CALCULATOR)
    turns = [("user", "Q?"), ("assistant", asking), ("tool", "12"), ("assistant", "12")]
    assert whole_text(tokenizer, sample) == [
        "[calculator]" + "\n".join(f"<|im_start|>{role}\n{text}<|im_end|>" for role, text in turns)
    ]
    assert trained_text(tokenizer, sample) == [f"{asking}<|im_end|>12<|im_end|>"]
    assert (sample.score, sample.extras) == (7, {"tool_calls": 1, "tool_mistakes": 0})


def test_a_template_without_tools_gets_them_in_the_system_message(tokenizer, capsys):
    _, (request,) = play(tokenizer, None, ["12"], CALCULATOR)
    assert tokenizer.decode(request.prompt_ids).startswith('<|im_start|>system\nYou have these tools:\n{"name": "calc')
    assert "described in the system message" in capsys.readouterr().out
    deaf = tiny.make_tokenizer(tiny.CHATML.replace("in messages", "in messages if m.role != 'tool'"))
    with pytest.raises(ConfigError, match="leaves out messages of the role tool"):
        play(deaf, None, ["12"], CALCULATOR)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<tool_call>{oops</tool_call>", "a call is JSON"),
        ("<tool_call>[1]</tool_call>", "a call is JSON"),
        (call(expression="\ud800"), "a call is JSON"),
        (call("search"), "there is no such tool. Known: calculator"),
        (call(formula="1"), "missing a required argument"),
        (call(expression=5), "expression must be of type string"),
        (call(expression="1/0"), "division by zero"),
    ],
)
def test_the_model_is_told_of_its_mistakes(tokenizer, reply, answer):
    (told,) = tool_replies(tokenizer, reply, CALCULATOR)
    assert told.startswith(f"Error: {answer}")


def test_calls_a_turn_and_the_length_of_replies_are_capped(tokenizer):
    three = call(expression="1") + call(expression="10**60") + call(expression="3")
    caps = [f"{TURNS}.max_parallel_calls=2", f"{TURNS}.max_tool_response_length=50"]
    assert tool_replies(tokenizer, three, CALCULATOR, *caps) == [
        "1",
        f"1{'0' * 24}...(truncated)...{'0' * 25}",
        "Error: not run: the limit is 2 a turn.",
    ]
    assert [shorten("abcdef", 2, side).replace("...(truncated)...", "|") for side in ("left", "right")] == [
        "ab|",
        "|ef",
    ]
    assert tool_replies(tokenizer, three, CALCULATOR, f"{TURNS}.max_assistant_turns=1") == []


def test_a_call_in_the_reasoning_or_left_open_does_not_run():
    assert read_calls(f"<think>{call()}</think>{call('b')}<tool_call>{{") == [("b", {})]
    assert read_calls(f"<think>{call()}") == []


@pytest.fixture
def verl_files(tmp_path):
    (tmp_path / "parts.py").write_text(textwrap.dedent(VERL_CLASSES))
    schema = {"type": "function", "function": {"name": "check", "parameters": {}}}
    tool = {"class_name": f"{tmp_path}/parts.py:Check", "config": {"events": []}, "tool_schema": schema}
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [tool]}))
    (tmp_path / "users.yaml").write_text(f"interaction: [{{class_name: '{tmp_path}/parts.py:CriticInteraction'}}]")
    return [f"{TURNS}.tool_config_path={tmp_path}/tools.yaml", f"{TURNS}.interaction_config_path={tmp_path}/users.yaml"]


def test_verls_tool_classes_and_simulated_users(tokenizer, verl_files, tmp_path):
    seen, kwargs = {}, {"check": {"create_kwargs": {"truth": 1}, "execute_kwargs": {"k": 2}}}
    info = {"tools_kwargs": kwargs, "interaction_kwargs": {"name": "critic", "truth": "12"}}
    script = [call("check", x=2), "11", call("check", x=4), "12"]
    play(tokenizer, None, script, *verl_files, reward=recording(seen), extra_info=info)
    assert [message["content"] for message in seen["messages"][3::2]] == ["0.5", "Again.", "0.25"]
    assert (seen["tool_rewards"], seen["turn_scores"], seen["num_turns"]) == ([0.25, 0.25], [0.5, 0.5], 8)
    assert seen["rollout_reward_scores"] == {"check": 2} and "num_turns" not in info
    executed = ("execute", "id", {"k": 2})
    assert (tmp_path / "events").read_text() == repr([("create", 1, {"truth": 1}, "check"), executed, executed])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tools_settings_keep_their_types(tmp_path, encoding):
    text = "tools: [{class_name: hpo.tools.BaseTool, tool_schema: {function: {name: a}}, config: {step: 1e-3}}]"
    (tmp_path / "tools.yaml").write_text(text, encoding=encoding)
    assert load_tools(MultiTurnConfig(tool_config_path=str(tmp_path / "tools.yaml")))["a"].config == {"step": 0.001}


def test_a_tool_that_crashes_fails_the_episode_and_is_released(tokenizer, verl_files, tmp_path):
    (sample,), _ = play(tokenizer, None, [call("check", x=0)], verl_files[0])
    assert "ZeroDivisionError" in sample.error and (tmp_path / "events").exists()


@pytest.mark.parametrize(
    ("key", "name", "text", "message"),
    [
        ("tools", "bare.py", "def add(a, b): return a + b", "(?s)Reading add in .* as a tool.*docstring"),
        ("tools", "none.py", "from os.path import join", "no public function"),
        ("tool_config_path", "a.yaml", "tools: [{config: {}}]", "entry 1 needs a class_name"),
        ("tool_config_path", "b.yaml", "tools: [", "Cannot read"),
        ("tool_config_path", "c.yaml", "tool: []", "a list called tools"),
        ("tool_config_path", "d.yaml", "tools: [{class_name: hpo.tools.BaseTool}]", "has no tool_schema"),
    ],
)
def test_bad_tool_files_are_refused(tokenizer, tmp_path, key, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        play(tokenizer, None, ["x"], f"{TURNS}.{key}={tmp_path / name}")


def test_the_calculator_does_arithmetic_and_nothing_else():
    sums = {"(2 + 3) * -4": "-20", "2^10 // 3 % 7": "5", "0.1 + 0.2": "0.3", " 7 / 2": "3.5", "0.5 ** -3": "8"}
    assert {text: calculator(text) for text in sums} == sums
    refused = [
        "abs(1)",
        "x",
        "'a' * 9",
        "(1).real",
        "[1]",
        "1 << 9",
        "True",
        "9**9**9",
        "(-1) ** 0.5",
        "1e308 * 10",
        "",
    ]
    for text in [*refused, "(" * 240 + "1" + ")" * 240, "1+" * 300 + "1", "1\0"]:
        with pytest.raises(ToolError):
            calculator(text)


@given(st.text("0123456789+-*/%^(). e_j", max_size=30))
def test_the_calculator_gives_a_number_or_tells_the_model(text):
    try:
        answer = calculator(text)
    except ToolError as error:
        assert str(error).endswith(".")
    else:
        assert answer.lstrip("-")[0].isdigit()
