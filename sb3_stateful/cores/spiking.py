"""Layers of Linear synapses and spiking neurons, one tick per step."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful._values import is_none, positive_int
from sb3_stateful.cores.base import FusedCore, State, Unrolled, layer_sizes
from sb3_stateful.cores.quantized import bit_count
from sb3_stateful.cores.spikes import spike_stats
from sb3_stateful.cores.spiking_layer import Decay, Positive, SpikingLayer, is_scannable
from sb3_stateful.kernels import Neuron, NeuronState


class SpikingCore(FusedCore):
    """Linear layers, each followed by leaky integrate-and-fire neurons. The output is the last one's spikes.

    With the same settings, the spikes and gradients are those of snntorch's ``Leaky``, ``Synaptic``
    (``alpha`` given), ``RLeaky`` (``recurrent``) or ``RSynaptic`` (both). The state holds, for each layer
    in turn, the membrane, then the synaptic current, the last spikes and the adaptation where those are used.
    ``stats`` holds each layer's spikes, as ``"spikes/layer_0"``, ``"spikes/layer_1"`` and so on.

    :param input_size: The number of features in each input.
    :param hidden_size: The number of neurons in each layer, or a list with one number per layer.
    :param n_layers: The number of layers, if ``hidden_size`` is a single number.
    :param recurrent: Whether each layer also hears its own last spikes. Most memory tasks need this.
    :param beta: The share of the membrane's voltage that is left after a tick. A pair ``(low, high)``
        spreads it evenly over each layer's neurons, and a longer list gives each its own.
    :param alpha: The same for the synaptic current. ``None`` sends the input straight to the membrane.
    :param threshold: The voltage above which a neuron fires: one number, or one for each of a layer's neurons.
    :param learn_beta: Whether each neuron learns its own ``beta``, which stays inside (0, 1).
    :param learn_alpha: The same for ``alpha``.
    :param learn_threshold: Whether each neuron learns its own threshold, which stays positive.
    :param reset_mechanism: What a spike does to the membrane: ``"subtract"`` the threshold, ``"zero"`` it,
        or ``"none"``.
    :param reset_delay: Whether the reset comes at the next tick, rather than at once.
    :param detach_reset: Whether to keep gradients out of the reset. ``None`` follows snntorch, which
        detaches a delayed reset and not an immediate one.
    :param surrogate: The spike's gradient: ``"atan"``, ``"fast_sigmoid"``, ``"sigmoid"`` or ``"rectangular"``.
    :param surrogate_width: How far from the threshold gradients pass. It is ``2 / alpha`` of snntorch's
        ``atan``, ``1 / slope`` of its sigmoids, and the whole width of the rectangle.
    :param adaptation: A slow variable in each neuron, with learned constants. ``"threshold"`` is ALIF, whose threshold
        rises after a spike. ``"current"`` is adLIF, whose current follows the voltage and the spikes, so it can ring.
    :param weight_bits: Rounds each matrix of weights to signed integers of this many bits, times one step, in training
        as in acting. ``None`` leaves them as they are.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int | Sequence[int] = 128,
        n_layers: int = 1,
        recurrent: bool = False,
        beta: float | Sequence[float] = 0.8,
        alpha: float | Sequence[float] | None = None,
        threshold: float | Sequence[float] | Tensor = 1.0,
        learn_beta: bool = False,
        learn_alpha: bool = False,
        learn_threshold: bool = False,
        reset_mechanism: str = "subtract",
        reset_delay: bool = True,
        detach_reset: bool | None = None,
        surrogate: str = "atan",
        surrogate_width: float = 1.0,
        adaptation: str | None = None,
        weight_bits: int | None = None,
    ) -> None:
        super().__init__(input_size)
        if learn_alpha and alpha is None:
            raise ValueError("learn_alpha needs a synaptic current. Give alpha a value to start from.")
        adaptation = None if is_none(adaptation) else adaptation
        weight_bits = bit_count("weight_bits", weight_bits)
        detach = reset_delay if detach_reset is None else detach_reset
        neuron = Neuron(reset_mechanism, bool(reset_delay), bool(detach), surrogate, surrogate_width, adaptation)
        layers = [
            SpikingLayer(
                n_in,
                n_out,
                neuron,
                beta=Decay("beta", beta, n_out, learn_beta),
                alpha=None if alpha is None else Decay("alpha", alpha, n_out, learn_alpha),
                threshold=Positive("threshold", threshold, n_out, learn_threshold),
                recurrent=recurrent,
                weight_bits=weight_bits,
            )
            for n_in, n_out in _sizes(self.input_size, hidden_size, n_layers)
        ]
        self.layers = nn.ModuleList(layers)
        self._weight_bits = weight_bits
        self.output_size = layers[-1].linear.out_features
        # These say which parts of a NeuronState are used.
        self._parts = (True, alpha is not None, bool(recurrent or adaptation), adaptation is not None)
        self.state_shapes = [(layer.linear.out_features,) for layer in layers for _ in range(sum(self._parts))]

    @property
    def weight_bits(self) -> int | None:
        """It cannot be set. To quantise a trained model, build another with it, and call ``set_parameters``."""
        return self._weight_bits

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        new_state: list[Tensor] = []
        for layer, layer_state in self._layers_with(state):
            x, layer_state = layer(x, layer_state)
            new_state += (part for part in layer_state if part is not None)
        return x, tuple(new_state)

    def _can_scan(self) -> bool:
        return all(map(is_scannable, self.layers))

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        new_state: list[Tensor] = []
        spikes = []
        for layer, layer_state in self._layers_with(state):
            x, layer_state = kernels.spiking(layer.linear(x), starts, layer_state, layer.weights(), layer.neuron)
            new_state += (part for part in layer_state if part is not None)
            spikes.append(x)
        return Unrolled(x, tuple(new_state), spike_stats(spikes))

    def spiking_layers(self) -> Iterable[nn.Module]:
        return self.layers

    def _layers_with(self, state: State) -> list[tuple[Any, NeuronState]]:
        parts = iter(state)
        states = [NeuronState._make(next(parts) if is_used else None for is_used in self._parts) for _ in self.layers]
        return list(zip(self.layers, states, strict=True))


def _sizes(input_size: int, hidden_size: int | Sequence[int], n_layers: int) -> list[tuple[int, int]]:
    if not isinstance(hidden_size, Sequence | np.ndarray):
        return layer_sizes(input_size, hidden_size, n_layers)
    if not len(hidden_size) or n_layers not in (1, len(hidden_size)):
        raise ValueError(f"hidden_size={hidden_size!r} must list one width for each layer, but {n_layers=}.")
    return list(itertools.pairwise([input_size, *(positive_int("hidden_size", size) for size in hidden_size)]))
