"""The update on rows with images equals transformers' own, row by row, on every layout."""

from functools import cache

import numpy as np
import pytest
import torch

from hpo.batch.building import build_batch
from hpo.models.image_encoder import towers_of
from hpo.models.lora import adapter_weights
from tests.support import scripted
from tests.support.plain import assert_same_gradient, gradient, relative_error
from tests.support.runs import ACTOR, MODEL
from tests.support.steps import ALL_TERMS, GAE, Step
from tests.support.vision import (
    PLACEHOLDER_ID,
    VISION_MODELS,
    Shown,
    groups_with_images,
    load_whole,
    noise,
    own_log_probs,
)

ULYSSES, RING = f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.ring_attention_size=2"
FROZEN, LORA = f"{ACTOR}.freeze_vision_tower=true", (f"{MODEL}.lora_rank=2", "critic.model.lora_rank=2")
SMALL_BUDGET = f"{ACTOR}.ppo_max_token_len_per_gpu=50"


def step_of(folder, *overrides, groups=None, **options):
    groups = groups_with_images(Shown(folder)) if groups is None else groups
    return Step(folder, f"{MODEL}.vision=true", "data.train_batch_size=4", *overrides, groups=groups, **options)


@pytest.fixture(scope="module")
def alone(vision_folder):
    return cache(lambda name, *overrides: step_of(vision_folder(name), *overrides))


@pytest.fixture(scope="module")
def exact(vision_folder, alone):
    """transformers' gradient of the policy loss, and the part of it that is the tower's."""

    @cache
    def of(name):
        folder, batch = vision_folder(name), alone(name).batch
        model = load_whole(folder)
        for row in range(len(batch)):
            pictures = {picture.key: picture for picture in batch.images[row]}
            log_probs = own_log_probs(model, folder, batch.prompt_ids[row], batch.response_ids[row], pictures)
            gain = log_probs * torch.tensor(batch.advantages[row] * batch.response_mask[row])
            (-gain.sum() / sum(mask.sum() for mask in batch.response_mask)).backward()
        in_tower = {id(weight) for tower in towers_of(model) for weight in tower.parameters()}
        is_tower = torch.cat([torch.full((each.numel(),), id(each) in in_tower) for each in model.parameters()])
        return gradient(model), is_tower

    return of


def assert_is_transformers(step, exact):
    (want, is_tower), got = exact, step.gradient()
    assert_same_gradient(got, want)
    assert_same_gradient(got[is_tower], want[is_tower])


@pytest.mark.parametrize("name", VISION_MODELS)
def test_the_gradient_is_transformers_on_one_rank(alone, exact, name):
    assert_is_transformers(alone(name), exact(name))
    assert alone(name).metrics["perf/tokens_saved"] > 0


@pytest.mark.parametrize("name", VISION_MODELS)
def test_the_gradient_is_transformers_on_two_ranks(vision_folder, pool, exact, name):
    assert_is_transformers(step_of(vision_folder(name), SMALL_BUDGET, pool=pool(2)), exact(name))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", [ULYSSES, SMALL_BUDGET]),
        ("qwen3_5", [ULYSSES]),
        ("gemma3", [ULYSSES]),
        ("gemma3", [RING, SMALL_BUDGET]),  # The ring cuts through pictures whose tokens see each other.
        ("qwen2_5_vl", [RING]),
        ("idefics3", [SMALL_BUDGET, f"{MODEL}.enable_gradient_checkpointing=false"]),
    ],
)
def test_ranks_may_share_a_sequence_or_keep_activations(vision_folder, pool, exact, name, settings):
    assert_is_transformers(step_of(vision_folder(name), *settings, pool=pool(2)), exact(name))


@pytest.mark.parametrize("settings", [[f"{MODEL}.share_prefix=false"], [f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]])
def test_batching_changes_nothing(vision_folder, exact, settings):
    assert_is_transformers(step_of(vision_folder(), *settings), exact("qwen3_vl"))


