"""What keeps a large step light on the controller."""

import asyncio
import threading

import numpy as np
import pytest

from hpo.agents import Agent
from hpo.batch import batch as batches
from hpo.collect.places import Places
from hpo.collect.prompt_loader import PromptLoader
from hpo.config.schema import DataConfig
from hpo.data.dataset import PromptDataset
from hpo.data.readers import Record
from hpo.data.rendering import PromptRenderer
from hpo.errors import DataError
from tests.support import episodes
from tests.support.runs import ROLLOUT, without_timing
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups, multi_row_groups


def load(dataset, rows, all_at_once=False):
    async def together():
        return await asyncio.gather(*map(PromptLoader(dataset, all_at_once).load, rows))

    return asyncio.run(together())


@pytest.mark.parametrize(("all_at_once", "sizes"), [(False, [64, 36]), (True, [100])])
def test_prompts_are_tokenised_in_batches_off_the_loop(tokenizer, monkeypatch, all_at_once, sizes):
    dataset = PromptDataset([Record(f"row {n}", {"prompt": f"Say {n}."}) for n in range(100)], tokenizer, DataConfig())
    rows, calls, encode = range(99, -1, -1), [], PromptRenderer.encode
    wanted = [dataset[row] for row in rows]

    def noting(renderer, records):
        calls.append((len(records), threading.current_thread() is threading.main_thread()))
        return encode(renderer, records)

    monkeypatch.setattr(PromptRenderer, "encode", noting)
    for got, want in zip(load(dataset, rows, all_at_once), wanted, strict=True):
        assert (got.token_ids.tolist(), got.fields, got.place) == (want.token_ids.tolist(), want.fields, want.place)
    assert calls == [(size, False) for size in sizes]


def test_a_bad_row_in_a_batch_is_named(tokenizer):
    dataset = PromptDataset([Record(f"row {n}", {"prompt": "Hi"}) for n in range(3)], tokenizer, DataConfig())
    dataset.records[1].fields["prompt"] = "\ud800"
    with pytest.raises(DataError, match="row 1: cannot render"):
        load(dataset, range(3))


def test_places_are_given_in_order_and_come_back_from_a_cancelled_holder():
    async def scenario():
        places, started = Places(5), []

        async def hold(name, wanted):
            async with places.taken(wanted):
                started.append(name)
                await asyncio.Event().wait()

        tasks = [asyncio.create_task(hold(name, wanted)) for name, wanted in enumerate((2, 2, 9, 1))]
        for task, count in zip(tasks, (2, 2, 3, 4), strict=True):
            for _ in range(5):
                await asyncio.sleep(0)
            assert started == [*range(count)]
            task.cancel()

    asyncio.run(scenario())


@pytest.mark.parametrize(("cap", "most"), [("null", 8), (5, 4), (1, 4)])
def test_no_more_episodes_run_than_the_cap_allows_and_a_group_starts_whole(job, cap, most):
    running, counts = set(), []

    class Counting(Agent):
        async def run(self, episode):
            running.add(episode)
            await episode.generate(episode.prompt.token_ids)
            counts.append(len(running))
            running.remove(episode)

    job.run(episodes.register(Counting), f"{ROLLOUT}.agent.max_concurrency={cap}")
    assert max(counts) == most and len(counts) == 16


@pytest.mark.parametrize(("settings", "groups"), [([GAE, *ALL_TERMS], make_groups), ([], multi_row_groups)])
def test_metrics_by_blocks_are_those_of_whole_columns(model_folder, monkeypatch, settings, groups):
    whole = Step(model_folder(), *settings, groups=groups())
    advantages = whole.batch.trained_values("advantages")
    assert [whole.metrics[f"critic/advantages/{name}"] for name in ("mean", "max", "min")] == pytest.approx(
        [advantages.mean(dtype=np.float64), advantages.max(), advantages.min()]
    )
    monkeypatch.setattr(batches, "_BLOCK_TOKENS", 3)
    got, want = without_timing([Step(model_folder(), *settings, groups=groups()).metrics, whole.metrics])
    assert got == pytest.approx(want) and len([*whole.batch.trained_blocks()]) > 2
