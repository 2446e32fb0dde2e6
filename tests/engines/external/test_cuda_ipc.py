"""The sender's side of CUDA IPC. A CPU build of torch parses the allocator's settings too."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hpo.engines.external import transport
from hpo.engines.external.cuda_ipc import ALLOCATOR_VARIABLES, shareable
from hpo.engines.external.gpu_share import Gpu
from tests.support.plain import load_plain, needs_gpu

SETTINGS = "garbage_collection_threshold:0.8,expandable_segments:True,roundup_power2_divisions:[256:1,>:4]"


class SettingsAtEachCopy(TorchFunctionMode):
    def __init__(self, history, fails=False):
        super().__init__()
        self.history, self.fails, self.seen = history, fails, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.clone:
            self.seen.append(self.history[-1])
            if self.fails:
                raise torch.OutOfMemoryError
        return function(*args, **kwargs or {})


@pytest.fixture
def history(monkeypatch):
    """The settings that torch has been given and has accepted, after None for those that it started with."""
    given, apply = [None], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda text: apply(text) or given.append(text))
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    yield given
    if len(given) > 1:
        apply("expandable_segments:False")


def test_views_of_a_flat_buffer_become_tensors_of_their_own():
    flat = torch.arange(20.0)
    views = {"a": flat[2:8].view(2, 3).T, "b": flat[8:12].view(torch.bfloat16)}
    wanted, copies = {name: view.clone() for name, view in views.items()}, shareable(views)
    flat.zero_()
    torch.testing.assert_close(copies, wanted, rtol=0, atol=0)
    assert all(each.is_contiguous() and each.untyped_storage().nbytes() == each.nbytes for each in copies.values())


@pytest.mark.parametrize("variable", ALLOCATOR_VARIABLES)
def test_expandable_segments_are_off_for_the_copies_alone(history, monkeypatch, variable):
    monkeypatch.setenv(variable, SETTINGS)
    with SettingsAtEachCopy(history) as copying:
        shareable({"a": torch.ones(2), "b": torch.ones(3)})
    assert copying.seen == [SETTINGS.replace("True", "False")] * 2 and history[-1] == SETTINGS
    with pytest.raises(torch.OutOfMemoryError), SettingsAtEachCopy(history, fails=True):
        shareable({"a": torch.ones(2)})
    assert history[-1] == SETTINGS


def test_they_are_not_turned_on_where_they_were_off(history, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")  # torch then ignores the other variable.
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", SETTINGS)
    shareable({"a": torch.ones(2)})
    assert history == [None]


def test_the_transport_measures_free_memory_without_its_cache_and_shares_finished_copies(model_folder, monkeypatch):
    calls, weight = [], torch.ones(2)
    stand_ins = {"get_device_properties": SimpleNamespace(uuid="x"), "mem_get_info": (30, 80)}
    for name in (*stand_ins, "ipc_collect", "empty_cache", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: calls.append(name) or stand_ins.get(name))
    monkeypatch.setattr(transport, "shareable", lambda bucket: calls.append("shareable") or shareable(bucket))
    monkeypatch.setattr(transport, "reduce_tensor", lambda tensor: (None, tensor.data_ptr()))
    setup = SimpleNamespace(layout=SimpleNamespace(workers_per_replica=1, engine="vllm"), shows_images=False)
    sender = transport.Transport(setup, load_plain(model_folder()), torch.device("cuda", 0))
    assert sender.gpus == [Gpu("x", 30, 80)] and calls.index("empty_cache") < calls.index("mem_get_info")
    with sender.shipping({"a": weight}) as shipment:
        assert shipment.by_gpu["x"][0] != weight.data_ptr() and calls[-2:] == ["shareable", "synchronize"]


@needs_gpu
def test_on_gpus_the_copy_is_in_an_ordinary_segment():
    program = """
import torch
from hpo.engines.external.cuda_ipc import shareable
def is_expandable(tensor):
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return segment["is_expandable"]
weight = torch.ones(1 << 20, device="cuda")
copy = shareable({"a": weight})["a"]
print(is_expandable(weight), is_expandable(copy), is_expandable(torch.ones(1 << 26, device="cuda")))
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "True False True\n"
