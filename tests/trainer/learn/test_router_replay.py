"""Router replay in a step, on one rank and on two, and in whole jobs."""

from functools import cache

import numpy as np
import pytest
import torch

from hpo.config import load_config
from hpo.errors import ConfigError, HpoError
from hpo.protocol import pad_rows
from hpo.trainer.learn.learner import Learner
from hpo.trainer.main_ppo import run_ppo
from tests.support import scripted, tiny
from tests.support.plain import assert_same_gradient, gradient, load_plain, relative_error
from tests.support.replay import routed_rows, same_experts
from tests.support.runs import ACTOR, MODEL, ROLLOUT, quick_config
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups

MODE = f"{ACTOR}.router_replay.mode"
R2, R3 = f"{MODE}=R2", f"{MODE}=R3"
TWO_UPDATES = (f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.optim.lr=2e-2")
BYPASS = "algorithm.rollout_correction.bypass_mode=true"
LORA = f"{MODEL}.lora_rank=3"
OVERRULED = "actor/router_overruled"


def groups_with_experts():
    """Groups with a common start, whose rows all disagree about the experts of the tokens that they share."""
    random = np.random.default_rng(0)
    groups = [
        scripted.group(str(n), np.r_[:7, 20 + n : 24], [[9, 8, 7, 6], [9, 8, 5], [4 + n]], [1, 0, n + 2])
        for n in range(3)
    ]
    for row in (sample.trajectory.rows[0] for group in groups for sample in group.samples):
        experts = random.random((len(row) - 1, 2, 4)).argsort()[..., :2].astype(np.int8)
        experts[random.random(len(experts)) < 0.2] = -1
        row.experts = (experts,)
    return groups


@pytest.fixture(scope="module")
def step(model_folder):
    @cache
    def learn(*overrides, pool=None):
        groups = groups_with_experts() if R3 in overrides else None
        return Step(model_folder("mixtral"), *overrides, groups=groups, pool=pool)

    return learn


def rows_of(batch):
    return list(batch.prompt_ids), list(batch.response_ids)


def experts_of(batch):
    return [np.concatenate(pieces) for pieces in batch.experts]


def test_r3_trains_with_the_engines_experts(step, model_folder):
    done, plain = step(R3), load_plain(model_folder("mixtral"))
    log_probs, _ = routed_rows(plain, *rows_of(done.batch), experts_of(done.batch))
    advantages = torch.tensor([each[0] for each in done.batch.advantages])
    (-(log_probs * advantages[:, None]).sum() / done.batch.episode_tokens.sum()).backward()
    assert_same_gradient(done.gradient(), gradient(plain))
    assert done.metrics[OVERRULED] > 0.5


def test_r3_replays_in_the_old_pass_and_the_reference_routes_freely(step, model_folder):
    plain = load_plain(model_folder("mixtral"))
    batch = step(R3, "algorithm.use_kl_in_reward=true").batch
    with torch.no_grad():
        free, forced = (routed_rows(plain, *rows_of(batch), experts)[0] for experts in (None, experts_of(batch)))
    torch.testing.assert_close(pad_rows(batch.old_log_probs), forced, atol=1e-5, rtol=0)
    torch.testing.assert_close(pad_rows(step(R3, *ALL_TERMS, LORA).batch.ref_log_prob), free, atol=1e-5, rtol=0)
    assert relative_error(forced, free) > 0.01


@pytest.mark.parametrize("more", [(), (BYPASS,), (f"{ACTOR}.policy_loss.loss_mode=gpg",)])
def test_r2_keeps_the_first_routing_through_the_updates_of_rows_that_run(step, model_folder, more):
    replayed, free = step(R2, *TWO_UPDATES, *more), step(*TWO_UPDATES, *more)
    (first, second), (free_first, free_second) = replayed.gradients["actor"], free.gradients["actor"]
    assert_same_gradient(first, free_first)
    assert relative_error(second, free_second) > 0.01
    assert 0 < replayed.metrics[OVERRULED] <= 0.5 and OVERRULED not in free.metrics

    ran = replayed.batch[[pieces is not None for pieces in replayed.batch.experts]]
    assert list(ran.uid) == ["0"] * 2 + ["2"] * 3  # The others have no advantage.
    with torch.no_grad():
        assert same_experts(experts_of(ran), routed_rows(load_plain(model_folder("mixtral")), *rows_of(ran))[1])


def test_with_one_update_r2_runs_no_more_tokens(step):
    replayed, free = step(R2), step()
    assert replayed.gradient().equal(free.gradient())
    assert replayed.actor.module.tokens_computed == free.actor.module.tokens_computed


def test_r2_keeps_the_experts_of_a_pass_that_a_filter_asked_for(step, model_folder):
    settings, groups = (R2, *TWO_UPDATES, "algorithm.use_kl_in_reward=true"), make_groups()
    early = Step(model_folder("mixtral"), *settings, groups=[])
    for group in groups:
        early.learner.final_rewards([group])
    early.learn(groups, 1)
    assert "timing_s/old_log_prob" not in early.metrics and early.metrics[OVERRULED] > 0
    assert_same_gradient(early.gradient(), step(*settings).gradient())


@pytest.mark.parametrize("mode", [R2, R3])
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, (f"{MODEL}.share_prefix=false",)),
        (1, (f"{ACTOR}.ppo_max_token_len_per_gpu=22", f"{MODEL}.enable_gradient_checkpointing=false")),
        (2, (f"{ACTOR}.ppo_max_token_len_per_gpu=1",)),  # Each row runs alone, and one rank needs a filler.
        (2, (f"{ACTOR}.ulysses_sequence_parallel_size=2",)),
        (2, (f"{ACTOR}.ring_attention_size=2",)),
    ],
)
def test_every_layout_has_one_gradient(request, step, mode, ranks, settings):
    got = step(mode, *TWO_UPDATES, *settings, pool=request.getfixturevalue("pool")(2) if ranks > 1 else None)
    want = step(mode, *TWO_UPDATES)
    assert_same_gradient(got.gradient(), want.gradient())
    assert got.metrics[OVERRULED] == pytest.approx(want.metrics[OVERRULED])


