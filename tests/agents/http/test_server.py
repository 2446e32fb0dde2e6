"""Keys, the port, clients that wait or vanish, and an engine that fails."""

import asyncio
import json
import logging
import socket
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

from hpo.agents import Agent
from hpo.agents.http import handler
from hpo.errors import ConfigError, EngineError
from tests.support.endpoint import CHAT, MESSAGES, RESPONSES, played, post, reply_to, user
from tests.support.episodes import AGENT, play, register, whole_text
from tests.support.runs import ROLLOUT

ASKED = {"messages": [user("Q?")]}


def listening():
    return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}


def test_it_listens_from_first_use_on_loopback_until_the_run_ends():
    async def client(episode):
        assert listening() == before
        await reply_to(episode, [user("Q?")])
        return listening() - before, urlsplit(episode.base_url)

    before = listening()
    opened, url = played(client).value
    assert opened == {("127.0.0.1", url.port)} and (url.hostname, url.path) == ("127.0.0.1", "/v1")
    assert listening() == before


def test_a_port_that_is_taken_stops_the_run():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="Cannot listen"):
        played(
            lambda episode: reply_to(episode, [user("Q?")]), ["Yes."], f"{AGENT}.endpoint.port={taken.getsockname()[1]}"
        )


def test_a_key_plays_only_its_episode_and_ends_with_it(tokenizer):
    class Client(Agent):
        async def run(self, episode):
            episodes.append(episode)
            await reply_to(episode, [user(f"I am {episode.number}.")])
            while episode.number == 1 and (await post(episodes[0], "/nowhere"))[0] != 401:
                await asyncio.sleep(0.01)
            if episode.number == 1:
                answers.append(await post(episodes[0], CHAT, ASKED))
                answers.append(await post(episode, MESSAGES, ASKED, {"authorization": "", "x-api-key": "wrong"}))

    episodes, answers = [], []
    samples, requests = play(tokenizer, Client, ["Yes."], f"{ROLLOUT}.n=2")
    assert [f"I am {number}." in whole_text(tokenizer, each)[0] for number, each in enumerate(samples)] == [True] * 2
    (first, openai), (second, anthropic) = answers
    assert (first, second, len(requests)) == (401, 401, 2) and episodes[0].api_key != episodes[1].api_key
    assert (openai["error"]["code"], anthropic["error"]["type"]) == ("invalid_api_key", "authentication_error")


def test_a_key_reaches_no_log_error_or_context(tokenizer, caplog):
    async def client(episode):
        keys.append(episode.api_key)
        await reply_to(episode, [user(f"OPENAI_API_KEY={episode.api_key}")])
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(episode.base_url).port)
        writer.write(f"POST /v1/messages HTTP/1.1\r\nx-api-key {episode.api_key}\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()
        raise ValueError(episode.api_key)

    keys = []
    with caplog.at_level(logging.DEBUG):
        sample = played(client, may_fail=True).sample
    assert "ValueError: ***" in sample.error
    assert keys[0] not in f"{caplog.text} {whole_text(tokenizer, sample)} {sample.trajectory.info}"


def test_an_oversized_body_gets_413():
    async def chunks():
        yield json.dumps({"messages": [user("x" * 20_000)]}).encode()

    async def client(episode):
        await reply_to(episode, [user("Q?")])
        return [await post(episode, CHAT, messages=[user("x" * 20_000)]), await post(episode, MESSAGES, data=chunks())]

    openai, anthropic = played(client, ["Yes."], f"{AGENT}.endpoint.max_body_mb=0.01").value
    assert (openai[0], anthropic[0], anthropic[1]["error"]["type"]) == (413, 413, "request_too_large")


@pytest.mark.parametrize("how", ["leaves", "leaves a stream", "is left by its episode"])
def test_a_client_that_vanishes_leaves_no_generation_and_no_turn(how, monkeypatch):
    async def script(request):
        if request.request_id.endswith("/1"):
            events["started"].set()
            try:
                await asyncio.Event().wait()
            finally:
                events["stopped"].set()
        return "Yes."

    async def client(episode):
        events.update(started=asyncio.Event(), stopped=asyncio.Event())
        await reply_to(episode, [user("Q?")])
        events["asking"] = asking = asyncio.create_task(
            post(episode, CHAT, messages=[user("Long?")], stream="stream" in how)
        )
        await events["started"].wait()
        await asyncio.sleep(0.05)
        episode.end() if "episode" in how else asking.cancel()
        await asyncio.wait_for(events["stopped"].wait(), 30)
        return await asking if "episode" in how else None

    events = {}
    monkeypatch.setattr(handler, "KEEP_ALIVE_SECONDS", 0.01)
    result = played(client, script)
    assert len(result.sample.trajectory.turns) == 1 and (result.value is None or result.value[0] == 401)


@pytest.mark.parametrize(
    ("path", "body", "keep_alive"),
    [(CHAT, ASKED, '"delta": {}'), (RESPONSES, {"input": "Q?"}, "response.in_progress"), (MESSAGES, ASKED, "ping")],
)
def test_a_stream_is_kept_alive_while_the_engine_waits(path, body, keep_alive, monkeypatch):
    async def paused(request):
        while not woken:
            await asyncio.sleep(0.01)
        return "Awake."

    async def client(episode):
        options = {"json": body | {"stream": True}, "headers": {"x-api-key": episode.api_key}}
        async with aiohttp.ClientSession() as http, http.post(episode.base_url + path, **options) as got:
            while len(woken) < 1:
                lines.append((await got.content.readline()).decode())
                woken.extend([True] * (sum(keep_alive in line for line in lines if line.startswith("data")) == 4))
            return (await got.content.read()).decode()

    woken, lines = [], []
    monkeypatch.setattr(handler, "KEEP_ALIVE_SECONDS", 0.01)
    assert "Awake." in played(client, paused).value


def test_an_engine_that_fails_stops_the_run_whatever_the_agent_does():
    async def client(episode):
        await post(episode, CHAT, ASKED)
        await asyncio.Event().wait()

    with pytest.raises(EngineError, match="ZeroDivisionError"):
        played(client, lambda request: 1 / 0)


def test_requests_wait_through_sleep_and_weight_syncs(job):
    class Client(Agent):
        async def run(self, episode):
            messages = [*episode.prompt.messages]
            for _ in range(3):
                messages += [await reply_to(episode, messages), user("More.")]
                while episode.draw == 2 and episode._engine.version == 0:  # So this group spans a weight sync.
                    await asyncio.sleep(0.01)
            episode.reward(len(set(messages[-2]["content"])))
            versions.append({*episode.trajectory.rows[0].versions} - {-1})

    versions = []
    settings = ["async_training.max_staleness=2", "async_training.partial_rollout=true", f"{AGENT}.max_turn_tokens=4"]
    steps = job.run(register(Client), *settings, "data.max_response_length=100", "trainer.total_training_steps=3")
    assert [step["reward/error_rate"] for step in steps] == [0] * 3 and max(map(len, versions)) > 1
