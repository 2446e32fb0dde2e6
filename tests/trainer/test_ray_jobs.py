"""Whole jobs on Ray, from the command line. Each start costs many seconds, so each job shows several things."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.runtime.test_profile import assert_step_two_is_traced
from tests.support import tiny
from tests.support.runs import ACTOR, MODEL, REPOSITORY, ROLLOUT, is_running, needs_namespaces, read_jsonl, wait_until

pytestmark = pytest.mark.slow
TWO_WORKERS = "trainer.n_gpus_per_node=2"
PLUGIN_LOSS = """
    from hpo.trainer.ppo import core_algos
    from loss_helpers import ratio

    @core_algos.register_policy_loss("shipped")
    def loss(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config):
        return core_algos.agg_loss(-advantages * ratio(log_prob, old_log_prob), response_mask, loss_agg_mode), {}
"""


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output, errors


def plugin_loss(job):
    (job.folder / "plugins").mkdir()
    job.write("plugins/loss_helpers.py", "def ratio(new, old): return (new - old).exp()")
    return [f"plugins={job.write('plugins/loss.py', PLUGIN_LOSS)}", f"{ACTOR}.policy_loss.loss_mode=shipped"]


def assert_same_run(job, one, other):
    for ours, theirs in zip(job.metrics(one), job.metrics(other), strict=True):
        norms = [name for name in ours if name.endswith("grad_norm") or name.startswith("val-core")]
        assert norms and [ours[name] for name in norms] == pytest.approx([theirs[name] for name in norms], rel=1e-4)
        assert theirs["step"] == 0 or theirs["rollout/logprob_diff_max"] < 1e-4


def test_one_seed_gives_the_same_samples_and_gradients_on_one_worker_and_on_two(job):
    settings = [f"data.val_files={job.data}", "trainer.total_training_steps=3", f"{ACTOR}.use_kl_loss=true"]
    job.run(*settings, f"trainer.rollout_data_dir={job.folder / 'samples1'}", name="one")
    nulls = "+ray_kwargs.ray_init.runtime_env.py_executable=null"
    output, _ = finish(
        job.start(
            *settings,
            TWO_WORKERS,
            nulls,
            "trainer.profile_steps=[2]",
            f"trainer.rollout_data_dir={job.folder / 'samples2'}",
        )
    )
    assert "2 workers on cpu, on a private Ray cluster" in output
    assert_step_two_is_traced(job, 2)
    assert_same_run(job, "one", "run")
    for step in (1, 2, 3):
        assert read_jsonl(job.folder / f"samples1/{step}.jsonl") == read_jsonl(job.folder / f"samples2/{step}.jsonl")


def test_roles_on_pools_of_their_own_learn_as_colocated_ones_do(job, cluster, tokenizer):
    reward_model = tiny.save_reward_model("qwen3", tokenizer, job.folder / "reward_model")
    settings = ["algorithm.adv_estimator=gae", "algorithm.use_kl_in_reward=true", f"{MODEL}.lora_rank=2"]
    settings += ["reward_model.enable=true", f"reward_model.model.path={reward_model}"]
    job.run(*settings, name="one")
    job.run(
        *settings,
        "reward_model.enable_resource_pool=true",
        "reward_model.n_gpus_per_node=2",
        "reward_model.ring_attention_size=2",
    )
    assert_same_run(job, "one", "run")


def test_an_engine_on_its_own_pool_samples_as_a_colocated_one_does(job, cluster):
    job.run(name="one")
    apart = ["actor_rollout_ref.hybrid_engine=false", f"{ROLLOUT}.update_weights_bucket_megabytes=0.01"]
    job.run(TWO_WORKERS, *apart, "trainer.profile_steps=[2]", "trainer.profile_ranks=[1]")
    assert_same_run(job, "one", "run")
    traced = [path.name for path in job.folder.glob("run/profile/step_2/*")]
    assert "trainer-1.json.gz" in traced and all(name.endswith("-1.json.gz") for name in traced)


def stalling_reward(job, step):
    """The first time that it scores this step, it notes so and hangs."""
    reward = job.write(
        "stalling.py",
        f"""
        import pathlib, time

        def compute_score(data_source, solution_str, ground_truth, extra_info):
            folder = pathlib.Path("{job.folder}")
            if (folder / "run/global_step_{step - 1}").exists() and not (folder / "killed").exists():
                (folder / "stalled").touch()
                time.sleep(300)
            return sum("a" <= letter <= "z" for letter in solution_str) / 8
        """,
    )
    return [f"custom_reward_function.path={reward}", "reward_model.timeout=300", "trainer.save_freq=1"]


def kill_rank_one(job, process):
    """Returns the worker's id and every process of the job."""
    wait_until(lambda: (job.folder / "stalled").exists() or process.poll() is not None, 300)
    family = psutil.Process(process.pid).children(recursive=True)
    pid = int((job.folder / "rank1").read_text())
    assert pid in [member.pid for member in family]
    (job.folder / "killed").touch()
    os.kill(pid, signal.SIGKILL)
    return pid, family


@pytest.fixture
def notes_ranks(job):
    code = f"""
        import os, pathlib
        pathlib.Path("{job.folder}", "rank" + os.environ.get("RANK", "")).write_text(str(os.getpid()))
    """
    return f"plugins={job.write('note_rank.py', code)}"


def test_killing_a_worker_ends_the_job_soon_and_leaves_no_process(job, notes_ranks):
    with job.start(TWO_WORKERS, notes_ranks, *stalling_reward(job, 2)) as process:
        try:
            pid, family = kill_rank_one(job, process)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 1 and "Traceback" not in errors
    assert re.search(rf"Error: The worker of rank 1 of 2 .*process {pid} .* died: .*SIGKILL", errors, re.S)
    wait_until(lambda: not any(is_running(member.pid) for member in family), 10)


def test_with_restarts_the_job_goes_on_from_its_last_checkpoint(job, notes_ranks):
    settings = ["trainer.total_training_steps=3", "trainer.resume_mode=disable"]
    with job.start(*settings, TWO_WORKERS, notes_ranks, *stalling_reward(job, 3), "trainer.max_restarts=1") as process:
        try:
            kill_rank_one(job, process)
            output, errors = finish(process)
        finally:
            process.kill()
    assert "Restart 1 of 1" in errors and re.search(r"Resuming from \S+global_step_2", output)
    job.run(*settings, name="unbroken")
    assert_same_run(job, "unbroken", "run")


@needs_namespaces
def test_two_nodes_train_through_ray_job_submit_with_a_plug_in_that_one_lacks(job):
    settings = [*plugin_loss(job), f"data.val_files={job.data}", "trainer.test_freq=5", "trainer.save_freq=2"]
    environment = os.environ | {"PYTHON": sys.executable, "HIDDEN": str(job.folder / "plugins")}
    command = [REPOSITORY / "examples/cluster/two_nodes.sh", *job.arguments(*settings, "trainer.device=auto")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 nodes x 1 worker" in result.stdout
    assert len(list(job.folder.glob("run/global_step_2/actor/model-*"))) == 2
    job.run(*settings, name="one")
    assert_same_run(job, "one", "run")
