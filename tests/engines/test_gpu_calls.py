"""What only a GPU can run, taken as far as it goes through the installed engines' own code."""

import asyncio
import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing import reductions

from hpo.config.layout import resolve_layout
from hpo.errors import EngineError
from hpo.models.loading import load_skeleton
from hpo.workers.rollout import EngineSetup
from hpo.workers.rollout.external.launch import prepare_launch
from hpo.workers.rollout.external.transport import DEVICE_ARGUMENT, CudaHandles
from tests.engines.conftest import require
from tests.support.runs import MODEL, ROLLOUT, quick_config

REBUILD = reductions.rebuild_cuda_tensor


def handle(memory):
    """What `reduce_tensor` gives in a worker, to which its own GPU is number 0."""
    storage = (torch.storage.TypedStorage, torch.bfloat16, 0, memory, 12, 0)
    return (torch.Tensor, torch.Size([2, 3]), (3, 1), 0, *storage, False, b"/counter", 0, b"event", True)


HANDLES = CudaHandles(
    ["a", "b"],
    ["bfloat16"] * 2,
    [[2, 3]] * 2,
    {gpu: [handle(f"{gpu}{name}".encode()) for name in "ab"] for gpu in "xy"},
)


def rebuilt(*arguments):
    named = inspect.signature(REBUILD).bind(*arguments).arguments
    return named["storage_device"], named["storage_handle"]


def test_the_device_is_where_torch_takes_it():
    assert list(inspect.signature(REBUILD).parameters)[DEVICE_ARGUMENT] == "storage_device"


def test_vllms_second_rank_opens_its_own_gpus_handles(monkeypatch):
    require("vllm")
    from vllm.distributed.weight_transfer import ipc_engine

    from hpo.workers.rollout.external.vllm_backend import update_info

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setattr(ipc_engine, "rebuild_cuda_tensor", rebuilt)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="xy"[index]))
    loaded, config = [], SimpleNamespace(parallel_config=None, model_config=None)
    rank = ipc_engine.IPCWeightTransferEngine(
        None, config, torch.device("cuda", 1), SimpleNamespace(load_weights=loaded.extend)
    )
    rank.receive_weights(rank.parse_update_info(update_info(HANDLES)))
    assert loaded == [("a", (1, b"ya")), ("b", (1, b"yb"))]


def test_sglangs_restricted_unpickler_takes_each_ranks_handles(monkeypatch):
    require("sglang")
    from sglang.srt.utils.serialization import MultiprocessingSerializer

    from hpo.workers.rollout.external.sglang_backend import payloads

    by_rank = payloads(HANDLES)
    monkeypatch.setattr(reductions, "rebuild_cuda_tensor", rebuilt)
    assert [MultiprocessingSerializer.deserialize(each) for each in by_rank] == [
        [("a", (0, b"xa")), ("b", (0, b"xb"))],
        [("a", (1, b"ya")), ("b", (1, b"yb"))],
    ]


def test_sglangs_refusal_by_return_value_is_an_error():
    require("sglang")
    from hpo.workers.rollout.external.sglang_backend import SGLangBackend

    async def refuse(*_):
        return False, "no session"

    engine = SimpleNamespace(tokenizer_manager=SimpleNamespace(update_weights_from_tensor=refuse))
    with pytest.raises(EngineError, match="no session"):
        asyncio.run(SGLangBackend(engine, SimpleNamespace(arguments={})).load(HANDLES))


@pytest.fixture
def launch(model_folder, tokenizer, tmp_path, monkeypatch):
    def prepare(engine, *settings):
        monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: ["GPU-w", "GPU-x", "GPU-y"])
        base = [f"{MODEL}.path={model_folder()}", "trainer.device=cuda", "trainer.n_gpus_per_node=2"]
        config = quick_config([*base, *(f"{ROLLOUT}.{each}" for each in (f"name={engine}", *settings))])
        setup = EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer)
        skeleton = load_skeleton(config.actor_rollout_ref.model, torch.bfloat16)
        return prepare_launch(replace(setup, weights_follow=True), skeleton, ["y", "x"], tmp_path)

    return prepare


def test_the_engine_knows_every_argument_of_a_gpu_job(launch, external):
    if external == "vllm":
        from vllm import AsyncEngineArgs as Arguments
    else:
        from sglang.srt.server_args import ServerArgs as Arguments
    assert launch(external).arguments.keys() <= inspect.signature(Arguments).parameters.keys()


@pytest.mark.parametrize(
    ("setting", "vllm", "sglang"),
    [
        ("tensor_model_parallel_size=2", {"tensor_parallel_size": 2}, {"tp_size": 2}),
        ("gpu_memory_utilization=0.7", {"gpu_memory_utilization": 0.7}, {"mem_fraction_static": 0.7}),
        ("max_num_batched_tokens=999", {"max_num_batched_tokens": 999}, {"chunked_prefill_size": 999}),
        ("enable_chunked_prefill=false", {"enable_chunked_prefill": False}, {"chunked_prefill_size": -1}),
        ("enable_prefix_caching=false", {"enable_prefix_caching": False}, {"disable_radix_cache": True}),
        ("disable_log_stats=false", {"disable_log_stats": False}, {"log_level": "info"}),
        ("enforce_eager=true", {"enforce_eager": True}, {"disable_cuda_graph": True}),
        ("max_num_seqs=7", {"max_num_seqs": 7}, {"max_running_requests": 7}),
        ("max_model_len=600", {"max_model_len": 600}, {"context_length": 608}),
        ("kv_cache_gib=1", {"kv_cache_memory_bytes": 2**30}, {"max_total_tokens": 2**23}),
        ("free_cache_engine=false", {"enable_sleep_mode": False}, {"enable_memory_saver": False}),
        ("dtype=fp32", {"dtype": "float32"}, {"dtype": "float32"}),
        ("load_format=hf", {"load_format": "auto"}, {"load_format": "auto"}),
        (
            "engine_kwargs={vllm: {block_size: 32, seed: null}, sglang: {page_size: 4}}",
            {"block_size": 32},
            {"page_size": 4},
        ),
    ],
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_key_reaches_the_engine(launch, engine, setting, vllm, sglang):
    wanted = {"vllm": vllm, "sglang": sglang}[engine].items()
    assert not wanted <= launch(engine).arguments.items() and wanted <= launch(engine, setting).arguments.items()


def test_the_engine_sees_its_replicas_gpus_and_not_the_trainers_ranks(launch, monkeypatch):
    for name, value in {
        "RANK": "3",
        "CUDA_VISIBLE_DEVICES": "2",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    }.items():
        monkeypatch.setenv(name, value)
    environment = launch("vllm").environment
    assert environment["CUDA_VISIBLE_DEVICES"] == "2,1" and not {"RANK", "PYTORCH_ALLOC_CONF"} & environment.keys()
