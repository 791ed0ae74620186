"""Turning spikes back into numbers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful._options import option_names, reject_unknown
from sb3_stateful._values import positive_int
from sb3_stateful.cores.base import Core, FusedCore, State, Unrolled
from sb3_stateful.cores.quantized import bit_count, quantized
from sb3_stateful.cores.spiking import SpikingCore
from sb3_stateful.cores.spiking_layer import Decay, synapses


class Decoder(nn.Module):
    """Turns the last spiking layer's output into ``output_size`` numbers for each env step.

    A subclass sets ``neurons`` to a :class:`Core`, which runs at every tick and whose state the actor
    keeps. It writes ``forward``, from that core's output, ``[T, ticks, B, N]``, to ``[T, B, output_size]``.

    :param input_size: The number of neurons in the last spiking layer.
    :param output_size: The number of values to decode.
    """

    neurons: Core

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.output_size = output_size


class PopulationDecoder(Decoder):
    """Gives each output a population of spiking neurons, and an affine map of their firing rates.

    :param population_size: The number of neurons per output.
    :param neuron_options: Any of :class:`SpikingCore`'s options for those neurons.
    """

    def __init__(self, input_size: int, output_size: int, population_size: int = 10, **neuron_options: Any):
        super().__init__(input_size, output_size)
        size = positive_int("population_size", population_size)
        reject_unknown(type(self).__name__, neuron_options, ["population_size", *option_names(SpikingCore)[3:]])
        self.neurons = SpikingCore(input_size, output_size * size, 1, **neuron_options)
        # Each population's weights sum to zero, so that every output starts near zero.
        self.weight = nn.Parameter(torch.linspace(-1, 1, size).repeat(output_size, 1) / math.sqrt(size))
        self.bias = nn.Parameter(torch.zeros(output_size))

    def forward(self, spikes: Tensor) -> Tensor:
        return (spikes.mean(1).unflatten(-1, self.weight.shape) * self.readout()).sum(-1) + self.bias

    def readout(self) -> Tensor:
        """The weights as they are applied, ``[output_size, population_size]``."""
        return quantized(self.weight, getattr(self.neurons, "weight_bits", None))


class MembraneDecoder(Decoder):
    """Gives each output one neuron that never fires, and reads its voltage after the last tick.

    :param beta: The share of the voltage that is left after a tick, at first. It is learned.
    :param weight_bits: As in :class:`SpikingCore`.
    """

    def __init__(self, input_size: int, output_size: int, beta: float = 0.5, weight_bits: int | None = None) -> None:
        super().__init__(input_size, output_size)
        self.neurons = LeakyIntegrator(input_size, output_size, beta, bit_count("weight_bits", weight_bits))

    def forward(self, voltage: Tensor) -> Tensor:
        return voltage[:, -1]


class LeakyIntegrator(FusedCore):
    def __init__(self, input_size: int, output_size: int, beta: float, weight_bits: int | None) -> None:
        super().__init__(input_size)
        self.output_size = output_size
        self.state_shapes = [(output_size,)]
        self.weight_bits = weight_bits
        self.linear = synapses(nn.Linear, input_size, output_size, True, weight_bits)
        self.beta = Decay("beta", beta, output_size, learn=True)
        nn.init.orthogonal_(self.linear.weight, gain=0.1)
        nn.init.zeros_(self.linear.bias)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        voltage = self.beta() * state[0] + self.linear(x)
        return voltage, (voltage,)

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        voltage = kernels.affine(self.linear(x), starts, state[0], self.beta(), None)
        return Unrolled(voltage, (voltage[-1],), {})


DECODERS: dict[str, type[Decoder]] = {"population": PopulationDecoder, "membrane": MembraneDecoder}
