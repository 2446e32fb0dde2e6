"""No path leaves out an argument of attention: it is applied, or the model is refused."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hpo.config.worker_schema import ModelConfig
from hpo.engines import EngineSetup, GenerationRequest, SamplingParams, TorchEngine
from hpo.errors import ConfigError
from hpo.models.loading import is_packed, load_model, load_skeleton
from hpo.models.token_models import PolicyModel, Rows, ScoreModel, ValueModel
from hpo.plan.layout import resolve_layout
from tests.support import tiny
from tests.support.plain import assert_same_gradient, gradient, load_plain, plain_log_probs
from tests.support.runs import MODEL, quick_config

PROMPT, RESPONSE = (np.random.default_rng(length).integers(256, size=length) for length in (11, 7))
ROWS = Rows([PROMPT], [RESPONSE], [0], torch.ones(1, 7, dtype=torch.bool))


@pytest.fixture(scope="module")
def folders(model_folder):
    return {"soft cap": model_folder("soft_cap"), "sinks": model_folder("sinks")}


def engine_of(folder, tokenizer):
    config = quick_config([f"{MODEL}.path={folder}", "trainer.device=cpu"])
    return TorchEngine(EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer))


def generate(engine):
    params = SamplingParams(max_tokens=8, seed=0)
    return asyncio.run(engine.generate(GenerationRequest(request_id="0", prompt_ids=PROMPT, params=params)))


@pytest.mark.parametrize("feature", ["soft cap", "sinks"])
@pytest.mark.parametrize("chosen", [{}, {"attn_implementation": "sdpa"}])
def test_the_gradient_is_eager_attentions(folders, feature, chosen):
    settings, plain = ModelConfig(path=str(folders[feature]), override_config=chosen), load_plain(folders[feature])
    ours = PolicyModel(load_model(settings, torch.float32), torch.float32)
    ours(ROWS, 1.0)[0].sum().backward()
    plain_log_probs(plain, [PROMPT], [RESPONSE])[0].sum().backward()
    assert_same_gradient(gradient(ours.model), gradient(plain))
    assert load_skeleton(settings, torch.float32).config._attn_implementation == "eager"


@pytest.mark.parametrize("feature", ["soft cap", "sinks"])
def test_the_engines_log_probs_are_eager_attentions(folders, tokenizer, feature):
    got = generate(engine_of(folders[feature], tokenizer))
    want = plain_log_probs(load_plain(folders[feature]), [PROMPT], [got.token_ids])[0][0]
    np.testing.assert_allclose(got.log_probs, want.detach(), atol=3e-5)


def test_a_critic_and_a_reward_model_keep_the_soft_cap(tokenizer, tmp_path):
    unpacked = tiny.PLAIN_MODELS["dynamic_rope"][1]
    folder = tiny.save_model(
        "gemma2", tokenizer, tmp_path, AutoModelForSequenceClassification, num_labels=1, **unpacked
    )
    plain = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    ids, settings = torch.from_numpy(np.concatenate([PROMPT, RESPONSE[:-1]]))[None], ModelConfig(path=str(folder))
    want = plain.score(plain.model(ids).last_hidden_state)[:, -7:, 0]
    critic = ValueModel(load_model(settings, torch.float32, None), torch.float32, plain.score)
    torch.testing.assert_close(critic(ROWS), want)
    scorer = ScoreModel(load_model(settings, torch.float32, "score"), torch.float32, marks_response=False)
    torch.testing.assert_close(scorer(ROWS)[0, -1], want[0, -1])


def pass_to_attention(model, **arguments):
    """Do what a new release of transformers might."""
    layer = model.base_model.layers[0].self_attn
    return layer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | arguments), with_kwargs=True)


@pytest.mark.parametrize("name", ["llama", "dynamic_rope"])
def test_an_argument_that_the_kernel_would_leave_out_is_refused(model_folder, tokenizer, name):
    engine = engine_of(model_folder(name), tokenizer)
    policy = PolicyModel(engine.model, torch.float32)
    assert is_packed(engine.model) == (name == "llama")
    want = policy(ROWS, 1.0)[0]
    with pass_to_attention(engine.model, softcap=None, cache_position=torch.arange(3)):
        assert policy(ROWS, 1.0)[0].equal(want)
    for argument in ("softcap", "s_aux", "a_new_name"):
        with pass_to_attention(engine.model, **{argument: 2.0}), pytest.raises(ConfigError, match=argument):
            policy(ROWS, 1.0)
    with (
        pass_to_attention(engine.model, softcap=2.0),
        pytest.raises(ConfigError, match="LlamaAttention passes softcap"),
    ):
        generate(engine)


@pytest.mark.parametrize("arguments", [{"is_causal": False}, {"attention_mask": torch.zeros(1)}])
def test_the_packed_kernel_refuses_another_mask(model_folder, arguments):
    model = load_model(ModelConfig(path=str(model_folder())), torch.float32)
    with pass_to_attention(model, **arguments), pytest.raises(ConfigError, match=next(iter(arguments))):
        PolicyModel(model, torch.float32)(ROWS, 1.0)


def test_a_model_that_is_not_causal_is_not_packed(model_folder):
    assert not is_packed(load_model(ModelConfig(path=str(model_folder(is_causal=False))), torch.float32))


def test_a_model_that_hpo_did_not_load_is_left_alone(folders):
    model = AutoModelForCausalLM.from_pretrained(folders["soft cap"], attn_implementation="sdpa")
    assert model(torch.from_numpy(PROMPT)[None]).logits.isfinite().all()
