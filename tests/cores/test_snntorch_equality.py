"""Both spiking cores against snntorch itself, run in a loop as its documentation does."""

import itertools

import pytest
import snntorch as snn
import torch
from snntorch import surrogate
from torch import nn

from sb3_stateful.cores import Core, SnnTorchCore, SpikingCore
from tests.grids import in_turns

STEPS, BATCH, INPUTS, WIDTH = 12, 3, 4, 6
RESETS = ["subtract", "zero", "none"]
SURROGATES = {"atan": surrogate.atan(4.0), "fast_sigmoid": surrogate.fast_sigmoid(2), "sigmoid": surrogate.sigmoid(2)}
SURROGATE_WIDTH = 0.5  # All three have this width.
FUSED = {
    "Leaky": lambda **options: snn.Leaky(0.8, **options),
    "Synaptic": lambda **options: snn.Synaptic(0.6, 0.8, learn_alpha=True, **options),
    "RLeaky": lambda **options: snn.RLeaky(0.8, linear_features=WIDTH, **options),
    "RSynaptic": lambda **options: snn.RSynaptic(0.6, 0.8, linear_features=WIDTH, learn_alpha=True, **options),
}
OTHERS = {
    "Lapicque": lambda **options: snn.Lapicque(0.5, threshold=0.5, **options),
    "Alpha": lambda **options: snn.Alpha(0.8, 0.6, threshold=0.5, **options),
    "SLSTM": lambda **options: snn.SLSTM(WIDTH, WIDTH, threshold=0.1, **options),
}
# snntorch's RSynaptic has no immediate reset.
EQUATIONS = [case for case in itertools.product(FUSED, RESETS, [True, False]) if case[0] != "RSynaptic" or case[2]]
GRID = [(*equations, name) for equations, name in in_turns(EQUATIONS, SURROGATES)]


def make_layers(make_neuron, **options):
    linear = nn.Linear(INPUTS, WIDTH)
    nn.init.normal_(linear.weight, 0.3, 0.7)
    return nn.Sequential(linear, make_neuron(init_hidden=True, **options))


def fused_layers(kind, reset, delay, name):
    options = {"threshold": 0.9, "learn_beta": True, "learn_threshold": True, "spike_grad": SURROGATES[name]}
    return make_layers(FUSED[kind], reset_mechanism=reset, reset_delay=delay, **options)


def run_natively(net, x):
    return torch.stack([net(x_now) for x_now in x])


def run_core(core, x, unroll=None):
    unroll = unroll or type(core).unroll
    return unroll(core, x, core.initial_state(BATCH), torch.zeros(STEPS, BATCH, dtype=torch.bool)).output


def spikes_and_gradients(run, parameters):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(STEPS, BATCH, INPUTS, generator=generator).requires_grad_()
    spikes = run(x).flatten(2)
    assert 0.02 < (spikes != 0).float().mean() < 0.98
    loss = (spikes * torch.randn(spikes.shape, generator=generator)).sum()
    return spikes.detach(), *torch.autograd.grad(loss, [x, *parameters])


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-5)


def assert_core_equals_net(net, fused):
    core = SnnTorchCore(INPUTS, net)
    assert core.fused == fused, core.reason
    expected = spikes_and_gradients(lambda x: run_natively(net, x), net.parameters())
    for unroll in (SnnTorchCore.unroll, Core.unroll):
        assert_same(
            spikes_and_gradients(lambda x, unroll=unroll: run_core(core, x, unroll), core.parameters()), expected
        )


@pytest.mark.parametrize(("kind", "reset", "delay", "name"), GRID)
def test_spiking_core_equals_snntorch(kind, reset, delay, name):
    linear, neuron = net = fused_layers(kind, reset, delay, name)
    options = {"recurrent": kind.startswith("R"), "alpha": 0.6 if "Synaptic" in kind else None, "threshold": 0.9}
    options |= {"reset_mechanism": reset, "reset_delay": delay, "surrogate": name, "surrogate_width": SURROGATE_WIDTH}
    core = SpikingCore(INPUTS, WIDTH, beta=0.8, **options)
    (layer,) = core.layers
    layer.linear.load_state_dict(linear.state_dict())
    pairs = [(layer.linear.weight, linear.weight), (layer.linear.bias, linear.bias)]
    if layer.recurrent is not None:
        nn.init.zeros_(neuron.recurrent.bias)
        layer.recurrent.weight = nn.Parameter(neuron.recurrent.weight.detach().clone())
        pairs.append((layer.recurrent.weight, neuron.recurrent.weight))
    for constant in ("beta", "threshold", "alpha"):
        if getattr(layer, constant) is not None:  # Both sides get one value per neuron.
            values = getattr(layer, constant)().requires_grad_()
            setattr(neuron, constant, nn.Parameter(values.detach().clone()))
            pairs.append((values, getattr(neuron, constant)))

    ours, theirs = zip(*pairs, strict=True)
    expected = spikes_and_gradients(lambda x: run_natively(net, x), theirs)
    for unroll in (SpikingCore.unroll, Core.unroll):
        assert_same(spikes_and_gradients(lambda x, unroll=unroll: run_core(core, x, unroll), ours), expected)


@pytest.mark.parametrize(("kind", "reset", "delay", "name"), GRID)
def test_a_fused_network_equals_snntorch(kind, reset, delay, name):
    assert_core_equals_net(fused_layers(kind, reset, delay, name), fused=True)


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("kind", OTHERS)
def test_a_network_of_other_neurons_equals_snntorch(kind, reset):
    assert_core_equals_net(make_layers(OTHERS[kind], reset_mechanism=reset), fused=False)


@pytest.mark.parametrize("reset", RESETS)
def test_a_convolutional_network_equals_snntorch(reset):
    neuron = snn.SConv2dLSTM(1, 2, 3, threshold=0.02, reset_mechanism=reset, init_hidden=True)
    assert_core_equals_net(nn.Sequential(nn.Unflatten(1, (1, 2, 2)), neuron), fused=False)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"beta": torch.linspace(0.2, 1.3, WIDTH), "learn_beta": True}, True),
        ({"beta": 1, "threshold": 2}, True),
        ({"beta": 0.8, "graded_spikes_factor": 2.0}, False),
        ({"beta": 0.8, "spike_grad": surrogate.straight_through_estimator()}, False),
        ({"beta": 0.8, "state_quant": lambda v: v + ((4 * v).round() / 4 - v).detach()}, False),
    ],
)
def test_a_neuron_option_keeps_its_meaning(options, fused):
    assert_core_equals_net(make_layers(snn.Leaky, **options), fused)


@pytest.mark.parametrize("weights", [0.4, torch.linspace(-1, 1, WIDTH)])
def test_one_to_one_recurrence_equals_snntorch(weights):
    assert_core_equals_net(make_layers(snn.RLeaky, beta=0.8, all_to_all=False, V=weights), fused=True)
