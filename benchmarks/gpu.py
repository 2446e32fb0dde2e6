"""Checks and measures the CUDA paths on one GPU, with random weights, no network and no Ray.

python benchmarks/gpu.py          # Stops starting new measurements after 7 minutes.
python benchmarks/gpu.py --toy    # The same code at a tiny size, on CPU if there is no GPU.

For a machine that has torch and transformers and no network, bring the rest as wheels:

pip wheel --no-deps -w wheels hydra-core omegaconf antlr4-python3-runtime==4.9.3 tensordict pyvers cloudpickle psutil
pip install --no-index --no-deps wheels/*.whl && PYTHONPATH=. python benchmarks/gpu.py
"""

import argparse
import asyncio
import gc
import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config

from hpo import DataProto
from hpo.agents import Agent, register_agent
from hpo.config import load_config
from hpo.config.layout import resolve_layout
from hpo.config.passes import Batching, resolve_passes
from hpo.models.loading import load_model
from hpo.models.token_models import PolicyModel, Rows
from hpo.protocol import object_column
from hpo.single_controller import InlineWorkerGroup
from hpo.trainer.main_ppo import run_ppo
from hpo.trainer.roles import Role
from hpo.workers.actor import ActorWorker
from hpo.workers.rollout import EngineSetup, GenerationRequest, SamplingParams, TorchEngine

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP, SECONDS = 8, 420
_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")


@dataclass(frozen=True)
class Size:
    shapes: dict[str, tuple[int, ...]]
    row_lengths: tuple[int, ...]
    prompt: int  # In the parity check and in decoding.
    response: int
    decoded_groups: int


FULL = Size(
    {"Qwen3-0.6B": (151_936, 1024, 3072, 28, 16, 128), "Qwen3-4B": (151_936, 2560, 9728, 36, 32, 128)},
    *((16_384, 65_536), 512, 128, 32),
)
TOY = Size({"toy": (64, 32, 64, 2, 8, 8)}, (64, 128), 24, 8, 2)


@register_agent("even_tokens")
class EvenTokens(Agent):
    async def run(self, episode):
        episode.reward((1 - (await episode.generate(episode.prompt.token_ids)).token_ids % 2).mean())


def save_random_model(shape: tuple[int, ...], folder: str) -> None:
    sizes = dict(zip(_SHAPE, shape, strict=True))
    config = Qwen3Config(**sizes, num_key_value_heads=8, tie_word_embeddings=True, max_position_embeddings=1 << 17)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(config.vocab_size)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0").save_pretrained(folder)


def configure(folder: str, *overrides: str):
    own = [f"actor_rollout_ref.model.path={folder}", f"trainer.device={DEVICE}", "trainer.n_gpus_per_node=1"]
    return load_config([*own, "algorithm.adv_estimator=grpo", f"actor_rollout_ref.rollout.n={GROUP}", *overrides])


def random_ids(*lengths: int) -> list[np.ndarray]:
    draw = np.random.default_rng(0)
    return [draw.integers(1, 64, size=length) for length in lengths]


