"""The benchmarks still run, at a toy size. Nothing here is timed."""

import runpy
import sys

import pytest

from tests.support.runs import REPOSITORY


@pytest.fixture(autouse=True)
def _as_scripts(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")


def load(name):
    return runpy.run_path(str(REPOSITORY / "benchmarks" / name))


def test_the_gpu_script_needs_no_ray(monkeypatch, capsys):
    for name in ("ray", "hpo.single_controller.ray", "hpo.trainer.ray_launcher"):
        monkeypatch.setitem(sys.modules, name, None)
    load("gpu.py")["main"](["--toy"])
    output = capsys.readouterr().out
    assert output.count("row tokens/s, MFU") == 6 and "shared prefix: log-probs" in output and "Decoding 16" in output


def test_the_controller_runs_a_step_without_a_model():
    script = load("controller.py")
    for estimator in ("grpo", "gae"):
        assert script["one_step"](16, 50, 200, [f"algorithm.adv_estimator={estimator}"]).startswith("16 samples")
    assert script["planning"](64, 4).startswith("Planning 64")
