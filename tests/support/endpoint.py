"""Playing one episode with a function that talks to the endpoint in plain HTTP."""

from functools import partial
from typing import Any, NamedTuple

import aiohttp

from hpo.agents import Agent
from tests.support import tiny
from tests.support.episodes import play

CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/messages"


class Result(NamedTuple):
    value: Any  # What the function has returned.
    sample: Any
    requests: list


def user(content):
    return {"role": "user", "content": content}


async def post(episode, path, body=None, headers=None, data=None, **fields):
    """Return the status and the answer, which is text for a stream."""
    headers = {"authorization": f"Bearer {episode.api_key}"} | (headers or {})
    content = {"json": (body or {}) | fields} if data is None else {"data": data}
    async with (
        aiohttp.ClientSession() as client,
        client.post(episode.base_url + path, headers=headers, **content) as got,
    ):
        return got.status, await (got.json() if got.content_type == "application/json" else got.text())


async def reply_to(episode, messages, **fields):
    status, answer = await post(episode, CHAT, messages=messages, **fields)
    assert status == 200, answer
    return answer["choices"][0]["message"]


def played(function, script=("Yes.",), *overrides, tokenizer=None, may_fail=False, **options):
    values = []

    class Client(Agent):
        async def run(self, episode):
            values.append(await function(episode))

    run = partial(play, tokenizer or tiny.make_tokenizer(), Client, script, "data.max_prompt_length=4000", *overrides)
    (sample,), requests = run(**options)
    assert may_fail or sample.error is None, sample.error
    return Result(values[0] if values else None, sample, requests)


def assert_trained_where_sampled(result):
    """Each turn's tokens follow, in its row, the context of one request."""
    contexts, trajectory = [each.prompt_ids.tolist() for each in result.requests], result.sample.trajectory
    for turn in trajectory.turns:
        row = trajectory.rows[turn.row]
        start = max((place + 1 for place in range(turn.end) if not row.sampled[place]), default=0)
        contexts.remove([*row.prompt_ids, *row.response_ids[:start]])
