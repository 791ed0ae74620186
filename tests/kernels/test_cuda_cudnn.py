"""The cuDNN route. On CPU tensors the same packed call goes to torch's own LSTM and GRU."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_stateful.kernels import reference
from sb3_stateful.kernels.cuda import cudnn
from sb3_stateful.kernels.cuda.self_check import results_and_gradients
from tests.devices import DEVICES, OneDevice
from tests.kernels import cuda_cases as cases
from tests.processes import run_script

NAMES = ["lstm", "gru"]


def check(name, inputs, starts, device):
    actual = results_and_gradients(getattr(cudnn, name), inputs, starts, torch.device(device))
    cases.assert_equals_reference(name, inputs, actual, starts.cpu())


def test_the_plan_for_a_small_batch():
    starts = np.array([[0, 1], [0, 0], [0, 1], [1, 0]], bool)  # lengths 3 and 1 in env 0; 2 and 2 in env 1
    packing = cudnn.plan(starts, cases.CPU)
    assert packing.batch_sizes.tolist() == [4, 3, 1]
    assert packing.rows.tolist() == [0, 1, 5, 6, 2, 3, 7, 4]
    assert packing.rows[packing.positions].tolist() == list(range(8))
    assert (packing.sources.tolist(), packing.last.tolist()) == ([0, 2, 2, 2], [3, 2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_pattern_of_resets_equals_the_reference_loop(name, device):
    inputs = cases.gated_inputs(name, steps=3, n_envs=2)
    for flags in itertools.product([False, True], repeat=6):
        check(name, inputs, torch.tensor(flags).view(3, 2), device)


@pytest.mark.filterwarnings("error")  # cuDNN warns of weights that it has to copy.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("steps", "n_envs", "bias"), [(1, 4, True), (20, 1, True), (13, 7, False)])
@pytest.mark.parametrize("name", NAMES)
def test_other_shapes_equal_the_reference_loop(name, steps, n_envs, bias, device):
    inputs, starts = cases.gated_inputs(name, steps, n_envs, bias=bias), torch.rand(steps, n_envs) < 0.3
    check(name, inputs, starts.to(device), device)
    x, *rest = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    with torch.no_grad():
        actual = getattr(cudnn, name)(x, starts, *rest)
    expected = getattr(reference, name)(inputs[0], starts, *inputs[1:])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize("name", NAMES)
def test_the_route_reads_nothing_back_and_leaves_no_tensor_on_the_cpu(name):
    x, *rest = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.to("meta").requires_grad_(), cases.gated_inputs(name, 6, 3)
    )
    with OneDevice():
        getattr(cudnn, name)(x, cases.some_starts(x), *rest)[0].sum().backward()
    assert x.grad.is_meta


def test_a_second_backward_pass_gives_the_same_gradient():
    x, h, weights = cases.gated_inputs("gru", 6, 3)
    loss = cudnn.gru(x.requires_grad_(), cases.some_starts(x), h, weights).sum()
    node = loss.grad_fn.next_functions[0][0]
    while "InFullFloat32" not in node.name():
        node = node.next_functions[0][0]
    d_outputs = [torch.ones_like(output) for output in node.graph[1]]
    with torch.no_grad():
        torch.testing.assert_close(node.apply(*d_outputs)[1:], node.apply(*d_outputs)[1:])


def test_both_passes_run_without_tf32():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.tanh_, torch.ops.aten.tanh, torch.ops.aten.tanh_backward):
                seen.add(("backward" in str(func), torch.backends.cudnn.rnn.fp32_precision))
            return func(*args, **(kwargs or {}))

    seen, inputs = set(), cases.gated_inputs("gru", 6, 3)
    with Watch():
        results_and_gradients(cudnn.gru, inputs, cases.some_starts(inputs[0]), cases.CPU)
        with torch.no_grad():
            cudnn.gru(inputs[0], cases.some_starts(inputs[0]), *inputs[1:])
    assert seen == {(False, "ieee"), (True, "ieee")}
    assert torch.backends.cudnn.rnn.fp32_precision == "tf32"


SETTINGS = """
import contextlib, torch
from sb3_stateful.kernels.cuda.cudnn import full_float32
backends, cudnn = torch.backends, torch.backends.cudnn

def under_each_global_setting():
    before, seen = backends.fp32_precision, []
    for backends.fp32_precision in ("none", "ieee", "tf32", before):
        seen.append([level.fp32_precision for level in (cudnn, cudnn.rnn, cudnn.conv, backends.cuda.matmul)])
    return seen

for setting in ("pass", "backends.fp32_precision = 'tf32'", "cudnn.allow_tf32 = True", "cudnn.allow_tf32 = False"):
    exec(setting)
    before = under_each_global_setting()
    with contextlib.suppress(KeyError), full_float32():
        assert cudnn.rnn.fp32_precision != "tf32", setting
        raise KeyError
    assert under_each_global_setting() == before, setting
    backends.fp32_precision = "none"
"""


@pytest.mark.slow
def test_the_users_precision_settings_are_left_as_they_were():
    # This runs in a process of its own, because torch's default for these settings cannot be set again.
    run_script(SETTINGS)
