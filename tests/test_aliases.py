"""Programs that were written against a release keep importing what they did."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hpo import aliases
from hpo.collect import rollout
from hpo.config.engines import is_installed
from hpo.models.gathering import weight_buckets
from tests.support.runs import MODEL, REPOSITORY, quick_config
from tests.support.steps import Step

# A line for each module of the release, with the names that it defined. No line or name is ever removed.
RELEASED = [line.split() for line in Path(__file__).with_name("released_modules.txt").read_text().splitlines()]


def test_every_released_module_imports_with_all_its_names():
    missing = []
    for path, *names in RELEASED:
        engine = path.rpartition(".")[2].partition("_")[0]
        if engine in ("vllm", "sglang") and not is_installed(engine):
            assert importlib.util.find_spec(path)
        else:
            module = importlib.import_module(path)
            missing += [f"{path}.{name}" for name in names if not hasattr(module, name)]
    assert not missing


def test_an_alias_has_the_very_objects_and_passes_a_patch_on(monkeypatch):
    import hpo.trainer.rollout

    assert hpo.trainer.rollout.Rollout is rollout.Rollout
    assert pickle.loads(b"chpo.trainer.rollout\nRollout\n.") is rollout.Rollout
    monkeypatch.setattr("hpo.trainer.rollout._LEAST_PATIENCE_SECONDS", 0.2)
    assert rollout._LEAST_PATIENCE_SECONDS == 0.2
    names = {}
    exec("from hpo.trainer.batch import *; from hpo.workers.rollout.engine import Engine", names)
    assert {"Episodes", "build_batch", "Engine"} <= names.keys()
    assert sys.modules["hpo.engines"].engine is sys.modules["hpo.engines.engine"]


def test_what_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError, match=r"hpo\.workers\.rollout\.nothing"):
        importlib.import_module("hpo.workers.rollout.nothing")
    for module in ("hpo.trainer.rollout", "hpo.data.lengths"):
        assert not hasattr(importlib.import_module(module), "nothing")


def test_the_project_itself_needs_no_alias():
    files = [path for folder in ("hpo", "recipe") for path in (REPOSITORY / folder).rglob("*.py")]
    imports = {line.split()[1] for path in files for line in path.read_text().splitlines() if line.startswith("from ")}
    assert not [module for module in imports if aliases._moved_to(module)]


def test_an_old_path_of_the_plan_still_needs_no_torch():
    code = "import sys, hpo.config.layout, hpo.config.passes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY).returncode == 0


def test_retired_functions_still_do_their_work(job, model_folder, tmp_path):
    from hpo.config.layout import ROLE_KEYS, resolve_layout
    from hpo.config.passes import resolve_passes
    from hpo.config.plan import describe_plan
    from hpo.models.shard_files import open_shards, write_shards
    from hpo.trainer.batch import trained_values

    from hpo.models.lora import merged_weights
    from hpo.trainer.assembly import run

    config = quick_config(job.arguments())
    plan = config, (layout := resolve_layout(config)), resolve_passes(config, layout)
    assert "2 prompts x 4 samples" in describe_plan(*plan) and run(*plan)["training/global_step"] == 2
    assert ROLE_KEYS["reference"] == "actor_rollout_ref.ref"
    step = Step(model_folder(), f"{MODEL}.lora_rank=2")
    assert len(trained_values(step.batch, "advantages")) == 42
    model = step.actor.module.model
    (expected,) = weight_buckets(model, torch.device("cpu"), torch.float32, 1e9)
    with torch.no_grad():
        merged = dict(merged_weights(model, lambda weight: weight))
    write_shards(tmp_path / "model", merged, like=next(model.parameters()))
    with open_shards(tmp_path / "model") as stored:
        assert merged.keys() == expected.keys() and all(stored.read(name).equal(expected[name]) for name in expected)
