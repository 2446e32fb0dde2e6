"""hpo beside TRL's GRPOTrainer on the same work, on CPU. One round takes about 30 minutes on two cores.

pip install '.[benchmarks]'
python benchmarks/versus_trl.py [PART ...] [--rounds 2] [--untuned]

The libraries take turns, and hpo runs first and last. Each run is a process of its own, and takes two steps. A
library's figure is its fastest step.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from operator import attrgetter
from pathlib import Path

import psutil
from workloads import MODEL, RESULT, TARGET_REWARD, WORKLOADS, Workload, peak_bytes

HPO_SETTINGS = [
    "actor_rollout_ref.model.enable_gradient_checkpointing=false",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1100",
]
HPO_TUNED = {
    "long-response": ["actor_rollout_ref.actor.ppo_max_token_len_per_gpu=560"],  # This takes no more memory than TRL.
    "system-prompt": ["actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1900"],  # The whole tree fits.
}
HPO_BF16 = ["actor_rollout_ref.actor.fsdp_config.dtype=bf16"]
TRL_UNTUNED = ["gradient_checkpointing=false", "per_device_train_batch_size=16"]
_CONTINUOUS = [
    "use_transformers_continuous_batching=true",
    "transformers_continuous_batching_config={page_size: 16, num_blocks: 512, max_batch_tokens: 512}",
]
# The fastest tried, among micro-batches of 1 to 16 rows, plain generation, a static cache and continuous batching.
# The system prompt has the long prompt's settings, and bf16 has the only ones that were tried.
TRL_TUNED = {
    "balanced": ["per_device_train_batch_size=4"],
    "long-prompt": ["per_device_train_batch_size=2", *_CONTINUOUS],
    "long-response": ["per_device_train_batch_size=2"],
    "system-prompt": ["per_device_train_batch_size=2", *_CONTINUOUS],
    "bf16": ["per_device_train_batch_size=16", "bf16=true"],
    "quickstart": ["per_device_train_batch_size=16"],
}


@dataclass
class Run:
    steps: list[dict[str, float]]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return min(step["seconds"] for step in self.steps)

    def __str__(self) -> str:
        total, generation = min((step["seconds"], step["generation"]) for step in self.steps)
        phases = f"generation {generation:.1f}, update {total - generation:.1f}"
        return f"{total:.1f} s ({phases}), {self.peak_bytes / 1e9:.1f} GB"


def run(library: str, workload: str, settings: list[str], steps: int = 2) -> Run:
    """The peak is the process's own, as the kernel counts it, and the most that its children were seen to hold."""
    command = [sys.executable, Path(__file__).with_name(f"steps_of_{library}.py"), workload, f"--steps={steps}"]
    with tempfile.TemporaryFile("w+") as log:
        process, children = subprocess.Popen([*command, *settings], stdout=log, stderr=log), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
                children = max(children, sum(each.memory_info().rss for each in family))
            time.sleep(1)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{output}\n{library} failed on {workload}.")
    rows = json.loads(output.rpartition(RESULT)[2].splitlines()[0])
    if workload in WORKLOADS and rows[-1]["response"] != WORKLOADS[workload].response:
        raise SystemExit(f"{library} sampled {rows[-1]['response']} tokens a response, so its work was not the same.")
    return Run(rows, peak_bytes(ended[2]) + children)


def least_flops(work: Workload) -> float:
    """Each token takes one forward pass to be sampled, and one forward and backward pass to be trained on."""
    import torch

    from hpo.config.worker_schema import ModelConfig
    from hpo.models.loading import load_skeleton
    from hpo.parallel.flops import CostModel

    costs = CostModel.of(load_skeleton(ModelConfig(path=MODEL), torch.float32))
    context = work.system + work.prompt
    of_group = costs.of_prompt(context) + work.samples * costs.of_response(context, work.response)
    return 4 / 3 * (work.prompts * of_group - (work.prompts - 1) * costs.of_prompt(work.system))


def matmul_rate(dtype: str) -> float:
    """Return the FLOP/s of torch's fastest product here, for 1,024 tokens and a weight of the model's MLP."""
    import torch

    from hpo.models.cpu_matmul import onednn_linear

    inputs, weight = (torch.randn(rows, 576, dtype=getattr(torch, dtype)) for rows in (1024, 1536))
    products = [torch.nn.functional.linear, *[onednn_linear] * torch.backends.mkldnn.is_available()]
    seconds = min(min(timeit.repeat(partial(each, inputs, weight), number=5, repeat=10)) for each in products)
    return 5 * 2 * len(inputs) * weight.numel() / seconds


def compare_steps(name: str, untuned: bool, rounds: int = 1) -> None:
    workload, dtype = name if name in WORKLOADS else "balanced", "bfloat16" if name == "bf16" else "float32"
    work = WORKLOADS[workload]
    own = [*HPO_SETTINGS, *HPO_TUNED.get(name, ()), *HPO_BF16 * (name == "bf16")] * (name != "defaults")
    rivals = [[]] if name == "defaults" else [[TRL_UNTUNED[0], *TRL_TUNED[name]], *[TRL_UNTUNED] * untuned]
    rate, our_runs, their_runs = matmul_rate(dtype), [run("hpo", workload, own)], []
    for _ in range(rounds):
        their_runs.append([run("trl", workload, settings) for settings in rivals])
        our_runs.append(run("hpo", workload, own))
        rate = max(rate, matmul_rate(dtype))
    ours, floor = min(our_runs, key=attrgetter("seconds")), least_flops(work) / rate
    print(f"\n{name}: {work.prompts} prompts x {work.samples} samples, {work.system + work.prompt} + {work.response}")
    print(f"  hpo: {ours}. Its runs took {', '.join(f'{each.seconds:.1f}' for each in our_runs)} s")
    print(f"    The floor at {rate / 1e9:.0f} GFLOP/s is {floor:.1f} s, or {floor / ours.seconds:.0%}")
    for settings, runs in zip(rivals, zip(*their_runs, strict=True), strict=True):
        theirs = min(runs, key=attrgetter("seconds"))
        speed, memory = theirs.seconds / ours.seconds, ours.peak_bytes / theirs.peak_bytes
        print(f"  TRL: {theirs}. hpo is {speed:.2f} x as fast, in {memory:.2f} of the memory")
        print(f"    with {', '.join(settings) or 'its defaults'}", flush=True)


def compare_learning() -> None:
    print(f"\nquickstart: until a step's mean reward is {TARGET_REWARD}, without start-up and validation")
    for library, settings in {"hpo": HPO_SETTINGS, "trl": [TRL_UNTUNED[0], *TRL_TUNED["quickstart"]]}.items():
        steps = run(library, "quickstart", settings, steps=15).steps
        clock = enumerate(zip(steps, accumulate(step["seconds"] for step in steps), strict=True), 1)
        times = (f"{n} steps, {seconds:.0f} s" for n, (step, seconds) in clock if step["reward"] >= TARGET_REWARD)
        print(f"  {library}: {next(times, f'not in {len(steps)} steps')}", flush=True)


if __name__ == "__main__":
    everything = [*WORKLOADS, "bf16", "defaults", "quickstart"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=everything)
    parser.add_argument("--rounds", type=int, default=1, help="the number of TRL's runs")
    parser.add_argument(
        "--untuned", action="store_true", help="also time TRL with one micro-batch and plain generation"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(everything):
        parser.error(f"no such part: {', '.join(unknown)}")
    print(*(f"{name} {version(name)}" for name in ("torch", "transformers", "trl")), sep=", ")
    for part in options.parts:
        compare_learning() if part == "quickstart" else compare_steps(part, options.untuned, options.rounds)
