import os
from functools import cache

import pytest
from hypothesis import settings

from tests.support import runs, tiny, vision

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "SWANLAB_MODE": "offline"}
for name in ("URL", "MODEL", "API_KEY"):  # No test may reach a judge that it did not start.
    os.environ.pop(f"LONGRL_JUDGE_{name}", None)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    """The folder of a random two-layer model, by its name in `tiny.MODELS`."""

    @cache
    def folder(name="llama", **changes):
        return tiny.save_model(name, tokenizer, tmp_path_factory.mktemp(name), **changes)

    return folder


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """The folder of a random vision-language model, by its name in `vision.VISION_MODELS`."""
    return cache(lambda name="qwen3_vl": vision.save_vision_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def cluster():
    """A private Ray cluster, which jobs in this process use too."""
    from hpo.single_controller.ray.cluster import connected

    with connected(None, {"num_cpus": 12}):
        yield


@pytest.fixture(scope="session")
def pool(cluster):
    """Ray processes, by their number, in which tests build workers with `colocate`."""
    from hpo.single_controller import Worker
    from hpo.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    return cache(lambda size: RayWorkerGroup(RayResourcePool([size], use_gpu=False), RayClassWithInitArgs(Worker)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.addinivalue_line("markers", "xdist_group: tests that share a process")
    for item in items:  # One test process takes all that need the cluster, so it and its pools start once.
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.fixture
def job(tmp_path, model_folder):
    """A small GRPO job with varied rewards."""
    return runs.Job(tmp_path, model_folder())
