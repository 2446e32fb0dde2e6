"""Every reader of a model's text: against a plain reference, and on loops that only linear time gets through."""

import json
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.rewards.scorers import boxed, dapo, numbers
from hpo.tools import ToolError
from hpo.tools.calculator import calculator
from hpo.tools.calls import ToolCall, read_calls
from recipe.longrl import judge
from recipe.longrl import scoring as longrl
from recipe.medea import scoring as medea
from recipe.openrlhf.math_agent import is_right
from recipe.ragen.answers import read_actions
from recipe.ragen.games.webshop.play import WebShop
from recipe.ragen.schema import AgentProxyConfig

LOOP = 1_000_000  # Characters. A quadratic parser would take some 10^11 steps.
SUPPORTS = "(支持评论1)"


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=25).map("".join)


def loop(unit):
    return unit * (LOOP // len(unit))


def actions(text):
    return read_actions(text, AgentProxyConfig())


def calls(text):
    return [type(call) for call in read_calls(text)]


@pytest.mark.parametrize(
    ("parse", "form", "units", "expected"),
    [
        (boxed.last_boxed, "@\\boxed{7}", ["\\boxed{", "{", "}"], "7"),
        (boxed.last_boxed, "\\boxed{@", ["{", "{}"], None),
        (lambda text: boxed.score(text, "7"), "\\boxed{@x}", ["1", " .", "\\frac", "\\sqrt"], 0),
        (lambda text: is_right(text, "7"), "@x", ["1", "1,", "111{,}", "1."], False),
        (lambda text: dapo.score(text, "7")["pred"], "@\nAnswer: 7", ["Answer:\n", "\\text{", "$", " "], "7"),
        (lambda text: numbers.gsm8k_score(text, "7"), "@#### 7", ["#### ", "1,"], 1),
        (lambda text: numbers.last_number_score(text, "7"), "@ 7", ["1", "1.", "-"], 1),
        (calls, "@", ["<tool_call>", "</tool_call>", "<think>"], []),
        (calls, '<tool_call>{"name": "a", "arguments": @}</tool_call>', ["[", '{"a":', "1", " ", "\\"], [ToolError]),
        (longrl.parse, "@", ["<answer>", "<useful_chunks>", "<answer></answer>"], None),
        (
            lambda text: longrl.parse(text).citations,
            "<useful_chunks><CHUNK_@</useful_chunks><answer></answer>",
            ["1", "<CHUNK_1"],
            [],
        ),
        (lambda text: longrl.same_answer(text, "7"), "x@", ["1", "1,", "\u0301\u0316"], False),
        (judge.read_verdict, "@", ["[", "yes", " "], None),
        (lambda text: medea.parse(text).comments, "【@</think>", ["【", "】", "a", "】(支持评论1"], []),
        (lambda text: medea.parse(text).comments, "【a】(支持评论@</think>", ["1"], []),
        (actions, "<think></think>@", ["<think>", "</think>", "<answer>", " ", "</think>\n"], []),
        (actions, "<think></think><answer>@Up</answer>", ["||", "<answer>", " "], ["Up"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_stuck_in_a_loop(parse, form, units, expected):
    for unit in units:
        assert parse(form.replace("@", loop(unit))) == expected, unit


def test_a_loop_in_the_shop_or_the_calculator():
    game = WebShop(dataset="generated")
    game.reset(0)
    for unit in ("search[", "1", "y", " "):
        assert game.step(f"search[{loop(unit)}]").valid and not game.step(f"click[]{loop(unit)}x").valid
    for expression in (loop("("), "9**" * 160 + "9"):
        with pytest.raises(ToolError):
            calculator(expression)


@given(texts("\\boxed", "\\boxed{", "{", "}", "}", "1", "$"))
def test_the_last_box_is_its_shortest_balanced_text(text):
    rest = text.split("\\boxed")[-1] if "\\boxed" in text else ""
    heads = (rest[:end] for end in range(2, len(rest) + 1) if rest.startswith("{"))
    assert boxed.last_boxed(text) == next((head[1:-1] for head in heads if head.count("{") == head.count("}")), None)


@given(
    before=texts("\\boxed{", "{", "}", "Answer:", "#### ", "1", "-", "$", "\\", "\n", " "),
    answer=st.integers(-(10**6), 10**6),
)
def test_the_final_answer_counts_whatever_came_before(before, answer):
    for truth, right in [(str(answer), True), (str(answer + 1), False)]:
        assert boxed.score(f"{before}\\boxed{{{answer}}}", truth) == right
        assert is_right(f"{answer:,}.0", truth) == right
        assert dapo.score(f"{before}.\nAnswer: ${answer}$", truth)["acc"] == right
        assert numbers.gsm8k_score(f"{before}#### {answer:,}", truth) == right
        assert numbers.last_number_score(f"{before} {answer}.", truth) == right


@given(texts("<tool_call>", "</tool_call>", '<tool_call>{"name": "a"}</tool_call>', '{"name": "b"}', "[", " "))
def test_tool_calls_are_the_innermost_closed_blocks(text):
    blocks = re.findall("<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", text)
    expected = [json.loads(block)["name"] if re.fullmatch(r" *\{[^{]*\} *", block) else None for block in blocks]
    assert [call.name if isinstance(call, ToolCall) else None for call in read_calls(text)] == expected


@given(texts("【", "】", "a", "\n", SUPPORTS, f"】{SUPPORTS}", f"【b】{SUPPORTS}"))
def test_a_comment_is_the_bracket_just_before_its_stance(text):
    before_stances = (piece.rpartition("【") for piece in text.split(f"】{SUPPORTS}")[:-1])
    expected = [comment for _, opened, comment in before_stances if opened and not {"】", "\n"} & set(comment)]
    assert medea.parse(f"{text}</think>High") == medea.Response(True, "High", expected)


@given(texts(*"ae\u00e9\u0301\u0316\u0323\u0344\u0f73\u1100\u1161\u11a8\uac00\ufb01\uff76\uff9e"))
def test_the_linear_nfkc_is_pythons(text):
    assert longrl.nfkc(text) == unicodedata.normalize("NFKC", text)
