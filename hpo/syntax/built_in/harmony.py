"""Harmony, the syntax of gpt-oss. A reply is a run of messages, each with a header that names its channel."""

import re
from dataclasses import replace

from hpo.syntax.syntax import (
    Malformed,
    Reply,
    Syntax,
    ToolCall,
    Tools,
    as_json,
    checked,
    expect,
    json_at,
    register_syntax,
)

# Its length is bounded, or a reply that repeats half a header would be read to its end from each of them.
_HEADER = re.compile(
    r"\s*(?=<\|(?:start|channel|message)\|>|to=)(?:[^<]|<\|(?:start|channel|constrain)\|>){0,512}(?:<\|message\|>|\Z)"
)
_BODY_END = re.compile(r"<\|(?:end|call|return|start|channel)\|>|\Z")
_RECIPIENT = r"(?s).*?(to=[^\s<]*)"
_ENDING = r"(?:<\|(?:end|call|return)\|>)?"


@register_syntax("gpt-oss")
class Harmony(Syntax):
    in_template = r"<\|channel\|>"
    stop_tokens, history_ends = ("<|call|>", "<|return|>"), ("<|end|>",)
    needs_fields = True

    def parse(self, text: str, tools: Tools = (), context: str = "", reads_calls: bool = True) -> Reply:
        reasoning, content, calls, place = list[str](), list[str](), list[ToolCall | Malformed](), 0
        while place < len(text) and not calls:  # A call ends the turn.
            header = _HEADER.match(text, place)
            heading, start = (header[0], header.end()) if header else ("", place)
            is_thought = "<|channel|>analysis" in heading
            if reads_calls and "to=" in heading and heading.endswith("<|message|>"):
                try:  # The analysis channel calls only OpenAI's built-in tools.
                    calls += [Malformed(self.advice)] if is_thought else self.read(text, place, tools)[0]
                except (RecursionError, ValueError):
                    calls.append(Malformed(self.advice))
                if isinstance(calls[0], ToolCall):
                    break
            end = _BODY_END.search(text, start)
            assert end is not None
            recipient = f"{expect(_RECIPIENT, heading, 0)[1]} " if calls else ""  # So that the model sees its mistake.
            (reasoning if is_thought else content).append(recipient + text[start : end.start()])
            after = expect(_ENDING, text, end.start()).end()
            place = after if after > place else end.end()  # A header that cannot be read loses its first token.
        said = "\n".join(filter(None, content))
        return Reply(text, said, said, "\n".join(filter(None, reasoning)).strip(), (*calls,))

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        header = expect(_HEADER.pattern, text, start)
        name = expect(_RECIPIENT, header[0], 0)[1].removeprefix("to=").removeprefix("functions.")
        arguments, end = json_at(text, header.end())
        return [checked(ToolCall(name, arguments))], expect(r"\s*(?:<\|call\|>|<\|end\|>|\Z)", text, end).end()

    def write(self, call: ToolCall) -> str:
        return f"<|channel|>commentary to=functions.{call.name} <|constrain|>json<|message|>{as_json(call.arguments)}"

    def for_template(self, reply: Reply) -> Reply:
        # The template refuses a call that has both, and shows either as reasoning.
        return replace(reply, content="", prose="", reasoning=f"{reply.reasoning}\n{reply.content}".strip())
