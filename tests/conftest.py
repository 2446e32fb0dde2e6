import os
from functools import cache

import pytest
from hypothesis import settings

from tests.support import runs, tiny

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    """The folder of a random two-layer model, by its name in `tiny.MODELS`."""

    @cache
    def folder(name="llama"):
        return tiny.save_model(name, tokenizer, tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture
def job(tmp_path, model_folder):
    """A small GRPO job with varied rewards."""
    return runs.Job(tmp_path, model_folder())
