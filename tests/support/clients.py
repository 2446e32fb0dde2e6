"""One small agent, written once for each SDK. It asks, runs the tool if it is called, and then asks again."""

import os
from typing import NamedTuple

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
FUNCTION = {"name": "calculator", "description": "Calculate.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Outcome(NamedTuple):
    answers: list  # To the first question, and to the second.
    expressions: list  # Those that the tool got.


def calculator_for(outcome):
    def calculator(expression: str) -> str:
        """Calculate."""
        outcome.expressions.append(expression)
        return "12"

    return calculator


def openai_client(episode, **options):
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, **options)


def anthropic_client(episode, **options):
    from anthropic import AsyncAnthropic

    return AsyncAnthropic(base_url=episode.base_url.removesuffix("/v1"), api_key=episode.api_key, **options)


async def chat_completions(episode, questions, is_streamed, outcome):
    import json

    messages, tools = [], [{"type": "function", "function": FUNCTION}]
    async with openai_client(episode, _strict_response_validation=True) as client:
        for question in questions:
            messages.append({"role": "user", "content": question})
            while True:
                request = {"model": "any/name", "messages": messages, "tools": tools}
                if is_streamed:
                    from openai.lib.streaming.chat import ChatCompletionStreamState

                    state = ChatCompletionStreamState()
                    async for chunk in await client.chat.completions.create(**request, stream=True):
                        state.handle_chunk(chunk)
                    reply = state.current_completion_snapshot.choices[0].message
                else:
                    reply = (await client.chat.completions.create(**request)).choices[0].message
                messages.append(reply.model_dump(exclude_none=True))
                for call in reply.tool_calls or ():
                    result = calculator_for(outcome)(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
                if not reply.tool_calls:
                    break
            outcome.answers.append(reply.content)


async def responses(episode, questions, is_streamed, outcome):
    import json

    previous, tools = None, [{"type": "function", "strict": False, **FUNCTION}]
    async with openai_client(episode, _strict_response_validation=True) as client:
        for items in questions:
            while items:
                request = {"model": "any", "input": items, "tools": tools, "previous_response_id": previous}
                if is_streamed:
                    async with client.responses.stream(**request) as stream:
                        response = await stream.get_final_response()
                else:
                    response = await client.responses.create(**request)
                previous, items = response.id, []
                for call in (item for item in response.output if item.type == "function_call"):
                    result = calculator_for(outcome)(**json.loads(call.arguments))
                    items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
            outcome.answers.append(response.output_text)


async def anthropic_messages(episode, questions, is_streamed, outcome):
    messages, tools = [], [{"name": "calculator", "description": "Calculate.", "input_schema": PARAMETERS}]
    async with anthropic_client(episode, _strict_response_validation=True) as client:
        for content in questions:
            while content:
                messages.append({"role": "user", "content": content})
                request = {"model": "any", "max_tokens": 1000, "messages": messages, "tools": tools}
                if is_streamed:
                    async with client.messages.stream(**request, thinking={"type": "adaptive"}) as stream:
                        reply = await stream.get_final_message()
                else:
                    reply = await client.messages.create(**request)
                messages.append({"role": "assistant", "content": reply.content})
                content = [
                    {"type": "tool_result", "tool_use_id": block.id, "content": calculator_for(outcome)(**block.input)}
                    for block in reply.content
                    if block.type == "tool_use"
                ]
            outcome.answers.append(reply.content[-1].text)


async def langgraph(episode, questions, is_streamed, outcome):
    import openai
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    tools, messages = [calculator_for(outcome)], []
    async with openai.DefaultAsyncHttpxClient() as http:
        access = {"base_url": episode.base_url, "api_key": episode.api_key, "http_async_client": http}
        model = ChatOpenAI(model="any", streaming=is_streamed, **access).bind_tools(tools)

        async def ask(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node("ask", ask).add_node("tools", ToolNode(tools))
        graph = graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
        for question in questions:
            messages = (await graph.compile().ainvoke({"messages": [*messages, ("user", question)]}))["messages"]
            outcome.answers.append(messages[-1].content)


async def agents_sdk(episode, questions, is_streamed, outcome):
    import agents

    items = []
    async with openai_client(episode) as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
        agent = agents.Agent("helper", instructions="Help.", tools=[agents.function_tool(calculator_for(outcome))])
        for question in questions:
            items.append({"role": "user", "content": question})
            if is_streamed:
                result = agents.Runner.run_streamed(agent, items, run_config=config)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, items, run_config=config)
            items = result.to_input_list()
            outcome.answers.append(result.final_output)


CLIENTS = {each.__name__: each for each in (chat_completions, responses, anthropic_messages, langgraph, agents_sdk)}


async def talk(client, episode, questions, is_streamed):
    await CLIENTS[client](episode, questions, is_streamed, outcome := Outcome([], []))
    return outcome
