"""The time of the actor's update for 8 samples on a prompt of eight images, beside that with share_prefix=false.

python benchmarks/images.py [--model NAME] [key=value ...]
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from PIL import Image

from hpo.check.steps import batch_of
from hpo.config import load_config
from hpo.data.dataset import PromptDataset
from hpo.data.readers import Record
from hpo.data.rows import standardise
from hpo.models.image_processing import load_vision
from hpo.models.loading import load_tokenizer
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.protocol import object_column
from hpo.single_controller import InlineWorkerGroup
from hpo.workers.actor import ActorWorker
from hpo.workers.role import Role

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES, SAMPLES, RESPONSE = 8, 8, 32


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--side", type=int, default=448, help="of an image, in pixels")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args(arguments)
    settings = [f"actor_rollout_ref.model.path={options.model}", "actor_rollout_ref.model.vision=true"]
    settings += ["trainer.n_gpus_per_node=1", "algorithm.adv_estimator=grpo", "data.max_prompt_length=4096"]
    settings += ["+data.mm_processor_kwargs.do_image_splitting=false"] * (options.model == MODEL)
    config, draw = load_config([*settings, *options.overrides]), np.random.default_rng(0)
    source, layout = config.actor_rollout_ref.model, resolve_layout(config)

    images = [Image.fromarray(draw.integers(256, size=(options.side,) * 2, dtype=np.uint8)) for _ in range(IMAGES)]
    row = standardise(Record("", {"prompt": "<image>" * IMAGES + "What happens?", "images": images}), config.data)
    prompt = PromptDataset([row], load_tokenizer(source), config.data, vision=load_vision(source, config.data)[0])[0]
    responses = [draw.integers(256, size=RESPONSE) for _ in range(SAMPLES)]
    batch = batch_of([(prompt.token_ids, responses)], draw.normal(size=SAMPLES).tolist())
    batch.images = object_column([tuple(prompt.images)] * SAMPLES)

    actor, updates = Role(InlineWorkerGroup(ActorWorker, config, layout), 64), resolve_passes(config, layout).actor
    actor.train(batch_of([(np.arange(8), [np.arange(8)])], [1.0]), updates, 1e-6)  # This makes Adam's state.

    def timed(rows, shares: bool) -> tuple[float, int]:
        start, batching = time.perf_counter(), replace(updates.batching, share_prefix=shares)
        tokens = actor.train(rows, replace(updates, batching=batching), 1e-6).tokens
        return time.perf_counter() - start, tokens

    seconds, tokens = timed(batch, True)
    print(f"Shared: {tokens:,} tokens and {IMAGES} images in {seconds:.1f} s.", flush=True)
    apart, tokens = timed(batch, False)
    print(
        f"Separate rows: {tokens:,} tokens and {SAMPLES * IMAGES} images in {apart:.1f} s, or {apart / seconds:.1f}x."
    )


if __name__ == "__main__":
    main()
