import re

import pytest
from hydra.core.config_store import ConfigStore

from hpo.config import load_config
from hpo.config.command_line import parse_command_line
from hpo.config.keys import value_at, walk
from hpo.config.saving import without_secrets
from hpo.config.schema import Config
from hpo.config.verl_aliases import ALIASES
from hpo.errors import ConfigError
from tests.support.runs import ACTOR, MODEL, ROLLOUT


def test_overrides_as_launch_scripts_write_them():
    expected = {
        f"+{ACTOR}.optim.lr=3e-6": 3e-6,
        "++data.train_batch_size=16": 16,
        "data.train_files=a.parquet": ["a.parquet"],
        "data.val_files=\"['/a', '/b']\"": ["/a", "/b"],
        "plugins=null": [],
        "trainer.logger=['console,wandb']": ["console", "wandb"],
        "trainer.experiment_name=007x": "007x",
        "data.max_response_length=${data.max_prompt_length}": 512,
        f"{ACTOR}.use_kl_loss=True": True,
        f"{ROLLOUT}.top_k=-1": -1,
    }
    free_form = [f"+{MODEL}.override_config.rope_scaling.factor=4.0", "data.apply_chat_template_kwargs={a:false}"]
    config = load_config([*expected, *free_form, "trainer.seed=1", "trainer.seed=2"])
    assert {text: value_at(config, text.lstrip("+").partition("=")[0]) for text in expected} == expected
    assert config.actor_rollout_ref.model.override_config == {"rope_scaling": {"factor": 4.0}}
    assert config.data.apply_chat_template_kwargs == {"a": False}
    assert (config.trainer.seed, config.trainer.default_local_dir) == (2, "checkpoints/hpo/007x")


def test_an_empty_variable_and_a_missing_feature_that_is_off_are_accepted():
    assert (
        load_config(["data.val_files=", "global_profiler.tool=null", "reward_model.overlong_buffer.enable=false"])
        == load_config()
    )


