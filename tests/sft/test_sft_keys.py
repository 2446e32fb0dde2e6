"""verl's SFT keys, in new and old spellings."""

import os
import re
import subprocess
import sys

import pytest

from hpo import cli
from hpo.config.sft_dialect import OLD_DEFAULTS, SFTDialect
from hpo.errors import ConfigError
from hpo.trainer import sft_trainer
from hpo.trainer.sft_trainer import load_sft_config, main
from hpo.trainer.torchrun import is_spare_process, with_torchruns_workers
from tests.support.runs import REPOSITORY
from tests.support.sft import sft_config

NEW = """model.path=a/b model.use_remove_padding=false model.lora_rank=8 engine=fsdp optim=fsdp engine.model_dtype=bf16
engine.strategy=fsdp2 engine.ulysses_sequence_parallel_size=2 engine.offload_policy=true optim.clip_grad=0.5
optim.lr_warmup_steps_ratio=0.2 optim.warmup_style=cosine data.use_messages=true data.messages_key=talk
data.max_token_len_per_gpu=99 checkpoint.save_contents=[model,hf_model] trainer.max_ckpt_to_keep=2
trainer.save_freq=after_each_epoch trainer.n_gpus_per_node=2 data.enable_thinking_default=none"""
OLD = """model.partial_pretrain=a/b use_remove_padding=false model.lora_rank=8 model.fsdp_config.model_dtype=bf16
model.strategy=fsdp2 ulysses_sequence_parallel_size=2 model.fsdp_config.cpu_offload=true optim.clip_grad=0.5
optim.warmup_steps_ratio=0.2 optim.lr_scheduler=cosine data.multiturn.enable=true data.multiturn.messages_key=talk
data.max_token_len_per_gpu=99 trainer.checkpoint.save_contents=[model,hf_model] trainer.max_ckpt_to_keep=2
trainer.save_freq=after_each_epoch trainer.n_gpus_per_node=2"""


def test_new_and_old_spellings_set_the_same_job():
    config = load_sft_config(NEW.split())
    actor, trainer = config.actor_rollout_ref.actor, config.trainer
    assert (actor.grad_clip, actor.ulysses_sequence_parallel_size, actor.ppo_max_token_len_per_gpu) == (0.5, 2, 99)
    assert (actor.optim.lr, trainer.seed, trainer.total_epochs, trainer.save_each_epoch) == (1e-3, 1, 4, True)
    assert trainer.default_local_dir == "checkpoints/hpo/sft" and load_sft_config(OLD.split()) == config


def test_the_older_trainer_keeps_its_defaults():
    actor = load_sft_config(defaults=OLD_DEFAULTS).actor_rollout_ref.actor
    assert (actor.optim.lr, actor.optim.lr_scheduler_type, actor.ppo_micro_batch_size_per_gpu) == (1e-5, "cosine", 4)


def test_a_key_as_it_is_shown_is_the_key():
    dialect = SFTDialect()
    for name in filter(dialect.takes, dialect.defaults):
        assert dialect.canonical(shown := dialect.respelt(name)) == name and "actor_rollout_ref" not in shown


def test_a_yaml_file_in_verls_layout(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [sft_trainer_engine, _self_]\nmodel: {path: a/b}\noptim: {lr: 0.5}\nengine: {fsdp_size: 1}\n"
        "data: {max_length: 77, max_token_len_per_gpu: '${data.max_length}'}\n"
    )
    roles = load_sft_config(["optim.lr=0.25"], "mine", tmp_path).actor_rollout_ref
    assert (roles.model.path, roles.actor.optim.lr, roles.actor.ppo_max_token_len_per_gpu) == ("a/b", 0.25, 77)


@pytest.mark.parametrize(
    ("overrides", "messages"),
    [
        ("optim.lrr=1 data.video_key=clips", ["Unknown key optim.lrr. Did you mean optim.lr", "frames as images"]),
        ("engine=megatron", ["FSDP2"]),
        ("optim.lr=-1 data.max_prompt_length=9 algorithm.gamma=0", ["^optim.lr=-1", "max_length caps", "gamma is not"]),
    ],
)
def test_what_is_wrong_is_said_in_sfts_own_keys(overrides, messages):
    with pytest.raises(ConfigError) as refusal:
        load_sft_config(overrides.split())
    assert all(re.search(message, str(refusal.value), re.MULTILINE) for message in messages), refusal.value


def test_the_dry_run_speaks_of_sft_alone(model_folder, capsys):
    settings = [
        f"model.path={model_folder()}",
        "data.micro_batch_size_per_gpu=2",
        "data.ignore_input_ids_mismatch=true",
    ]
    cli.main(["sft", *settings, "trainer.dry_run=true"])
    plan = capsys.readouterr().out
    assert not re.search("actor_rollout_ref|engine:|[Rr]eward|Generation|advantage", plan), plan
    for part in (
        "data.micro_batch_size_per_gpu=2: ",
        "mismatch=True: ",
        "The actor's update",
        "train_files is not set",
    ):
        assert part in plan


def test_the_dry_run_needs_no_torch():
    code = "import sys; from hpo.trainer.sft_trainer import main; main(); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code, "trainer.dry_run=true", "trainer.device=cpu"], cwd=REPOSITORY, check=True
    )


def test_torchruns_first_process_takes_the_job_and_the_others_leave(monkeypatch, capsys):
    variables = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    main(["not a key"])
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert not is_spare_process()
    with pytest.raises(ConfigError, match="one node only"):
        with_torchruns_workers(sft_config())
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert with_torchruns_workers(sft_config("trainer.n_gpus_per_node=8")).trainer.n_gpus_per_node == 4
    assert "torchrun asks for 4" in capsys.readouterr().out
    workers = []
    monkeypatch.setattr(sft_trainer, "run_sft", lambda config: workers.append(config.trainer.n_gpus_per_node) or {})
    main(["--multirun", "optim.lr=0.1,0.2", "trainer.dry_run=true"])
    assert workers == [4, 4] and not variables.keys() & os.environ.keys()
