"""Real chat templates, read from the trl wheel, on the tiny tokenizer. Replies are as each family writes them."""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import re
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

from tests.support import tiny

_SPECIAL = r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</s>|<\w+_of_turn>"
_MARKUP = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


class Family(NamedTuple):
    syntax: str
    call: str  # A reply that calls the calculator for 3 * 4.
    answer: str  # One that says 12.
    rows: int = 1  # For those two turns.
    eos: str = "<|im_end|>"


_JSON = '{"expression":"3 * 4"}'  # The templates put a space after the colon.
_HERMES = f'<tool_call>\n{{"name":"calculator","arguments":{_JSON}}}\n</tool_call><|im_end|>'
_XML = (
    "<tool_call>\n<function=calculator>\n<parameter=expression>\n3 * 4\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>"
)
_GLM = "<tool_call>calculator\n<arg_key>expression</arg_key>\n<arg_value>3 * 4</arg_value>\n</tool_call><|observation|>"
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"
_DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>" + _DEEPSEEK_END
_DSML = (
    '<｜DSML｜ calls>\n<｜DSML｜ invoke name="calculator">\n<｜DSML｜ parameter name="expression" string="true">3 * 4'
    f"</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>{_DEEPSEEK_END}"
)
_GEMMA = '<|tool_call>call:calculator{expression:<|"|>3 * 4<|"|>}<tool_call|><|tool_response>'
_ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FAMILIES = {
    "qwen2_5": Family("hermes", f"Let me see.\n{_HERMES}", "12<|im_end|>"),
    "qwen3": Family("hermes", f"<think>\nHm.\n</think>\n\n{_HERMES}", "<think>\nSo.\n</think>\n\n12<|im_end|>"),
    "qwen3_coder": Family("qwen3_coder", _XML, "12<|im_end|>"),
    "qwen3_5_think": Family("qwen3_coder", f"Hm.\n</think>\n\nSo:\n\n{_XML}", "So.\n</think>\n\n12<|im_end|>"),
    "nemotron_3_nano": Family("qwen3_coder", f"Hm.\n</think>\n{_XML}", "So.\n</think>\n12<|im_end|>"),
    "llama3_1": Family("llama3", f'{{"name": "calculator", "parameters": {_JSON}}}<|eot_id|>', "12<|eot_id|>"),
    "llama3_2": Family(
        "llama3", f'<|python_tag|>{{"name": "calculator", "parameters": {_JSON}}}<|eom_id|>', "12<|eot_id|>", rows=2
    ),
    "glm4moe": Family("glm", f"\n<think>Hm.</think>\n{_GLM}", "\n<think>So.</think>\n12<|user|>"),
    "glm5": Family("glm", f"Hm.</think>{_GLM}", "So.</think>12<|user|>"),
    "deepseekv3_v2": Family(
        "deepseek_v3",
        _DEEPSEEK.format(f"function<｜tool▁sep｜>calculator\n```json\n{_JSON}\n```"),
        f"12{_DEEPSEEK_END}",
        eos=_DEEPSEEK_END,
    ),
    "deepseekv3_v5": Family(
        "deepseek_v31", _DEEPSEEK.format(f"calculator<｜tool▁sep｜>{_JSON}"), f"12{_DEEPSEEK_END}", eos=_DEEPSEEK_END
    ),
    "deepseekv4_1_flash": Family(
        "deepseek_v4", f"Hm.</think>\n\n{_DSML}", f"So.</think>12{_DEEPSEEK_END}", eos=_DEEPSEEK_END
    ),
    "mistral_medium_3_5": Family(
        "mistral", f"[THINK]Hm.[/THINK][TOOL_CALLS]calculator[ARGS]{_JSON}</s>", "12</s>", eos="</s>"
    ),
    "gemma3": Family("hermes", _HERMES.replace("<|im_end|>", "<end_of_turn>"), "12<end_of_turn>", eos="<end_of_turn>"),
    "gemma4": Family("gemma4", f"<|channel>thought\nHm.<channel|>So:{_GEMMA}", "12<turn|>"),
    "gptoss": Family(
        "gpt-oss",
        f"{_ANALYSIS}<|channel|>commentary to=functions.calculator <|constrain|>json<|message|>{_JSON}<|call|>",
        f"{_ANALYSIS}<|channel|>final<|message|>12<|return|>",
    ),
    "smollm2": Family("hermes", _HERMES, "12<|im_end|>"),
}


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_of(name):
    """The template's markup is added as tokens, as the family's own tokenizer has it."""
    family = FAMILIES.get(name, Family("", "", ""))
    tokenizer, text = tiny.make_tokenizer(template(name)), template(name) + family.call + family.answer
    tokenizer.add_tokens(sorted({*re.findall(_SPECIAL, text)}), special_tokens=True)
    tokenizer.add_tokens(sorted({*re.findall(_MARKUP, text)}))
    tokenizer.eos_token = family.eos
    return tokenizer


def as_ids(name, *replies):
    return [tokenizer_of(name).encode(reply, add_special_tokens=False) for reply in replies]
