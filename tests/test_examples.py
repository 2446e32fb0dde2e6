"""The examples and the manual's commands, run as they are written but on the tiny model."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import hpo
from hpo import cli
from hpo.config.key_reference import manual_page
from hpo.families import feature_table
from hpo.trainer.main_ppo import main
from tests.support import episodes
from tests.support.runs import MODEL, REPOSITORY, read_jsonl, write_jsonl
from tests.support.sft import chat_rows

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def training_commands(path):
    text = path.read_text().replace("\\\n", " ")
    return [
        shlex.split(rest, comments=True)
        for rest in re.findall(r"^ *(?:python -m hpo\.trainer\.main_ppo|hpo train) (.*)", text, re.M)
    ]


@pytest.fixture
def small(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    return [f"{MODEL}.path={model_folder()}", "trainer.total_training_steps=1", f"trainer.default_local_dir={tmp_path}"]


def test_the_quickstart_with_the_reward_function(small, tmp_path):
    (arguments,) = training_commands(REPOSITORY / "examples/reward_function.py")
    main([*arguments, *small])
    before, step = read_jsonl(tmp_path / "metrics.jsonl")
    assert "val-core/hpo/addition/acc/mean@1" in before and step["critic/score/max"] > 0


def test_the_quickstart_with_the_reward_manager(small, tmp_path):
    (arguments,) = training_commands(REPOSITORY / "examples/reward_manager.py")
    main([*arguments, *small])
    step = read_jsonl(tmp_path / "metrics.jsonl")[1]
    assert step["reward/length_cost/mean"] == pytest.approx(0.02 * step["response_length/mean"])
    assert step["critic/score/min"] == pytest.approx(-0.02 * 12)


@pytest.mark.parametrize("example", ["guess", "second_look"])
def test_the_example_agents(small, tmp_path, example):
    (arguments,) = training_commands(REPOSITORY / f"examples/agents/{example}.py")
    main([*arguments, *small])
    step = read_jsonl(tmp_path / "metrics.jsonl")[1]
    assert step["episode/turns/max"] > 1 and step["reward/error_rate"] == 0 and step["rollout/logprob_diff_max"] < 1e-4


def test_the_manuals_environment_and_agent(tokenizer, tmp_path):
    scores = []
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/agents.md").read_text())):
        (path := tmp_path / f"{number}.py").write_text(code)
        (sample,), _ = episodes.play(tokenizer, None, ["no", "123456789"], f"{episodes.AGENT}.path={path}")
        scores.append((sample.score, len(sample.trajectory.turns)))
    assert scores == [(1, 2), (1, 2)]


def test_the_manuals_agent_with_an_sdk(tokenizer, tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/outside-agents.md").read_text())
    (path := tmp_path / "asking.py").write_text(code)
    (sample,), _ = episodes.play(tokenizer, None, ["It is 12."], f"{episodes.AGENT}.path={path}")
    assert sample.score == 1


def test_gsm8k_is_prepared_and_trained_on(small, tmp_path):
    rows = [{"question": f"What is {n} thousand?", "answer": f"Count.\n#### {n},000"} for n in range(1, 5)]
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", rows)
    subprocess.run([sys.executable, "examples/gsm8k/prepare.py", tmp_path / "data", "--source", tmp_path], check=True)
    environment = os.environ | {"DATA": str(tmp_path / "data"), "PYTHON": sys.executable}
    overrides = [*small, "data.max_response_length=8", f"trainer.rollout_data_dir={tmp_path}"]
    subprocess.run(["examples/gsm8k/train.sh", *overrides], env=environment, check=True)
    assert {sample["gts"] for sample in read_jsonl(tmp_path / "1.jsonl")} == {"1000", "2000", "3000", "4000"}
    assert (tmp_path / "global_step_1").is_dir()


def manual_commands():
    for page in PAGES:
        for number, arguments in enumerate(training_commands(page), 1):
            needs_ray = re.search("n_gpus_per_node|enable_resource_pool", " ".join(arguments))
            yield pytest.param(arguments, id=f"{page.stem}-{number}", marks=[pytest.mark.slow] if needs_ray else [])


@pytest.mark.parametrize("arguments", list(manual_commands()))
def test_the_manuals_training_commands(arguments, small, tmp_path, model_folder, vision_folder, capsys, monkeypatch):
    if re.search(
        "nnodes|name=(vllm|sglang)", " ".join(arguments)
    ):  # The cluster's and the engines' tests run their like.
        main([*arguments, "trainer.dry_run=true"])
        assert "Fast paths" in capsys.readouterr().out
        return
    if "quickstart_vision" in arguments:
        small = [*small, f"{MODEL}.path={vision_folder('idefics3')}"]
    if "quickstart_distillation" in arguments:
        small = [*small, f"distillation.teacher_models.teacher_model.model_path={model_folder('granite')}"]
    if "lookup" in arguments:  # Each episode starts an interpreter.
        monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")  # noqa: PTH120
        small = [*small, "data.train_batch_size=1", "actor_rollout_ref.rollout.n=2", "data.val_files=[]"]
    questions = write_jsonl(
        tmp_path / "questions.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(4)]
    )
    arguments = [argument.replace("=questions.jsonl", f"={questions}") for argument in arguments]
    # The tiny model has a token for each byte.
    main([*arguments, *small, "data.max_prompt_length=1024", "data.max_response_length=32", "data.val_max_samples=2"])
    last = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert last["training/global_step"] == 1


def test_the_manuals_other_commands(job, monkeypatch):
    monkeypatch.chdir(job.folder)
    commands = [
        shlex.split(rest, comments=True)
        for page in PAGES
        for rest in re.findall("^hpo ((?:eval|export|report) .*)", page.read_text(), re.M)
    ]
    for name in {
        word.partition("/global_step")[0] for words in commands for word in words if word.startswith("checkpoints/")
    }:
        job.run("trainer.save_freq=5", "trainer.total_training_steps=5", f"data.val_files={job.data}", name=name)
    for command in commands:
        cli.main(command)
    assert {command[0] for command in commands} == {"eval", "export", "report"}
    assert "val-core/toy/reward/pass@8" in job.metrics("checkpoints/hpo/quickstart/eval/global_step_5")[0]
    assert (job.folder / "my-model/config.json").is_file()


def test_the_manuals_sft_and_rejection_sampling(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(2))
    text = (
        (REPOSITORY / "docs/sft.md")
        .read_text()
        .replace("\\\n", " ")
        .replace("python -m hpo.trainer.sft_trainer", "hpo sft")
    )
    for number, (command, *arguments) in enumerate(map(shlex.split, re.findall("^hpo (.*)", text, re.M))):
        if command == "generate":  # Any first token ends a response, and is right.
            (tmp_path / "reward.py").write_text("def compute_score(**_):\n    return 1")
            arguments += [
                f"{MODEL}.path={model_folder()}",
                "data.train_max_samples=2",
                "custom_reward_function.path=reward.py",
            ]
            arguments.append(f"actor_rollout_ref.rollout.stop_token_ids={list(range(260))}")
        else:
            arguments += [f"model.path={model_folder()}", f"trainer.experiment_name=run{number}"]
        cli.main([command, *arguments])
    assert [len(read_jsonl(tmp_path / f"checkpoints/hpo/run{number}/metrics.jsonl")) for number in (0, 2)] == [4, 4]


def test_the_manuals_script_and_curriculum(small, tmp_path, monkeypatch):
    script, sampler = (
        re.search(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs" / page).read_text())[1]
        for page in ("running.md", "data.md")
    )
    (path := tmp_path / "sampler.py").write_text(sampler)
    small += [f"data.sampler.class_path={path}", "data.sampler.class_name=Disputed", "trainer.save_freq=1"]
    train = hpo.train
    monkeypatch.setitem(vars(hpo), "train", lambda *overrides, **more: train(*overrides, small, **more))
    exec(script, {"__name__": "__main__"})
    weights = json.loads((tmp_path / "global_step_1/trainer.json").read_text())["collector"]["sampler"]["own"][
        "weights"
    ]
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["critic/score/mean"] < 0 and min(weights) < 1


def test_the_manuals_links_lead_somewhere():
    for page in [*PAGES, *REPOSITORY.glob("docs/tutorials/*.md"), *REPOSITORY.glob("recipe/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                f"{page}: {anchor}"
            )


def test_the_manual_lists_the_schemas_keys():
    assert (REPOSITORY / "docs/configuration.md").read_text() == manual_page(), "run: make docs"


def test_the_manual_lists_the_adapters_features():
    written = subprocess.check_output([sys.executable, "-m", feature_table.__name__], text=True)  # Without tests' own.
    assert (REPOSITORY / "docs/model-features.md").read_text() == written, "run: make docs"
