import pytest

from tests.support.sft import SFTJob


@pytest.fixture
def sft(tmp_path, model_folder):
    return SFTJob(tmp_path, model_folder())
