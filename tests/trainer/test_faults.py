"""Full disks, damaged checkpoints, the wrong checkpoint, divergence and lack of memory."""

import errno
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpo.checkpoint.background_save import BackgroundSave
from hpo.checkpoint.export import export_checkpoint
from hpo.config import Config
from hpo.engines.torch_engine.kv_cache import KVPages
from hpo.errors import CheckpointError, ConfigError, HpoError, OutOfMemory, exit_on_error
from hpo.models.token_models import PolicyModel
from hpo.runtime.out_of_memory import on_out_of_memory
from hpo.workers import model_worker, trained_worker
from tests.support.runs import ACTOR, MODEL, ROLLOUT, disk_full_at, without_timing

SAVING = ["trainer.save_freq=1", "trainer.total_training_steps=3"]


def named(checkpoint):
    return ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(job, capsys):
    unbroken, run = without_timing(job.run(*SAVING)), job.folder / "run"
    shutil.copytree(run / "final", job.folder / "unbroken" / "final")
    newest = run / "global_step_3"
    damages = {
        "model.safetensors is not as it was written": lambda: flip_a_bit(newest / "actor/model.safetensors"),
        "optimizer.safetensors is missing": (newest / "actor/optimizer.safetensors").unlink,
        "trainer.json is damaged": lambda: (newest / "trainer.json").write_text(""),
        "no such folder": lambda: shutil.rmtree(newest),
    }
    for message, damage in damages.items():
        damage()
        with pytest.raises(CheckpointError, match=message):
            job.run(*SAVING, *named(newest))
        assert without_timing(job.run(*SAVING)) == unbroken and job.has_same_weights("run", "unbroken")
        warning = capsys.readouterr().err
        assert message in warning and f"The newest whole checkpoint is {run / 'global_step_2'}" in warning

    (run / "latest_checkpointed_iteration.txt").write_text("")
    assert without_timing(job.run(*SAVING)) == unbroken
    assert f"The newest whole checkpoint is {newest}" in capsys.readouterr().err
    (newest / "actor/optimizer.safetensors").unlink()
    export_checkpoint(newest, job.folder / "needs-no-optimiser")
    flip_a_bit(newest / "actor/model.safetensors")
    with pytest.raises(CheckpointError, match="is damaged"):
        export_checkpoint(newest, job.folder / "out")


def test_an_earlier_runs_checkpoint_does_not_stand_in_for_a_damaged_one(job):
    job.run("trainer.save_freq=1")
    job.run("trainer.save_freq=2", "trainer.resume_mode=disable")
    flip_a_bit(job.folder / "run/global_step_2/actor/model.safetensors")
    with pytest.raises(CheckpointError, match="no earlier checkpoint"):
        job.run()


@pytest.mark.parametrize("lost", ["metrics.jsonl", "checkpointed_iterations.txt"])
def test_the_checkpoint_before_is_found_without_the_metrics_or_without_the_list(job, lost):
    job.run("trainer.save_freq=1")
    (job.folder / "run" / lost).unlink()
    flip_a_bit(job.folder / "run/global_step_2/actor/model.safetensors")
    assert [row["step"] for row in job.run()] == [1, 2]
    assert (job.folder / "run/checkpointed_iterations.txt").read_text() == "1\n"


def test_a_checkpoint_of_steps_that_were_taken_again_does_not_stand_in_either(job, capsys):
    job.run(*SAVING)
    job.run(*SAVING, "trainer.save_freq=3", *named(job.folder / "run/global_step_1"), f"{ACTOR}.optim.lr=0.1")
    flip_a_bit(job.folder / "run/global_step_3/actor/model.safetensors")
    job.run(*SAVING)
    assert f"The newest whole checkpoint is {job.folder / 'run/global_step_1'}" in capsys.readouterr().err


def test_a_save_that_does_not_fit_leaves_the_one_before(job, monkeypatch):
    settings, run = [*SAVING, "trainer.max_actor_ckpt_to_keep=1"], job.folder / "run"
    job.run(*settings, "trainer.total_training_steps=1")
    room, write = (run / "global_step_1/actor/model.safetensors").stat().st_size, BackgroundSave._write
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"step 2 was not saved(.|\n)*step_1 is"):
        patch.setattr(BackgroundSave, "_write", disk_full_at(room + 100)(write))
        job.run(*settings)
    assert [path.name for path in run.glob("*global_step*")] == ["global_step_1"]
    assert without_timing(job.run(*settings)) == without_timing(job.run(*settings, name="unbroken"))


def test_a_full_disk_anywhere_else_is_one_line(capsys):
    with pytest.raises(SystemExit, match="1"), exit_on_error():
        raise OSError(errno.ENOSPC, "No space left on device", "metrics.jsonl")
    assert "metrics.jsonl'. What was saved before is intact" in capsys.readouterr().err


@pytest.fixture
def other_weights(model_folder, tmp_path):
    """A model of the same shape, with the same embeddings."""
    folder = shutil.copytree(model_folder(), tmp_path / "tuned")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: each * (1.1 if "proj" in name else 1) for name, each in weights.items()}, folder / "model.safetensors"
    )
    return folder


