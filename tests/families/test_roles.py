"""The families whose layers differ most from Llama's train with LoRA, in bfloat16 and on shards, and score texts."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSequenceClassification

from hpo.config.worker_schema import ModelConfig
from hpo.families.size import ModelSize
from hpo.models import lora
from hpo.models.loading import enable_gradient_checkpointing, is_packed, load_model, recompute_norms
from hpo.models.mixed_precision import cast_weights_in_forward, keep_float32_modules
from hpo.models.token_models import PolicyModel, Rows, ScoreModel, ValueModel
from hpo.protocol import pad_rows
from tests.support import tiny
from tests.support.families import CPU, assert_matches_transformers, make_rows, policy, results
from tests.support.plain import assert_same_gradient, load_plain, plain_log_probs, relative_error
from tests.support.runs import ACTOR, MODEL
from tests.support.steps import GAE, Step

WITH_EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss", "gemma4_experts", "glm4_moe", "deepseek_v3"]
WITH_EXPERTS += ["qwen3_next", "qwen3_5_moe_text", "lfm2_moe"]
WITH_ROUTER_BIAS = ["glm4_moe", "deepseek_v3"]
CLASSIFIERS = ["gemma2", "gpt_oss", "glm", "glm4", "deepseek_v3", "seed_oss"]
UNLIKE_LLAMA = [*CLASSIFIERS, "gemma4_text", "gemma4_experts", "glm4_moe", "granite"]


def last_states(model, rows):
    """Return transformers' hidden state before each response token, [rows, longest response, hidden size]."""
    texts = [torch.from_numpy(np.concatenate(pair)) for pair in zip(rows.prompts, rows.responses, strict=True)]
    states = [model.base_model(text[None]).last_hidden_state[0] for text in texts]
    states = [each[len(prompt) - 1 : -1] for each, prompt in zip(states, rows.prompts, strict=True)]
    return torch.nn.utils.rnn.pad_sequence(states, batch_first=True)


@pytest.mark.parametrize("name", [*UNLIKE_LLAMA, "qwen3_5_moe_text", "qwen3_next", "lfm2_moe"])
def test_lora_takes_every_linear_layer_and_equals_its_merged_weights(model_folder, name):
    folder, rows = model_folder(name), make_rows()
    settings = ModelConfig(str(folder), lora_rank=3, target_modules="all-linear")
    lora.add_adapter(model := load_model(settings, torch.float32), settings, seed=0)
    enable_gradient_checkpointing(model)
    torch.manual_seed(0)
    for weight in lora.adapter_weights(model).values():
        weight.data.normal_(std=0.05)

    merged, changes = load_plain(folder), lora.adaptations(model)
    linear = {f"model.{n}.weight" for n, part in merged.base_model.named_modules() if type(part) is torch.nn.Linear}
    size = ModelSize.of(json.loads((folder / "config.json").read_text()))
    assert changes.keys() == linear
    assert size.adapter_parameters(3, "all-linear") == model.num_parameters(only_trainable=True)
    for key, change in changes.items():
        merged.get_parameter(key).data = change.merge(lora.base_weights(model)[key], ..., torch.float32).detach()

    got = PolicyModel(model, torch.float32)(rows, 1.0)[0]
    want = plain_log_probs(merged, rows.prompts, rows.responses)[0] * rows.mask
    assert relative_error(got, want) <= 1e-5
    (got.sum() + want.sum()).backward()
    by_chain_rule = [c.scale * merged.get_parameter(key).grad @ c.down.T for key, c in changes.items()]
    assert_same_gradient(
        *(torch.cat([g.flatten() for g in each]) for each in ([c.up.grad for c in changes.values()], by_chain_rule))
    )


@pytest.mark.parametrize("name", UNLIKE_LLAMA)
def test_a_critic_reads_transformers_hidden_states(model_folder, name):
    torch.manual_seed(0)
    head, rows = torch.nn.Linear(32, 1), make_rows()
    critic = ValueModel(load_model(ModelConfig(str(model_folder(name))), torch.float32, None), torch.float32, head)
    with torch.no_grad():
        want = head(last_states(load_plain(model_folder(name)), rows))[..., 0] * rows.mask
        assert is_packed(critic.model) and relative_error(critic(rows), want) <= 1e-5


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_reward_model_scores_as_in_transformers(tokenizer, tmp_path, name):
    folder, rows = tiny.save_reward_model(name, tokenizer, tmp_path), make_rows()
    rows = Rows(rows.prompts, rows.responses, rows.prefixes, pad_rows(np.eye(len(r))[-1] > 0 for r in rows.responses))
    scorer = ScoreModel(load_model(ModelConfig(str(folder)), torch.float32, "score"), torch.float32, False)
    plain = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    texts = [torch.from_numpy(np.concatenate(pair)[:-1]) for pair in zip(rows.prompts, rows.responses, strict=True)]
    with torch.no_grad():
        want = torch.cat([plain(text[None]).logits[0] for text in texts])
        assert is_packed(scorer.model) and relative_error(scorer(rows).sum(1), want) <= 1e-5


