"""What each syntax reads as a call, and what it never does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.registry import SYNTAXES
from hpo.syntax import Malformed, ToolCall

every_syntax = pytest.mark.parametrize("name", SYNTAXES.built_in)
TYPES = {"text": "string", "number": "integer", "flag": "boolean", "items": "array", "table": "object"}
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {k: {"type": v} for k, v in TYPES.items()}}}}]
MARKUP = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "</parameter>", "<parameter=x>", "</function>"),
    *("<arg_key>", "</arg_value>", "[TOOL_CALLS]", "[/THINK]", "<tool_call|>", "<channel|>", "<|end|>", "<|call|>"),
    *("\n", "  ", '"', "\\", "}", "```", "é", "12", "true", ",x:"),
]
CALL = ToolCall("f", {"text": "go", "number": 3})


def syntax(name):
    return SYNTAXES.get(name)()


def reasoned(name, thought, rest):
    if name == "gpt-oss":
        return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant{rest}"
    opening, closing = syntax(name).reasoning_tags
    return f"{opening}\n{thought}{closing}{rest}"


@every_syntax
@given(st.lists(st.sampled_from(MARKUP), max_size=4).map("x".join))
def test_markup_in_an_argument_stays_text_and_values_keep_their_types(name, text):
    call = ToolCall("f", {"text": text, "number": 3, "flag": False, "items": [1.5, None, "a"], "table": {"k": ["v"]}})
    reply = syntax(name).parse(syntax(name).write(call), TOOLS)
    assert (reply.calls, reply.content, reply.reasoning) == ((call,), "", "")


@pytest.mark.parametrize("name", sorted({*SYNTAXES.built_in} - {"gemma4"}))  # Its strings cannot hold its quote.
def test_a_whole_call_inside_an_argument_stays_text_even_if_the_outer_one_is_cut(name):
    inner = syntax(name).write(CALL)
    outer = ToolCall("f", {"text": f"Write {inner} or {inner} here."})
    text = syntax(name).write(outer)
    assert syntax(name).parse(text, TOOLS).calls == (outer,)
    assert syntax(name).parse(text[: text.index(" here.")], TOOLS).valid_calls == []


@every_syntax
def test_a_call_that_is_cut_anywhere_is_whole_or_does_not_run(name):
    text = syntax(name).write(CALL)
    for end in range(len(text)):
        reply = syntax(name).parse(text[:end], TOOLS)
        assert reply.valid_calls == [] or (reply.valid_calls == [CALL] and "calls" in text[end - 20 :])


@every_syntax
def test_a_call_in_the_reasoning_does_not_run(name):
    call = syntax(name).write(CALL)
    thought = call if name != "gpt-oss" else 'to=functions.f {"number": 3}'
    reply = syntax(name).parse(reasoned(name, thought, "<|channel|>final<|message|>" * (name == "gpt-oss") + "Done."))
    assert (reply.calls, reply.reasoning, reply.content) == ((), thought, "Done.")
    if name != "gpt-oss":
        opening, closing = syntax(name).reasoning_tags
        assert syntax(name).parse(opening + call, TOOLS).calls == ()
        assert syntax(name).parse(call, TOOLS, context=f"assistant\n{opening}\n").calls == ()
        assert syntax(name).parse(f"{call}{closing}Done.", TOOLS).valid_calls == []


@pytest.mark.parametrize("name", sorted({*SYNTAXES.built_in} - {"llama3", "gpt-oss"}))  # These have one call a turn.
def test_reasoning_text_and_several_calls(name):
    other = ToolCall("g", {})
    reply = syntax(name).parse(reasoned(name, "Hm.", f"So:\n{syntax(name).write(CALL)}\n{syntax(name).write(other)}"))
    assert (reply.reasoning, reply.content, reply.calls) == ("Hm.", "So:", (CALL, other))


@every_syntax
@given(st.lists(st.sampled_from([*MARKUP, "<|channel|>", "<|message|>", "<|start|>", "to=", "{", "<|tool_call>"])))
def test_any_text_can_be_parsed(name, pieces):
    assert syntax(name).parse("".join(pieces), TOOLS).valid_calls in ([], [ToolCall("12", {})], [ToolCall("true", {})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"number": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f"} {"name": "g"}</tool_call>'),
        ("hermes", f"<tool_call>{'[' * 5000}</tool_call>"),
        ("qwen3_coder", '<tool_call>{"name": "f"}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=f><parameter=text>go</function></tool_call>"),
        ("glm", "<tool_call>f<arg_key>text</arg_key></tool_call>"),
        ("llama3", '{"name": "f", "parameters": {"text": go}}'),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]f[ARGS][1]"),
        ("gemma4", "<|tool_call>call:f{text:go}<tool_call|>"),
        ("gpt-oss", "<|channel|>commentary to=functions.f<|message|>{oops<|call|>"),
        ("gpt-oss", "<|channel|>analysis to=functions.f<|message|>{}<|call|>"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_is_reported_and_stays_text(name, text):
    reply = syntax(name).parse(text, TOOLS)
    assert [type(call) for call in reply.calls] == [Malformed] and (reply.content == text or name == "gpt-oss")


def test_a_valid_call_runs_after_a_malformed_one_or_a_mention_of_the_tag():
    hermes = syntax("hermes")
    assert hermes.parse(f"<tool_call>oops</tool_call>{hermes.write(CALL)}").calls[1] == CALL
    assert hermes.parse(f"I use <tool_call> now: {hermes.write(CALL)}").calls == (CALL,)


def test_text_without_markup_is_unchanged_and_other_json_is_an_answer():
    for name in SYNTAXES.built_in:
        for text in ["\n  indented \n", "Use <think> tags.", '{"name": "Ann", "age": 3}']:
            reply = syntax(name).parse(text, TOOLS)
            assert (reply.content, reply.calls) == (text, ())


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "    007", "    007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "7", 7),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[True, 'x']", [True, "x"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["integer", "null"]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_bare_value_takes_the_type_of_its_schema(schema, text, value):
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}}}]
    for name in ("qwen3_coder", "glm"):
        ((_, arguments),) = syntax(name).parse(syntax(name).write(ToolCall("f", {"x": text})), tools).calls
        assert arguments == {"x": value} and type(arguments["x"]) is type(value)


def test_older_and_other_forms():
    listed = '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abcdefghi"}, {"name": "g", "arguments": "{}"}]'
    assert syntax("mistral").parse(listed).calls == (("f", {}), ("g", {}))
    in_role = " to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
    assert syntax("gpt-oss").parse(in_role).calls == (("f", {}),)


@every_syntax
def test_a_model_stuck_in_a_loop(name):
    call, (opening, closing) = syntax(name).write(CALL), syntax(name).reasoning_tags
    for unit in (closing, f"{opening}x{closing}y", call[: len(call) // 3], "<tool_call>", "<tool_call>{</tool_call>"):
        text = unit * (300_000 // len(unit)) + "</tool_call>"  # A quadratic parser would take some 10^10 steps.
        assert syntax(name).parse(text, TOOLS).valid_calls == []
