"""Whole SFT jobs, against transformers as it comes."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from hpo.batch.building import build_batch
from hpo.batch.groups import Group
from hpo.checkpoint.export import export_checkpoint
from hpo.errors import CheckpointError, Interrupted
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.single_controller import InlineWorkerGroup
from hpo.tracking.report.runs import read_runs
from hpo.trainer.learn.supervised import SupervisedLearner
from hpo.workers.role import Role
from hpo.workers.supervised_actor import SupervisedActorWorker
from tests.support import tiny
from tests.support.faults import on_call
from tests.support.plain import assert_same_gradient, gradient, load_plain, plain_log_probs
from tests.support.runs import REPOSITORY, Job, wait_until, without_timing, write_jsonl
from tests.support.sft import SYSTEM, chat, chat_rows, dataset_of, samples_of, sft_config
from tests.support.steps import Probe
from tests.support.vision import Shown, image_rows, load_whole, own_log_probs

SFT = ["-m", "hpo.trainer.sft_trainer"]


class ProbedActor(Probe, SupervisedActorWorker):
    pass


def plain_loss(model, tokenizer, rows):
    """Each reply on its own, after the generation prompt."""
    prompts, replies = [], []
    for messages in (row["messages"] for row in rows):
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            prompts.append(
                np.array(tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
            )
            replies.append(np.array([*tokenizer.encode(messages[at]["content"]), tiny.END]))
    return -plain_log_probs(model, prompts, replies)[0].sum() / sum(map(len, replies))


def assert_update_is_that_of_transformers(folder, path, start, *settings):
    rows = [*chat_rows(5), {"messages": [SYSTEM, *chat("Q", "<think>Hm</think>1", "Q", "<think>So</think>2")]}]
    dropping = tiny.make_tokenizer(tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    config = sft_config(f"model.path={folder}", "data.train_batch_size=6", "trainer.device=cpu", *settings)
    layout = resolve_layout(config)
    actor = Role(start(ProbedActor, config, layout), 1)
    samples = samples_of(dataset_of(write_jsonl(path / "rows.jsonl", rows), dropping))
    batch = build_batch([Group(sample.uid, [sample]) for sample in samples])
    metrics = actor.train(batch, resolve_passes(config, layout).actor, 0.0).metrics
    (loss := plain_loss(model := load_plain(folder), dropping, rows)).backward()
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    (got,) = actor.workers.execute_all_sync("run", lambda worker: worker.recorded)[0]
    assert_same_gradient(got, gradient(model))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", []), ("llama", ["data.max_token_len_per_gpu=90"]), ("qwen3_5_text", []), ("gpt2", [])],
)
def test_loss_and_gradient_match_transformers(model_folder, tmp_path, name, settings):
    assert_update_is_that_of_transformers(model_folder(name), tmp_path, InlineWorkerGroup, *settings)


@pytest.mark.parametrize("settings", [[], ["engine.ulysses_sequence_parallel_size=2"]])
def test_they_match_on_two_ranks(model_folder, tmp_path, pool, settings):
    arguments = (pool(2).colocate, "trainer.n_gpus_per_node=2", *settings)
    assert_update_is_that_of_transformers(model_folder(), tmp_path, *arguments)


def test_a_run_follows_a_plain_loop_and_computes_the_system_prompt_once(sft, model_folder, tokenizer):
    rows = sft.run("data.shuffle=false", "optim.lr=0.003")
    model = load_plain(model_folder())
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    for step, row in enumerate(rows):
        (loss := plain_loss(model, tokenizer, chat_rows(6)[step % 2 * 3 :][:3])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert row["train/lr"] == 0.003 and row["train/mfu"] > 0 and not any("score" in name for name in row)
        assert row["train/global_tokens"] - row["perf/tokens_computed"] > 2 * len(SYSTEM["content"])
    assert len(rows) == 4
    assert rows[-1]["train/total_tokens(B)"] == pytest.approx(sum(row["train/global_tokens"] for row in rows) / 1e9)
    assert list(read_runs([sft.folder / "run"])["charts"]) == ["Loss", "Length", "Entropy"]


def test_validation_is_the_mean_over_every_token_of_every_row(sft, model_folder, tokenizer, capsys):
    validation = f"data.val_files={write_jsonl(sft.folder / 'val.jsonl', chat_rows(7))}"
    first, *_, last = sft.run(validation, "trainer.val_before_train=true")
    for row, folder in ((first, model_folder()), (last, sft.folder / "run/final")):
        assert row["val/loss"] == pytest.approx(
            plain_loss(load_plain(folder), tokenizer, chat_rows(7)).item(), rel=1e-5
        )
    assert last["val/rows"] == 7 and "val/loss:" in capsys.readouterr().out
    sft.run(validation, "trainer.val_only=true", "data.val_batch_size=2")
    assert sft.metrics("run/val_only")[0]["val/loss"] == pytest.approx(last["val/loss"], rel=1e-6)


def test_the_last_step_saves_and_each_epoch_may(sft):
    rows = sft.run(f"data.val_files={sft.data}", "trainer.test_each_epoch=true", "model.lora_rank=2")
    assert [row["step"] for row in rows if "val/loss" in row] == [2, 4]
    assert [path.name for path in (sft.folder / "run").glob("global_step_*")] == ["global_step_4"]
    export_checkpoint(sft.folder / "run", sft.folder / "out")
    exported = load_file(sft.folder / "out/model.safetensors")
    assert all(torch.allclose(exported[name], weight, atol=1e-6) for name, weight in sft.weights().items())


def test_a_model_and_a_file_are_enough(sft, capsys):
    sft.base = [*sft.base[:2], "trainer.device=cpu"]
    assert len(sft.run()) == 4 and "each step takes all the rows" in capsys.readouterr().out


def test_a_stopped_run_resumes_bit_for_bit(sft, monkeypatch):
    settings = ["optim.lr_scheduler_type=cosine", "optim.lr_warmup_steps=1"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        on_call(patch, SupervisedLearner, "update", 3, lambda: signal.raise_signal(signal.SIGTERM))
        sft.run(*settings)
    assert len(sft.metrics()) == 3
    assert without_timing(sft.run(*settings)) == without_timing(sft.run(*settings, name="unbroken"))
    assert sft.has_same_weights("run", "unbroken")


def test_sft_and_rl_do_not_resume_each_other_by_accident(sft, model_folder):
    sft.run("trainer.seed=0", "trainer.total_training_steps=1")
    with pytest.raises(CheckpointError, match="is of an SFT run"):
        Job(sft.folder, model_folder()).run()


def test_the_loss_on_images_is_that_of_transformers(sft, vision_folder):
    rows, shown = image_rows(3, sft.folder), Shown(vision_folder())
    log_probs = []
    for row in rows:
        row["messages"] = [*row.pop("prompt"), {"role": "assistant", "content": "A cat"}]
        pictures = [Image.open(sft.folder / name) for name in row["images"]]
        reply = np.array([*shown.tokenizer.encode("A cat"), tiny.END])
        prompt = shown.ids(*pictures, "Which?")
        log_probs.append(own_log_probs(load_whole(vision_folder()), vision_folder(), prompt, reply, shown.pictures))
    data = write_jsonl(sft.folder / "images.jsonl", rows)
    (row,) = sft.run(f"model.path={vision_folder()}", f"data.train_files={data}", "trainer.total_epochs=1")
    assert row["train/loss"] == pytest.approx(-torch.cat(log_probs).mean().item(), rel=1e-5)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(sft):
    settings = ["trainer.total_epochs=20", "trainer.save_freq=3"]
    command = [sys.executable, *SFT, *sft.arguments(*settings)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.DEVNULL) as process:
        wait_until((sft.folder / "run/global_step_6").exists)
        process.kill()
    assert len(sft.metrics()) < 40
    assert without_timing(sft.run(*settings)) == without_timing(sft.run(*settings, name="unbroken"))
    assert sft.has_same_weights("run", "unbroken")


@pytest.mark.slow
def test_under_torchrun_each_process_stands_for_a_worker(sft):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc_per_node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *SFT, *sft.arguments()], cwd=REPOSITORY, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0 and result.stdout.count("2 workers on cpu") == 1, result.stdout + result.stderr
    losses = [[row["train/loss"] for row in rows] for rows in (sft.metrics(), sft.run(name="alone"))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
