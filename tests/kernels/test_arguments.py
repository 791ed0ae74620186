"""What every back end refuses: arguments that do not fit, and second derivatives."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from sb3_stateful import kernels
from sb3_stateful.kernels import reference
from sb3_stateful.kernels.cpu.ppo_loss import FusedLoss
from sb3_stateful.kernels.cuda import cudnn
from sb3_stateful.kernels.cuda.self_check import results_and_gradients
from tests.kernels import cuda_cases as cases

INPUTS = {"spiking": cases.spiking_inputs, "affine": cases.affine_inputs}
INPUTS |= {name: partial(cases.gated_inputs, name) for name in ("lstm", "gru")}
SPOILERS = {
    "shorter": (lambda tensor: tensor[:-1], r"must have shape \[.*\], but has \["),
    "narrower": (lambda tensor: tensor[..., :1], r"must have shape \[.*\], but has \["),
    "float64": (torch.Tensor.double, "input is torch.float32 on cpu, but .* is torch.float64"),
    "elsewhere": (lambda tensor: tensor.to("meta"), "input is torch.float32 on cpu, but .* on meta"),
}


def with_each_tensor_spoiled(arguments, spoil):
    leaves, structure = tree_flatten(arguments)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            yield tree_unflatten([*leaves[:index], spoil(leaf), *leaves[index + 1 :]], structure)


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", INPUTS)
def test_a_scan_refuses_any_tensor_that_does_not_fit(name, spoiler, steps):
    (x, *rest), (spoil, message) = INPUTS[name](steps=steps), SPOILERS[spoiler]
    for spoiled in with_each_tensor_spoiled(rest, spoil):
        with pytest.raises(ValueError, match=message):
            getattr(kernels, name)(x, cases.some_starts(x), *spoiled)


@pytest.mark.parametrize("name", INPUTS)
def test_a_scan_refuses_starts_of_another_length(name):
    x, *rest = INPUTS[name]()
    with pytest.raises(ValueError, match=r"starts of shape \[T, B\].*\[5, 2\]"):
        getattr(kernels, name)(x, cases.some_starts(x)[1:], *rest)


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_linear_refuses_a_weight_or_a_bias_that_does_not_fit(spoiler):
    spoil, message = SPOILERS[spoiler]
    for spoiled in with_each_tensor_spoiled([torch.randn(64, 128), torch.randn(64)], spoil):
        with pytest.raises(ValueError, match=message):
            kernels.linear(torch.randn(16, 8, 128), *spoiled)


def test_the_loss_refuses_any_column_of_another_length():
    for *outputs, targets in with_each_tensor_spoiled([*torch.rand(3, 9), tuple(torch.rand(5, 9))], lambda t: t[:4]):
        with pytest.raises(ValueError, match=r"one entry per row.*\[4\]"):
            FusedLoss.apply(*outputs, targets, (0.2, 0.2, 0.1, 0.5))


@pytest.mark.parametrize("missing", ["bias_ih", "bias_hh"])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_gated_scan_with_one_bias_equals_the_reference(name, missing):
    *inputs, weights = INPUTS[name]()
    inputs.append(weights._replace(**{missing: None}))
    actual = results_and_gradients(getattr(kernels, name), inputs, cases.some_starts(inputs[0]), cases.CPU)
    cases.assert_equals_reference(name, inputs, actual)


def gradient_with_a_graph(scan, inputs):
    x, *rest = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, inputs)
    return torch.autograd.grad(tree_leaves(scan(x, cases.some_starts(x), *rest))[0].sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(("module", "name"), [*((kernels, name) for name in INPUTS), (cudnn, "lstm"), (cudnn, "gru")])
def test_a_second_derivative_through_a_scan_is_refused_and_the_reference_has_one(module, name):
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient_with_a_graph(getattr(module, name), INPUTS[name]())
    assert gradient_with_a_graph(getattr(reference, name), INPUTS[name]()).requires_grad


def test_a_second_derivative_through_the_loss_is_refused():
    outputs = torch.rand(3, 9, requires_grad=True)
    loss, _ = FusedLoss.apply(*outputs, tuple(torch.rand(5, 9)), (0.2, 0.2, 0.1, 0.5))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, outputs, create_graph=True)


@pytest.mark.parametrize("squash", [torch.clone, torch.tanh])
def test_a_second_derivative_through_linear_equals_torchs(squash):
    sources = [torch.randn(shape, requires_grad=True) for shape in [(16, 8, 128), (64, 128), (64,)]]

    def gradient_of_penalty(linear):
        gradients = torch.autograd.grad(squash(linear(*sources) / 10).sum(), sources, create_graph=True)
        penalty = sum(gradient.square().mean() for gradient in gradients)
        return torch.autograd.grad(penalty, sources, materialize_grads=True)

    expected = gradient_of_penalty(torch.nn.functional.linear)
    torch.testing.assert_close(gradient_of_penalty(kernels.linear), expected, rtol=1e-3, atol=1e-4)
    assert expected[1].any()