def test_another_experiment_does_not_resume_by_accident(job, model_folder, other_weights, capsys):
    metrics = job.run("trainer.save_freq=2")
    changes = {
        "algorithm.adv_estimator=rloo": r"adv_estimator \(grpo → rloo\)",
        "trainer.seed=1": r"trainer.seed \(0 → 1\)",
        f"{MODEL}.path={other_weights}": "started from another model",
    }
    for change, message in changes.items():
        with pytest.raises(CheckpointError, match=message):
            job.run(change)
    assert job.metrics() == metrics
    assert len(job.run(*changes, *SAVING, *named(job.folder / "run/global_step_2"), name="on purpose")) == 1
    moved = shutil.copytree(model_folder(), job.folder / "moved")
    assert len(job.run(*SAVING, f"{MODEL}.path={moved}", f"{ACTOR}.optim.lr=0.5")) == 3
    assert f"{ACTOR}.optim.lr (0.001 → 0.5)" in capsys.readouterr().out


def test_an_adapter_is_never_put_on_another_model(job, other_weights):
    lora, checkpoint = f"{MODEL}.lora_rank=2", job.folder / "run/global_step_2"
    job.run(lora, "trainer.save_freq=2")
    for purpose in ([], ["trainer.val_only=true", f"data.val_files={job.data}"]):
        with pytest.raises(CheckpointError, match="its adapter fits only that one"):
            job.run(lora, f"{MODEL}.path={other_weights}", *named(checkpoint), *purpose)
    with pytest.raises(CheckpointError, match="is not the model that"):
        export_checkpoint(checkpoint, job.folder / "out", base_model=str(other_weights))


def test_verls_own_checkpoint_is_refused_by_name(job):
    (actor := job.folder / "run/global_step_5/actor").mkdir(parents=True)
    (actor / "model_world_size_1_rank_0.pt").touch()
    (job.folder / "run/latest_checkpointed_iteration.txt").write_text("5")
    with pytest.raises(CheckpointError, match="one of verl's own checkpoints"):
        job.run()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_that_comes_with_a_model_runs_unasked(job, model_folder):
    config, witness = Config(), job.folder / "ran"
    models = config.actor_rollout_ref.model, config.critic.model, config.reward_model.model
    assert not any(model.trust_remote_code for model in models)
    folder = shutil.copytree(model_folder(), job.folder / "pickled")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touches(witness)}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="Cannot load the weights"):
        job.run(f"{MODEL}.path={folder}")
    (folder / "own.py").write_text(f"open({str(witness)!r}, 'w')")
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(ConfigError, match="trust_remote_code"):
        job.run(f"{MODEL}.path={folder}")
    assert not witness.exists()


def test_non_finite_gradients_are_counted_and_many_in_a_row_stop_the_run(job, monkeypatch):
    real, is_finite = trained_worker.total_norm, iter([False, False, True, False, False, False])
    monkeypatch.setattr(trained_worker, "total_norm", lambda *given: real(*given) if next(is_finite) else float("nan"))
    with pytest.raises(HpoError, match="not finite in 3 updates in a row"):
        job.run("trainer.total_training_steps=9", "trainer.max_skipped_updates=3")
    assert [row["actor/skipped_updates"] for row in job.metrics()] == [1, 1, 0, 1, 1]
    assert (job.folder / "run/global_step_5").is_dir()


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "name", "settings", "key"),
    [
        (PolicyModel, "forward", [], f"Lower {ACTOR}.ppo_max_token_len_per_gpu"),
        (PolicyModel, "forward", [f"{ACTOR}.ppo_micro_batch_size_per_gpu=4"], f"{ACTOR}.ppo_micro_batch_size_per_gpu"),
        (PolicyModel, "forward", [f"{ACTOR}.ppo_max_token_len_per_gpu=1"], "Lower data.max_response_length"),
        (
            PolicyModel,
            "forward",
            [f"{ACTOR}.ppo_epochs=2", f"{ROLLOUT}.log_prob_max_token_len_per_gpu=999"],
            f"Lower {ROLLOUT}.log_prob_max_token_len_per_gpu",
        ),
        (KVPages, "resize", [], "kv_cache_gib"),
        (torch.optim.AdamW, "step", [], "optimizer_offload"),
        (model_worker, "allocate", [], "lora_rank"),
    ],
)
def test_running_out_of_memory_names_the_key(job, monkeypatch, owner, name, settings, key):
    real = getattr(owner, name)
    releases = lambda arguments: arguments[1:] == (0,)  # noqa: E731
    monkeypatch.setattr(owner, name, lambda *given: (real if releases(given) else allocate_too_much)(*given))
    with pytest.raises(OutOfMemory, match=key):
        job.run(*settings)


def test_cudas_lack_of_memory_is_recognised_and_other_errors_pass():
    with pytest.raises(OutOfMemory, match="Lower it"), on_out_of_memory("here", "Lower it."):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    with pytest.raises(RuntimeError, match="inconsistent"), on_out_of_memory("here", "Lower it."):
        torch.ones(2) @ torch.ones(3)
