"""The GPU's kernels get arguments that mean the right thing, and one that computes anything else is caught."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hpo.attention import kernel_choice
from hpo.attention.calls import Call
from hpo.attention.kernel_choice import best_kernel, check_kernel, kernel_for
from hpo.attention.kernels import CPU_FLASH, FLASH_ATTN, PRODUCTS, TORCH_FLASH, Scoring
from hpo.attention.merging import TreeAttention
from hpo.errors import HpoError
from tests.support.attention import CPU, ManyBlocks, pack_groups
from tests.support.plain import needs_gpu


def as_documented(lengths, *, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, **rest):
    """What the arguments of flash-attn 2's variable-length functions mean."""
    assert dropout_p == 0 and window_size_right == (0 if causal else -1) and rest["alibi_slopes"] is None
    assert causal or window_size_left == -1
    return Call(None, None, causal, window_size_left + 1 or None, True, lengths), Scoring(softmax_scale, softcap)


def _flash_attn_varlen_forward(q, k, v, *lengths, **options):
    output, lse = ManyBlocks().forward(q, k, v, *as_documented(lengths, **options))
    return output, lse.T.contiguous(), None, None


def _flash_attn_varlen_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *lengths, deterministic, **options):
    assert softmax_lse.is_contiguous()
    grads = ManyBlocks().backward(dout, q, k, v, out, softmax_lse.T, *as_documented(lengths, **options))
    for place, grad in zip((dq, dk, dv), grads, strict=True):
        place.copy_(grad)


@pytest.mark.parametrize("window", [None, 5])
def test_torchs_own_kernel_accepts_the_calls(window):
    meta = torch.device("meta")  # Runs torch's checks of arguments and shapes, with no GPU.
    q, k, v = (torch.empty(20, heads, 64, device=meta, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2))
    TreeAttention(pack_groups([(9, [4, 7])]).segments, TORCH_FLASH)(q, k, v, 0.125, window, 0).sum().backward()
    assert (q.grad.shape, k.grad.shape) == (q.shape, k.shape)


class AlwaysCausal(ManyBlocks):
    def blocks(self, call):
        return super().blocks(replace(call, causal=True))


class WideWindowWhenLong(ManyBlocks):
    def blocks(self, call):
        return super().blocks(replace(call, window=call.window and call.window + (call.lengths[2] > 128)))


class MixedUpLogSumExp(ManyBlocks):
    def forward(self, *arguments):
        output, lse = super().forward(*arguments)
        return output, lse.T.reshape(lse.shape)


class HalfTheKeysGradient(ManyBlocks):
    def backward(self, *arguments):
        dq, dk, dv = super().backward(*arguments)
        return dq, dk / 2, dv


class NoSoftCap(ManyBlocks):
    def forward(self, q, k, v, call, scoring):
        return super().forward(q, k, v, call, Scoring(scoring.scale))


class NotANumber(ManyBlocks):
    def forward(self, *arguments):
        return tuple(each * torch.nan for each in super().forward(*arguments))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (AlwaysCausal, "the output, for a prompt of 9 tokens and no window"),
        (WideWindowWhenLong, "a prompt of 200 tokens and a window of 140"),
        (MixedUpLogSumExp, "the output"),
        (HalfTheKeysGradient, "the keys' gradient"),
        (NoSoftCap, "a soft cap"),
        (NotANumber, "the output"),
    ],
)
def test_a_kernel_is_checked_on_long_sequences_and_in_its_gradients(kernel, message):
    with pytest.raises(HpoError, match=message):
        check_kernel(kernel(), CPU, torch.float32)


