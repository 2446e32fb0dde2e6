"""flash-linear-attention is used only after it has matched the torch form."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hpo.errors import HpoError
from hpo.recurrent import delta_rule
from hpo.recurrent.delta_rule import check_kernel, fla_kernel
from hpo.recurrent.torch_form import torch_kernel
from tests.support import fake_fla
from tests.support.fake_fla import chunk_gated_delta_rule as working
from tests.support.plain import needs_gpu

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHAPE = 2, 16, 8


def loses_the_state(initial_state, **others):
    return working(initial_state=0 * initial_state, **others)


def mixes_up_the_states(initial_state, **others):
    return working(initial_state=initial_state.flip(0), **others)


def half_the_states_gradient(initial_state, **others):
    return working(initial_state=(initial_state + initial_state.detach()) / 2, **others)


def no_gradient_from_the_final_state(**arguments):
    output, states = working(**arguments)
    return output, states.detach() + 0 * states


def not_a_number(**arguments):
    return tuple(result * torch.nan for result in working(**arguments))


def does_not_compile(**arguments):
    raise RuntimeError("Triton cannot compile this")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (loses_the_state, "the output"),
        (mixes_up_the_states, "the output"),
        (half_the_states_gradient, "the gradient of the initial states"),
        (no_gradient_from_the_final_state, "the gradient of the keys"),
        (not_a_number, "the output"),
    ],
)
def test_a_faulty_kernel_is_caught(function, message):
    with fake_fla.installed(function), pytest.raises(HpoError, match=message):
        check_kernel(fla_kernel, CPU, torch.float32, *SHAPE)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_the_call_means_the_right_thing_and_rounding_stays_far_within_the_tolerance(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(delta_rule, "_TOLERANCE", tolerance)
    with fake_fla.installed():
        check_kernel(fla_kernel, CPU, dtype, *SHAPE)
        monkeypatch.setattr(delta_rule, "_TOLERANCE", tolerance / 1000)
        with pytest.raises(HpoError, match="disagrees"):
            check_kernel(fla_kernel, CPU, dtype, *SHAPE)


@pytest.mark.parametrize(
    ("function", "chosen", "warning"),
    [
        (working, fla_kernel, None),
        (None, torch_kernel, "pip install 'hpo[linear-attention]'"),
        (does_not_compile, torch_kernel, "Triton cannot compile this"),
        (loses_the_state, torch_kernel, "disagrees"),
    ],
)
def test_a_gpu_falls_back_to_torch_with_one_warning(monkeypatch, caplog, function, chosen, warning):
    monkeypatch.setattr(delta_rule, "check_kernel", lambda kernel, _, *others: check_kernel(kernel, CPU, *others))
    with fake_fla.installed(function):
        assert {delta_rule.best_kernel(GPU, torch.bfloat16, heads, 16, 8) for heads in (1, 2)} == {chosen}
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(("device", "dtype"), [(CPU, torch.bfloat16), (GPU, torch.float32)])
def test_a_cpu_and_float32_never_try_the_package(caplog, device, dtype):
    with fake_fla.installed(does_not_compile):
        assert delta_rule.best_kernel(device, dtype, *SHAPE) is torch_kernel
    assert not caplog.messages


def test_the_check_runs_wherever_a_layer_is_first_called():
    unchecked = [torch_kernel]

    def layer(states):
        if unchecked:  # As with `best_kernel`, the layer's recomputation does not check again.
            check_kernel(unchecked.pop(), CPU, torch.float32, *SHAPE)
        return states.exp()

    states = torch.zeros(2, requires_grad=True)
    checkpoint(layer, states, use_reentrant=False).sum().backward()
    assert states.grad.tolist() == [1, 1]
    with fake_fla.installed(half_the_states_gradient), torch.inference_mode(), pytest.raises(HpoError, match="states"):
        check_kernel(fla_kernel, CPU, torch.float32, *SHAPE)


@needs_gpu
def test_the_real_package_passes_the_check():
    pytest.importorskip("fla")
    assert delta_rule.best_kernel(GPU, torch.bfloat16, 16, 128, 128) is fla_kernel
