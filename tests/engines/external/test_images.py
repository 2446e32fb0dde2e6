"""What every engine must do with images. `make test` runs it on torch, and `make test-engines` on vLLM and SGLang."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from hpo.images.token_ids import pictures_in
from tests.engines.external.conftest import require
from tests.engines.test_torch_engine import request
from tests.support.engines import SMALL_ENGINE, Driven, assert_agree, trainer_log_probs
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.steps import Step
from tests.support.vision import PLACEHOLDER_ID, VISION_MODELS, Shown, groups_with_images, noise

# SGLang's build for a CPU lacks Qwen3.5's kernels, and it has no SmolVLM.
FAMILIES = {
    "torch": VISION_MODELS,
    "vllm": VISION_MODELS,
    "sglang": ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "gemma3"],
}
# An external engine takes most of a minute, so all its families but one are left to `make test-engines-slow`.
CASES = [
    pytest.param(name, family, marks=[] if name == "torch" or family == "qwen3_vl" else pytest.mark.slow)
    for name, families in FAMILIES.items()
    for family in families
]


def asking(shown, ids, **params):
    return replace(request(ids, 6, **params), images=pictures_in(ids, shown.pictures))


@pytest.mark.parametrize(("engine", "family"), CASES)
def test_an_engine_agrees_with_the_trainer_before_and_after_an_update(engine, family, vision_folder, capsys):
    name = require(engine)
    shown = Shown(vision_folder(family))
    settings = [
        f"{ROLLOUT}.name={name}",
        f"{MODEL}.vision=true",
        f"{ROLLOUT}.max_model_len=400",
        f"{ACTOR}.optim.lr=1e-2",
    ]
    in_bf16 = name == "vllm" and family.startswith("qwen3_5")  # Its delta rule for a CPU has no other type.
    settings += [f"{ROLLOUT}.dtype=bf16"] * in_bf16
    step = Step(shown.folder, *SMALL_ENGINE, *settings, "data.train_batch_size=4", groups=[])
    contexts = [shown.ids("Look", noise(seed), "and", noise(3, 16, 40)) for seed in (1, 2)]
    contexts += [shown.ids("Only text"), shown.ids(noise(1), noise(1))]
    requests = [asking(shown, ids, temperature=0) for ids in contexts] + [asking(shown, contexts[0], seed=1)]
    # vLLM scales pictures by torchvision, whose pixels differ from Pillow's by a level. These of Qwen need no scaling.
    agree = partial(
        assert_agree, step, atol=0.1 if in_bf16 else 1e-2 if name == "vllm" and "qwen" not in family else 1e-3
    )
    with closing(Driven(step, shown.tokenizer)) as driven:
        before = driven.generate(requests)
        if family == "gemma3" and name != "torch":  # On a CPU they make a picture's tokens causal, and hpo says so.
            agree(requests[2:3], before[2:3])
            assert "see each other" in capsys.readouterr().err and before[0].log_probs[0] != before[1].log_probs[0]
            assert np.abs(before[0].log_probs - trainer_log_probs(step, requests[0], before[0])).max() > 1e-2
            assert not driven.engine.check.checked_parts.isdisjoint({"vision layer 0", "vision layer 1"})
            return
        agree(requests, before)
        assert abs(before[0].log_probs[0] - before[1].log_probs[0]) > 1e-3  # One text, and pictures of one size.

        # From the caches, one at a time, and then with a picture in an observation.
        for asked, first in zip(requests[:2], before, strict=False):
            np.testing.assert_allclose(
                driven.generate([asked])[0].log_probs, first.log_probs, atol=0.1 if in_bf16 else 1e-4
            )
        reply = before[0].token_ids[before[0].token_ids < 256]
        later = [asking(shown, np.concatenate([contexts[0], reply, shown.ids(noise(seed))])) for seed in (5, 6)]
        agree(later, driven.generate(later))

        stray = [asking(shown, np.concatenate([[PLACEHOLDER_ID], contexts[0], [PLACEHOLDER_ID, 5]]))]
        (result,) = driven.generate(stray)
        if name != "sglang":  # SGLang is given another token in a sampled placeholder's place.
            agree(stray, [result])
        assert len(result.token_ids) == 6

        step.learn(groups_with_images(shown), 1)
        assert np.abs(trainer_log_probs(step, requests[0], before[0]) - before[0].log_probs).max() > 0.05
        driven.sync(1, sleep=False)  # Sleep would clear the caches too.
        agree(requests, driven.generate(requests))


def test_the_torch_engine_encodes_a_picture_once_until_the_weights_change(vision_folder):
    shown, runs = Shown(vision_folder()), []
    step = Step(shown.folder, groups=[])
    with closing(Driven(step, shown.tokenizer)) as driven:
        driven.engine.model.model.visual.register_forward_hook(lambda *_: runs.append(1))
        for text in ("One text", "Another"):
            driven.generate([asking(shown, shown.ids(text, noise(1), noise(2)), seed=seed) for seed in range(3)])
        assert len(runs) == 2
        driven.sync(1, sleep=False)
        driven.generate([asking(shown, shown.ids(noise(1)))])
        assert len(runs) == 3