def test_rounding_to_bfloat16_stays_far_within_the_checks_tolerance(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_TOLERANCE", 0.015)
    check_kernel(CPU_FLASH, CPU, torch.bfloat16)
    monkeypatch.setattr(kernel_choice, "_TOLERANCE", 0.001)
    with pytest.raises(HpoError, match="disagrees"):
        check_kernel(CPU_FLASH, CPU, torch.bfloat16)


def test_the_check_runs_wherever_a_layer_is_first_called():
    unchecked = [CPU_FLASH]

    def layer(states):
        if unchecked:  # As with `best_kernel`, the layer's recomputation does not check again.
            check_kernel(unchecked.pop(), CPU, torch.float32)
        return states.exp()

    states = torch.zeros(2, requires_grad=True)
    checkpoint(layer, states, use_reentrant=False).sum().backward()
    assert states.grad.tolist() == [1, 1]
    with torch.inference_mode(), pytest.raises(HpoError, match="the keys' gradient"):
        check_kernel(HalfTheKeysGradient(), CPU, torch.float32)


WORKING = f"from {__name__} import _flash_attn_varlen_forward, _flash_attn_varlen_backward\n"
FORWARD = "def _flash_attn_varlen_forward(q, *_, **__): "


@pytest.mark.parametrize(
    ("source", "chosen", "warning"),
    [
        (None, TORCH_FLASH, None),  # flash-attn-4 installs only a subpackage.
        ("raise ImportError('undefined symbol: _ZN3c10')", TORCH_FLASH, "undefined symbol"),
        ("import flash_attn_2_cuda", TORCH_FLASH, "flash_attn_2_cuda"),
        (f"{FORWARD}raise RuntimeError('no kernel image')", TORCH_FLASH, "kernel image"),
        (f"{WORKING}{FORWARD}return q, q[..., 0].T", TORCH_FLASH, "disagrees"),
        (WORKING, FLASH_ATTN, None),
    ],
)
def test_flash_attn_is_used_only_if_it_works(monkeypatch, tmp_path, caplog, source, chosen, warning):
    def on_the_cpu(kernel, *_):
        checked.append(kernel)
        check_kernel(CPU_FLASH if kernel is TORCH_FLASH else kernel, CPU, torch.float32)

    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    if source:
        (tmp_path / "flash_attn" / "flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(kernel_choice, "check_kernel", on_the_cpu)
    checked = []
    try:
        assert best_kernel.__wrapped__(torch.device("cuda"), torch.bfloat16) is chosen is checked[-1]
    finally:
        for name in ("flash_attn", "flash_attn.flash_attn_interface"):
            sys.modules.pop(name, None)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("best", "head_size", "has_softcap", "chosen"),
    [
        (TORCH_FLASH, 256, False, TORCH_FLASH),
        (TORCH_FLASH, 128, True, PRODUCTS),
        (FLASH_ATTN, 128, True, FLASH_ATTN),
        (FLASH_ATTN, 512, False, PRODUCTS),
    ],
)
def test_products_serve_where_the_fused_kernel_cannot(monkeypatch, best, head_size, has_softcap, chosen):
    monkeypatch.setattr(kernel_choice, "best_kernel", lambda *_: best)
    assert kernel_for(SimpleNamespace(type="cuda"), torch.bfloat16, head_size, has_softcap) is chosen


@needs_gpu
@pytest.mark.parametrize("window", [None, 100])
def test_the_best_gpu_kernel_equals_plain_products(window):
    segments, device = pack_groups([(700, [130, 1, 300]), (3, [40])]).segments, torch.device("cuda")
    q, k, v = (torch.randn(1174, h, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for h in (4, 2, 2))
    got, want = (TreeAttention(segments, kernel)(q, k, v, 0.125, window, 0) for kernel in (kernel_for, PRODUCTS))
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.03)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (q, k, v), q.detach()) for x in (got, want)), atol=0.15, rtol=0.05
    )


def test_the_attention_of_earlier_releases_still_works():
    from hpo.models import attention_blocks, attention_varlen

    def top_left(q, k, v, sequences, scale, window):
        return attention_varlen.sdpa_kernel(q, k, v, sequences, scale, 1)

    segments, (q, k, v) = pack_groups([(9, [4, 7])]).segments, torch.randn(3, 20, 2, 8)
    want = TreeAttention(segments, PRODUCTS)(q, k, v, 0.3, 5, 0)
    for attention in (attention_blocks.BlockAttention(segments), attention_varlen.VarlenAttention(segments, CPU)):
        torch.testing.assert_close(attention(q, k, v, 0.3, 5, 0), want)
    attention_varlen.check_kernel(attention_varlen.best_kernel(CPU, torch.float32), CPU, torch.float32)
    with pytest.raises(HpoError, match="top_left disagrees"):
        attention_varlen.check_kernel(top_left, CPU, torch.float32)
