"""ALIF and adLIF, against their equations written out for one neuron at a time."""

import numpy as np
import pytest
import torch

from sb3_stateful.cores import SpikingCore, check_core
from sb3_stateful.kernels.neuron import RESET_MECHANISMS
from tests.cores.test_spiking import single_neuron, unroll
from tests.grids import covering

KINDS = ["threshold", "current"]


def alif(drive, beta, threshold, decay, jump, _):
    """Bellec et al.: a spike lifts the threshold, and the next tick subtracts the resting one."""
    voltage = lift = spike = 0
    for x in drive:
        voltage = beta * voltage + x - threshold * spike
        spike = float(voltage > threshold + lift)
        lift = decay * lift + jump * spike
        yield spike


def adlif(drive, beta, threshold, decay, jump, coupling):
    """Baronig et al.: the membrane is reset to zero at once, and the current follows its new value."""
    voltage = current = 0
    for x in drive:
        voltage = beta * voltage + x - current
        spike = float(voltage > threshold)
        voltage *= 1 - spike
        current = decay * current + coupling * voltage + jump * spike
        yield spike


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "reference"])
@pytest.mark.parametrize(
    ("equations", "options"),
    [
        (alif, {"adaptation": "threshold"}),
        (adlif, {"adaptation": "current", "reset_mechanism": "zero", "reset_delay": False}),
    ],
)
def test_spikes_are_those_of_the_papers_equations(equations, options, dtype):
    core, x = SpikingCore(3, 12, beta=(0.5, 0.95), threshold=0.8, **options).to(dtype), torch.randn(60, 1, 3).to(dtype)
    layer = core.layers[0].requires_grad_(False)
    layer.adaptation.jump.log += 2
    constants = np.array([layer.beta(), layer.threshold(), *layer.weights().adaptation]).T
    drives = layer.linear(x)[:, 0].T.tolist()
    expected = [list(equations(drive, *own)) for drive, own in zip(drives, constants.tolist(), strict=True)]
    unadapted = [
        list(equations(drive, *own[:2], 0, 0, 0)) for drive, own in zip(drives, constants.tolist(), strict=True)
    ]
    assert unroll(core, x).output[:, 0].T.tolist() == expected != unadapted


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reset", RESET_MECHANISMS)
@pytest.mark.slow
def test_every_adaptive_neuron_is_fused_correctly(reset, kind):
    for recurrent, synaptic, delay, detach in covering(*[[False, True]] * 4, strength=3):
        options = {"reset_mechanism": reset, "reset_delay": delay, "detach_reset": detach, "recurrent": recurrent}
        options |= {"alpha": 0.6 if synaptic else None, "learn_beta": True, "learn_threshold": True}
        check_core(SpikingCore(4, 9, adaptation=kind, **options))


def voltages_after_a_pulse(core, n_ticks):
    state, voltages = core.initial_state(1), []
    for t in range(n_ticks):
        _, state = core.step(torch.full((1, 1), 0.01 * (t == 0)), state)
        voltages.append(state[0].item())
    return np.array(voltages)


@pytest.mark.parametrize("coupling", [-3.0, 0.0, 3.0])
@torch.no_grad()
def test_an_adlif_neuron_rings_at_the_frequency_of_the_formula_and_never_grows(coupling):
    core = single_neuron(beta=1.0, adaptation="current")
    adaptation = core.layers[0].adaptation
    adaptation.decay.logit.fill_(30), adaptation.coupling.logit.fill_(coupling)
    voltages = voltages_after_a_pulse(core, 400)
    angle = np.arccos(1 - core.layers[0].weights().adaptation[2].item() / 2)
    assert np.count_nonzero(np.diff(voltages > 0)) == pytest.approx(400 * angle / np.pi, abs=2)
    assert np.abs(voltages[-100:]).max() <= 1.02 * np.abs(voltages[:100]).max()


def test_an_unknown_kind_is_named_and_yamls_none_is_none():
    with pytest.raises(ValueError, match="adaptation must be one of"):
        SpikingCore(3, adaptation="alif")
    assert SpikingCore(3, adaptation="None").state_shapes == SpikingCore(3).state_shapes
