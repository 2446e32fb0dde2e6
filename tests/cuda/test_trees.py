"""A deep tree goes through the GPU's kernels, in bfloat16, with each kind of attention."""

from dataclasses import replace

import pytest
import torch

from hpo.attention.kernel_choice import best_kernel
from tests.support.fake_cuda import attention
from tests.support.families import policy, results
from tests.support.plain import load_plain, plain_log_probs, relative_error
from tests.support.trees import random_tree_rows


@pytest.mark.parametrize(("name", "is_fused"), [("gpt_oss", True), ("gemma4_text", True), ("gemma2", False)])
def test_the_error_is_that_of_plain_transformers_in_bfloat16(gpu, model_folder, name, is_fused):
    def on_gpu(folder):
        device = torch.device("cuda", 0)
        best_kernel(device, torch.bfloat16)
        attention.calls.clear()
        fast, there = policy(folder, torch.bfloat16, device), random_tree_rows(0, depth=10)
        there = replace(there, mask=there.mask.to(device))
        return results(fast.model, fast(there, 1.0), there), bool(attention.calls)

    def of_plain(dtype):
        plain = load_plain(model_folder(name), dtype=dtype)
        return results(plain, plain_log_probs(plain, rows.prompts, rows.responses), rows)

    rows = random_tree_rows(0, depth=10)
    got, used_flash = gpu(on_gpu, model_folder(name))
    assert used_flash == is_fused
    for ours, rounded, exact in zip(got, of_plain(torch.bfloat16), of_plain(torch.float32), strict=True):
        assert relative_error(ours, exact) < 2 * relative_error(rounded, exact)
