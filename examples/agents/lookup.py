"""An agent that knows nothing of hpo. It gives the model a tool, without which the question cannot be answered.

python -m hpo.trainer.main_ppo --config-path examples/agents --config-name lookup
"""

import json
import random
import re
import sys

from openai import OpenAI

FRUITS = ["apples", "pears", "plums", "figs", "limes", "lemons", "grapes", "melons", "peaches", "cherries"]
PARAMETERS = {"type": "object", "properties": {"fruit": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "description": "Count fruit.", "parameters": PARAMETERS}}]
# A 135M model has not been taught to call tools. After one example, it sometimes does.
EXAMPLE_CALL = {"id": "1", "type": "function", "function": {"name": "count", "arguments": '{"fruit": "oranges"}'}}
EXAMPLE = [
    {"role": "user", "content": "How many oranges are there?"},
    {"role": "assistant", "tool_calls": [EXAMPLE_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
    {"role": "assistant", "content": "There are 7."},
]

draw = random.Random(json.load(sys.stdin)["seed"])
stock, wanted = {fruit: draw.randrange(10, 100) for fruit in FRUITS}, draw.choice(FRUITS)
messages = [*EXAMPLE, {"role": "user", "content": f"How many {wanted} are there?"}]

client = OpenAI()
reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
looked = False
if reply.tool_calls:
    messages.append(reply)
    for call in reply.tool_calls:
        fruit = str(json.loads(call.function.arguments).get("fruit"))
        looked |= fruit == wanted
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(stock.get(fruit, "Unknown fruit."))})
    reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message

is_right = looked and re.findall(r"\d+", reply.content or "") == [str(stock[wanted])]
print(json.dumps({"reward": (looked + is_right) / 2, "acc": is_right}))
