"""verl's Ray classes, on real processes."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import ray
import torch

from hpo import DataProto
from hpo.errors import ConfigError, DataError, WorkerError
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from hpo.single_controller.ray import cluster as ray_cluster
from hpo.single_controller.ray.watchdog import interrupted_by
from tests.single_controller.test_worker_groups import Echo, numbers
from tests.support.runs import REPOSITORY, is_running, wait_until


class Runner(Worker):
    def __init__(self, other=None):
        self.other = other

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function, *arguments):
        return function(self, *arguments)


def test_each_mode_deals_as_verl_does(pool):
    group = pool(2).colocate(Echo, offset=10)
    assert group.default(value=["a", "b"]) == [(10, "a"), (11, "b")]
    assert group.broadcast(ray.put([1, 2])) == [(10, [1, 2]), (11, [1, 2])]
    assert (group.total(numbers(4)), group.first_only(3), group.custom("a")) == ([1, 5], (10, 3), [None, "a"])
    assert group.later(group.later([1, 2])).get() == ray.get(group.later([2, 3])) == [3, 4]
    assert ray.get(group.execute_all_async("plain", 5)) == [(10, 5), (11, 5)]


@pytest.mark.parametrize("rows", [1, 5, 8])
def test_rows_that_do_not_divide_come_back_whole(pool, rows):
    assert pool(4).colocate(Echo).stamp(numbers(rows)).batch["x"].tolist() == list(range(rows))


def test_arrays_arrive_writable_and_a_shared_prompt_stays_one(pool):
    def change(_, data):
        data.non_tensor_batch["prompt"][0][0] = 7
        return data

    (data, _) = pool(2).colocate(Runner).run(change, DataProto.from_dict(non_tensors={"prompt": [np.zeros(10**5)] * 3}))
    assert [(row[0], row.flags.writeable) for row in data.non_tensor_batch["prompt"]] == [(7, True)] * 3


def test_ranks_that_get_the_same_rows_share_one_copy(pool, monkeypatch):
    group, stored, put = pool(4).colocate(Echo), [], ray.put
    monkeypatch.setattr(ray, "put", lambda pickled: stored.append(len(pickled)) or put(pickled))
    first, second = np.zeros(10**5), np.ones(10**5)
    assert [value[0] for _, value in group.default([first, first, second, second])] == [0, 0, 1, 1]
    assert stored == [pytest.approx(first.nbytes, rel=0.01)] * 2


def test_a_group_among_the_arguments_is_that_ranks_worker(pool):
    echo = pool(2).colocate(Echo, 10)
    assert pool(2).colocate(Runner, echo).run(lambda worker: worker.other.plain("a")) == [(10, "a"), (11, "a")]
    with pytest.raises(ConfigError, match="colocated"):
        pool(4).colocate(Runner, echo)


def test_an_error_names_its_rank_and_does_not_wait_for_the_others(pool, tmp_path):
    def fail(worker, error):
        if worker.rank == 1:
            raise error
        wait_until((tmp_path / "seen").exists)

    group = pool(2).colocate(Runner)
    with pytest.raises(WorkerError, match=r"(?s)rank 1 of 2.*in fail.*KeyError: 'odd'"):
        group.run(fail, KeyError("odd"))
    (tmp_path / "seen").touch()
    with pytest.raises(DataError, match=r"^A bad row\.$"):
        group.run(fail, DataError("A bad row."))


def test_a_verl_style_worker_runs_collectives_and_its_death_is_noticed(cluster):
    @ray.remote
    class Summer(Worker):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        @register(Dispatch.ONE_TO_ALL)
        def total(self):
            from hpo.parallel.process_groups import join_world

            join_world(torch.device("cpu"), 60)
            number = torch.tensor(self.factor * (self.rank + 1))
            torch.distributed.all_reduce(number)
            return int(number), os.getpid()

    resources = RayResourcePool([1, 1], use_gpu=False, name_prefix="adders")
    group = RayWorkerGroup(resources, RayClassWithInitArgs(Summer, factor=2))
    totals, pids = zip(*group.total(), strict=True)
    assert totals == (6, 6)
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(WorkerError, match=rf"rank 1 of 2 in the pool adders \(process {pids[1]} .* died"):
        group.total()
    with pytest.raises(WorkerError, match="rank 1"), interrupted_by(group.deaths):
        time.sleep(120)
    group.shutdown()
    resources.release()
    wait_until(lambda: not is_running(pids[0]))


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ([2], {}, r"node 1 of 1 needs 2 GPUs and 2 CPUs(?s:.*)0 of 0 GPUs"),
        ([13], {"use_gpu": False}, r"needs 13 CPUs(?s:.*) of 12 CPUs"),
        ([1, 1], {"use_gpu": False, "distinct_nodes": True}, r"node 2 of 2(?s:.*)on it already"),
    ],
)
def test_too_few_resources_is_an_error_that_says_what_is_missing(cluster, counts, options, message):
    with pytest.raises(ConfigError, match=message):
        RayWorkerGroup(RayResourcePool(counts, timeout=0.1, **options), RayClassWithInitArgs(Worker))


def test_a_private_cluster_listens_on_loopback_only(pool):
    from hpo.parallel.process_groups import join_world

    pool(2).colocate(Runner).run(lambda _: join_world(torch.device("cpu"), 60))
    listening = {
        (each.laddr.ip, process.name())
        for process in psutil.Process().children(recursive=True)
        if is_running(process.pid)
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    assert len(listening) > 2
    assert not [each for each in listening if not ipaddress.ip_address(each[0].removeprefix("::ffff:")).is_loopback]


def test_a_private_cluster_lacks_the_process_that_probes_cloud_metadata(cluster):
    commands = [" ".join(each.cmdline()) for each in psutil.Process().children(recursive=True) if is_running(each.pid)]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)


@pytest.mark.parametrize("version", ["2.50.0", "2.62.0", "3.0.0.dev0"])
def test_an_untested_ray_is_refused_before_a_private_cluster_starts(monkeypatch, version):
    monkeypatch.setattr(ray, "__version__", version)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(ConfigError, match=rf"Ray {version} is .* pip install 'ray>="), ray_cluster.connected(None, {}):
        pass


def test_a_failed_start_leaves_ray_as_it_was(monkeypatch):
    def settings():
        names = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")
        return ray._private.ray_constants.ENABLE_RAY_CLUSTER, *map(os.environ.get, names)

    def refuse(**_):
        raise RuntimeError(settings())

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", refuse)
    monkeypatch.setattr(ray, "shutdown", lambda: None)  # Other tests' cluster may be running.
    before = settings(), ray._private.node.Node.start_api_server
    with pytest.raises(ConfigError, match=r"Cannot start Ray: \(False, '0', '0'\)"), ray_cluster.connected(None, {}):
        pass
    assert (settings(), ray._private.node.Node.start_api_server) == before


def test_one_module_alone_uses_rays_private_parts_and_none_uses_mocks():
    sources = [path for package in ("hpo", "recipe") for path in (REPOSITORY / package).rglob("*.py")]
    assert [path.name for path in sources if re.search(r"\bray(\.| import )_", path.read_text())] == ["internals.py"]
    assert not [path for path in sources if re.search(r"(import|from) unittest", path.read_text())]


@pytest.mark.slow
def test_the_manuals_example_runs_on_a_private_cluster():
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/scaling.md").read_text(), re.S)[1]
    use = "import hpo, torch; print(group.double(hpo.DataProto.from_dict({'x': torch.arange(3)})).batch['x'].tolist())"
    program = f"{example}\n{use}\nprint(group.execute_all_sync('get_master_addr_port')[0][0])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("[0, 2, 4]\n127.0.0.1\n")


def test_a_cluster_that_does_not_answer_is_an_error(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for each, message in {address: "No Ray cluster answers", f"http://{address}": "is a Ray dashboard"}.items():
            with pytest.raises(ConfigError, match=message), ray_cluster.connected(each, {}):
                pass
