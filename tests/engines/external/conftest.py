import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from hpo.config.engines import is_installed
from hpo.engines import EngineSetup
from hpo.engines.external.gpu_share import Gpu
from hpo.engines.external.launch import prepare_launch
from hpo.models.loading import load_skeleton
from hpo.plan.budgets import GIB
from hpo.plan.layout import resolve_layout
from tests.support.runs import MODEL, ROLLOUT, quick_config


def require(engine):
    """Under `make test-engines` a missing engine is a failure, unless the set-up has said why it left it out."""
    if engine == "torch" or is_installed(engine):
        return engine
    notes = Path(sys.prefix, "skipped")
    if not notes.is_dir():
        pytest.skip(f"{engine} is not installed here. Run: make test-engines")
    pytest.skip(f"{engine}: {(notes / engine).read_text().strip()}")


@pytest.fixture(scope="module", params=["torch", "vllm", "sglang"])
def name(request):
    return require(request.param)


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def external(request):
    return require(request.param)


@pytest.fixture
def launch(model_folder, tokenizer, tmp_path, monkeypatch):
    """What an engine would be started with on GPUs of 80 GiB. The settings are keys of `rollout`."""
    if sys.platform != "linux":
        pytest.skip("the engines use GPUs only on Linux")
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: ["GPU-w", "GPU-x", "GPU-y"])
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    starts = count()

    def prepare(engine, *settings, free_gib=(80, 80), replica=0, model=None, more=()):
        base = [f"{MODEL}.path={model or model_folder()}", "trainer.device=cuda", "trainer.n_gpus_per_node=2", *more]
        config = quick_config([*base, *(f"{ROLLOUT}.{each}" for each in (f"name={engine}", *settings))])
        layout = resolve_layout(config)
        setup = EngineSetup(config=config, layout=layout, tokenizer=tokenizer, weights_follow=True, replica=replica)
        skeleton = load_skeleton(config.actor_rollout_ref.model, torch.bfloat16)
        gpus = [Gpu(uuid, free * GIB, 80 * GIB) for uuid, free in zip("yx", free_gib, strict=False)]
        return prepare_launch(setup, skeleton, gpus, tmp_path / f"start-{next(starts)}")

    return prepare
