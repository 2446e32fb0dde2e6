import json

import pytest

from hpo.config import Config
from hpo.errors import RewardError, exit_on_error, printable
from hpo.rewards.manager_view import padded_view
from hpo.rewards.managers import get_reward_manager_cls
from hpo.tracking.console import ConsoleLogger
from hpo.tracking.logger import RunInfo
from hpo.tracking.metrics_file import MetricsFile
from hpo.tracking.mlflow_logger import MLflowLogger
from hpo.tracking.services import WandbLogger
from hpo.tracking.swanlab_logger import SwanLabLogger
from tests.support import scripted, tiny
from tests.support.runs import read_jsonl

SAMPLE = {"input": "Question", "output": "[red]\x1b[2J", "score": 1.0}


def test_the_metrics_file_is_strict_json_with_each_step_once(tmp_path):
    file = MetricsFile(tmp_path)
    for step, metrics in [(1, {"a": float("nan")}), (2, {"a": 2}), (1, {"b": 1})]:
        file.log(step, metrics)
    assert read_jsonl(file.path) == [{"step": 1, "a": None, "b": 1}, {"step": 2, "a": 2}]


def test_a_terminal_gets_a_bar_with_the_time_left_and_model_text_as_text(tmp_path, monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    logger = ConsoleLogger(RunInfo(Config(), tmp_path, first_step=2, total_steps=4))
    logger.log(3, {"critic/score/mean": 0.5, "critic/returns/max": 1, "reward/error_rate": 0.125})
    logger.log_samples(3, [SAMPLE])
    logger.close(failed=False)
    printed = capsys.readouterr().out
    assert "step:3 - critic/score/mean:0.500 - reward/error_rate:0.125\n" in printed
    assert "3/4" in printed and " left" in printed
    assert repr(SAMPLE["output"]) in printed


def test_no_character_that_steers_a_terminal_is_printed():
    assert printable("é 猫\t[b]\n\x1b]0;\a\r\x9b\u202e\ud800") == "é 猫\t[b]\n" + r"\x1b]0;\x07\r\x9b\u202e\ud800"


def test_an_error_that_ends_the_run_quotes_a_response_as_text(capsys):
    with pytest.raises(SystemExit), exit_on_error():
        raise RewardError(SAMPLE["output"])
    assert capsys.readouterr().err == "Error: [red]\\x1b[2J\n"


@pytest.mark.parametrize("name", ["naive", "prime", "batch", "dapo", "openrlhf"])
def test_num_examine_prints_a_response_as_text(name, tokenizer, capsys):
    sample = scripted.sample("one", [([1], tokenizer.encode(SAMPLE["output"]))])
    get_reward_manager_cls(name)(tokenizer, 1, lambda *_, **__: 1)(padded_view([sample], tiny.END))
    assert repr(SAMPLE["output"]) in capsys.readouterr().out


def test_wandb_records_the_metrics_and_a_resume_keeps_its_run(tmp_path, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    config = Config()
    config.reward_model.reward_kwargs = {"api_key": "not-for-wandb", "headers": ["Cookie: not-for-wandb"]}
    typed = ["+a.judge.api_key=not-for-wandb", "a={judge: {api_key: not-for-wandb}}", "data.prompt_key=shown"]
    monkeypatch.setattr("sys.argv", ["main.py", *typed, "--hf-token", "not-for-wandb", "+a.apiToken=not-for-wandb"])
    for first_step in (0, 1):
        logger = WandbLogger(RunInfo(config, tmp_path, first_step, total_steps=2))
        logger.start()
        logger.log(first_step + 1, {"actor/lr": 0.125 + first_step})
        logger.log_samples(first_step + 1, [SAMPLE])
        logger.close(failed=False)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(tmp_path / 'wandb_run_id.txt').read_text()}.wandb"}
    recorded = b"".join(path.read_bytes() for path in files)
    assert b"actor/lr" in recorded and b"1.125" in recorded and b"val/generations" in recorded
    assert b"not-for-wandb" not in recorded and b"data.prompt_key=shown" in recorded


def log_a_step(logger, step, failed=False):
    logger.start()
    logger.log(step, {"val-core/a//b/acc/mean@1": 0.125 * step})
    logger.log_samples(step, [SAMPLE])
    logger.close(failed)


def test_mlflow_records_the_metrics_and_a_resume_keeps_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    config = Config()
    config.reward_model.reward_kwargs = {"api_key": "not-for-mlflow"}
    for step in (1, 2):
        log_a_step(MLflowLogger(RunInfo(config, tmp_path, step - 1, total_steps=2)), step, failed=step == 1)
    from mlflow import MlflowClient

    (run,) = (client := MlflowClient()).search_runs([client.get_experiment_by_name("hpo").experiment_id])
    history = client.get_metric_history(run.info.run_id, "val-core/a/_/b/acc/mean_at_1")
    assert [(each.step, each.value) for each in history] == [(1, 0.125), (2, 0.25)] and run.info.status == "FINISHED"
    assert run.data.params["trainer.seed"] == "0" and "not-for-mlflow" not in str(run.data.params)
    assert len(client.list_artifacts(run.info.run_id, "val_generations")) == 2


def test_swanlab_records_the_metrics_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SWANLAB_SAVE_DIR", str(tmp_path))
    config = Config()
    config.reward_model.reward_kwargs = {"api_key": "not-for-swanlab"}
    log_a_step(SwanLabLogger(RunInfo(config, tmp_path, 0, total_steps=1)), 1, failed=True)
    recorded = b"".join(path.read_bytes() for path in tmp_path.glob("swanlog/**/*") if path.is_file())
    assert b"acc/mean@1" in recorded and b"val/generations" in recorded
    assert b"not-for-swanlab" not in recorded and b"prompt_key" in recorded
    (metadata,) = tmp_path.glob("swanlog/*/files/swanlab-metadata.json")
    assert not json.loads(metadata.read_text()).get("runtime")  # It would hold the command line, secrets included.
