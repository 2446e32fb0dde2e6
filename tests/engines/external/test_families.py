"""The newer families in the real model classes of vLLM and SGLang: after weight updates, and from an export."""

import pickle
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hpo.checkpoint.exporting import export_model
from hpo.config.worker_schema import ModelConfig
from hpo.engines import EngineSetup
from hpo.engines.external.checksums import WeightCheck
from hpo.engines.external.engine import open_transport
from hpo.engines.external.launch import prepare_launch
from hpo.models.gathering import weight_buckets
from hpo.models.loading import load_model, stored_tensors
from hpo.plan.layout import resolve_layout
from tests.engines.external.in_one_process import Job
from tests.support.engines import SMALL_ENGINE
from tests.support.plain import load_plain, plain_log_probs
from tests.support.published import MULTIMODAL, PUBLISHED, save_published
from tests.support.runs import MODEL, REPOSITORY, ROLLOUT, quick_config

PROMPT = np.random.default_rng(0).integers(256, size=40)  # It is longer than the models' windows.
# The CPU builds lack kernels that these need, so their weights are loaded and compared, but never run.
NEED_TRITON = {"qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma4", "gemma4_moe"}
NOT_RUN = {"vllm": set(), "sglang": NEED_TRITON | {"lfm2", "lfm2_moe", "deepseek_v3"}}
ONLY_IN_BFLOAT16 = {"vllm": {"qwen3_5", "qwen3_5_moe", "qwen3_next"}, "sglang": {"gpt_oss"}}


class Runner:
    def __init__(self, engine):
        self.engine, self._process = engine, None

    def run(self, launch, job, path):
        if self._process is None:
            command = [sys.executable, "-m", Job.__module__, self.engine]
            # Compiling the small functions that an eager engine still compiles would take longer than all the rest.
            environment = launch.environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            self._process = subprocess.Popen(command, cwd=REPOSITORY, env=environment, **pipes)
            self._store = launch.folder / "store"
        self._store.unlink(missing_ok=True)  # SGLang's ranks meet in the file that the first launch named.
        path.write_bytes(pickle.dumps(job))
        print(path, file=self._process.stdin)
        assert self._process.stdout.readline() == "done\n"
        if not path.with_suffix(".outcome").exists():
            pytest.fail(f"{path}.log ends with\n{path.with_suffix('.log').read_text()[-900:]}", pytrace=False)
        return pickle.loads(path.with_suffix(".outcome").read_bytes())

    def close(self):
        if self._process:
            with suppress(BrokenPipeError):
                self._process.communicate()


@pytest.fixture(scope="module")
def runner(external):
    yield (started := Runner(external))
    started.close()


@pytest.mark.parametrize("family", PUBLISHED)
def test_an_update_gives_the_model_that_the_engine_loads_from_an_export(runner, family, tokenizer, tmp_path):
    first, second = (save_published(family, tokenizer, tmp_path / str(seed), seed) for seed in (0, 1))
    settings = [f"{MODEL}.path={first}", f"{ROLLOUT}.name={runner.engine}", f"{ROLLOUT}.max_model_len=64"]
    settings += ["trainer.device=cpu", "data.max_prompt_length=48", "data.max_response_length=16"]
    if (runner.engine, family[:4]) == ("vllm", "lfm2"):  # Its CPU kernel would rotate only the first of these heads.
        settings.append(
            f"{ROLLOUT}.engine_kwargs={{vllm: {{compilation_config: {{custom_ops: [all, -rotary_embedding]}}}}}}"
        )
    dtype = torch.bfloat16 if family in ONLY_IN_BFLOAT16[runner.engine] else torch.float32
    config = quick_config([*SMALL_ENGINE, *settings, f"{ROLLOUT}.dtype={str(dtype).removeprefix('torch.')}"])
    setup = EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer, weights_follow=True)
    transport, skeleton = open_transport(setup)
    launch = prepare_launch(setup, skeleton, [], tmp_path / "engine")
    prompt = None if family in NOT_RUN[runner.engine] else PROMPT.tolist()

    updates = []
    for folder in (first, second):  # A bucket holds one weight, so any that a loader needs together arrive apart.
        model = load_model(ModelConfig(str(folder)), torch.float32)
        buckets = transport.to_ship(weight_buckets(model, torch.device("cpu"), dtype, 1))
        updates.append({str(folder / f"bucket-{number}"): bucket for number, bucket in enumerate(buckets)})
        for path, bucket in updates[-1].items():
            save_file({name: weight.clone() for name, weight in bucket.items()}, path)
    job = Job(launch.arguments, [list(each) for each in updates], prompt, family in NEED_TRITON)
    updated = runner.run(launch, job, tmp_path / "updated")

    export_model(ModelConfig(str(first)), stored_tensors(model), tmp_path / "export", dtype)
    where = {"model" if runner.engine == "vllm" else "model_path": str(tmp_path / "export"), "load_format": "auto"}
    where |= {"language_model_only": family in MULTIMODAL} if runner.engine == "vllm" else {}
    loaded = runner.run(launch, replace(job, arguments=job.arguments | where, updates=[]), tmp_path / "loaded")

    if prompt:
        for outcome in (updated, loaded):
            (want,), _ = plain_log_probs(load_plain(second), [PROMPT], [np.array(outcome.tokens)])
            np.testing.assert_allclose(outcome.log_probs, want.detach(), atol=1e-3 if dtype == torch.float32 else 0.1)
    differing = {name for name, digest in updated.digests.items() if digest not in loaded.digests.values()}
    # SGLang has tensors that it never reads or loads: a buffer of Gemma 2, and the keys of layers that reuse others'.
    unloaded = ["model.layers.2.", "model.layers.3."] * ((runner.engine, family) == ("sglang", "gemma4"))
    unread = {f"{layer}self_attn.{part}.weight" for layer in unloaded for part in ("k_norm", "qkv_proj")}
    assert differing <= {"model.normalizer", *unread}
    check = WeightCheck(skeleton, 1)
    for update, sums in zip(updates, updated.checksums, strict=True):
        for bucket in update.values():
            check.note(bucket)
        check.verify([sums])
    assert len(check.checked_parts) == skeleton.config.num_hidden_layers + 1 - len(unloaded)
