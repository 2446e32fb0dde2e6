"""The torch engine as one replica a worker, fed from the actor's shards."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from hpo.engines import StopReason, TorchEngine
from hpo.errors import EngineError, WorkerError
from tests.engines.test_torch_engine import PROMPTS, generate, request, tokens_of, uneven_requests
from tests.support.engines import Driven
from tests.support.plain import load_plain, plain_log_probs
from tests.support.runs import ACTOR, MODEL, wait_until
from tests.support.steps import Step, make_groups


@pytest.fixture
def replicas(model_folder, pool, tokenizer):
    def make(*settings, name="llama"):
        step = Step(model_folder(name), f"{ACTOR}.optim.lr=1e-2", *settings, groups=[], pool=pool(2))
        return closing(Driven(step, tokenizer, pool(2)))

    return make


def grouped_requests():
    return [replace(each, group=str(len(each.prompt_ids))) for each in uneven_requests()]


def test_replicas_sample_what_one_engine_does_and_prefill_a_group_once(replicas):
    def count_prefills(engine):
        engine.prefilled, decoder = [], engine.batcher.decoder
        prefill = decoder._prefill
        decoder._prefill = lambda new, rows: (
            engine.prefilled.extend(len(c.first.context) for c in new),
            prefill(new, rows),
        )

    with replicas() as made:
        made.on_engines(count_prefills)
        assert tokens_of(made.start(grouped_requests()).result()) == tokens_of(
            generate(TorchEngine(replace(made.setup, weights_follow=False)), grouped_requests())
        )
        assert made.on_engines(lambda engine: engine.prefilled) == [[19], [1, 8]]


def test_a_groups_next_turn_goes_to_the_replica_of_its_last(replicas):
    first = [
        replace(request(prompt), group=str(n), episode=str(n), may_go_on=True) for n, prompt in enumerate(PROMPTS[:2])
    ]
    with replicas() as made:
        made.start(first).result()
        made.start([replace(first[1], may_go_on=False)]).result()
        assert made.on_engines(lambda engine: list(engine.batcher.decoder.tree.turns)) == [["0"], []]


@pytest.mark.parametrize(("name", "lora"), [("llama", 0), ("llama", 4), ("qwen3_moe", 4), ("gpt2", 4)])
def test_after_an_update_the_replicas_have_the_new_weights(replicas, tmp_path, name, lora):
    with replicas(f"{MODEL}.lora_rank={lora}", name=name) as made:
        before = made.start(grouped_requests()).result()
        made.step.learn(make_groups(), 1)
        made.sync(1)
        after = made.start(grouped_requests()).result()
        made.step.roles["actor"].workers.export(tmp_path)
        is_tied = made.on_engines(lambda e: e.model.lm_head.weight is e.model.get_input_embeddings().weight)
    plain = load_plain(tmp_path)
    assert is_tied == [plain.config.tie_word_embeddings] * 2
    assert not np.allclose(before[0].log_probs[0], after[0].log_probs[0], atol=1e-3)
    for asked, result in zip(grouped_requests(), after, strict=True):
        want = plain_log_probs(plain, [asked.prompt_ids], [result.token_ids])[0][0]
        torch.testing.assert_close(torch.from_numpy(result.log_probs), want.detach(), atol=1e-4, rtol=0)
        assert set(result.versions) == {1}


def test_shards_are_gathered_in_bounded_buckets(replicas):
    with replicas() as made:
        sizes = made.step.on_ranks(lambda actor: [[w.nbytes for w in b.values()] for b in actor.weight_buckets(10_000)])
    assert sizes[0] == sizes[1] and all(len(bucket) == 1 or sum(bucket) <= 10_000 for bucket in sizes[0])


def test_a_sleeping_replica_holds_no_weights(replicas):
    with replicas() as made:
        made.loop.run(made.engine.sleep())
        assert made.on_engines(lambda engine: engine.model.num_parameters()) == [0, 0]
        with pytest.raises(EngineError, match="needs load_weights"):
            made.start([request()]).result()


def test_abort_cancel_and_a_bad_request(replicas):
    def running():
        return made.on_engines(lambda engine: len(engine.batcher.decoder.samples))

    with replicas() as made:
        aborted, cancelled = (made.start([request(PROMPTS[0], 100_000)]) for _ in range(2))
        wait_until(lambda: running() == [1, 1])
        cancelled.cancel()
        wait_until(lambda: made.on_engines(lambda engine: len(engine._open)) == [1, 0])
        made.loop.run(made.engine.abort())
        (result,) = aborted.result()
        assert result.stop_reason is StopReason.ABORT and len(result.token_ids) > 0
        with pytest.raises(EngineError, match="at least one prompt token"):
            made.start([request(np.zeros(0, dtype=np.int64))]).result()
        assert len(made.start([request()]).result()[0].token_ids) == 10


def test_a_replica_that_raises_fails_every_request_and_names_its_rank(replicas):
    with replicas() as made:
        made.workers.submit(1, "run", lambda engine: setattr(engine.batcher, "step", lambda _: 1 / 0)).result()
        with pytest.raises(WorkerError, match=r"(?s)rank 1 of 2.*ZeroDivisionError"):
            made.start([request(PROMPTS[0], 100_000), request()]).result()
