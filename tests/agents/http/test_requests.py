"""The fields of requests and answers, and errors in each API's form."""

import json
import random

import pytest

from tests.support.clients import FUNCTION, PARAMETERS, TOOLS, anthropic_client, openai_client
from tests.support.endpoint import CHAT, MESSAGES, RESPONSES, played, post, reply_to, user
from tests.support.episodes import AGENT, TURNS
from tests.support.runs import ROLLOUT
from tests.support.templates import FAMILIES, as_ids, tokenizer_of

pytestmark = pytest.mark.xdist_group("sdks")
ASKED = {CHAT: {"messages": [user("Q?")]}, RESPONSES: {"input": "Q?"}, MESSAGES: {"messages": [user("Q?")]}}
QWEN = FAMILIES["qwen3"]
REFUSED = [
    (CHAT, {"n": 2}, "n"),
    (CHAT, {"logprobs": True}, "logprobs"),
    (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty"),
    (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
    (CHAT, {"guided_regex": "a"}, "guided_regex"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"stop": [""]}, "stop"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0].type"),
    (
        CHAT,
        {"messages": [user([{"type": "image_url", "image_url": {"url": "cat.png"}}])]},
        "messages[0].content[0].image_url.url",
    ),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"previous_response_id": "resp_0"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"conversation": "c"}, "conversation"),
    (
        RESPONSES,
        {"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{"}]},
        "input[0].arguments",
    ),
    (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice.type"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
    (MESSAGES, {"mcp_servers": []}, "mcp_servers"),
    (MESSAGES, {"messages": [user([{"type": "document"}])]}, "messages[0].content[0].type"),
]


def test_a_field_that_cannot_be_honoured_gets_a_400_that_names_it_and_the_episode_goes_on():
    async def client(episode):
        for path, fields, name in REFUSED:
            for is_streamed in (False, True):
                status, answer = await post(episode, path, ASKED[path] | fields, stream=is_streamed)
                assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), (path, fields)
                assert name in answer["error"]["message"]
                assert answer["type"] == "error" if path == MESSAGES else answer["error"]["param"] == name
        for body in [b"", b"[]", b"\xff", b"[" * 100_000, b'{"messages": [{"role": "user", "content": "\\ud800"}]}']:
            assert (await post(episode, CHAT, data=body))[0] == 400
        assert (await post(episode, "/embeddings"))[0] == 404
        harmless = {"n": 1, "logprobs": False, "frequency_penalty": 0.0, "user": "u", "seed": None, "store": False}
        await reply_to(episode, [user("Q?")], **harmless)

    assert len(played(client).requests) == 1


def test_no_body_is_a_server_error():
    def broken(value):
        """Replace one part of a valid request by any other."""
        if not isinstance(value, dict | list) or not value or draw.random() < 0.1:
            return draw.choice([None, True, -1, 1.5, "", "tool", [], [None], ["a"], [[]], {}, [{}], {"type": []}])
        key = draw.choice([*value] if isinstance(value, dict) else range(len(value)))
        (value := value.copy())[key] = broken(value[key])
        return value

    async def client(episode):
        assert [(await post(episode, *each))[0] for each in valid] == [200] * 3
        for path, body in valid * 100:
            status, answer = await post(episode, path, data=json.dumps(body := broken(body)))
            assert status in (200, 400), (body, answer)

    draw, call = random.Random(0), {"name": "calculator", "arguments": "{}"}
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}
    items = [
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
    ]
    using = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "calculator", "input": {}}]}
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "2"}]}])
    valid = [
        (CHAT, {"messages": [user("Q?"), calling, {"role": "tool", "content": "2"}], "tools": TOOLS, "stop": ["x"]}),
        (RESPONSES, {"input": [user("Q?"), *items], "tools": [{"type": "function", **FUNCTION}], "include": []}),
        (
            MESSAGES,
            {"messages": [user("Q?"), using, result], "tools": [{"name": "calculator", "input_schema": PARAMETERS}]},
        ),
    ]
    script = as_ids("qwen3_coder", FAMILIES["qwen3_coder"].call)
    played(client, script, "data.max_response_length=1000000", tokenizer=tokenizer_of("qwen3_coder"))


def test_the_runs_sampling_overrides_the_clients_and_that_is_said_once(capsys):
    async def client(episode):
        for path in ASKED:
            await post(episode, path, ASKED[path], temperature=0, top_p=1)

    result = played(client, ["Yes."], f"{ROLLOUT}.temperature=0.7")
    assert [each.params.temperature for each in result.requests] == [0.7] * 3
    said = "".join(capsys.readouterr())
    assert said.count("its own temperature") == 1 and "top_p" not in said


