"""One gradient on every layout, and what each rank holds and runs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from hpo.batch.groups import Group
from hpo.errors import CheckpointError, ConfigError
from hpo.models.token_models import Rows
from hpo.parallel import sharding
from tests.support import scripted
from tests.support.plain import assert_same_gradient, load_plain, plain_log_probs, relative_error
from tests.support.runs import ACTOR, MODEL, without_timing
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups, multi_row_groups
from tests.support.trees import random_tree_rows

REF = "actor_rollout_ref.ref"
ULYSSES, RING = f"{ACTOR}.ulysses_sequence_parallel_size", f"{ACTOR}.ring_attention_size"
HYBRID = [f"{role}.fsdp_config.fsdp_size=2" for role in (ACTOR, REF, "critic")]
LORA = [f"{MODEL}.lora_rank=3", "critic.model.lora_rank=2"]
EVERYTHING = (*ALL_TERMS, GAE)
LAYOUTS = {
    "2 ranks": (2, []),
    "2 x ulysses 2": (4, [f"{ULYSSES}=2"]),
    "ring 2": (2, [f"{RING}=2"]),
    "hybrid 2 x 2": (4, HYBRID),
}


@pytest.fixture(scope="module")
def alone(model_folder):
    return cache(lambda *overrides, name="llama": Step(model_folder(name), *overrides))


def assert_same_step(got, want):
    for role, gradients in want.gradients.items():
        assert_same_gradient(got.gradient(role), torch.cat(gradients))
    ours, theirs = without_timing([got.metrics, want.metrics])
    for work in ("perf/tokens_computed", "perf/tokens_saved"):  # A cut between ranks repeats a path.
        del ours[work], theirs[work]
    assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("batching", ["ppo_max_token_len_per_gpu=22", "ppo_micro_batch_size_per_gpu=2"])
@pytest.mark.parametrize("shared", ["true", "false"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_policy_kl_entropy_and_value_terms_have_one_gradient(model_folder, pool, alone, layout, shared, batching):
    ranks, settings = LAYOUTS[layout]
    settings = [*EVERYTHING, *settings, f"{MODEL}.share_prefix={shared}", f"{ACTOR}.{batching}"]
    assert_same_step(Step(model_folder(), *settings, pool=pool(ranks)), alone(*EVERYTHING))


def test_gradients_added_up_in_bf16_differ_by_its_rounding_alone(model_folder, pool, alone):
    rounded = Step(model_folder(), f"{ACTOR}.fsdp_config.reduce_dtype=bf16", pool=pool(2))
    assert 1e-4 < relative_error(rounded.gradient(), alone().gradient()) < 2**-7


@pytest.mark.parametrize("term", [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.entropy_coeff=0.1"])
def test_a_term_alone_has_one_gradient(model_folder, pool, term):
    groups = make_groups([[0] * 3] * 3)
    spread = Step(model_folder(), term, f"{RING}=2", groups=groups, pool=pool(4))
    assert_same_gradient(spread.gradient(), Step(model_folder(), term, groups=groups).gradient())


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("llama", 4, [f"{ULYSSES}=4"]),  # More ranks than KV heads.
        ("mistral", 4, [f"{RING}=4"]),  # A window, and pieces shorter than it.
        ("qwen2", 4, [f"{ULYSSES}=2", f"{RING}=2", *HYBRID]),
        ("qwen3_moe", 2, [f"{ULYSSES}=2"]),
        ("qwen3", 4, [f"{ULYSSES}=2", f"{REF}.ring_attention_size=4", "critic.ulysses_sequence_parallel_size=1"]),
        ("llama", 2, [f"{RING}=2", f"{MODEL}.enable_gradient_checkpointing=false"]),
        ("llama", 2, [f"{ACTOR}.fsdp_config.{o}" for o in ("forward_prefetch=true", "reshard_after_forward=false")]),
        ("llama", 2, [f"{ACTOR}.fsdp_config.fsdp_size=1"]),
        ("gpt2", 2, []),
        ("qwen3_5_moe_text", 2, [f"{ULYSSES}=2"]),
    ],
)
def test_other_models_and_layouts(model_folder, pool, alone, name, ranks, settings):
    spread = Step(model_folder(name), *EVERYTHING, *settings, pool=pool(ranks))
    assert_same_step(spread, alone(*EVERYTHING, name=name))


def weighted_sum(log_probs, rows):
    return (log_probs * rows.mask * torch.randn(rows.mask.shape, generator=torch.Generator().manual_seed(0))).sum()


@pytest.mark.parametrize(
    ("name", "ranks", "settings", "changes"),
    [
        ("qwen3_5_text", 2, [], {}),
        ("qwen3_5_text", 2, [f"{ULYSSES}=2"], {}),
        # There are more ranks than key heads, and they do not divide the convolution's 42 channels.
        ("qwen3_next", 4, [f"{ULYSSES}=4"], {"linear_num_key_heads": 1, "linear_key_head_dim": 9}),
        ("lfm2", 2, [f"{ULYSSES}=2"], {}),
        ("lfm2_moe", 2, [], {}),
        *((name, 2, [f"{key}=2"], {}) for name in ("gpt_oss", "gemma2", "deepseek_v3") for key in (ULYSSES, RING)),
        *(("gemma4_text", 2, settings, {}) for settings in ([], [f"{ULYSSES}=2"], [f"{RING}=2"])),
    ],
)
def test_each_kind_of_family_has_the_gradient_of_its_rows_on_a_deep_tree(
    model_folder, pool, name, ranks, settings, changes
):
    """The weights are sharded and the layers are recomputed. Ranks that share no sequence have a tree each."""
    trees = [random_tree_rows(seed, depth=20) for seed in range(1 if settings else ranks)]

    def gradients(worker):
        rows = replace(trees[worker.rank % len(trees)], split=worker.layout.roles["actor"].split)
        (weighted_sum(worker.module(rows, 1.0)[0], rows) * ranks).backward()  # FSDP averages over the ranks.
        return {part: worker.whole([weight.grad]) for part, weight in worker.module.model.named_parameters()}

    folder = model_folder(name, **changes)
    got, plain = Step(folder, *settings, groups=[], pool=pool(ranks)).on_ranks(gradients)[0], load_plain(folder)
    for rows in trees:
        weighted_sum(plain_log_probs(plain, rows.prompts, rows.responses)[0], rows).backward()
    want = {part: weight.grad.flatten() for part, weight in plain.named_parameters()}
    assert_same_gradient(torch.cat([got[part] for part in want]), torch.cat(list(want.values())))
    # A fault in a few numbers, such as the sinks or the decay rates, could vanish in the whole.
    assert not {part for part in want if relative_error(got[part], want[part]) > 1e-4}


@pytest.mark.parametrize(("ranks", "settings"), [(2, []), (4, [f"{RING}=2", *HYBRID])])
def test_lora_has_one_gradient(model_folder, pool, alone, ranks, settings):
    assert_same_step(Step(model_folder(), *EVERYTHING, *LORA, *settings, pool=pool(ranks)), alone(*EVERYTHING, *LORA))


def test_several_updates_and_episodes_of_several_rows(model_folder, pool):
    settings = [*EVERYTHING, f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", f"{ACTOR}.ppo_epochs=2"]
    assert_same_step(*(Step(model_folder(), *settings, groups=multi_row_groups(), pool=p) for p in (pool(2), None)))


def uneven_groups():
    long, short = np.arange(40), np.arange(2)
    return [scripted.group("a", long, [long[:9]] * 5, range(5)), scripted.group("b", short, [short] * 5, range(5))]


def untrained_group():
    idle = scripted.sample("b", [(np.arange(30), [7, 8])], 0)
    idle.trajectory.rows[0].sampled[:] = False
    return Group("b", [idle])


@pytest.mark.parametrize("settings", [[f"{ACTOR}.ppo_max_token_len_per_gpu=50"], [f"{ULYSSES}=2"], [f"{RING}=2"]])
@pytest.mark.parametrize(
    "make",
    [
        uneven_groups,
        lambda: [scripted.group("a", np.arange(30), [[5]], [1])],
        lambda: [scripted.group("a", [1], [[5]], [1]), untrained_group()],
    ],
    ids=["long and short rows", "one row, one trained token", "a rank with nothing trained"],
)
def test_uneven_ranks_and_empty_shards(model_folder, pool, make, settings):
    spread, single = (
        Step(model_folder(), *EVERYTHING, *more, groups=make(), pool=p) for more, p in ((settings, pool(2)), ([], None))
    )
    for role in ("actor", "critic"):
        assert_same_gradient(spread.gradient(role), single.gradient(role))


def test_a_batch_with_no_row_to_run_still_steps(model_folder, pool):
    steps = [
        Step(model_folder(), f"{ACTOR}.optim.lr=1e-2", groups=make_groups([[1] * 3] * 3), pool=p)
        for p in (pool(2), None)
    ]
    assert [step.metrics["perf/tokens_computed"] for step in steps] == [0, 0]
    assert steps[0].weights().equal(steps[1].weights())


def test_bfloat16_arithmetic_on_shards_keeps_float32_weights_and_gradients(model_folder, pool, alone):
    halved = [f"{role}.fsdp_config.dtype=bf16" for role in (ACTOR, "critic")]
    spread = Step(model_folder(), GAE, *halved, f"{RING}=2", pool=pool(2))
    for role in ("actor", "critic"):
        assert 1e-4 < relative_error(spread.gradient(role), alone(GAE).gradient(role)) < 0.1
        assert spread.on_ranks(lambda worker: {p.dtype for p in worker.parameters}, role) == [{torch.float32}] * 2


def test_bfloat16_weights_train_beside_a_float32_head_and_adapter(model_folder, pool):
    halved = [f"{role}.fsdp_config.model_dtype=bf16" for role in (ACTOR, "critic")]
    spread, single = (Step(model_folder(), GAE, *halved, LORA[0], pool=p) for p in (pool(2), None))
    for role in ("actor", "critic"):
        assert relative_error(spread.gradient(role), single.gradient(role)) < 0.1


def activations(worker):
    """The tokens that an MLP sees, and the bytes that are kept for the backward pass, besides weights."""
    seen, kept = [], {}
    worker.module.model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    rows = (
        [np.arange(640) % 256] * 4,
        [np.arange(80) + row for row in range(4)],
        [0] * 4,
        torch.ones(4, 80, dtype=torch.bool),
    )

    def keep(tensor):
        if max(tensor.shape, default=0) > 64 and tensor.shape != (260, 32):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        log_probs, _ = worker.module(Rows(*rows, worker.layout.roles["actor"].split), 1.0)
    log_probs.sum().backward()
    return seen[0], sum(kept.values())


@pytest.mark.parametrize(("key", "ranks"), [(ULYSSES, 2), (RING, 2), (RING, 4)])
def test_a_ranks_activations_shrink_with_the_group(model_folder, pool, key, ranks):
    keep_all = f"{MODEL}.enable_gradient_checkpointing=false"
    ((tokens, whole),) = Step(model_folder(), keep_all, groups=[]).on_ranks(activations)
    assert tokens == 640 + 4 * 80
    for seen, kept in Step(model_folder(), keep_all, f"{key}={ranks}", groups=[], pool=pool(ranks)).on_ranks(
        activations
    ):
        assert seen == tokens / ranks and kept < 1.1 * whole / ranks


def test_sharing_a_sequence_or_a_batch_computes_no_token_twice(model_folder, pool, alone):
    assert alone(*ALL_TERMS).metrics["perf/tokens_computed"] == 68
    assert Step(model_folder(), *ALL_TERMS, f"{RING}=4", pool=pool(4)).metrics["perf/tokens_computed"] == 68
    groups = [scripted.group(str(n), np.arange(64) + n, np.arange(32).reshape(4, 8), range(4)) for n in range(2)]
    spread = Step(model_folder(), groups=groups, pool=pool(2))
    assert spread.on_ranks(lambda worker: worker.module.tokens_computed) == [96, 96]


@pytest.mark.parametrize(("settings", "shards"), [([], 4), (HYBRID, 2)])
def test_a_rank_holds_only_its_shard(model_folder, pool, settings, shards):
    def held(worker):
        moments = (
            [state["exp_avg"] for state in worker.optimizer.state.values()] if hasattr(worker, "optimizer") else []
        )
        return sum(sharding.local(tensor).numel() for tensor in [*worker.module.parameters(), *moments])

    step, size = Step(model_folder(), *ALL_TERMS, *settings, pool=pool(4)), load_plain(model_folder()).num_parameters()
    assert step.on_ranks(held, "reference") == [size / shards] * 4
    assert step.on_ranks(held) == [2 * size / shards] * 4


def test_tied_embeddings_stay_one_weight_in_training_and_export(model_folder, pool, tmp_path):
    steps = [Step(model_folder(), f"{ACTOR}.optim.lr=1e-3", pool=p) for p in (pool(2), None)]
    for step in steps:
        step.learn(make_groups(), 2)
        step.learn(make_groups(), 3)
    assert (
        steps[0].on_ranks(lambda w: w.module.model.lm_head.weight is w.module.model.model.embed_tokens.weight)
        == [True] * 2
    )
    assert relative_error(steps[0].weights(), steps[1].weights()) < 1e-5
    steps[0].roles["actor"].workers.export(tmp_path)
    exported = load_plain(tmp_path)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert torch.nn.utils.parameters_to_vector(exported.parameters()).double().equal(steps[0].weights())


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
def test_a_checkpoint_goes_on_with_any_number_of_ranks(model_folder, pool, tmp_path, lora):
    def state(worker):
        return worker.whole(part for p in worker.parameters for _, part in sorted(worker.optimizer.state[p].items()))

    settings, roles = [GAE, *lora, f"{ACTOR}.optim.lr=1e-3", "critic.optim.lr=1e-3"], ("actor", "critic")
    last = Step(model_folder(), *settings, pool=pool(4))
    for number, (ranks, layout) in enumerate([(2, []), (4, HYBRID), (1, []), (4, [])]):
        resumed = Step(model_folder(), *settings, *layout, groups=[], pool=pool(ranks) if ranks > 1 else None)
        for role in roles:
            last.roles[role].workers.save_state(tmp_path / f"{number}{role}", ["model", "optimizer"])
            resumed.roles[role].workers.load_state(tmp_path / f"{number}{role}", with_optimizer=True)
            assert resumed.weights(role).equal(last.weights(role))
            assert resumed.on_ranks(state, role)[-1].equal(last.on_ranks(state, role)[-1])
        for step in (last, resumed):
            step.learn(make_groups(), number + 2)
        assert all(relative_error(resumed.weights(role), last.weights(role)) < 1e-5 for role in roles)
        last = resumed
    assert [len(list(tmp_path.glob(f"{number}actor/model*"))) for number in range(4)] == [4, 2, 2, 1]


def test_a_missing_or_foreign_shard_is_refused(model_folder, pool, tmp_path):
    for name in ("llama", "qwen3"):
        Step(model_folder(name), groups=[], pool=pool(4)).roles["actor"].workers.save_state(tmp_path / name, ["model"])
    reader, shard = Step(model_folder("qwen3"), groups=[]).actor, "model-00003-of-00004.safetensors"
    (tmp_path / "llama" / shard).replace(tmp_path / "qwen3" / shard)
    for name, message in {"llama": shard, "qwen3": "Cannot read"}.items():
        with pytest.raises(CheckpointError, match=message):
            reader.load_state(tmp_path / name, with_optimizer=False)


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("gpt2", f"{RING}=2", "needs packed rows"),
        ("llama", f"{MODEL}.override_config={{num_attention_heads: 1, num_key_value_heads: 1}}", "has no such limit"),
    ],
)
def test_a_split_that_the_model_cannot_take_is_refused(model_folder, pool, name, setting, message):
    with pytest.raises(ConfigError, match=message):
        Step(model_folder(name), f"{ULYSSES}={1 + (name == 'llama')}", setting, pool=pool(2))
