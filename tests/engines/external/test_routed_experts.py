"""Router replay R3: what hpo makes of the experts that vLLM and SGLang report, and when it refuses to start."""

import asyncio
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hpo.engines import StopReason
from hpo.engines.external.backend import Progress
from hpo.engines.external.launch import Launch
from hpo.engines.external.routed_experts import RoutingLayout
from hpo.engines.external.server import Server
from hpo.errors import ConfigError, EngineError
from tests.engines.test_torch_engine import request
from tests.support.published import save_published
from tests.support.runs import ACTOR

R3 = f"{ACTOR}.router_replay.mode=R3"
LAYOUT = RoutingLayout((False, True, True), 2, "int8")


def reported(tokens, version=0):
    """Experts that tell the token's position and the version of the weights, after a dense layer's zeros."""
    experts = np.zeros((tokens, 3, 2), np.uint8)
    experts[:, 1:, 0], experts[:, 1:, 1] = np.arange(tokens)[:, None], 100 + version
    return experts


class ScriptedBackend:
    """It samples the same token until the request is aborted, and then one more, as an engine that runs ahead does."""

    def __init__(self, report=reported):
        self.report, self.version, self._aborted = report, 0, set()

    async def generate(self, name, prompt, params, wants_experts, images=()):
        count = 1
        while count < params.max_tokens and name not in self._aborted:
            yield Progress([64], [-1.0], None, 0)
            count += 1
            await asyncio.sleep(0)
        experts = self.report(len(prompt) + count - 1, self.version) if wants_experts else None
        yield Progress([64], [-1.0], "abort" if name in self._aborted else "length", 0, experts)

    async def abort(self, names):
        self._aborted.update(names)


@pytest.fixture
def serve(tokenizer, monkeypatch, tmp_path):
    async def start(backend, routing=LAYOUT):
        module = SimpleNamespace(start=lambda _: asyncio.sleep(0, backend))
        monkeypatch.setitem(sys.modules, "hpo.engines.external.scripted_backend", module)
        await (server := Server()).start(Launch("scripted", {}, {}, tmp_path, routing), tokenizer)
        return server

    return lambda *arguments: asyncio.run(start(*arguments))


def wanting(**params):
    return replace(request(np.arange(5), **params), wants_experts=True)


def test_dense_layers_and_tokens_after_a_stop_string_are_left_out(serve, tokenizer):
    result = asyncio.run(serve(ScriptedBackend()).generate("a", wanting(stop=(tokenizer.decode([64] * 3),)), None, 0))
    assert len(result.token_ids) == 3 and result.experts.dtype == np.int8
    assert result.experts.tolist() == reported(5 + 3 - 1)[:, 1:].tolist()


@pytest.mark.parametrize("abort_reports", [True, False])
def test_a_token_keeps_the_experts_of_the_pass_that_sampled_the_next(serve, abort_reports):
    server, asked = serve(backend := ScriptedBackend()), wanting(max_tokens=30)

    async def paused():
        running = asyncio.create_task(server.generate("a", asked, None, 0))
        await asyncio.sleep(0)
        await server.abort(None)
        return await running

    backend.report = reported if abort_reports else lambda *_: None
    first = asyncio.run(paused())
    known = 5 + len(first.token_ids) - 1 if abort_reports else 0
    assert first.stop_reason is StopReason.ABORT and (first.experts[known:] == -1).all()
    backend.report, backend.version = reported, 1
    result = asyncio.run(server.generate("b", asked, first, 1))
    assert result.experts.tolist() == [*reported(known)[:, 1:].tolist(), *reported(34, 1)[known:, 1:].tolist()]


@pytest.mark.parametrize(
    ("report", "message"),
    [(lambda *_: None, "reported 0 experts"), (lambda tokens, _: reported(tokens) * 0, "did not record")],
)
def test_an_engine_that_does_not_report_is_refused(serve, report, message):
    with pytest.raises(ConfigError, match=f"R3 needs .* {message}.*mode=R2"):
        serve(ScriptedBackend(report))
    server = serve(backend := ScriptedBackend())
    backend.report = report
    with pytest.raises(EngineError, match=message):
        asyncio.run(server.generate("a", wanting(), None, 0))


def test_a_request_cannot_want_what_the_engine_was_not_started_for(serve):
    with pytest.raises(EngineError, match="without router replay"):
        asyncio.run(serve(ScriptedBackend(), None).generate("a", wanting(), None, 0))


@pytest.mark.parametrize(("engine", "needed"), [("vllm", "prefix_caching"), ("sglang", "chunked_prefill")])
def test_the_launch_asks_for_experts_or_names_the_setting_in_the_way(launch, tokenizer, tmp_path, engine, needed):
    model = save_published("glm4_moe", tokenizer, tmp_path / "model")
    started = launch(engine, model=model, more=[R3])
    assert started.arguments["enable_return_routed_experts"] and started.routing == RoutingLayout(
        (False, True), 2, "int8"
    )
    assert "enable_return_routed_experts" not in launch(engine, model=model).arguments
    with pytest.raises(ConfigError, match=f"enable_{needed}=true"):
        launch(engine, f"enable_{needed}=false", model=model, more=[R3])
    with pytest.raises(ConfigError, match="has no experts"):
        launch(engine, more=[R3])