def test_other_spellings_reach_the_real_key():
    config = load_config(
        [
            f"{ACTOR}.optim.clip_grad=0.5",
            "reward.custom_reward_function.path=r.py",
            "+reward.custom_reward_function.reward_kwargs.k=1",
        ]
    )
    assert config.actor_rollout_ref.actor.grad_clip == 0.5
    assert (config.custom_reward_function.path, config.custom_reward_function.reward_kwargs) == ("r.py", {"k": 1})
    names = [name for name, _, _ in walk(Config())]
    assert all(any(name.startswith(real) for name in names) for real in ALIASES.values())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train_batch_siz=4", "Unknown key data.train_batch_siz. Did you mean data.train_batch_size?"),
        ("+trainer.sead=4", "Did you mean trainer.seed?"),
        (f"{ACTOR}.lr=1", f"Did you mean {ACTOR}.optim.lr?"),
        ("trainer=3", "trainer is a group of keys"),
        ("trainer.seed.x=3", "trainer.seed"),
        ("data.train_batch_size=many", "data.train_batch_size='many' has the wrong type"),
        ("data.train_batch_size=null", "data.train_batch_size=None has the wrong type"),
        ("data.train_batch_size=0", "data.train_batch_size=0 must be at least 1"),
        (f"{ACTOR}.optim.lr=nan", "is not a number"),
        ("data.truncation=lef", "Did you mean left?"),
        ("algorithm.adv_estimator=grop", "Did you mean grpo?"),
        ("trainer.logger=[console,clearml]", "trainer.logger=clearml is not supported: hpo logs to the console"),
        ("trainer.seed=1,2", "several values"),
        ("trainer.seed", "Cannot read 'trainer.seed' as key=value"),
        ("trainer.seed=${nowhere}", "nowhere"),
        (f"{ACTOR}.strategy=megatron", "strategy=megatron is not supported: hpo has no Megatron backend"),
        (f"{ACTOR}.megatron.tensor_model_parallel_size=2", "hpo has no Megatron backend"),
        (f"{MODEL}.target_modules=7", "takes a list of layer names"),
        (f"{MODEL}.target_modules='*proj'", "is not a valid regex"),
        (f"{ACTOR}.grad_clip=1 {ACTOR}.optim.clip_grad=2", "are one key"),
        (f"data.train_batch_size=4 {ACTOR}.ppo_mini_batch_size=8", "Both count prompts"),
        (f"{ACTOR}.fsdp_config.model_dtype=bf16 {ACTOR}.fsdp_config.dtype=fp32", "needs model_dtype=fp32"),
        ("reward_model.overlong_buffer.enable=true", "must be from 1 to the response length"),
        ("critic.enable=false", "there is a critic with gae"),
        (f"{ACTOR}.policy_loss.clip_cov_lb=6", "must be below clip_cov_ub"),
        (f"{ACTOR}.policy_loss.loss_mode=gpg algorithm.rollout_correction.bypass_mode=true", "gpg loss has no ratio"),
        ("trainer.export_dir=", "trainer.export_dir is empty"),
        (f"{ROLLOUT}.agent.path=''", "agent.path is empty"),
        (f"{ACTOR}.checkpoint.save_contents=null", "save_contents is empty. Give it a value, or write []"),
        ("trainer.val_only=true", "needs data.val_files"),
        ("reward_model.reward_kwargs.k=1", "custom_reward_function.reward_kwargs"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(overrides.split())


def test_a_users_yaml_extends_a_preset_and_the_command_line_wins(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [quickstart, _self_]\ntrainer: {seed: 5}\nreward: {num_workers: 3}\n"
        "actor_rollout_ref: {actor: {optim: {clip_grad: 0.5}}}\n"
    )
    config = parse_command_line(["--config-path", str(tmp_path), f"{ACTOR}.grad_clip=2", "--config-name=mine.yaml"])
    assert (config.trainer.seed, config.reward_model.num_workers, config.data.train_batch_size) == (5, 3, 4)
    assert config.actor_rollout_ref.actor.grad_clip == 2


@pytest.mark.parametrize("name", ["mine", "mine.yml"])
def test_yml_files_compose_as_yaml_files_do(tmp_path, name):
    files = {
        "mine.yml": "defaults: [quickstart, {data: short}, parts/seed, _self_]\nreward: {num_workers: 3}",
        "quickstart.yml": "defaults: [ppo_trainer, _self_]\ndata: {train_batch_size: 7}",
        "data/short.yml": "max_prompt_length: 9",
        "parts/seed.yml": "# A note.\n# @package _global_\ntrainer: {seed: 5}",
        "unrelated.yml": "a: [",
    }
    for file, text in files.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text)
    config = load_config(["data.max_response_length=3"], name, tmp_path)
    assert (config.data.train_batch_size, config.data.max_prompt_length, config.data.max_response_length) == (7, 9, 3)
    assert (config.trainer.seed, config.reward_model.num_workers) == (5, 3)
    assert not {"mine.yaml", "mine.yml.yaml", "data", "parts"} & ConfigStore.instance().repo.keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {sed: 1}", "Did you mean trainer.seed"),
        ("a: [1\nb: 2", "line 2"),
        ("defaults: [absent]", "called absent"),
    ],
)
def test_a_mistake_in_a_yaml_file_is_refused_too(tmp_path, text, message):
    (tmp_path / "quickstart.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config([], "quickstart", tmp_path)


def test_secrets_are_left_out_of_the_saved_configuration():
    config = Config()
    kept = {"max_tokens": 5, "eos_token": "x"}
    config.reward_model.reward_kwargs = {
        "judge": {"api_key": "s", "HF_TOKEN": "s", "url": "http://me:s@localhost/v1"},
        **kept,
    }
    assert without_secrets(config)["reward_model"]["reward_kwargs"] == {"judge": {"url": "http://localhost/v1"}, **kept}
