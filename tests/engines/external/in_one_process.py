"""Runs an engine's own model classes and loaders on many models, for the cost of importing the engine once.

    python -m tests.engines.external.in_one_process ENGINE

Each line of input is the path of a pickled `Job`. A fork of this process does the job, and pickles an `Outcome` beside
it. The updates go through hpo's hooks, as they do in a run, but there is no server and no scheduler in between.
"""

import hashlib
import importlib
import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from hpo.engines.external import checksums


@dataclass
class Job:
    arguments: dict
    updates: list[list[str]]  # The files of each update's buckets.
    prompt: list[int] | None  # None if the CPU build cannot run this model.
    needs_triton: bool = False


@dataclass
class Outcome:
    checksums: list[dict[str, int]]  # After each update.
    digests: dict[str, str]  # Of every tensor that the model holds in the end, derived ones too.
    tokens: list[int]
    log_probs: list[float]


def digests(model):
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    for owner, module in model.named_modules():
        found |= {f"{owner}.{name}": each for name, each in vars(module).items() if isinstance(each, torch.Tensor)}
    flat = {name: each.detach().contiguous().reshape(-1) for name, each in found.items() if "kv_cache" not in name}
    return {name: hashlib.sha1(each.view(torch.uint8).numpy()).hexdigest() for name, each in flat.items()}


class VLLM:
    modules = (
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.qwen3_5",
        "vllm.v1.worker.cpu_model_runner",
    )

    def __init__(self, job):
        import vllm
        from vllm.config import WeightTransferConfig
        from vllm.model_executor.models.registry import ModelRegistry
        from vllm.transformers_utils.config import get_config
        from vllm.v1.executor.uniproc_executor import UniProcExecutor

        # vLLM would start another interpreter to look at a class that it has not imported.
        (architecture,) = get_config(job.arguments["model"], False).architectures
        ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
        transfer = WeightTransferConfig(**job.arguments["weight_transfer_config"])
        arguments = job.arguments | {"distributed_executor_backend": "uni", "weight_transfer_config": transfer}
        if job.prompt:
            self._engine = vllm.LLM(**arguments)
        else:
            self._engine = UniProcExecutor(vllm.EngineArgs(**arguments).create_engine_config())
        self._engine.collective_rpc("init_weight_transfer_engine", kwargs={"init_info": {}})
        (self.model,) = self._engine.collective_rpc(lambda worker: worker.get_model())

    def update(self, files):
        self._engine.collective_rpc("start_weight_update")
        for path in files:
            self._engine.collective_rpc("update_weights", kwargs={"update_info": {"path": path}})
        self._engine.collective_rpc("finish_weight_update")

    def generate(self, prompt, count):
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=count, temperature=0, logprobs=0, ignore_eos=True, detokenize=False)
        (output,) = self._engine.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs
        tokens = list(output.token_ids)
        return tokens, [each[token].logprob for token, each in zip(tokens, output.logprobs, strict=True)]


class SGLang:
    modules = ("sglang.benchmark.one_batch", "sglang.srt.models.registry")

    def __init__(self, job):
        from sglang.benchmark import one_batch as parts

        # SGLang refuses torch's attention for some models. It makes no difference to one that is only loaded.
        attention = {"attention_backend": "triton"} if job.needs_triton else {}
        arguments = parts.ServerArgs(**job.arguments | {"disable_radix_cache": True} | attention)
        arguments.resolve_once()
        port = parts.PortArgs.init_new(arguments).nccl_port
        parts.publish(arguments, role="scheduler", ranks=parts.SpawnRanks(world_rank=0, gpu_id=0))
        parts._init_process_global_configs()
        config = parts.ModelConfig.from_server_args(arguments)
        parts.bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
        parts.bootstrap.init_layer_runtime(model_config=config)
        self._runner = parts.ModelRunner(
            model_config=config, mem_fraction_static=0.5, gpu_id=0, nccl_port=port, server_args=arguments
        )
        self._parts, self.model = parts, self._runner.model

    def update(self, files):
        from hpo.engines.external.sglang_hooks import load_shared_file

        self._runner.weight_updater.begin_weight_update()
        for path in files:
            load_shared_file(self.model, [(path, None)])
        self._runner.weight_updater.end_weight_update(run_post_load=False)

    def generate(self, prompt, count):
        parts, runner = self._parts, self._runner
        runner.alloc_memory_pool()
        runner.init_attention_backends()
        runner.init_cuda_graphs()
        requests = parts.prepare_synthetic_inputs_for_latency_test(1, len(prompt), [prompt])
        token, logits, batch = parts.extend(requests, runner)
        tokens, log_probs = [], []
        for _ in range(count):
            tokens.append(int(token))
            # SGLang's sampler may have changed the logits in place, but not when it is greedy.
            log_probs.append(float(logits[0].log_softmax(-1)[tokens[-1]]))
            token, logits = parts.decode(token, batch, runner)
        return tokens, log_probs


def work(engine_class, path):
    job = pickle.loads(path.read_bytes())
    engine, sums = engine_class(job), []
    for files in job.updates:
        engine.update(files)
        sums.append(checksums.of_model(engine.model))
    held = digests(engine.model)
    sampled = engine.generate(job.prompt, 6) if job.prompt else ([], [])
    path.with_suffix(".outcome").write_bytes(pickle.dumps(Outcome(sums, held, *sampled)))


def serve(engine):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    engine_class = {"vllm": VLLM, "sglang": SGLang}[engine]
    importlib.import_module("sgl_kernel")  # The placeholder, which also names the operators that models look up.
    # On a CPU that has these, vLLM would call kernels that its AVX2 build lacks.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    for module in engine_class.modules:
        importlib.import_module(module)
    for line in sys.stdin:
        path = Path(line.strip())
        if not (child := os.fork()):
            log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            try:
                work(engine_class, path)
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush(), sys.stderr.flush()
            os._exit(0)
        os.waitpid(child, 0)
        print("done", file=answers)


if __name__ == "__main__":
    # The outcome's class must be pickled by this module's name, and not as part of `__main__`.
    importlib.import_module(__spec__.name).serve(sys.argv[1])
