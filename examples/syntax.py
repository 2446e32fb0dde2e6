"""LFM2 writes its calls as a Python list: <|tool_call_start|>[search(query="tides")]<|tool_call_end|>."""

import ast

from hpo.syntax import Syntax, ToolCall, register_syntax

START, END = "<|tool_call_start|>", "<|tool_call_end|>"


@register_syntax("lfm2")
class Pythonic(Syntax):
    in_template = call_start = r"<\|tool_call_start\|>"
    call_end = r"<\|tool_call_end\|>"

    def read(self, text, start, tools):
        end = start
        while True:  # The closing tag may also stand inside a string. `index` raises ValueError if none is left.
            end = text.index(END, end + 1)
            try:
                listed = ast.parse(text[start + len(START) : end].strip(), mode="eval").body
            except SyntaxError:
                continue
            match listed:
                case ast.List([_, *_] as calls):
                    return [_call(each) for each in calls], end + len(END)
            raise ValueError("Expected a list of calls.")

    def write(self, call):
        arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
        return f"{START}[{call.name}({arguments})]{END}"


def _call(node):
    match node:
        case ast.Call(ast.Name(name), [], keywords):
            return ToolCall(name, {each.arg: ast.literal_eval(each.value) for each in keywords})
    raise ValueError("Expected a call with keyword arguments.")
