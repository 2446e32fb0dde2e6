"""An engine beside an actor, driven as the trainer drives it."""

import asyncio

import numpy as np
import torch
from transformers import AutoConfig, Gemma3Config, Gemma3ForConditionalGeneration

from hpo.background import BackgroundLoop
from hpo.engines import EngineSetup, get_engine_cls
from hpo.engines.replica import RolloutWorker
from hpo.engines.replicated import ReplicatedEngine
from hpo.protocol import DataProto, object_column
from hpo.workers.actor import ActorWeights
from tests.support.runs import ROLLOUT

WIDE_HEADS = {"head_dim": 32, "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.08}  # For vLLM.
SMALL_ENGINE = [f"{ROLLOUT}.kv_cache_gib=0.05", f"{ROLLOUT}.max_num_seqs=16", f"{ROLLOUT}.max_num_batched_tokens=512"]
SMALL_ENGINE += [f"{ROLLOUT}.update_weights_bucket_megabytes=0.2"]


def save_gemma3_with_vision(text_model, tokenizer, folder):
    """Shaped like Gemma 3 from 4B up: a vision tower, and scaled positions in the layers with full attention."""
    text = AutoConfig.from_pretrained(text_model)
    text.rope_parameters["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        initializer_range=text.initializer_range,
    )
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class ProbedReplica(RolloutWorker):
    def run(self, function):
        return function(getattr(self, "engine", None))


class Driven:
    def __init__(self, step, tokenizer, pool=None):
        self.step, self.loop = step, BackgroundLoop("test")
        self.setup = EngineSetup(config=step.config, layout=step.layout, tokenizer=tokenizer, weights_follow=True)
        if pool:
            self.workers = pool.colocate(ProbedReplica, step.config, step.layout, step.roles["actor"].workers)
            self.engine = ReplicatedEngine(self.setup, self.workers)
        else:
            self.workers, self.engine = None, get_engine_cls(step.layout.engine)(self.setup)
        self.sync(0)

    def do(self, *methods):
        for method in methods:
            self.loop.run(getattr(self.engine, method)())

    def load(self, version, step=None):
        self.loop.run(self.engine.load_weights(ActorWeights((step or self.step).roles["actor"].workers), version))

    def sync(self, version, step=None, sleep=True):
        self.do("pause", *["sleep", "wake"] * sleep)
        self.load(version, step)
        self.do("resume")

    def start(self, requests):
        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return self.loop.submit(together())

    def generate(self, requests):
        return self.start(requests).result(120)

    def on_engines(self, function):
        return self.workers.execute_all_sync("run", function)

    def close(self):
        self.loop.cancel_all()
        self.do("close")
        self.loop.close()
        if self.workers:
            self.workers.shutdown()


def trainer_log_probs(step, asked, result):
    """What the actor's own pass gives for that sample, at the request's temperature."""
    step.on_ranks(lambda w: setattr(w.config.actor_rollout_ref.rollout, "temperature", asked.params.temperature or 1))
    columns = {"uid": ["a"], "prompt_ids": [asked.prompt_ids], "response_ids": [result.token_ids]}
    columns["response_mask"] = [np.ones(len(result.token_ids), dtype=bool)]
    columns |= {"images": [asked.images]} if asked.images else {}
    batch = DataProto(non_tensor_batch={name: object_column(column) for name, column in columns.items()})
    return (
        step.roles["actor"]
        .infer("compute_log_prob", batch, step.learner.passes.old_log_prob)
        .non_tensor_batch["log_probs"][0]
    )


def assert_agree(step, requests, results, atol=1e-3):
    for asked, result in zip(requests, results, strict=True):
        assert len(result.token_ids) > 0
        np.testing.assert_allclose(result.log_probs, trainer_log_probs(step, asked, result), atol=atol)


@torch.no_grad()
def fill_with_nan(model):
    for weight in model.parameters():
        weight.fill_(torch.nan)


def lose_the_next_update(model):
    """As a loader does that passes over a name which it does not know."""
    load = model.load_weights

    def forgetful(weights):
        weights = list(weights)
        if any("layers.1.mlp.down_proj" in name for name, _ in weights):
            model.load_weights = load
        return load([(name, weight) for name, weight in weights if "layers.1.mlp.down_proj" not in name])

    model.load_weights = forgetful
