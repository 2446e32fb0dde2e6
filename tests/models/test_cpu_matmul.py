"""The CPU's faster products give what torch's own do, whichever CPU runs the tests."""

import pytest
import torch

from hpo.models import cpu_matmul
from tests.support.plain import assert_same_gradient
from tests.support.runs import ACTOR, MODEL
from tests.support.steps import GAE, Step

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize(
    ("name", "settings"), [("qwen2", [GAE, f"{ACTOR}.entropy_coeff=0.1"]), ("qwen3_next", [f"{MODEL}.lora_rank=2"])]
)
def test_onednn_takes_the_products_and_gives_the_same_gradient(model_folder, monkeypatch, name, settings):
    monkeypatch.setattr(cpu_matmul, "LEAST_WEIGHTS", 8)
    steps, products = {}, {}
    for is_preferred in (True, False):
        monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda answer=is_preferred: answer)
        with torch.profiler.profile(acc_events=True) as profile:
            steps[is_preferred] = Step(model_folder(name), *settings)
        products[is_preferred] = sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())
    for role, gradients in steps[False].gradients.items():
        assert_same_gradient(steps[True].gradient(role), torch.cat(gradients))
    assert products[True] < 0.5 * products[False]


@pytest.mark.parametrize(
    ("vendor", "level", "wanted"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_the_choice_goes_by_the_cpu(tmp_path, monkeypatch, vendor, level, wanted):
    (info := tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(cpu_matmul, "_CPU_INFO", info)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    assert cpu_matmul.prefers_onednn.__wrapped__() == wanted
