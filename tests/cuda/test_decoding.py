"""The torch engine on the pretend GPU, with the families that need more than plain attention."""

from dataclasses import replace

import pytest

from hpo.engines import EngineSetup, TorchEngine
from hpo.plan.layout import resolve_layout
from tests.cuda.test_waits import ON_GPU, engine_waits
from tests.engines.test_torch_engine import assert_log_probs_match, generate, two_turns, uneven_requests
from tests.support.plain import load_plain
from tests.support.runs import MODEL, ROLLOUT, quick_config


def engine_on_gpu(folder, tokenizer):
    config = quick_config([f"{MODEL}.path={folder}", f"{ROLLOUT}.dtype=fp32", f"{ROLLOUT}.max_num_seqs=4", *ON_GPU])
    return TorchEngine(EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer))


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_text", "recurrent"])
def test_a_second_turn_has_the_log_probs_of_transformers(gpu, model_folder, tokenizer, name):
    requests, results, _ = gpu(lambda folder: two_turns(engine_on_gpu(folder, tokenizer)), model_folder(name))
    assert_log_probs_match(load_plain(model_folder(name)), requests, results)


def test_the_experts_come_back_to_the_host(gpu, model_folder, tokenizer):
    asked = replace(uneven_requests()[0], wants_experts=True)
    (got,) = gpu(lambda folder: generate(engine_on_gpu(folder, tokenizer), [asked]), model_folder("qwen3_moe"))
    assert got.experts.shape == (len(asked.prompt_ids) + len(got.token_ids) - 1, 2, 3) and got.experts.min() >= 0


@pytest.mark.parametrize("name", ["gemma2", "gemma4_text", "qwen3_5_text"])
def test_a_decoding_step_waits_as_often_as_with_plain_attention(gpu, model_folder, tokenizer, name):
    for waits in gpu(engine_waits, model_folder(name), tokenizer, {})[1:]:
        assert (waits.reads.total(), waits.uploads.total()) == (1, 1), waits
