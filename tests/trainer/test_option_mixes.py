"""Random mixes of options, each held to the same invariants."""

import random
import signal
import zlib

import pytest

from hpo.agents import Agent, Chat, Environment, Step
from hpo.collect.collector import Collector
from hpo.engines.torch_engine.engine import TorchEngine
from hpo.errors import Interrupted, RewardError
from hpo.trainer.learn.learner import Learner
from tests.support.episodes import AGENT, register
from tests.support.faults import on_call, raises
from tests.support.runs import ACTOR, MODEL, ROLLOUT, question_rows, read_jsonl, without_timing, write_jsonl

STEPS, PROMPTS, SAMPLES, VALIDATION_PROMPTS = 3, 2, 4, 3
# It fails for some responses, and leaves out `acc` for others.
REWARD = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info):
    number = zlib.crc32(solution_str.encode())
    assert number % 11, "unreadable"
    return {"score": number % 5 / 4, "acc": number % 2} if number % 3 else number % 5 / 4
"""


class Talks(Environment):
    def step(self, action):
        number = zlib.crc32(action.encode())
        return Step("Go on.", number % 5 / 4, number % 2 == 0, {"acc": 1} if number % 4 == 0 else {})


class Forgets(Agent):
    """Its second turn starts a new row, and has a temperature of its own."""

    async def run(self, episode):
        chat = Chat(episode)
        await chat.reply()
        chat.messages = [{"role": "user", "content": "Again."}]
        await chat.reply(temperature=0.7)


FILTER, CORRECTION = "algorithm.filter_groups", "algorithm.rollout_correction"
OPTIONS = {
    "estimator": [[f"algorithm.adv_estimator={name}"] for name in ("grpo", "gae", "rloo", "remax")],
    "kl": [[], ["algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.type=adaptive"], [f"{ACTOR}.use_kl_loss=true"]],
    "lora": [[], [f"{MODEL}.lora_rank=2"]],
    "updates": [[], [f"{ACTOR}.ppo_mini_batch_size=1"], [f"{ACTOR}.ppo_epochs=2"]],
    "staleness": [
        [],
        [],
        ["async_training.max_staleness=1"],
        ["async_training.max_staleness=2", "async_training.partial_rollout=true", f"{ROLLOUT}.max_num_seqs=10"],
    ],
    "filter": [
        [],
        [f"{FILTER}.enable=true"],
        [f"{FILTER}.enable=true", f"{FILTER}.metric=seq_final_reward"],
        [f"{ROLLOUT}.rollout_filter_ratio=0.5"],
    ],
    "correction": [[], [f"{CORRECTION}.rollout_is=sequence"], [f"{CORRECTION}.bypass_mode=true"]],
    "agent": [[], [register(Talks)], [register(Forgets)]],
    "sampling": [[], [f"{ROLLOUT}.temperature=1.3", f"{ROLLOUT}.top_k=50"]],
    "sharing": [[], [f"{MODEL}.share_prefix=false"]],
    "failures": [[], ["reward_model.on_error=-1"]],
    "saving": [[], ["trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1"]],
}
STOPS = [
    (Collector, "collect", lambda: signal.raise_signal(signal.SIGHUP)),
    (Learner, "update", lambda: signal.raise_signal(signal.SIGUSR1)),
    (Learner, "score", raises(RewardError("An outage."))),
    (TorchEngine, "wake", raises(RewardError("A failure after the update."))),
]


def trained_prompts(folder):
    return [list(dict.fromkeys(row["uid"] for row in read_jsonl(folder / f"{step}.jsonl"))) for step in (1, 2, 3)]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_checks_the_engine_counts_every_sample_and_resumes(job, model_folder, seed):
    choose = random.Random(seed).choice
    mix = [setting for choices in OPTIONS.values() for setting in choose(choices)]
    print(*mix)
    write_jsonl(job.data, question_rows(40))
    settings = [
        f"{MODEL}.path={model_folder(choose(['llama', 'qwen3_moe', 'soft_cap']))}",
        f"custom_reward_function.path={job.write('uneven.py', REWARD)}",
        *(f"data.val_files={job.data}", f"data.val_max_samples={VALIDATION_PROMPTS}", "trainer.test_freq=2"),
        *(f"trainer.total_training_steps={STEPS}", f"trainer.validation_data_dir={job.folder / 'validations'}"),
        *("data.max_response_length=64", f"{AGENT}.max_turn_tokens=5", "reward_model.max_error_rate=0.9"),
        *("reward_model.num_workers=1", *mix),
    ]
    owner, name, action = choose(STOPS)
    stopped, unbroken = ([*settings, f"trainer.rollout_data_dir={job.folder / each}"] for each in ("run", "unbroken"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises((Interrupted, RewardError)):
        on_call(patch, owner, name, choose([2, 3]) - (name == "update"), action)
        job.run(*stopped)
    last = job.metrics()[-1]["step"]
    assert (job.folder / "run/latest_checkpointed_iteration.txt").read_text() == str(last)

    metrics = job.run(*stopped)
    assert [row["step"] for row in metrics] == list(range(STEPS + 1))
    for row in metrics[1:]:
        assert row["rollout/logprob_diff_tokens"] > 0 and row["rollout/logprob_diff_max"] < 1e-4
        assert_training_counts_every_sample(row, read_jsonl(job.folder / f"run/{row['step']}.jsonl"))
    for row in (metrics[0], *metrics[2:]):
        assert_validation_counts_every_sample(row, read_jsonl(job.folder / f"validations/{row['step']}.jsonl"))

    groups = [uid for step in trained_prompts(job.folder / "run") for uid in step]
    assert len(set(groups)) == len(groups)
    is_synchronous = not any("staleness" in setting for setting in mix)
    if is_synchronous and register(Talks) in mix:  # Its threads' timing decides the engine's batches, and so rounding.
        expected = without_timing(job.run(*unbroken, name="unbroken"))
        assert without_timing(metrics) == [pytest.approx(row, rel=1e-4, abs=1e-4) for row in expected]
    elif is_synchronous:
        assert without_timing(metrics) == without_timing(job.run(*unbroken, name="unbroken"))
        assert job.has_same_weights("run", "unbroken")
    elif not any("filter" in setting for setting in mix):
        assert groups == [f"train-{draw}" for draw in range(STEPS * PROMPTS)]


def assert_training_counts_every_sample(metrics, samples):
    played, *fates = (metrics[f"training/samples_{fate}"] for fate in ("played", "trained", "filtered", "dropped"))
    assert played == sum(fates) == round(PROMPTS * SAMPLES / metrics.get("train/filter_pass_rate", 1))
    scored = [sample for sample in samples if sample["score"] is not None]
    assert fates[0] <= len(scored)  # ReMax drops a whole group with its baseline.
    if fates[0] == len(scored):
        assert metrics["critic/score/mean"] == pytest.approx(sum(each["score"] for each in scored) / len(scored))
        right = sum(each.get("acc", 0) for each in scored)
        assert metrics.get("reward/acc/mean", 0) == pytest.approx(right / len(scored))


def assert_validation_counts_every_sample(metrics, samples):
    assert len(samples) == VALIDATION_PROMPTS
    if reported := [sample["acc"] for sample in samples if "acc" in sample]:
        assert metrics["val-core/toy/acc/mean@1"] == pytest.approx(sum(reported) / len(samples))
        assert metrics.get("val-core/toy/acc/missing_samples", 0) == len(samples) - len(reported)
    else:
        scores = [sample["score"] or 0 for sample in samples]
        assert metrics["val-core/toy/reward/mean@1"] == pytest.approx(sum(scores) / len(samples))
    assert metrics["val-aux/error_rate"] == pytest.approx(sum("error" in each for each in samples) / len(samples))
