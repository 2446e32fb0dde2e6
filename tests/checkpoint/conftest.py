from functools import cache

import pytest

from tests.support.published import save_published


@pytest.fixture(scope="session")
def published(tmp_path_factory, tokenizer):
    """The folder of a random model, by its name in `PUBLISHED`."""
    return cache(lambda name: save_published(name, tokenizer, tmp_path_factory.mktemp(name)))