def check_parity(folder: str, size: Size) -> None:
    """In bf16, the fast paths must be about as close to float32 as transformers' own forward pass is."""
    prompt, *responses = random_ids(size.prompt, size.response, 3, size.response // 2, size.response)
    mask = torch.arange(size.response, device=DEVICE) < torch.tensor([[len(r)] for r in responses], device=DEVICE)
    weights = torch.randn(mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def results(model, dtype, prefixes=range(4)):
        log_probs, entropy = PolicyModel(model.to(DEVICE), dtype)(Rows([prompt] * 4, responses, prefixes, mask), 0.7)
        gradients = torch.autograd.grad((weights * log_probs + 0.1 * entropy).sum(), list(model.parameters()))
        return log_probs.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def errors(got):
        return [
            float((ours - true).double().norm() / true.double().norm()) for ours, true in zip(got, exact, strict=True)
        ]

    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    fast, exact = load_model(configure(folder).actor_rollout_ref.model, torch.float32), results(plain, torch.float32)
    allowed = errors(results(plain, torch.bfloat16))
    print(f"  transformers in bf16: log-probs off by {allowed[0]:.1e}, the gradient by {allowed[1]:.1e}")
    for name, prefixes in {"packed": range(4), "shared prefix": [0] * 4}.items():
        found = errors(results(fast, torch.bfloat16, prefixes))
        print(f"  {name}: log-probs off by {found[0]:.1e}, the gradient by {found[1]:.1e}")
        if not all(ours <= 2 * theirs for ours, theirs in zip(found, allowed, strict=True)):
            raise SystemExit(f"The {name} path is over twice as far from float32 as transformers is.")


def check_training(folder: str) -> None:
    with tempfile.TemporaryDirectory() as run:
        data = ["data.train_files=generated:blank/t1/4", "data.train_batch_size=4", "data.apply_chat_template=false"]
        data += ["data.max_response_length=16", "actor_rollout_ref.rollout.agent.name=even_tokens"]
        own = [f"trainer.default_local_dir={run}", "trainer.total_training_steps=4", "trainer.export_final=false"]
        run_ppo(configure(folder, *data, *own, "actor_rollout_ref.actor.optim.lr=1e-4"))
        rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    gap = max(row["rollout/logprob_diff_mean"] for row in rows)
    print(
        f"  Over {len(rows)} steps, the engine's log-probs differ from the trainer's by at most {gap:.1e} on average."
    )
    if gap > 0.05 or not all(row["actor/grad_norm"] for row in rows):
        raise SystemExit("The training run is off-policy, or has no finite gradient.")


def synthetic_batch(prompt: int, response: int, rows: int) -> DataProto:
    prompt_ids, *responses = random_ids(prompt, *[response] * rows)
    ragged = {
        "prompt_ids": [prompt_ids] * rows,
        "response_ids": responses,
        "response_mask": [np.ones(response, np.bool_)] * rows,
        "advantages": [np.full(response, (-1) ** row, np.float32) for row in range(rows)],
    }
    plain = {"uid": np.zeros(rows, int), "episode": np.arange(rows), "episode_tokens": np.full(rows, response)}
    return DataProto(non_tensor_batch={name: object_column(each) for name, each in ragged.items()} | plain)


def measure_updates(folder: str, size: Size, deadline: float) -> None:
    config = configure(folder)
    layout = resolve_layout(config)
    actor, updates = Role(InlineWorkerGroup(ActorWorker, config, layout), 1), resolve_passes(config, layout).actor
    actor.train(synthetic_batch(size.prompt, size.response, 2), updates, 1e-6)  # Allocates the optimiser's state.
    peak_rate = sum(actor.workers.peak_flop_rate())
    for length in size.row_lengths:
        group = (length - length // 16, length // 16)
        cases = {"every token trained": (1, length - 1, 1), "not shared": (*group, 2), "shared by 8": (*group, GROUP)}
        for name, (prompt, response, rows) in cases.items():
            print(f"  Rows of {length:,} tokens, {name}:", end=" ", flush=True)
            if time.monotonic() > deadline:
                print("left out for time")
                continue
            batching = Batching(max_tokens=None, max_rows=GROUP if rows == GROUP else 1, share_prefix=rows == GROUP)
            batch, start = synthetic_batch(prompt, response, rows), fresh_start()
            try:
                trained = actor.train(batch, replace(updates, batching=batching), 1e-6)
            except torch.OutOfMemoryError:
                print("out of memory")
                actor.workers.worker.optimizer.zero_grad()
                continue
            seconds, memory = since(start)
            print(f"{rows * length / seconds:,.0f} row tokens/s, MFU {trained.flops / seconds / peak_rate:.0%}{memory}")


async def measure_decoding(folder: str, size: Size) -> None:
    config, tokenizer = configure(folder), AutoTokenizer.from_pretrained(folder)
    engine = TorchEngine(EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer))
    prompts = [prompt for prompt in random_ids(*[size.prompt] * size.decoded_groups) for _ in range(GROUP)]

    async def seconds_for(tokens: int) -> float:
        asked = [(prompt, SamplingParams(max_tokens=tokens, seed=seed)) for seed, prompt in enumerate(prompts)]
        requests = [GenerationRequest(request_id=str(p.seed), prompt_ids=ids, params=p) for ids, p in asked]
        start = fresh_start()
        await asyncio.gather(*map(engine.generate, requests))
        return since(start)[0]

    _, prefill, whole = [await seconds_for(tokens) for tokens in (2, 1, size.response + 1)]
    rate = len(prompts) * size.response / (whole - prefill)
    print(f"  Decoding {len(prompts)} samples after {size.prompt} prompt tokens: {rate:,.0f} tokens/s")
    await engine.close()


def fresh_start() -> float:
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    return time.perf_counter()


def since(start: float) -> tuple[float, str]:
    if DEVICE == "cpu":
        return time.perf_counter() - start, ""
    torch.cuda.synchronize()
    return time.perf_counter() - start, f", peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true")
    size, deadline = TOY if parser.parse_args(argv).toy else FULL, time.monotonic() + SECONDS
    if size is FULL and DEVICE == "cpu":
        parser.error("there is no GPU. Only --toy runs without one")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}")
    for number, (name, shape) in enumerate(size.shapes.items()):
        with tempfile.TemporaryDirectory() as folder:
            print(name, flush=True)
            save_random_model(shape, folder)
            if number == 0:
                check_parity(folder, size)
                check_training(folder)
            asyncio.run(measure_decoding(folder, size))
            measure_updates(folder, size, deadline)


if __name__ == "__main__":
    main()
