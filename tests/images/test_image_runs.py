"""Whole runs on images: their plans, checkpoints and exports."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from hpo.checkpoint.export import export_checkpoint
from hpo.checkpoint.exporting import export_model
from hpo.config.worker_schema import ModelConfig
from hpo.data.generated import generated_rows
from hpo.errors import ConfigError, DataError
from hpo.models.image_encoder import towers_of
from hpo.models.loading import stored_tensors
from hpo.models.sliced_loading import read_whole
from hpo.rewards.scorers import default_compute_score
from hpo.trainer.main_ppo import main, run_ppo
from tests.support import tiny
from tests.support.runs import ACTOR, MODEL, ROLLOUT, quick_config, read_jsonl, without_timing, write_jsonl
from tests.support.vision import file_bytes, image_settings, load_whole, noise


def assert_trained(metrics):
    steps = [row for row in metrics if "actor/grad_norm" in row]
    assert steps and all(row["actor/grad_norm"] > 0 and row["rollout/logprob_diff_max"] < 1e-3 for row in steps)


def tower_of(model):
    return torch.cat([weight.flatten() for tower in towers_of(model) for weight in tower.parameters()])


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("qwen2_5_vl", []),
        ("qwen3_vl_moe", [f"{ACTOR}.router_replay.mode=R3"]),
        ("qwen3_5", []),
        ("qwen3_5", [f"{MODEL}.lora_rank=2"]),
        ("gemma3", [f"{ACTOR}.use_kl_loss=true"]),
        ("idefics3", [f"{MODEL}.lora_rank=2"]),
    ],
)
def test_a_run_trains_the_tower_and_exports_it_with_the_processor(job, vision_folder, name, more):
    model = vision_folder(name)
    assert_trained(job.run(*image_settings(job, model), *more, "trainer.save_freq=1", "trainer.total_training_steps=1"))
    export_checkpoint(job.folder / "run", job.folder / "exported")
    final, exported = (load_whole(job.folder / each) for each in ("run/final", "exported"))
    assert tower_of(final).equal(tower_of(exported)) and not tower_of(final).equal(tower_of(load_whole(model)))
    for folder in ("run/final", "exported"):
        assert (
            AutoImageProcessor.from_pretrained(job.folder / folder).size
            == AutoImageProcessor.from_pretrained(model).size
        )
        assert (job.folder / folder / "processor_config.json").exists()


def test_a_resumed_run_is_the_same_and_its_samples_are_text(job, vision_folder):
    settings = [*image_settings(job, vision_folder("qwen3_5")), "trainer.save_freq=1", "trainer.test_freq=2"]
    settings += [f"data.val_files={job.folder}/images.jsonl", f"trainer.rollout_data_dir={job.folder}/samples"]
    whole = job.run(*settings, name="whole")
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={job.folder}/whole/global_step_1"]
    assert without_timing(job.run(*settings, *resume))[-1] == without_timing(whole)[-1]
    assert job.has_same_weights("whole", "run")
    assert all("Which?" in sample["input"] for sample in read_jsonl(job.folder / "samples/1.jsonl"))
    assert any(
        group.get("images") for line in read_jsonl(job.folder / "whole/samples.jsonl") for group in line["groups"]
    )


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "idefics3"])
def test_one_pixel_is_a_picture_and_a_reward_model_reads_the_text(job, vision_folder, tokenizer, name):
    settings = image_settings(job, vision_folder(name))
    for file in job.folder.glob("*.png"):
        noise(1, 1, 1).save(file)
    judge = tiny.save_reward_model("llama", tokenizer, job.folder / "judge")
    assert_trained(
        job.run(
            *settings, "reward_model.enable=true", f"reward_model.model.path={judge}", "trainer.total_training_steps=1"
        )
    )


def test_generation_may_run_ahead(job, vision_folder):
    settings = [
        "async_training.max_staleness=2",
        "async_training.partial_rollout=true",
        "trainer.total_training_steps=4",
        "trainer.save_freq=2",
    ]
    assert_trained(job.run(*image_settings(job, vision_folder()), *settings))


def test_two_workers_train_what_one_does(job, vision_folder, cluster):
    settings = [*image_settings(job, vision_folder()), "trainer.total_training_steps=1"]
    (one,), (two,) = job.run(*settings), job.run(*settings, "trainer.n_gpus_per_node=2", name="two")
    assert two["actor/grad_norm"] == pytest.approx(one["actor/grad_norm"], rel=1e-4)


def test_a_model_that_cannot_see_is_refused_with_the_row(job, model_folder, vision_folder):
    with pytest.raises(ConfigError, match=r"images.jsonl, line 1 has images.*a llama model.*qwen3_vl"):
        job.run(*image_settings(job, model_folder()))
    with pytest.raises(DataError, match=r"line 1: it has images, and .*model.vision is false"):
        job.run(*image_settings(job, vision_folder()), f"{MODEL}.vision=false")


def dry_run(job, capsys, *settings):
    run_ppo(quick_config(job.arguments(*settings, "trainer.dry_run=true")))
    return capsys.readouterr().out


def test_the_plan_counts_image_tokens_and_says_what_would_stop(job, vision_folder, model_folder, capsys):
    settings = image_settings(job, vision_folder("qwen3_5"))
    plan = dry_run(job, capsys, *settings)
    assert "up to 2 images, which take up to 12 tokens of data.max_prompt_length=100" in plan
    assert "The vision tower trains" in plan and "would stop" not in plan
    assert "leaves no room" in dry_run(job, capsys, *settings, "data.max_prompt_length=12")
    with pytest.raises(ConfigError, match="cannot show images to"):
        dry_run(job, capsys, *image_settings(job, model_folder()))
    capsys.readouterr()
    assert "Images" not in dry_run(job, capsys, settings[0])
    unused = dry_run(job, capsys, "data.image_patch_size=16", f"{ACTOR}.freeze_vision_tower=true")
    assert "data.image_patch_size=16: the model gets no images" in unused and "freeze_vision_tower=True: " in unused


def test_a_dry_run_refuses_video_and_audio(job, capsys):
    file = write_jsonl(job.folder / "clips.jsonl", [{"prompt": "<video>What?", "videos": ["a.mp4"]}])
    with pytest.raises(DataError, match=r"clips.jsonl, line 1: it has videos.*frames as images"):
        dry_run(job, capsys, f"data.train_files={file}")
    for key in ("data.video_key=clips", "data.audio_key=sounds"):
        with pytest.raises(SystemExit):
            main([key, "trainer.dry_run=true"])
        assert "frames as images" in capsys.readouterr().err


def test_the_quickstarts_answer_is_in_the_picture_alone():
    rows = list(generated_rows("dots/test"))
    assert len({str(row["prompt"]) for row in rows}) == 1
    for row in rows:
        cells = np.asarray(row["images"][0]).reshape(4, 64, 4, 64, 3)
        assert str((cells < 255).any(axis=(1, 3, 4)).sum()) == row["reward_model"]["ground_truth"]


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"<think>So.</think> It is \boxed{2\sqrt{2}}.", 1.0),
        (r"<think>So.</think>\boxed{\sqrt 8}", 1.0),
        (r"\boxed{2 \sqrt{2}}", 0.9),
        (r"<think>\boxed{2\sqrt2}</think>", 0.9),
        (r"<think></think>\boxed{3}", 0.1),
        (r"<think>2\sqrt{2}</think> 2\sqrt{2}", 0.0),
    ],
)
def test_the_geometry_scorer(response, score):
    assert default_compute_score("hiyouga/geometry3k", response, r"2 \sqrt { 2 }") == pytest.approx(score)


@pytest.mark.slow
def test_geometry3k_is_prepared_and_trained_on(vision_folder, tmp_path):
    rows = [
        {"images": [{"bytes": file_bytes(noise(n)), "path": None}], "problem": "<image>Find x.", "answer": str(n)}
        for n in range(2)
    ]
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{split}.parquet")
    subprocess.run(
        [sys.executable, "examples/geometry3k/prepare.py", tmp_path / "data", "--source", tmp_path], check=True
    )
    small = [f"{MODEL}.path={vision_folder('qwen2_5_vl')}", "data.train_batch_size=2", f"{ACTOR}.ppo_mini_batch_size=2"]
    small += ["trainer.n_gpus_per_node=1", "trainer.total_training_steps=1", "data.max_response_length=4"]
    small += [f"trainer.default_local_dir={tmp_path}/run", f"trainer.rollout_data_dir={tmp_path}"]
    environment = os.environ | {"DATA": str(tmp_path / "data"), "PYTHON": sys.executable}
    subprocess.run(["examples/geometry3k/train.sh", *small], env=environment, check=True)
    assert {(sample["gts"], sample["score"]) for sample in read_jsonl(tmp_path / "1.jsonl")} == {("0", 0), ("1", 0)}


@pytest.mark.parametrize(
    ("name", "weight", "shape"),
    [
        ("gemma3", "vision_tower.vision_model.post_layernorm.weight", (64,)),
        ("qwen3_vl_moe", "model.language_model.layers.0.mlp.experts.gate_up_proj", (4, 128, 64)),
        ("qwen2_5_vl", "visual.merger.ln_q.weight", (64,)),
    ],
)
def test_an_export_has_the_published_layout_and_loads_again(vision_folder, tmp_path, name, weight, shape):
    weights = stored_tensors(load_whole(vision_folder(name)))
    export_model(ModelConfig(str(vision_folder(name))), weights, tmp_path)
    assert load_file(tmp_path / "model.safetensors")[weight].shape == shape
    for model in (load_whole(tmp_path), read_whole(ModelConfig(str(tmp_path)), torch.float32)):
        assert all(each.equal(weights[key]) for key, each in stored_tensors(model).items())
    body = read_whole(ModelConfig(str(tmp_path)), torch.float32, head=None)  # As a critic reads it.
    assert all(each.equal(weights[f"model.{key}"]) for key, each in stored_tensors(body).items())


def test_an_engine_that_lacks_the_family_is_refused(job, vision_folder, capsys):
    with pytest.raises(ConfigError, match="The sglang engine cannot be given the images of idefics3 models"):
        dry_run(job, capsys, *image_settings(job, vision_folder("idefics3")), f"{ROLLOUT}.name=sglang")


def test_the_processors_own_template_and_published_bounds_are_used_and_exported(job, vision_folder, capsys):
    model = shutil.copytree(vision_folder("qwen2_5_vl"), job.folder / "model")
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (model / "chat_template.jinja").write_text(tiny.CHATML)
    (model / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 784, "max_pixels": 1568}))
    assert_trained(job.run(*image_settings(job, model), "trainer.total_training_steps=1"))
    assert "take up to 2 tokens" in capsys.readouterr().out
    assert (job.folder / "run/final/chat_template.jinja").read_text() == template
