"""Multimodal checkpoints train as their language model, and exports get their towers back."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from hpo.cli import main as hpo
from hpo.config.worker_schema import ModelConfig
from hpo.errors import ConfigError
from hpo.families import multimodal
from hpo.families.model_config import local_model_config
from hpo.families.size import ModelSize
from hpo.models.loading import is_packed, load_model_config, load_skeleton, multimodal_config, stored_tensors
from tests.checkpoint.test_families import IDS, assert_same_tensors
from tests.support.plain import plain_log_probs
from tests.support.published import MULTIMODAL
from tests.support.runs import ACTOR, MODEL
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups


def load_whole(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def towers_in(folder):
    towers = {name: each for name, each in load_file(folder / "model.safetensors").items() if "vis" in name}
    assert towers
    return towers


@pytest.mark.parametrize("family", MULTIMODAL)
def test_every_role_is_packed_and_the_policy_is_that_of_the_whole_model(published, family):
    step = Step(published(family), *ALL_TERMS, GAE, f"{ACTOR}.ppo_epochs=2", groups=make_groups()[:1])
    assert all(is_packed(role.module.model) for role in (step.actor, step.reference, step.critic))
    want, _ = plain_log_probs(load_whole(published(family)), step.batch.prompt_ids, step.batch.response_ids)
    for got, row in zip(step.batch.old_log_probs, want.detach(), strict=True):
        torch.testing.assert_close(torch.from_numpy(got), row[: len(got)], atol=1e-4, rtol=0)
    size = ModelSize.of(local_model_config(step.config.actor_rollout_ref.model))
    assert size.parameters() == step.actor.module.model.num_parameters()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
@pytest.mark.parametrize("nested", [False, True])
def test_overrides_reach_the_language_model(published, family, nested):
    overrides = {"max_position_embeddings": 777, "rms_norm_eps": 0.01}
    overrides = ({"text_config": overrides} if nested else overrides) | {"image_token_id": 5}
    source = ModelConfig(str(published(family)), override_config=overrides)
    for config in (local_model_config(source), load_skeleton(source, torch.float32).config.to_dict()):
        assert config["model_type"] == f"{family}_text"
        assert (config["max_position_embeddings"], config["rms_norm_eps"]) == (777, 0.01)
    assert multimodal_config(source)["image_token_id"] == 5
    with pytest.raises(ConfigError, match="Did you mean rms_norm_eps"):
        load_model_config(ModelConfig(source.path, override_config={"text_config": {"rms_norm_esp": 1}}))


def test_overrides_keep_the_kinds_of_the_layers(published):
    shorter = ModelConfig(str(published("gemma4")), override_config={"sliding_window": 4})
    assert load_model_config(shorter).layer_types == ["sliding_attention", "full_attention"] * 2
    cut = ModelConfig(str(published("lfm2")), override_config={"num_hidden_layers": 1})
    assert load_model_config(cut).layer_types == local_model_config(cut)["layer_types"] == ["conv"]


@pytest.mark.parametrize(("family", "rank"), [("gemma4", 0), ("qwen3_5", 2)])
def test_a_checkpoint_exports_the_whole_model(job, published, family, rank):
    model = shutil.copytree(published(family), job.folder / "model")
    settings = [f"{MODEL}.lora_rank={rank}", f"{MODEL}.override_config={{max_position_embeddings: 777}}"]
    job.run(f"{MODEL}.path={model}", *settings, "trainer.total_training_steps=1", "trainer.save_freq=1")
    if not rank:  # An adapter needs its base model.
        shutil.rmtree(model)
    hpo(["export", str(job.folder / "run"), str(out := job.folder / "out")])
    assert_same_tensors(load_file(out / "model.safetensors"), job.weights())
    assert_same_tensors(towers_in(out), towers_in(published(family)))
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"patch_size": 2}
    exported = load_whole(out)
    assert exported.config.architectures == [type(exported).__name__]
    assert exported.config.text_config.max_position_embeddings == 777
    assert not exported(IDS).logits.equal(load_whole(published(family))(IDS).logits)


def test_a_checkpoint_of_a_release_that_trained_the_whole_model_resumes_and_exports(job, published):
    folder = published("gemma4")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multimodal, "_TRAINED_AS_TEXT", set())
        job.run(f"{MODEL}.path={folder}", "trainer.total_training_steps=1", "trainer.save_freq=1")
    saved = job.folder / "run/global_step_1/actor"
    hpo(["export", str(saved), str(job.folder / "out")])
    assert_same_tensors(load_file(job.folder / "out/model.safetensors"), job.weights())

    actor = Step(folder, groups=[]).actor
    actor.load_state(saved, True)
    weights, moments = load_file(saved / "model.safetensors"), load_file(saved / "optimizer.safetensors")
    for name, tensor in stored_tensors(actor.module).items():
        stored = name.replace("model.model.", "model.model.language_model.")
        assert tensor.equal(weights[stored])
        assert not tensor.requires_grad or actor.optimizer.state[tensor]["exp_avg"].equal(moments[f"{stored}/exp_avg"])