def test_usage_reasoning_and_the_reason_for_stopping():
    async def client(episode):
        async with openai_client(episode) as openai, anthropic_client(episode) as anthropic:
            asked = {"model": "m", "messages": [user("Q?")]}
            stream = await openai.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
            return [
                await openai.chat.completions.create(**asked),
                [chunk async for chunk in stream][-1],
                await openai.chat.completions.create(**asked, max_completion_tokens=3),
                await openai.responses.create(model="m", input="Q?"),
                await openai.responses.create(model="m", input="Q?", max_output_tokens=3),
                await anthropic.messages.create(**asked, max_tokens=99, thinking={"type": "adaptive"}),
                await anthropic.messages.create(**asked, max_tokens=3),
                await anthropic.messages.count_tokens(**asked),
                [(await sdk.models.list()).data[0].id for sdk in (openai, anthropic)],
            ]

    result = played(client, script := as_ids("qwen3", QWEN.answer), tokenizer=tokenizer_of("qwen3"))
    chat, last_chunk, cut_chat, response, cut_response, message, cut_message, counted, models = result.value
    counts = (len(result.requests[0].prompt_ids), len(script[0]))
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == counts and last_chunk.usage == chat.usage
    assert [(each.usage.input_tokens, each.usage.output_tokens) for each in (response, message)] == [counts] * 2
    assert counted.input_tokens == counts[0] and models == ["hpo"] * 2
    thoughts = [
        chat.choices[0].message.reasoning_content,
        response.output[0].content[0].text,
        message.content[0].thinking,
    ]
    assert thoughts == ["So."] * 3 and chat.usage.completion_tokens_details.reasoning_tokens == 3
    assert [each.choices[0].finish_reason for each in (chat, cut_chat)] == ["stop", "length"]
    assert [each.status for each in (response, cut_response)] == ["completed", "incomplete"]
    assert [each.stop_reason for each in (message, cut_message)] == ["end_turn", "max_tokens"]


def test_reasoning_can_stay_in_the_text():
    async def client(episode):
        reply = await reply_to(episode, [user("Q?")])
        await reply_to(episode, [user("Q?"), reply, user("More.")])
        return reply

    result = played(client, ["<think>So.</think>12"], f"{AGENT}.endpoint.split_reasoning=false")
    assert result.value == {"role": "assistant", "content": "<think>So.</think>12"}
    assert len(result.sample.trajectory.rows) == 1


@pytest.mark.parametrize(
    ("path", "fields", "calls"),
    [
        (CHAT, {"tools": TOOLS}, 2),
        (CHAT, {}, 0),
        (CHAT, {"tools": TOOLS, "tool_choice": "none"}, 0),
        (CHAT, {"tools": TOOLS, "parallel_tool_calls": False}, 1),
        (CHAT, {"tools": TOOLS, "max_tokens": 90}, 1),  # The second call is cut short.
        (RESPONSES, {"tools": [{"type": "function", **FUNCTION}], "parallel_tool_calls": False}, 1),
        (MESSAGES, {"tools": [{"name": "calculator", "input_schema": PARAMETERS}]}, 2),
    ],
)
def test_which_calls_a_client_gets(path, fields, calls):
    two = QWEN.call.removesuffix("<|im_end|>") + QWEN.call.partition("</think>")[2]
    result = played(
        lambda episode: post(episode, path, ASKED[path] | fields), as_ids("qwen3", two), tokenizer=tokenizer_of("qwen3")
    )
    assert json.dumps(result.value[1]).count('"call_') - calls * (path == RESPONSES) == calls


def test_tools_are_refused_if_the_templates_calls_cannot_be_read():
    async def client(episode):
        await reply_to(episode, [user("Q?")])
        return await post(episode, CHAT, ASKED[CHAT], tools=TOOLS)

    status, answer = played(client, tokenizer=tokenizer_of("olmo3_instruct")).value
    assert (status, answer["error"]["param"]) == (400, "tools")


def test_an_agent_that_lets_the_sdks_error_for_a_limit_through_is_scored_as_it_stands():
    async def client(episode):
        async with openai_client(episode) as sdk:
            while True:
                await sdk.chat.completions.create(model="m", messages=[user("Q?")])

    sample = played(client, ["Yes."], f"{TURNS}.max_assistant_turns=2").sample
    assert (sample.score, sample.trajectory.limit, len(sample.trajectory.turns)) == (7, "turns", 2)


def test_any_other_error_after_a_limit_fails_the_episode_and_a_shorter_history_goes_on():
    async def client(episode, recovers):
        await reply_to(episode, [user("Q?")])
        status, answer = await post(episode, CHAT, messages=[user("long " * 100_000)])
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        return await reply_to(episode, [user("Short.")]) if recovers else 1 / 0

    assert played(lambda episode: client(episode, True)).sample.trajectory.limit is None
    assert "ZeroDivisionError" in played(lambda episode: client(episode, False), may_fail=True).sample.error


def test_another_400_after_a_limit_fails_the_episode():
    async def client(episode):
        await reply_to(episode, [user("Q?")])
        await post(episode, CHAT, ASKED[CHAT])
        async with openai_client(episode) as sdk:
            await sdk.chat.completions.create(model="m", messages=[user("Q?")], n=2)

    assert (
        "n is not supported" in played(client, ["Yes."], f"{TURNS}.max_assistant_turns=1", may_fail=True).sample.error
    )
