"""The endpoint under load: episodes that are all under way at once, with a scripted engine and no model.

Each makes tool calls over HTTP from another process, so the controller's CPU time is the server's alone. The same turns
through `Chat`, with no HTTP, are the baseline.

python benchmarks/endpoint.py [--episodes 1000] [--turns 5]
"""

import argparse
import asyncio
import json
import resource
import sys
import time
from contextlib import closing

import aiohttp

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}]
QUESTION, RESULT = "Where is it? " * 120, "It is not here. " * 20  # About 500 tokens, and 100.
CALL = 'I will look there. <tool_call>{"name": "look", "arguments": {"place": "the next room"}}</tool_call>'


async def clients(turns: int) -> None:
    """Play the episodes whose addresses and keys are on standard input. Every other one streams."""

    async def play(url: str, key: str, is_streamed: bool) -> None:
        messages = [{"role": "user", "content": QUESTION}]
        for _ in range(turns):
            body = {"messages": messages, "tools": TOOLS, "stream": is_streamed}
            async with http.post(f"{url}/chat/completions", json=body, headers={"x-api-key": key}) as response:
                text = await response.text()
            if is_streamed:
                reply = {}
                for chunk in text.split("\n\n")[:-2]:
                    reply |= json.loads(chunk.removeprefix("data:"))["choices"][0]["delta"]
            else:
                reply = json.loads(text)["choices"][0]["message"]
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": RESULT}]

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(play(*access, number % 2 == 0) for number, access in enumerate(json.load(sys.stdin))))


def measure(episodes: int, turns: int, model: str | None = None) -> str:
    import numpy as np  # Imported late, so that the clients' process starts without torch.
    from transformers import AutoTokenizer
    from workloads import MODEL

    from hpo.agents import Agent, Chat, Generation, Prompt, StopReason
    from hpo.collect.rollout import Rollout
    from hpo.config import load_config
    from hpo.data.rendering import PromptRenderer
    from hpo.rewards.managers.built_in import NaiveRewardManager
    from hpo.rewards.scoring import Scorer

    class Gathering:
        """This engine answers a round of requests only when every episode's is here."""

        async def generate(self, request):
            await self.barrier.wait()
            columns = {"log_probs": np.zeros(len(reply), np.float32), "versions": np.zeros(len(reply), np.int32)}
            return Generation(token_ids=reply, **columns, stop_reason=StopReason.STOP)

        async def close(self):
            pass

    class Direct(Agent):
        async def run(self, episode):
            chat = Chat(episode, [{"role": "user", "content": QUESTION}], TOOLS)
            for _ in range(turns):
                await chat.reply()
                chat.add("tool", RESULT)

    class OverHttp(Agent):
        def __init__(self):
            self.accesses, self.done = [], asyncio.Event()

        async def run(self, episode):
            self.accesses.append((episode.base_url, episode.api_key))
            if len(self.accesses) == episodes:
                command = [sys.executable, __file__, "--clients", f"--turns={turns}"]
                process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
                await process.communicate(json.dumps(self.accesses).encode())
                self.done.set()
            await self.done.wait()

    def cpu_ms_a_call(agent: Agent) -> tuple[float, int]:
        engine, agents = Gathering(), argparse.Namespace(for_row=lambda _: agent)
        engine.barrier = asyncio.Barrier(episodes)
        with closing(Rollout(config, engine, agents, scorer, frozenset({tokenizer.eos_token_id}), renderer)) as rollout:
            start = time.process_time()
            samples = rollout.wait_for(rollout.play(0, prompt)).samples
            seconds = time.process_time() - start
        shapes = [(each.error, len(each.trajectory.rows), len(each.trajectory.turns)) for each in samples]
        return 1000 * seconds / (episodes * turns), episodes - shapes.count((None, 1, turns))

    sizes = [f"actor_rollout_ref.rollout.n={episodes}", "data.max_prompt_length=4096", "data.max_response_length=65536"]
    config, tokenizer = load_config(sizes), AutoTokenizer.from_pretrained(model or MODEL)
    renderer, reply = PromptRenderer(tokenizer, config.data), np.array(tokenizer.encode(CALL + tokenizer.eos_token))
    prompt = Prompt(reply, {"data_source": "none"}, "a row", [{"role": "user", "content": "?"}])
    decoder = argparse.Namespace(decode=lambda ids, **_: "")  # Decoding the transcript is the reward's cost.
    scorer = Scorer(NaiveRewardManager(decoder, compute_score=lambda **_: 1.0), config.reward_model, 0)
    (direct, _), (served, lost) = cpu_ms_a_call(Direct()), cpu_ms_a_call(OverHttp())
    return (
        f"{episodes:,} episodes of {turns} calls: {lost} lost or split. A call takes {served:.2f} ms of CPU, "
        f"and {direct:.2f} ms without HTTP."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--clients", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    asyncio.run(clients(options.turns)) if options.clients else print(measure(options.episodes, options.turns))
