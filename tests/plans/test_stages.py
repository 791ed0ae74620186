"""Each operation that a plan computes itself gives what torch does, and a plan that would not is caught."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from sb3_stateful.kernels.cpu import formulas
from sb3_stateful.kernels.cpu.loops import SUM, folded, mapped, same
from sb3_stateful.kernels.cpu.programs import Bound, program
from sb3_stateful.plans import stages
from sb3_stateful.plans.memory import UnrecordableError
from tests.plans.plans import plan_of, replayed

FUNCTIONS = {
    "activations": lambda x: functional.silu(x) + x.relu() + x.tanh() + x.sigmoid(),
    "leaky_relu": lambda x: functional.leaky_relu(x) * functional.leaky_relu(x, 2.0),
    "softmax": lambda x: x.softmax(1) + x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1) + x.T.log_softmax(1).T,
    "extremes": lambda x: torch.minimum(x, -x / 2) + torch.maximum(x, -x / 2).clamp(min=1),
    "clamp": lambda x: x.clamp(-1, 2) + x.abs(),
    "powers": lambda x: x.square() + x**3 / 100 + (x.abs() + 1).sqrt() + (x.abs() + 1).log() + (x / 9).exp(),
    "sums": lambda x: x + x[2:].sum() + x[2:].mean(0) + x.sum(1, keepdim=True),
    "pieces": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1) + torch.stack([x[0], x[1]]).sum(0),
    "lerp": lambda x: torch.lerp(x, x.flatten()[2], x.sigmoid()),
    "huber": lambda x: functional.smooth_l1_loss(x, x.detach() / 2, reduction="none"),
    "where": lambda x: torch.where((x > 1) | ~(x > -1), x, 0.5 * x).masked_fill(x < -5, 3),
}


def with_gradient(function, x, weights):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y, x, weights)


@pytest.mark.parametrize("shape", [(8, 5), (35, 18)])
@pytest.mark.filterwarnings("error")
def test_common_operations_and_their_gradients_have_stages_that_equal_torch(shape):
    inputs = torch.randn(2, *shape) * 4
    inputs[0, 0, :5] = torch.tensor([0, -80, 80, -20, 20])
    inputs[0, 1, 0] = math.nan
    for name, function in FUNCTIONS.items():
        plan = plan_of(functools.partial(with_gradient, function), torch.zeros_like(inputs).unbind())
        expected = with_gradient(function, *inputs)
        torch.testing.assert_close(replayed(plan, *inputs), expected, equal_nan=True, rtol=1e-4, atol=1e-4, msg=name)
        assert not [call.function.name for call in plan.calls if isinstance(call.function, Bound)], name


@pytest.mark.parametrize(
    ("formula", "reference"),
    [(formulas.exp, np.exp), (formulas.log, np.log), (formulas.tanh, np.tanh), (formulas.sigmoid, torch.sigmoid)],
)
def test_elementary_functions_are_right_to_the_last_bits_over_all_floats(formula, reference):
    x = np.random.randint(2**32, size=50_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-90, 90, 9_999), [0, -0.0, np.inf, -np.inf, np.nan]], dtype=np.float32)
    out = np.empty_like(x)
    program([mapped(formula, out, x)])()
    with np.errstate(all="ignore"):
        expected = np.asarray(reference(torch.tensor(x).double()) if reference is torch.sigmoid else reference(x * 1.0))
        np.testing.assert_allclose(out, expected.astype(np.float32), rtol=5e-7, atol=1e-37)


def test_loops_over_any_strides_and_dtypes_equal_numpys():
    rng = np.random.default_rng(0)

    def array(shape, dtype):
        order = rng.permutation(len(shape))
        steps = rng.choice([1, 1, 2], len(shape))
        whole = rng.integers(0, 9, np.multiply(shape, steps)[order]).astype(dtype).transpose(order.argsort())
        return whole[tuple(slice(None, None, step) for step in steps)]

    for _ in range(40):
        shape = rng.choice([1, 2, 5, 16, 37], rng.integers(1, 4))
        some_axes = np.where(rng.random(len(shape)) < 0.5, 1, shape)
        x = array(shape, rng.choice([np.float32, np.uint8, np.int64]))
        y = array(some_axes, rng.choice([np.float32, bool]))
        out = array(shape, np.float32)
        total = array(some_axes, np.float32)
        program([mapped(formulas.maximum, out, x, y), *folded(SUM, same, total, x)])()
        np.testing.assert_array_equal(out, np.maximum(x, y))
        np.testing.assert_array_equal(total, x.sum(tuple(np.flatnonzero(some_axes == 1)), keepdims=True))


def test_a_kernel_that_raises_in_a_replay_raises_its_own_error():
    plan = plan_of(lambda x, index: x.gather(1, index), [np.zeros((1, 3), np.float32), np.zeros((1, 1), int)])
    with pytest.raises(IndexError, match="outside its space"):
        replayed(plan, 0, 3)


@pytest.mark.parametrize("function", [torch.tanh, lambda x: (2 * x / 2).tanh_()])
def test_a_stage_that_is_wrong_is_caught_and_torch_takes_its_place(function, monkeypatch):
    monkeypatch.setitem(stages._STAGES, "tanh", stages._STAGES["sigmoid"])
    x = torch.randn(2, 3)
    with pytest.warns(UserWarning, match="compiled tanh_? differs from torch's"):
        plan = plan_of(function, [x[0]])
    assert torch.equal(plan.result, x[0].tanh()) and torch.equal(replayed(plan, x[1]), x[1].tanh())


def test_a_plan_whose_calls_are_right_but_miss_a_write_is_caught_at_its_first_replay():
    def function(x):
        y = torch.empty_like(x)
        with torch._C._DisableTorchDispatch():
            y.copy_(x)
        return y + 1

    with pytest.warns(UserWarning, match="first replay differs"), pytest.raises(UnrecordableError):
        plan_of(function, [torch.randn(3)])


def test_terms_that_cancel_raise_no_alarm(recwarn):
    x = torch.randn(300, 40) * 1e4
    x -= x.mean(0)
    plan = plan_of(lambda x: (x.sum(0), torch.ones(1, 300) @ x), [x])
    assert not recwarn.list and not any(isinstance(call.function, Bound) for call in plan.calls)


@pytest.mark.parametrize("n_threads", [1, 2])
def test_a_plan_of_large_tensors_needs_the_memory_of_a_few(n_threads, monkeypatch):
    def function(x):
        for _ in range(40):
            x = (x * 0.5 + 1).abs()
        return x

    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    x = torch.randn(2, 2**20)  # The 120 results of each are 480 MB.
    plan = plan_of(function, [x[0]])
    assert plan.memory.n_bytes <= (3 if n_threads == 1 else 8) * x[0].nbytes
    torch.testing.assert_close(replayed(plan, x[1]), function(x[1]))
