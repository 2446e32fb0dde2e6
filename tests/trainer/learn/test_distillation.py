"""On-policy distillation, against the formulas on transformers' own logits."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from hpo.config import load_config
from hpo.config.saving import arguments_without_secrets, without_secrets
from hpo.errors import ConfigError, DataError
from hpo.models.chunked_head import chunked_head
from hpo.trainer.main_ppo import run_ppo
from tests.support import tiny
from tests.support.plain import assert_same_gradient, gradient, load_plain
from tests.support.runs import ACTOR, MODEL, ROLLOUT, question_rows, quick_config, without_timing, write_jsonl
from tests.support.steps import Step, make_groups
from tests.support.vision import image_settings, save_vision_model

LOSS, TEACHERS = "distillation.distillation_loss", "distillation.teacher_models"
ALONE, AS_ADVANTAGE = f"{LOSS}.use_task_rewards=false", f"{LOSS}.use_policy_gradient=true"
TOP_K = [f"{LOSS}.loss_mode=forward_kl_topk", f"{LOSS}.topk=5"]


def taught_by(*folders):
    """Several teachers have the keys 0, 1 and so on."""
    entries = [f"t{number}: {{model_path: {folder}, key: {number}}}" for number, folder in enumerate(folders)]
    entries = entries if len(folders) > 1 else [f"teacher_model: {{model_path: {folders[0]}}}"]
    return ["distillation.enabled=true", f"{TEACHERS}={{{', '.join(entries)}}}"]


def log_softmax(model, rows, temperature=1.0):
    pairs = zip(rows.prompt_ids, rows.response_ids, strict=True)
    logits = (model(torch.from_numpy(np.concatenate(pair))[None]).logits[0, len(pair[0]) - 1 : -1] for pair in pairs)
    return (torch.cat(list(logits)) / temperature).log_softmax(-1)


def sampled(log_probs, rows):
    return log_probs.gather(1, torch.from_numpy(np.concatenate(list(rows.response_ids)))[:, None])[:, 0]


def top_k_loss(student, teacher, floor=-torch.inf):
    top = teacher.topk(5)
    ours, theirs = student.gather(1, top.indices).clamp(min=floor), top.values.clamp(min=floor)
    return (theirs.exp() * (theirs - ours)).sum(-1).clamp(min=0)


# Each with its settings, and its token losses from the log-ratio d and both whole distributions.
FORMULAS = {
    "k3": ([], lambda d, *_: ((-d).exp() + d - 1).clamp(max=10)),
    "k2": ([f"{LOSS}.loss_mode=mse"], lambda d, *_: d * d / 2),
    "abs, clamped": ([f"{LOSS}.loss_mode=abs", f"{LOSS}.loss_max_clamp=1"], lambda d, *_: d.abs().clamp(max=1)),
    "k1 as an advantage": ([f"{LOSS}.loss_mode=k1", AS_ADVANTAGE], lambda d, *_: d),
    "top k": (TOP_K, lambda _, *both: top_k_loss(*both)),
    "top k, floored": ([*TOP_K, f"{LOSS}.log_prob_min_clamp=-6"], lambda _, *both: top_k_loss(*both, -6)),
    "top k as an advantage": ([*TOP_K, AS_ADVANTAGE], lambda _, *both: top_k_loss(*both)),
}


@pytest.mark.parametrize(
    ("name", "model"), [*((name, "llama") for name in FORMULAS), ("top k", "gpt2"), ("top k", "gemma2")]
)
def test_each_loss_has_its_formulas_value_and_gradient(model_folder, name, model):
    settings, formula = FORMULAS[name]
    folder = model_folder("gpt2" if model == "gemma2" else "qwen2")
    step = Step(model_folder(model), *taught_by(folder), *settings, ALONE, f"{ROLLOUT}.temperature=0.7")
    plain, rows = load_plain(model_folder(model)), step.batch
    student, teacher = log_softmax(plain, rows, 0.7), log_softmax(load_plain(folder), rows).detach()
    losses = formula(sampled(student, rows) - sampled(teacher, rows), student, teacher)
    (losses.detach() * sampled(student, rows) if AS_ADVANTAGE in settings else losses).mean().backward()
    assert_same_gradient(step.gradient(), gradient(plain))
    want = {"loss": losses.mean(), "loss_min": losses.min(), "loss_max": losses.max()}
    if TOP_K[0] in settings:
        ids = teacher.topk(5).indices
        common = (ids[:, :, None] == student.topk(5).indices[:, None]).sum((1, 2)) / 5
        masses = {
            f"{who}_mass": each.gather(1, ids).exp().sum(-1).mean()
            for who, each in (("student", student), ("teacher", teacher))
        }
        want |= masses | {"overlap_ratio": common.mean()}
    got = {name: step.metrics[f"distillation/{name}"] for name in want}
    assert got == pytest.approx({name: value.item() for name, value in want.items()}, rel=1e-4, abs=1e-6)


def test_with_task_rewards_it_is_one_more_term_and_no_row_is_skipped(model_folder):
    teaching, others = taught_by(model_folder("qwen2")), [f"{ACTOR}.entropy_coeff=0.1", f"{ACTOR}.use_kl_loss=true"]
    alone = Step(
        model_folder(), *teaching, ALONE, *others, "algorithm.adv_estimator=gae", f"{LOSS}.distillation_loss_coef=9"
    )
    assert not (alone.critic or alone.reference or "actor/pg_loss" in alone.metrics)
    both = Step(model_folder(), *teaching, f"{LOSS}.distillation_loss_coef=0.5")
    assert_same_gradient(both.gradient(), Step(model_folder()).gradient() + 0.5 * alone.gradient())


@pytest.mark.parametrize("settings", [[AS_ADVANTAGE], [*TOP_K, f"{ACTOR}.ulysses_sequence_parallel_size=2"], TOP_K])
def test_two_teachers_each_score_their_rows_on_any_layout(model_folder, pool, settings):
    folders, groups = (model_folder("qwen2"), model_folder("qwen3")), make_groups()
    for group, level in zip(groups, (1, 0, 1), strict=True):
        for sample in group.samples:
            sample.prompt.fields["level"] = level
    teaching = [*taught_by(*folders), "distillation.teacher_key=level"]
    alone = Step(model_folder(), *teaching, *(each for each in settings if "ulysses" not in each), groups=groups)
    spread = Step(
        model_folder(), *teaching, *settings, f"{ACTOR}.ppo_max_token_len_per_gpu=22", groups=groups, pool=pool(2)
    )
    assert_same_gradient(spread.gradient(), alone.gradient())
    logged = [{k: v for k, v in each.metrics.items() if k.startswith("distillation/")} for each in (spread, alone)]
    assert logged[0] == pytest.approx(logged[1], rel=1e-4, abs=1e-6)
    for uid, folder in (("0", folders[1]), ("1", folders[0])):
        rows = alone.batch[alone.batch.uid == uid]
        want = log_softmax(load_plain(folder), rows).detach()
        column, want = (
            ("top_log_probs", want.topk(5).values) if TOP_K[0] in settings else ("log_probs", sampled(want, rows))
        )
        assert np.concatenate(list(rows.column(f"distillation_{column}"))) == pytest.approx(want.numpy(), abs=1e-4)


def test_top_k_holds_the_logits_of_one_chunk_at_a_time():
    hidden, weight = torch.randn(512, 8, requires_grad=True), torch.randn(1000, 8, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        log_probs, _ = chunked_head(
            hidden, weight, torch.randint(1000, (512, 5)), 1.0, torch.float32, 16, observe=lambda each: each.topk(5)
        )
        log_probs.sum().backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [16, 1000] in shapes and max(map(np.prod, shapes)) == 16 * 1000


def test_a_teacher_computes_a_groups_prompt_once_and_may_have_a_wider_head(model_folder):
    step = Step(model_folder(), *taught_by(model_folder("qwen2", vocab_size=999)), *TOP_K)
    (teacher,) = step.learner.other_roles.values()
    assert teacher.workers.worker.module.tokens_computed == step.metrics["perf/tokens_computed"] == 26 + 42
    assert np.concatenate(list(step.batch.distillation_top_ids)).max() < tiny.VOCABULARY


def test_a_run_needs_no_reward_lowers_the_held_out_loss_and_resumes(job, model_folder, capsys):
    prompts = write_jsonl(job.folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in question_rows(6)])
    settings = [*taught_by(model_folder("granite")), *TOP_K, ALONE, "custom_reward_function.path=null"]
    settings += [
        f"data.train_files={prompts}",
        f"data.val_files={prompts}",
        "trainer.test_freq=3",
        "trainer.save_freq=3",
    ]
    settings += [f"{ACTOR}.optim.lr=0.01", "data.max_response_length=3"]
    whole = job.run(*settings, "trainer.total_training_steps=6")
    assert whole[-1]["val-core/distillation/loss"] < 0.7 * whole[0]["val-core/distillation/loss"]
    assert not any("score" in name or "reward/mean" in name for row in whole for name in row)
    printed = capsys.readouterr()
    assert "They are not scored" in printed.out and "Warning" not in printed.err
    job.run(*settings, "trainer.val_only=true")
    assert job.metrics("run/val_only")[0]["val-core/distillation/loss"] == whole[-1]["val-core/distillation/loss"]
    job.run(*settings, "trainer.total_training_steps=3", name="resumed")
    assert without_timing(job.run(*settings, "trainer.total_training_steps=6", name="resumed")) == without_timing(whole)


def test_a_teacher_on_its_own_pool_gives_the_same_step(job, model_folder, cluster, capsys):
    settings = [*taught_by(model_folder("granite")), "trainer.total_training_steps=1"]
    (apart,) = job.run(*settings, "distillation.nnodes=1", "distillation.n_gpus_per_node=1")
    assert "1 worker for: distillation teacher." in capsys.readouterr().out
    assert apart["distillation/loss"] == pytest.approx(
        job.run(*settings, name="beside")[0]["distillation/loss"], rel=1e-5
    )


def test_a_teacher_sees_the_images_and_a_text_model_is_refused_for_them(job, vision_folder):
    teacher = save_vision_model("qwen3_vl", job.folder / "teacher", seed=1)
    settings = [*image_settings(job, vision_folder()), "trainer.total_training_steps=1", "data.max_response_length=2"]
    assert job.run(*settings, *taught_by(vision_folder()))[0]["distillation/loss"] < 1e-9
    assert job.run(*settings, *taught_by(teacher))[0]["distillation/loss"] > 0.01
    text_only = tiny.save_model("llama", AutoTokenizer.from_pretrained(teacher), job.folder / "text")
    with pytest.raises(DataError, match="line 1: it has images, which its teacher"):
        job.run(*settings, *taught_by(text_only))


def test_a_teacher_with_other_tokens_or_a_row_without_a_teacher_is_refused_at_start_up(job, model_folder):
    other = tiny.save_model("llama", tiny.make_tokenizer(reverse=True), job.folder / "other")
    with pytest.raises(ConfigError, match=r"teacher_model.model_path=.* has other tokens than the student"):
        job.run(*taught_by(other))
    with pytest.raises(DataError, match=r"line 1: its data_source \(distillation.teacher_key\) is 'toy'.*: 0, 1"):
        job.run(*taught_by(model_folder(), model_folder()))
    assert not (job.folder / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{TEACHERS}={{}}"], "needs distillation.teacher_models.teacher_model.model_path"),
        ([f"{TEACHERS}={{a: {{model_pth: x}}}}"], "Unknown key .*a.model_pth. Did you mean model_path"),
        ([f"{TEACHERS}={{a: x}}"], "is a group of keys"),
        ([f"{TEACHERS}={{teacher_model: {{model_path: x}}, b: {{model_path: y, key: k}}}}"], "teacher_model.key must"),
        ([f"{LOSS}.loss_mode=k1"], "needs use_policy_gradient"),
        ([ALONE, "algorithm.rollout_correction.rollout_is=token"], "this distillation has none"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        quick_config([*taught_by("a/b"), *settings])


def test_verls_keys_for_several_teachers_pass_the_dry_run(model_folder, capsys):
    typed = f"""distillation.enabled=True distillation.nnodes=1 distillation.n_gpus_per_node=2 {ALONE} {LOSS}.topk=64
        +{TEACHERS}.math.key=openai/gsm8k +{TEACHERS}.math.model_path={model_folder("qwen2")} {ACTOR}.use_kl_loss=true
        +{TEACHERS}.math.inference.tensor_model_parallel_size=2 +{TEACHERS}.geo.key=geo +{TEACHERS}.geo.model_path=a/b
        {TEACHERS}.teacher_model.num_replicas=0 {MODEL}.path={model_folder()} {ACTOR}.kl_loss_type=k3+"""
    run_ppo(config := load_config([*typed.split(), "trainer.dry_run=true", "data.max_response_length=999"]))
    assert without_secrets(config)["distillation"]["teacher_models"]["math"]["key"] == "openai/gsm8k"
    assert arguments_without_secrets(typed.split()) == typed.split()
    plan = capsys.readouterr().out
    for part in (
        "on the rows whose data_source is openai/gsm8k",
        "2 workers for: distillation teacher math, distillation teacher geo",
        "The distillation teacher math's pass",
        f"{TEACHERS}.math.inference: a teacher runs in workers",
        "distillation teacher math's max_position_embeddings is 1,024",
        "topk=64: k3 does not use it",
        "kl_loss_type=k3+: use_task_rewards is false",
    ):
        assert part in plan
    assert "critic" not in plan and "The reference" not in plan