def test_a_frozen_tower_stays_and_the_rest_has_the_same_gradient(vision_folder, alone, exact):
    (want, is_tower), step = exact("qwen3_vl"), alone("qwen3_vl", FROZEN)
    assert_same_gradient(step.gradient(), want[~is_tower])
    before = torch.cat([each.flatten() for each in load_whole(vision_folder()).parameters()])
    assert step.weights()[is_tower].equal(before[is_tower].double())


@pytest.mark.parametrize(
    "settings", [(), LORA, (*LORA, FROZEN), (FROZEN,)], ids=["whole", "lora", "lora beside", "frozen"]
)
def test_all_roles_agree_on_two_ranks_of_which_one_has_no_image(vision_folder, pool, settings):
    def groups():
        every = groups_with_images(Shown(vision_folder()))
        return [every[0], scripted.group("text", np.arange(70), [[1, 2], [3]], [0, 1])]

    settings = [*ALL_TERMS, GAE, *settings]
    spread, one = (step_of(vision_folder(), *settings, groups=groups(), pool=each) for each in (pool(2), None))
    for role in ("actor", "critic"):
        assert_same_gradient(spread.gradient(role), one.gradient(role))
    if LORA[0] in settings:
        assert any("visual" in name for name in adapter_weights(one.actor.module.model)) == (FROZEN not in settings)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "idefics3", "qwen3_5"])
def test_a_critic_sees_the_pictures(alone, name):
    values = alone(name, GAE).batch.values
    assert abs(values[0][0] - values[2][0]) > 1e-4 and values[0][0] == pytest.approx(values[1][0])


@pytest.mark.parametrize("name", VISION_MODELS)
def test_one_text_with_two_pictures_of_one_size_is_not_shared(vision_folder, alone, name):
    shown, step = Shown(vision_folder(name)), alone(name)
    groups = [scripted.group(str(n), shown.ids("Look", noise(seed)), [[5, 6]], [0]) for n, seed in enumerate((1, 2, 1))]
    for group in groups:
        group.samples[0].trajectory.images = shown.pictures
    first, other, again = (
        step.roles["actor"].infer("compute_log_prob", build_batch(groups), step.learner.passes.old_log_prob).log_probs
    )
    assert np.array_equal(first, again) and relative_error(torch.tensor(other), torch.tensor(first)) > 1e-4


@pytest.mark.parametrize("budget", [4096, 64])
@pytest.mark.parametrize("settings", [[], [FROZEN]], ids=["trained", "frozen"])
def test_the_tower_runs_once_for_each_distinct_picture_in_a_pass(vision_folder, settings, budget):
    step = step_of(vision_folder(), f"{ACTOR}.ppo_max_token_len_per_gpu={budget}", *settings, groups=[])
    tower, runs = step.actor.module.model.model.visual, {"forward": 0, "backward": 0}

    def count(name):
        runs[name] += 1

    tower.register_forward_hook(lambda *_: count("forward"))
    if not settings:
        tower.pos_embed.weight.register_hook(lambda _: count("backward"))
    step.learn(groups_with_images(shown := Shown(vision_folder())), 1)
    assert sum(map(len, step.batch.images)) > 3 * len(shown.pictures)
    assert runs["forward"] == len(shown.pictures) == 4 and runs["backward"] <= 4


def test_the_reference_path_encodes_a_picture_each_time(vision_folder):
    step, runs = step_of(vision_folder(), f"{MODEL}.share_prefix=false", groups=[]), []
    step.actor.module.model.model.visual.register_forward_hook(lambda *_: runs.append(1))
    step.learn(groups_with_images(Shown(vision_folder()))[:2], 1)
    assert len(runs) == 8


def test_a_sampled_placeholder_is_an_ordinary_token(vision_folder):
    shown = Shown(vision_folder())
    group = scripted.group("0", shown.ids(noise(1)), [[PLACEHOLDER_ID, 5], [7, PLACEHOLDER_ID]], [0, 1])
    for sample in group.samples:
        sample.trajectory.images = shown.pictures
    step = step_of(vision_folder(), groups=[group])
    assert 0 < step.metrics["actor/grad_norm"] < np.inf and not step.metrics["actor/skipped_updates"]
