"""While the host waits for the GPU it queues no work, so the GPU then idles. These bound how often that happens."""

import numpy as np
import pytest

from hpo.engines import EngineSetup, GenerationRequest, SamplingParams, TorchEngine
from hpo.engines.sample import Sample
from hpo.plan.layout import resolve_layout
from tests.support.fake_cuda.waits import counting_waits
from tests.support.runs import MODEL, quick_config
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups

ON_GPU = ["trainer.device=cuda", "trainer.n_gpus_per_node=1"]


def engine_waits(folder, tokenizer, params):
    """The waits of a prefill and of each later step, for six samples of two prompts that end at different steps."""
    config = quick_config([f"{MODEL}.path={folder}", *ON_GPU])
    batcher = TorchEngine(EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer)).batcher
    steps = []
    for _ in range(2):  # The first round includes the kernel's self-check.
        for n in range(6):
            sampling = SamplingParams(max_tokens=2 + n % 3, seed=n, **params)
            batcher.add(
                [Sample(GenerationRequest(request_id=str(n), prompt_ids=np.arange(8 + n % 2), params=sampling))]
            )
        for _ in range(4):
            with counting_waits() as waits:
                batcher.step(0)
            steps.append(waits)
    return steps[4:]


@pytest.mark.parametrize(
    ("params", "reads", "uploads"),
    [({}, 1, 1), ({"temperature": 0}, 1, 0), ({"top_k": 5, "top_p": 0.9}, 1, 1), ({"top_p": 0.9}, 2, 1)],
)
def test_a_decoding_step_waits_a_few_times_whatever_the_batch(gpu, model_folder, tokenizer, params, reads, uploads):
    for waits in gpu(engine_waits, model_folder("qwen2"), tokenizer, params)[1:]:
        assert (waits.reads.total(), waits.uploads.total()) == (reads, uploads), waits


@pytest.mark.parametrize("model", ["mistral", "qwen3_moe"])
def test_no_layer_waits(gpu, model_folder, tokenizer, model):
    def waits_of(folder):
        in_engine = engine_waits(folder, tokenizer, {})  # First, so that the kernel has been checked.
        step = Step(folder, *ON_GPU, GAE, *ALL_TERMS, groups=[])
        for worker in (step.actor, step.critic):
            worker.whole = lambda tensors: None  # The test's probe would read each weight's gradient.
        with counting_waits() as in_training:
            step.learn(make_groups(), 1)
        return [(waits.reads, waits.uploads) for waits in (*in_engine, in_training)]

    shallow, deep = (gpu(waits_of, model_folder(model, num_hidden_layers=layers)) for layers in (1, 2))
    assert deep == shallow and all(reads for reads, _ in deep)
