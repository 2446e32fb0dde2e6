"""The syntax of GLM-4.5 and later."""

from hpo.syntax.syntax import ToolCall, register_syntax
from hpo.syntax.tagged import TaggedSyntax, as_text


@register_syntax("glm")
class Glm(TaggedSyntax):
    in_template = "<arg_key>"
    call_start, call_end = "<tool_call>", "</tool_call>"
    head, tail = r"<tool_call>\s*(?P<name>[\w.:/-]+)", "</tool_call>"
    argument_start, argument_end = r"<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>", "</arg_value>"
    stop_tokens = ("<|observation|>", "<|user|>")

    def write(self, call: ToolCall) -> str:
        pairs = call.arguments.items()
        listed = "".join(f"<arg_key>{key}</arg_key><arg_value>{as_text(each)}</arg_value>" for key, each in pairs)
        return f"<tool_call>{call.name}{listed}</tool_call>"
