"""`use_torch_compile` changes no gradient, and compiles nothing anew for another layer or another length."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hpo.models import compiling, cpu_matmul
from tests.support import scripted
from tests.support.plain import assert_same_gradient, relative_error
from tests.support.runs import ACTOR, MODEL
from tests.support.steps import Step

COMPILED, KEEP_ALL = f"{ACTOR}.use_torch_compile=true", f"{MODEL}.enable_gradient_checkpointing=false"


@pytest.fixture
def counter(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compiling, "_BACKEND", counter := CompileCounterWithBackend("eager"))
    return counter


def groups_of(prompt):
    return [scripted.group("a", range(prompt), [range(7), range(3, 9)], [0, 1])]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", [KEEP_ALL]),
        pytest.param("llama", [f"{MODEL}.lora_rank=2"], marks=pytest.mark.slow),
        ("llama", [f"{ACTOR}.fsdp_config.dtype=bf16"]),
        ("qwen3_next", [f"{ACTOR}.router_replay.mode=R2", f"{ACTOR}.ppo_epochs=2"]),
    ],
)
def test_one_compiled_form_serves_all_layers_and_lengths(model_folder, counter, name, settings):
    folder = model_folder(name, num_hidden_layers=4)
    compiled, plain = (Step(folder, *settings, *more, groups=groups_of(12)) for more in ([COMPILED], []))
    assert_same_gradient(compiled.gradient("actor"), plain.gradient("actor"))
    frames = counter.frame_count
    for step, prompt in enumerate((5, 19, 70), 2):
        compiled.learn(groups_of(prompt), step)
    deeper = Step(model_folder(name, num_hidden_layers=6), *settings, COMPILED, groups=groups_of(12))
    assert counter.frame_count == frames > 0 and deeper.metrics["actor/grad_norm"] > 0


def test_an_engine_that_shares_the_model_and_the_cpus_products_add_no_forms(job, model_folder, counter, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "LEAST_WEIGHTS", 8)
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", torch.backends.mkldnn.is_available)
    job.run(COMPILED, f"{MODEL}.path={model_folder(num_hidden_layers=6)}")
    assert 0 < counter.frame_count <= 4  # Attention cuts a layer and its attention module in two.


def test_without_a_compiler_it_warns_once_and_trains(model_folder, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("No working C++ compiler found")

    torch.compiler.reset()
    monkeypatch.setattr(compiling, "_BACKEND", fail)
    assert_same_gradient(Step(model_folder(), COMPILED).gradient("actor"), Step(model_folder()).gradient("actor"))
    assert caplog.text.count("use_torch_compile failed") == 1 and "C++ compiler" in caplog.text


@pytest.mark.slow
def test_the_real_compiler_gives_the_same_gradient_on_two_ranks(model_folder, pool):
    settings = [KEEP_ALL, f"{ACTOR}.ulysses_sequence_parallel_size=2", COMPILED]
    spread = Step(model_folder(), *settings, pool=pool(2))
    assert 0 < relative_error(spread.gradient("actor"), Step(model_folder()).gradient("actor")) <= 1e-5
    assert all(spread.on_ranks(lambda _: len(torch._inductor.codecache.PyCodeCache.modules)))
