import os
from concurrent.futures import Future

import pytest
import torch

from hpo import DataProto
from hpo.single_controller import InlineWorkerGroup
from hpo.single_controller.base import Worker, WorkerGroup
from hpo.single_controller.base.decorator import Dispatch, Execute, register


def first_argument_to_even_ranks(group, value):
    return ([value if rank % 2 == 0 else None for rank in range(group.world_size)],), {}


class Echo(Worker):
    def __init__(self, offset=0):
        self.offset = offset

    def plain(self, value):
        return self.rank + self.offset, value

    @register()
    def default(self, value):
        return self.plain(value)

    @register(Dispatch.ONE_TO_ALL)
    def broadcast(self, value):
        return self.plain(value)

    @register(Dispatch.DP_COMPUTE, blocking=False)
    def later(self, value):
        return value + 1

    @register(Dispatch.DP_COMPUTE_PROTO)
    def stamp(self, data):
        return DataProto.from_dict({"x": data.batch["x"], "rank": torch.full((len(data),), self.rank)})

    @register(Dispatch.DP_COMPUTE_METRIC)
    def total(self, data):
        return int(data.batch["x"].sum())

    @register(execute_mode=Execute.RANK_ZERO)
    def first_only(self, value):
        return self.plain(value)

    @register({"dispatch_fn": first_argument_to_even_ranks, "collect_fn": lambda group, results: results[::-1]})
    def custom(self, value):
        return value


class ThreeRanks(WorkerGroup):
    """The least that a launcher must supply."""

    def __init__(self):
        super().__init__(Echo, 3)
        self.workers = [Echo() for _ in range(3)]
        for rank, worker in enumerate(self.workers):
            worker.rank = rank

    def _submit(self, rank, method_name, call):
        future = Future()
        future.set_result(getattr(self.workers[rank], method_name)(*call.args, **call.kwargs))
        return future

    def shutdown(self):
        self.workers.clear()


def numbers(count):
    return DataProto.from_dict({"x": torch.arange(count)})


def test_each_mode_deals_as_verl_does():
    group = ThreeRanks()
    assert group.default(value=["a", "b", "c"]) == [(0, "a"), (1, "b"), (2, "c")]
    assert group.default("a") == group.execute_all_sync("plain", "a") == [(0, "a"), (1, "a"), (2, "a")]
    assert group.broadcast([1, 2, 3]) == [(rank, [1, 2, 3]) for rank in range(3)]
    assert group.total(numbers(6)) == [1, 5, 9]
    assert group.first_only([1, 2, 3]) == (0, [1, 2, 3])
    assert group.custom("a") == ["a", None, "a"]


@pytest.mark.parametrize(("rows", "ranks"), [(6, [0, 0, 1, 1, 2, 2]), (4, [0, 0, 1, 1]), (1, [0])])
def test_rows_that_do_not_divide_come_back_whole(rows, ranks):
    result = ThreeRanks().stamp(numbers(rows)).batch
    assert (result["x"].tolist(), result["rank"].tolist()) == (list(range(rows)), ranks)


def test_a_future_can_be_the_next_calls_argument():
    group = ThreeRanks()
    assert group.later(group.later([1, 2, 3])).get() == [3, 4, 5]


def test_mistakes_are_named():
    group = ThreeRanks()
    with pytest.raises(ValueError, match="list of 3"):
        group.later([1, 2])
    with pytest.raises(TypeError, match="must be a DataProto"):
        group.stamp([1, 2, 3])
    with pytest.raises(AttributeError, match="no @register method 'plain'"):
        group.plain(1)
    with pytest.raises(ValueError, match="dispatch_fn"):
        register({"collect_fn": list})


def test_the_inline_worker_is_rank_zero_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    assert InlineWorkerGroup(Echo, offset=10).default("a") == [(10, "a")]
    assert (os.environ["RANK"], Echo().rank) == ("5", 5)
