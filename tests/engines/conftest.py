import sys
from pathlib import Path

import pytest

from hpo.config.engines import is_installed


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
