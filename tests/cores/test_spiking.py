import numpy as np
import pytest
import torch

from sb3_stateful.cores import SpikingCore, check_core
from sb3_stateful.kernels.neuron import SURROGATES
from tests.grids import covering

RESETS = [("subtract", True), ("subtract", False), ("zero", True), ("zero", False), ("none", True)]


def unroll(core, x):
    return core.unroll(x, core.initial_state(x.shape[1]), torch.zeros(x.shape[:2]))


def single_neuron(**options):
    core = SpikingCore(1, 1, **options)
    with torch.no_grad():
        core.layers[0].linear.weight.fill_(1)
        core.layers[0].linear.bias.zero_()
    return core


@pytest.mark.parametrize(
    ("options", "expected"),
    [  # Each comment lists the voltages.
        ({}, [0, 1, 0, 0, 1, 0]),  # 0.8, 1.2, 0.4, 1.0, 1.3, 0.45
        ({"reset_delay": False}, [0, 1, 0, 1, 0, 1]),  # 0.8, 1.2, 0.9, 1.25, 0.925, 1.26
        ({"reset_mechanism": "zero"}, [0, 1, 0, 1, 0, 1]),  # 0.8, 1.2, 0.8, 1.2
        ({"reset_mechanism": "none"}, [0, 1, 1, 1, 1, 1]),  # 0.8, 1.2, 1.4
        ({"alpha": 0.5, "threshold": 2.0, "reset_mechanism": "none"}, [0, 0, 1, 1, 1, 1]),  # 0.8, 1.6, 2.2
    ],
)
def test_a_steady_input_gives_the_spikes_of_the_equations(options, expected):
    spikes = unroll(single_neuron(beta=0.5, **options), torch.full((6, 1, 1), 0.799)).output
    assert spikes.flatten().tolist() == expected


@pytest.mark.parametrize(("reset", "delay"), RESETS)
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.slow
def test_every_layer_starts_at_a_healthy_rate(reset, delay, recurrent):
    inputs = torch.randn(40, 4, 20), (torch.rand(40, 4, 20) < 0.1).float()
    for beta, alpha, threshold in covering([0, 0.5, 0.95, 1], [None, 0.5, 0.95, 1], [0.1, 5.0]):
        core = SpikingCore(20, 48, 6, recurrent, beta, alpha, threshold, reset_mechanism=reset, reset_delay=delay)
        with torch.no_grad():
            rates = [float(spikes.mean()) for x in inputs for spikes in unroll(core, x).stats.values()]
        assert min(rates) > 0.02 and max(rates) < 0.7, (beta, alpha, threshold, rates)


@pytest.mark.parametrize(("reset", "delay"), RESETS)
@pytest.mark.parametrize("detach", [False, True])
def test_a_core_that_learns_everything_keeps_the_invariants(reset, delay, detach):
    learned = {"learn_beta": True, "learn_alpha": True, "learn_threshold": True}
    resets = {"reset_mechanism": reset, "reset_delay": delay, "detach_reset": detach}
    check_core(SpikingCore(5, [12, 7], recurrent=True, beta=(0.2, 0.9), alpha=0.5, **learned, **resets))


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "reference"])
def test_a_voltage_far_from_threshold_has_a_finite_gradient(surrogate, dtype):
    core = single_neuron(surrogate=surrogate, surrogate_width=0.04, learn_beta=True, detach_reset=False).to(dtype)
    x = torch.tensor([-1e20, -1e4, -4, 1.0, 4, 1e4, 1e20], dtype=dtype).view(1, -1, 1).repeat(2, 1, 1).requires_grad_()
    unroll(core, x).output.sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *core.parameters()))
    assert x.grad[0].argmax() == 3  # That input is at the threshold.


@pytest.mark.parametrize(("start", "push"), [(1.0, 1), (0.0, -1)])
def test_a_learned_decay_stays_inside_the_unit_interval_and_can_come_back(start, push):
    layer = SpikingCore(1, 1, beta=start, learn_beta=True).layers[0]
    optimizer = torch.optim.Adam(layer.parameters(), 0.3, betas=(0.5, 0.9))
    for direction in [push] * 10 + [-push] * 100:
        optimizer.zero_grad()
        (-direction * layer.weights().beta).sum().backward()
        optimizer.step()
        assert 0 < layer.weights().beta < 1
    assert abs(layer.weights().beta - start) > 0.9


def test_a_learned_threshold_stays_positive():
    layer = SpikingCore(1, 1, threshold=0.1, learn_threshold=True).layers[0]
    layer.weights().threshold.sum().backward()
    torch.optim.SGD(layer.parameters(), 10).step()
    assert 0 < layer.weights().threshold < 0.1


def test_two_cores_used_in_turn_do_not_affect_each_other():
    first, second = SpikingCore(3, 16, recurrent=True), SpikingCore(3, 16, recurrent=True)
    x, starts = torch.randn(8, 2, 3), torch.zeros(4, 2)
    alone = unroll(first, x).output
    state = first.unroll(x[:4], first.initial_state(2), starts).state
    second.unroll(x[:4], second.initial_state(2), torch.ones(4, 2))
    assert torch.equal(first.unroll(x[4:], state, starts).output, alone[4:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 1.5}, r"beta must be a number in \[0, 1\]"),
        ({"beta": "fast"}, r"beta must be a number in \[0, 1\]"),
        ({"alpha": (0.1, 0.2, 0.3)}, "alpha must be"),
        ({"learn_alpha": True}, "Give alpha a value"),
        ({"threshold": 0}, "threshold must be above 0"),
        ({"reset_mechanism": "soft"}, "reset_mechanism must be one of"),
        ({"surrogate": "triangle"}, "surrogate must be one of"),
        ({"surrogate_width": -1}, "surrogate_width must be above 0"),
        ({"hidden_size": [8, 8], "n_layers": 3}, "one width for each layer"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        SpikingCore(3, **options)


def test_options_may_be_numpy_values():
    core = SpikingCore(3, np.array([8, 4]), beta=np.array([0.2, 0.8]), alpha=np.float32(0.5))
    assert core.layers[1].weights().beta.tolist() == pytest.approx([0.2, 0.4, 0.6, 0.8])


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_each_neuron_may_have_a_threshold_and_a_decay_of_its_own(kind):
    thresholds, betas = [0.5, 1.0, 2.0], [0.0, 1.0, 0.5]
    core, x = SpikingCore(1, 3, beta=kind(betas), threshold=kind(thresholds)), torch.rand(12, 1, 1)
    with torch.no_grad():
        core.layers[0].linear.weight.fill_(1), core.layers[0].linear.bias.zero_()
    alone = [unroll(single_neuron(beta=b, threshold=t), x).output for b, t in zip(betas, thresholds, strict=True)]
    assert torch.equal(unroll(core, x).output, torch.cat(alone, 2))
    with pytest.raises(ValueError, match="one for each of the 4 neurons"):
        SpikingCore(1, 4, threshold=kind(thresholds))