@pytest.mark.parametrize(
    ("model", "changes", "split"),
    [("qwen3_5_moe_text", {}, 2), ("recurrent", {"num_experts": 4, "attn_layer_period": 1, "attn_layer_offset": 0}, 1)],
    ids=["a hybrid", "the padded path"],
)
def test_two_ranks_replay_with_an_adapter(model_folder, pool, model, changes, split):
    folder, settings = model_folder(model, **changes), (R2, *TWO_UPDATES, LORA)
    got = Step(folder, *settings, f"{ACTOR}.ulysses_sequence_parallel_size={split}", pool=pool(2))
    want = Step(folder, *settings)
    assert_same_gradient(got.gradient(), want.gradient())
    assert got.metrics[OVERRULED] == pytest.approx(want.metrics[OVERRULED]) != 0


def test_an_adapter_replays_in_bf16_and_the_critic_routes_freely(step):
    exact, halved = (step(R3, GAE, LORA, *more) for more in ((), (f"{ACTOR}.fsdp_config.dtype=bf16",)))
    free = Step(exact.config.actor_rollout_ref.model.path, GAE, LORA, groups=without_experts(groups_with_experts()))
    assert relative_error(halved.gradient(), exact.gradient()) < 0.1 < relative_error(free.gradient(), exact.gradient())
    assert exact.gradient("critic").equal(free.gradient("critic"))


def without_experts(groups):
    for sample in (sample for group in groups for sample in group.samples):
        sample.trajectory.rows[0].experts = ()
    return groups


def test_r3_refuses_a_batch_without_experts_and_a_worker_refuses_a_dense_model(model_folder):
    with pytest.raises(HpoError, match="no episode has any"):
        Step(model_folder("mixtral"), R3)
    with pytest.raises(ConfigError, match="LlamaForCausalLM has no experts"):
        Step(model_folder(), R2, groups=[])


REWRITING_AGENT = """
    from hpo.agents import Agent

    class Rewriting(Agent):
        async def run(self, episode):
            prompt = list(episode.prompt.token_ids)
            first = await episode.generate(prompt, max_tokens=3)
            await episode.generate([*prompt, *first.token_ids, 5, 6], max_tokens=2)
            await episode.generate([*prompt, 7], max_tokens=2)
            episode.reward(episode.number)
"""


@pytest.fixture
def batches(monkeypatch):
    """The batches of the jobs that a test runs."""
    seen, score = [], Learner.score
    monkeypatch.setattr(Learner, "score", lambda self, batch, *rest: seen.append(batch) or score(self, batch, *rest))
    return seen


