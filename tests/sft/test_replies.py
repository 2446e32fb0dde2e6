"""What is trained of a chat, and in which context, under each family's real template."""

import pytest

from hpo.config.schema import DataConfig
from hpo.data.rendering import PromptRenderer
from hpo.syntax import ToolCall
from tests.support import tiny
from tests.support.runs import write_jsonl
from tests.support.sft import chat, dataset_of, exchanges, samples_of
from tests.support.templates import FAMILIES, tokenizer_of

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string", "description": "It."}}}
TOOLS = [{"type": "function", "function": {"name": "calculator", "description": "Adds.", "parameters": PARAMETERS}}]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "calculator", "arguments": '{"expression": "3 * 4"}'},
}
DROPS_ALL_REASONING = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1].lstrip()")


@pytest.fixture
def trained(tmp_path):
    def read(tokenizer, **row):
        (sample,) = samples_of(dataset_of(write_jsonl(tmp_path / "rows.jsonl", [row]), tokenizer, max_length=9999))
        return exchanges(sample, tokenizer), sample.trajectory

    return read


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_with_a_call_trains_what_the_model_would_write_after_the_generation_prompt(trained, name):
    tokenizer = tokenizer_of(name)
    messages = [
        {"role": "user", "content": "3 * 4?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "twelve", "tool_call_id": CALL["id"], "name": "calculator"},
        {"role": "assistant", "content": "12"},
        *chat("Sure?", "Yes"),
    ]
    found, _ = trained(tokenizer, messages=messages, tools=TOOLS)
    renderer = PromptRenderer(tokenizer, DataConfig())
    assert len(found) == 3 and found[0][0] == renderer.render(messages[:1], TOOLS) and "twelve" in found[1][0]
    if renderer.fields.shows_calls:
        messages[1]["content"] = ""
        assert [context for context, _ in found] == [renderer.render(messages[:n], TOOLS) for n in (1, 3, 5)]
    endings = [tokenizer.decode(tokenizer.encode(text)[-1:]) for text in (FAMILIES[name].call, FAMILIES[name].answer)]
    # Llama ends a call in JSON as it ends any reply.
    endings = [endings[name == "llama3_2"], endings[1], endings[1]]
    assert all(
        reply.endswith(ending) and reply.count(ending) == 1 for (_, reply), ending in zip(found, endings, strict=True)
    )
    read = [
        renderer.syntax.parse(reply.removesuffix(end), TOOLS, context)
        for (context, reply), end in zip(found, endings, strict=True)
    ]
    assert read[0].valid_calls == [ToolCall("calculator", {"expression": "3 * 4"})]
    assert [(each.content.strip(), each.is_open) for each in read[1:]] == [("12", False), ("Yes", False)]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_replys_reasoning_is_trained_though_the_history_may_drop_it(trained, name):
    messages, tokenizer = chat("One?", "1", "Two?", "2"), tokenizer_of(name)
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "First thought.", "Second thought."
    found, _ = trained(tokenizer, messages=messages, enable_thinking=True)
    renderer = PromptRenderer(tokenizer, DataConfig())
    if found[0][0].rstrip().endswith(renderer.syntax.reasoning_tags[1]):  # This template never thinks.
        assert "thought" not in found[0][1]
        return
    read = [renderer.syntax.parse(reply.removesuffix(tokenizer.eos_token), (), context) for context, reply in found]
    assert [(each.reasoning, each.content.strip()) for each in read] == [
        ("First thought.", "1"),
        ("Second thought.", "2"),
    ]


@pytest.mark.parametrize("template", ["qwen3", None])
def test_a_reply_with_reasoning_in_its_text_is_trained_as_it_is_and_then_seen_without(trained, template):
    tokenizer = tokenizer_of(template) if template else tiny.make_tokenizer(DROPS_ALL_REASONING)
    first, second = "<think>\nHm.\n</think>\n\n1", "<think>\nSo.\n</think>\n\n2"
    found, trajectory = trained(tokenizer, messages=chat("One?", first, "Two?", second))
    opening = "<|im_start|>user\nOne?<|im_end|>\n<|im_start|>assistant\n"
    later = f"{opening}1<|im_end|>\n<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n"
    assert found == [(opening, f"{first}<|im_end|>"), (later, f"{second}<|im_end|>")] and len(trajectory.rows) == 2


def test_a_history_that_only_grows_is_one_row_with_the_ids_of_the_whole_chat(trained):
    tokenizer, messages = tiny.make_tokenizer(adds_bos=True), chat("One?", "1 <|im_end|> a", "Two?", "2")
    found, trajectory = trained(tokenizer, messages=messages)
    (row,) = trajectory.rows
    whole = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False))
    assert [*row.prompt_ids, *row.response_ids] == whole[:-1]  # The model never writes the last newline.
    assert [reply for _, reply in found] == ["1 <|im_end|> a<|im_end|>", "2<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5"])
def test_with_thinking_off_the_prompt_closes_the_reasoning_and_only_the_answer_is_trained(trained, name, capsys):
    messages, tokenizer = chat("One?", "<think>Hm.</think>1"), tokenizer_of(name)
    ((context, reply),), _ = trained(tokenizer, messages=messages, enable_thinking=False)
    assert context.rstrip().endswith("</think>") and reply.startswith("1<|") and "Hm" not in context
    assert "reasoning that is not trained" in capsys.readouterr().err


@pytest.mark.parametrize("response", ["<think>\nHm.\n</think>\n\n1", "Hm.\n</think>\n\n1"])
def test_a_response_column_does_not_repeat_a_tag_that_the_prompt_has(trained, response):
    ((context, reply),), _ = trained(tokenizer_of("qwen3_5_think"), prompt="One?", response=response)
    assert context.endswith("<think>\n") and reply == "Hm.\n</think>\n\n1<|im_end|>"


def test_a_template_in_plain_text_gets_its_space_and_the_end_token(trained):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer = tiny.make_tokenizer(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    assert trained(tokenizer, prompt="One?", response="1")[0] == [("user: One?\nassistant:", " 1<|im_end|>")]


def test_a_base_model_learns_its_templates_ending_and_the_run_says_that_it_is_no_stop_token(trained, capsys):
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = tokenizer.decode([tiny.BOS])
    assert trained(tokenizer, messages=chat("One?", "1"))[0][0][1] == "1<|im_end|>"
    assert "ends a reply with <|im_end|>, and the model's generation config does not stop" in capsys.readouterr().err
