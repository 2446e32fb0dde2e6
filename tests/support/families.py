"""Comparing hpo's packed path with transformers' eager attention. A family's test calls `assert_family_is_exact`."""

import asyncio
import json
from unittest.mock import patch

import numpy as np
import torch

from hpo.config.worker_schema import ModelConfig
from hpo.engines import EngineSetup, GenerationRequest, SamplingParams, TorchEngine
from hpo.engines.torch_engine.decoders import SharedPrefixDecoder
from hpo.errors import ConfigError
from hpo.families.adapter import FAMILIES
from hpo.families.size import ModelSize
from hpo.models.loading import enable_gradient_checkpointing, is_packed, load_model
from hpo.models.token_models import PolicyModel, Rows
from hpo.plan.layout import resolve_layout
from hpo.protocol import pad_rows
from tests.support import tiny
from tests.support.plain import assert_same_gradient, gradient, load_plain, plain_log_probs, relative_error
from tests.support.runs import MODEL, quick_config
from tests.support.trees import distinct_prefixes, random_tree_rows

CPU = torch.device("cpu")


def make_rows(groups=((13, [9, 1, 4]), (1, [3]), (8, [2, 11])), shared=True, device=CPU):
    """Rows from (prompt length, response lengths), with the groups interleaved and some tokens left untrained."""
    random = np.random.default_rng(0)
    rows = []
    for number, (prompt_length, lengths) in enumerate(groups):
        prompt = random.integers(256, size=prompt_length)
        rows += [(prompt, random.integers(256, size=length), number) for length in lengths]
    prompts, responses, prefixes = zip(*(rows[i] for i in random.permutation(len(rows))), strict=True)
    mask = pad_rows(np.arange(len(response)) % 5 != 2 for response in responses).to(device)
    return Rows(prompts, responses, prefixes if shared else range(len(rows)), mask)


def policy(folder, dtype=torch.float32, device=CPU, **settings):
    return PolicyModel(load_model(ModelConfig(path=str(folder), **settings), torch.float32).to(device), dtype)


def results(model, outputs, rows):
    """The masked outputs, and the gradient of a loss that weighs every one of them differently."""
    weights = torch.randn(2, *rows.mask.shape, generator=torch.Generator().manual_seed(1))
    masked = torch.stack(outputs).cpu() * rows.mask.cpu()
    (masked * weights).sum().backward()
    return masked.detach(), gradient(model)


def assert_matches_transformers(fast, plain, rows):
    got, got_gradient = results(fast.model, fast(rows, 0.7), rows)
    want, want_gradient = results(plain, plain_log_probs(plain, rows.prompts, rows.responses, 0.7), rows)
    torch.testing.assert_close(got, want, atol=3e-5, rtol=1e-5)
    assert relative_error(got, want) <= 1e-5
    assert_same_gradient(got_gradient, want_gradient)


def assert_family_is_exact(model_type, folder, **settings):
    """Check a family's adapter on a random two-layer model, which is saved in `folder`.

    The `settings` go into the model's config. They should turn on each special feature of the family.
    """
    tokenizer = tiny.make_tokenizer()
    tiny.save_family(model_type, tokenizer, folder, **settings)
    fast, plain, rows = policy(folder), load_plain(folder), random_tree_rows(seed=0)
    assert is_packed(fast.model), f"{model_type} has no adapter, or its adapter does not pack this config"
    assert_matches_transformers(fast, plain, rows)
    least = distinct_prefixes(rows.prompts, rows.responses)
    assert fast.tokens_computed == least, "a prefix was computed more than once"
    enable_gradient_checkpointing(fast.model)
    assert_matches_transformers(fast, plain, make_rows(shared=False))

    counted = ModelSize.of(json.loads((folder / "config.json").read_text())).parameters()
    assert counted == plain.num_parameters(), f"the adapter counts {counted} parameters of {plain.num_parameters()}"

    _assert_declared_arguments_are_used(FAMILIES.get(model_type), fast, rows)
    _assert_engine_matches_transformers(folder, tokenizer, plain, np.arange(3, 3 + 2 * tiny.WINDOW))


def _assert_declared_arguments_are_used(adapter, fast, rows):
    """An argument that the test's settings leave unset was not part of the comparison."""
    for name in (declared := adapter.attention_arguments):
        refusal = ""
        with patch.object(adapter, "attention_arguments", tuple(set(declared) - {name})):
            try:
                fast(rows, 1.0)
            except ConfigError as error:
                refusal = str(error)
        assert name in refusal, f"the adapter declares {name}, and the test's settings do not turn it on"


def _assert_engine_matches_transformers(folder, tokenizer, plain, prompt):
    config = quick_config([f"{MODEL}.path={folder}", "trainer.device=cpu"])
    engine = TorchEngine(EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer))
    assert isinstance(engine.batcher.decoder, SharedPrefixDecoder)
    request = GenerationRequest(request_id="0", prompt_ids=prompt, params=SamplingParams(max_tokens=8, seed=0))
    got = asyncio.run(engine.generate(request))
    want = plain_log_probs(plain, [prompt], [got.token_ids])[0][0]
    assert relative_error(torch.tensor(got.log_probs), want) <= 1e-5