@pytest.mark.parametrize("model", ["glm4_moe", "no adapter"])
def test_a_job_of_several_turns_replays_what_the_engine_chose(job, model_folder, tokenizer, batches, model):
    if model == "no adapter":
        folder = tiny.save_family("olmoe", tokenizer, job.folder / "model", num_experts=4, num_experts_per_tok=2)
    else:
        folder = model_folder(model)
    settings = [f"{ROLLOUT}.agent.path={job.write('agent.py', REWRITING_AGENT)}", "data.max_response_length=16"]
    for row in job.run(f"{MODEL}.path={folder}", R3, *settings):
        # In float32 the trainer's routers agree with the engine's, unless the experts sit on the wrong tokens.
        assert row[OVERRULED] == 0 and row["rollout/logprob_diff_max"] < 1e-4 and row["episode/rows/mean"] == 2
    assert len(batches) == 2 and all(experts.min() >= 0 for batch in batches for experts in experts_of(batch))


def test_stale_samples_replay_the_experts_of_older_weights_after_a_resume_too(job, model_folder, batches):
    settings = [f"{MODEL}.path={model_folder('mixtral')}", R3, f"{ACTOR}.optim.lr=2e-2", "trainer.save_freq=2"]
    settings += ["async_training.max_staleness=1", "async_training.partial_rollout=false"]
    job.run(*settings)
    rows = job.run(*settings, "trainer.total_training_steps=4")
    assert len(rows) == 4 and all(experts.min() >= 0 for batch in batches for experts in experts_of(batch))
    assert [row[OVERRULED] > 0 for row in rows] == [row["rollout/staleness_max"] > 0 for row in rows] == [0, 1, 0, 1]


def test_a_job_with_r2_trains_other_weights(job, model_folder):
    settings = [f"{MODEL}.path={model_folder('qwen3_moe')}", *TWO_UPDATES, "trainer.total_training_steps=1"]
    (replayed,), (free,) = job.run(*settings, R2), job.run(*settings, name="free")
    assert replayed[OVERRULED] > 0 and replayed["rollout/old_log_prob"] == free["rollout/old_log_prob"]
    assert not job.has_same_weights("run", "free")


@pytest.mark.parametrize(
    ("model", "settings", "line"),
    [
        ("mixtral", [R3], "(R3): the actor's passes use the experts that the engine chose"),
        ("mixtral", [R2, "data.train_batch_size=8"], "(R2): a batch's one update"),
        ("mixtral", [R2, *TWO_UPDATES], "chosen in the old log-probs' pass"),
        ("mixtral", [R3, f"{ROLLOUT}.name=sglang", "trainer.device=cpu"], "SGLang reports them only on a GPU"),
    ],
)
def test_a_dry_run_says_what_replay_does(capsys, model_folder, model, settings, line):
    run_ppo(quick_config([f"{MODEL}.path={model_folder(model)}", "trainer.dry_run=true", *settings]))
    plan = capsys.readouterr().out
    assert line in plan and "is dense" not in plan


@pytest.mark.parametrize(
    ("model", "settings", "line"),
    [
        ("mixtral", [R3, f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.enable_prefix_caching=false"], "vLLM reports them only"),
        ("llama", [R2], "mode=R2 needs a mixture of experts"),
        ("gemma4_text", [R3], "mode=R3 needs a mixture of experts"),
        ("gpt2", [R3], "mode=R3 needs a mixture of experts"),
    ],
)
def test_a_dry_run_fails_where_no_machine_could_replay(model_folder, model, settings, line):
    with pytest.raises(ConfigError, match=line):
        run_ppo(quick_config([f"{MODEL}.path={model_folder(model)}", "trainer.dry_run=true", *settings]))


def test_verls_spellings_choose_the_mode():
    settings = [f"{ROLLOUT}.enable_rollout_routing_replay=True", "actor_rollout_ref.ref.router_replay.mode=disabled"]
    for backend in ("megatron", "veomni"):
        assert load_config([f"{ACTOR}.{backend}.router_replay.mode=R3", *settings]).engine_reports_experts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{MODE}=r2"], "not one of disabled, R2, R3"),
        ([R2, f"{ACTOR}.router_replay.record_file=a"], "never through a file"),
        ([R2, f"{ACTOR}.router_replay.replay_file=a"], "never through a file"),
        (["actor_rollout_ref.ref.router_replay.mode=R2"], "follows its own routers"),
        ([R2, f"{ROLLOUT}.enable_rollout_routing_replay=true"], "with .*mode=R3, and only then"),
        ([R3, f"{ROLLOUT}.enable_rollout_routing_replay=false"], "with .*mode=R3, and only then"),
    ],
)
def test_keys_that_can_have_no_effect_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        quick_config(settings)