@pytest.mark.parametrize("recompute", [enable_gradient_checkpointing, recompute_norms])
def test_keys_that_later_layers_reuse_get_their_gradient_and_are_then_freed(model_folder, recompute):
    fast, shared = policy(model_folder("gemma4_text")), []
    recompute(fast.model)
    fast.model.base_model.layers[0].self_attn.register_forward_hook(
        lambda _, args, kwargs, out: shared.append(weakref.ref(kwargs["shared_kv_states"])), with_kwargs=True
    )
    gc.disable()  # A cycle would keep each micro-batch's keys until the collector happens to run.
    try:
        assert_matches_transformers(fast, load_plain(model_folder("gemma4_text")), make_rows())
        assert shared and not any(each() for each in shared)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "settings", [[GAE], [f"{MODEL}.lora_rank=2"], [f"{MODEL}.enable_gradient_checkpointing=false"]]
)
def test_keys_that_later_layers_reuse_get_their_gradient_on_shards(model_folder, pool, settings):
    alone, spread = (Step(model_folder("gemma4_text"), *settings, pool=each) for each in (None, pool(2)))
    for role in alone.gradients:
        assert_same_gradient(spread.gradient(role), alone.gradient(role))


class Products(TorchDispatchMode):
    """Notes the dtypes of the matrix products inside the modules that it is told to watch."""

    def __init__(self, modules):
        super().__init__()
        self.seen, self.inside = set(), []
        for module in modules:
            module.register_forward_pre_hook(lambda *_: self.inside.append(None))
            module.register_forward_hook(lambda *_: self.inside.pop())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.inside and function.overloadpacket.__name__.endswith("mm"):
            self.seen.add(args[1].dtype)
        return function(*args, **kwargs or {})


def in_bfloat16(folder):
    """Return a policy with float32 weights that computes as it does on one worker."""
    half = policy(folder, torch.bfloat16)
    keep_float32_modules(half.model)
    cast_weights_in_forward(half.model.base_model, torch.bfloat16, CPU)
    return half


@pytest.mark.parametrize("name", sorted({*WITH_EXPERTS, *UNLIKE_LLAMA}))
def test_mixed_precision_stays_close_and_reaches_the_experts(model_folder, name):
    half, full, rows = in_bfloat16(model_folder(name)), policy(model_folder(name)), make_rows()
    enable_gradient_checkpointing(half.model)
    with Products(part for key, part in half.named_modules() if key.endswith(".experts")) as products:
        outputs = half(rows, 1.0)
    assert products.seen == ({torch.bfloat16} if name in WITH_EXPERTS else set())
    (got, got_gradient), (want, want_gradient) = results(half, outputs, rows), results(full, full(rows, 1.0), rows)
    assert 1e-5 < relative_error(got, want) < 0.01 and relative_error(got_gradient, want_gradient) < 0.05


@pytest.mark.parametrize("name", WITH_ROUTER_BIAS)
def test_a_router_that_scores_in_float32_does_so_under_autocast(model_folder, name):
    half = Step(model_folder(name), f"{ACTOR}.fsdp_config.dtype=bf16", groups=[]).actor.module
    served = load_plain(model_folder(name), dtype=torch.bfloat16)
    states = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = half.model.base_model.layers[1].mlp.gate(states)
    torch.testing.assert_close(got, served.base_model.layers[1].mlp.gate(states), atol=0, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_routers_bias_is_never_rounded(model_folder, pool, ranks):
    folder, halved = (
        model_folder("deepseek_v3"),
        [f"{ACTOR}.fsdp_config.{key}=bf16" for key in ("dtype", "model_dtype")],
    )
    step = Step(folder, *halved, pool=pool(2) if ranks == 2 else None)
    want = load_plain(folder).base_model.layers[1].mlp.gate.e_score_correction_bias
    for got in step.on_ranks(lambda worker: worker.module.model.base_model.layers[1].mlp.gate.e_score_correction_bias):
        assert got.dtype == torch.float32 and got.equal(want) and not got.equal(want.bfloat16().float())
