"""Recording and replaying experts in a model, against each family's weighing written out by hand."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from hpo.batch.experts import shared_experts
from hpo.config.worker_schema import ModelSource
from hpo.errors import ConfigError, HpoError
from hpo.models.loading import enable_gradient_checkpointing, is_packed, load_model
from hpo.models.routing import Routing, recording
from hpo.models.row_routing import RecordRows, ReplayRows
from hpo.models.token_models import PolicyModel, Rows
from hpo.protocol import pad_rows
from tests.support import tiny
from tests.support.plain import assert_same_gradient, gradient, load_plain, relative_error
from tests.support.replay import routed_rows, same_experts

_FOUR = {"num_experts": 4, "num_experts_per_tok": 2}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
# These have no adapter. One weighs by the scores that its groups have masked, and one takes its top-k in the block.
PLAIN = {
    "olmoe": _FOUR | {"num_key_value_heads": 4},
    "deepseek_v2": _GROUPS | _LATENT | {"topk_method": "group_limited_greedy"},
    "jamba": _FOUR | {"attn_layer_period": 1, "attn_layer_offset": 0},
}
PACKED = ["mixtral", "qwen3_moe", "gpt_oss", "glm4_moe", "deepseek_v3", "gemma4_experts"]
PACKED += ["qwen3_5_moe_text", "qwen3_next", "lfm2_moe"]
# The third row is a prefix of the first, so its last token is one that has experts.
PROMPTS = [np.arange(9), np.arange(9), np.arange(9), np.r_[:5, 40:43]]
RESPONSES = [np.arange(50, 57), np.array([50, 51, 70, 71]), np.array([50]), np.arange(80, 85)]
TRAINED = [np.arange(len(response)) != 2 for response in RESPONSES]
MASK = pad_rows(TRAINED)
WEIGHTS = torch.randn(MASK.shape, generator=torch.Generator().manual_seed(0)) * MASK


@pytest.fixture(scope="module")
def folders(model_folder, tokenizer, tmp_path_factory):
    @cache
    def folder(name):
        if name not in PLAIN:
            return model_folder(name)
        return tiny.save_family(name, tokenizer, tmp_path_factory.mktemp(name), **PLAIN[name])

    return folder


def policy_of(folder):
    policy = PolicyModel(load_model(ModelSource(str(folder)), torch.float32), torch.float32)
    enable_gradient_checkpointing(policy.model)
    return policy


def run(policy, routing=None):
    """The log-probs and a gradient. The backward pass has its own thread, as on a GPU."""
    log_probs, _ = policy(Rows(PROMPTS, RESPONSES, [0] * len(PROMPTS), MASK, routing=routing), 1.0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit((log_probs * WEIGHTS).sum().backward).result()
    return log_probs.detach(), gradient(policy.model)


def replay_of(experts):
    return ReplayRows(shared_experts(PROMPTS, RESPONSES, [(each,) for each in experts]), TRAINED)


def move_weights(*models):
    for model in models:
        noise = torch.Generator().manual_seed(1)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn(weight.shape, generator=noise)


@pytest.mark.parametrize("name", [*PACKED, *PLAIN])
def test_replay_forces_the_experts_and_leaves_their_weights_to_the_router(folders, name):
    policy, plain, record = policy_of(folders(name)), load_plain(folders(name)), RecordRows()
    assert is_packed(policy.model) == (name in PACKED)
    free, free_gradient = run(policy, record)
    recorded = [record.experts[row] for row in range(len(PROMPTS))]
    with torch.no_grad():
        assert same_experts(recorded, routed_rows(plain, PROMPTS, RESPONSES)[1])

    same, same_gradient = run(policy, replay := replay_of(recorded))
    assert same.equal(free) and replay.overruled_share() == 0
    assert_same_gradient(same_gradient, free_gradient)

    move_weights(policy.model, plain)
    recorded[3][[6, 9]] = -1
    want, own = routed_rows(plain, PROMPTS, RESPONSES, recorded)
    (want * WEIGHTS).sum().backward()
    got, got_gradient = run(policy, replay := replay_of(recorded))
    torch.testing.assert_close(got, want * MASK, atol=2e-5, rtol=0)
    assert_same_gradient(got_gradient, gradient(plain))
    assert relative_error(run(policy)[1], got_gradient) > 0.01

    overruled = [
        ((np.sort(ours) != np.sort(given)) & (given >= 0)).any(axis=(1, 2))[-len(trained) :][trained]
        for ours, given, trained in zip(own, recorded, TRAINED, strict=True)
    ]
    assert replay.overruled_share() == pytest.approx(np.concatenate(overruled).mean()) != 0


@torch.no_grad()
def test_another_thread_routes_freely_in_the_middle_of_a_replayed_router(folders):
    model, ids, seen = load_plain(folders("mixtral")), torch.arange(12)[None], []

    def free_pass():
        with recording(model) as routing:
            return model(ids).logits, routing.experts()

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as thread:
            seen.extend(thread.submit(free_pass).result())

    logits, experts = free_pass()
    with Routing(model, (experts + 1) % 4).active():
        replayed = model(ids).logits
        hook = model.model.layers[0].mlp.gate.register_forward_pre_hook(interrupt)
        assert model(ids).logits.equal(replayed) and not replayed.allclose(logits)
    assert seen[0].equal(logits) and seen[1].equal(experts)


def test_a_model_of_many_experts_has_a_wider_type(model_folder):
    model = load_plain(model_folder("qwen3_moe", num_experts=200, moe_intermediate_size=4, num_hidden_layers=1))
    with torch.no_grad(), recording(model) as routing:
        model(torch.arange(12)[None])
    assert routing.experts().dtype == torch.int16 and routing.experts().max() > 127


def test_models_that_cannot_replay_are_refused_by_name(model_folder, tokenizer, tmp_path):
    with pytest.raises(ConfigError, match="LlamaForCausalLM has no experts"):
        run(policy_of(model_folder()), RecordRows())
    no_top_k = tiny.save_family("phimoe", tokenizer, tmp_path, num_local_experts=4)
    with pytest.raises(ConfigError, match=r"does not support PhimoeForCausalLM.*top-k"):
        run(policy_of(no_top_k), RecordRows())


@pytest.mark.parametrize(
    ("shape", "expert", "message"),
    [((3, 2), 0, "in 2 layers, and 3 were"), ((2, 1), 0, "1 experts a token"), ((2, 2), 4, "the expert 4")],
)
def test_experts_that_do_not_fit_the_model_are_refused(folders, shape, expert, message):
    lengths = [len(prompt) + len(response) - 1 for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]
    with pytest.raises(HpoError, match=message):
        run(policy_of(folders("mixtral")), replay_of([np.full((n, *shape), expert, np.int8) for n in lengths]))
