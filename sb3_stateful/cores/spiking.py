"""Layers of Linear synapses and spiking neurons, one tick per step."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful._values import positive_int
from sb3_stateful.cores.base import Core, FusedCore, State, Unrolled, layer_sizes
from sb3_stateful.cores.plain import is_plain
from sb3_stateful.kernels import Neuron, NeuronState, NeuronWeights
from sb3_stateful.kernels.arguments import check_parts

SPIKES = "spikes/"
"""The prefix of those keys of ``stats`` that hold spikes."""

_INITIAL_RATE = 0.25
_INPUT_GAIN, _RECURRENT_GAIN = 1.5, 0.5


class SpikingCore(FusedCore):
    """Linear layers, each followed by leaky integrate-and-fire neurons. The output is the last one's spikes.

    With the same settings, the spikes and gradients are those of snntorch's ``Leaky``, ``Synaptic``
    (``alpha`` given), ``RLeaky`` (``recurrent``) or ``RSynaptic`` (both). The state holds, for each layer
    in turn, the membrane, then the synaptic current and the last spikes where those are used.
    ``stats`` holds each layer's spikes, as ``"spikes/layer_0"``, ``"spikes/layer_1"`` and so on.

    :param input_size: The number of features in each input.
    :param hidden_size: The number of neurons in each layer, or a list with one number per layer.
    :param n_layers: The number of layers, if ``hidden_size`` is a single number.
    :param recurrent: Whether each layer also hears its own last spikes. Most memory tasks need this.
    :param beta: The share of the membrane's voltage that is left after a tick. A pair ``(low, high)``
        spreads it evenly over each layer's neurons.
    :param alpha: The same for the synaptic current. ``None`` sends the input straight to the membrane.
    :param threshold: The voltage above which a neuron fires.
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
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int | Sequence[int] = 128,
        n_layers: int = 1,
        recurrent: bool = False,
        beta: float | Sequence[float] = 0.8,
        alpha: float | Sequence[float] | None = None,
        threshold: float = 1.0,
        learn_beta: bool = False,
        learn_alpha: bool = False,
        learn_threshold: bool = False,
        reset_mechanism: str = "subtract",
        reset_delay: bool = True,
        detach_reset: bool | None = None,
        surrogate: str = "atan",
        surrogate_width: float = 1.0,
    ) -> None:
        super().__init__(input_size)
        if learn_alpha and alpha is None:
            raise ValueError("learn_alpha needs a synaptic current. Give alpha a value to start from.")
        if not 0 < threshold < math.inf:
            raise ValueError(f"threshold must be above 0, but got {threshold!r}.")
        detach = reset_delay if detach_reset is None else detach_reset
        neuron = Neuron(reset_mechanism, bool(reset_delay), bool(detach), surrogate, surrogate_width)
        layers = [
            SpikingLayer(
                n_in,
                n_out,
                neuron,
                beta=Decay("beta", beta, n_out, learn_beta),
                alpha=None if alpha is None else Decay("alpha", alpha, n_out, learn_alpha),
                threshold=_Threshold(threshold, n_out, learn_threshold),
                recurrent=recurrent,
            )
            for n_in, n_out in _sizes(self.input_size, hidden_size, n_layers)
        ]
        self.layers = nn.ModuleList(layers)
        self.output_size = layers[-1].linear.out_features
        self._parts = (True, alpha is not None, bool(recurrent))  # These say which parts of a NeuronState are used.
        self.state_shapes = [(layer.linear.out_features,) for layer in layers for _ in range(sum(self._parts))]

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        new_state: list[Tensor] = []
        for layer, layer_state in self._layers_with(state):
            x, layer_state = layer(x, layer_state)
            new_state += (part for part in layer_state if part is not None)
        return x, tuple(new_state)

    def _can_scan(self) -> bool:
        return all(map(_is_scannable, self.layers))

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        new_state: list[Tensor] = []
        spikes = []
        for layer, layer_state in self._layers_with(state):
            x, layer_state = kernels.spiking(layer.linear(x), starts, layer_state, layer.weights(), layer.neuron)
            new_state += (part for part in layer_state if part is not None)
            spikes.append(x)
        return Unrolled(x, tuple(new_state), spike_stats(spikes))

    def _loop(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return loop_with_spikes(self, self.layers, x, state, starts)

    def _layers_with(self, state: State) -> list[tuple[Any, NeuronState]]:
        parts = iter(state)
        states = [NeuronState._make(next(parts) if is_used else None for is_used in self._parts) for _ in self.layers]
        return list(zip(self.layers, states, strict=True))


def _is_scannable(layer: Any) -> bool:
    """The scan calls a layer's other children, but of its recurrent synapses it reads only the weight."""
    if not is_plain(layer, SpikingLayer):
        return False
    synapses = layer.recurrent
    return synapses is None or (is_plain(synapses, nn.Linear) and synapses.bias is None)


def spike_stats(layers: Iterable[Tensor]) -> dict[str, Tensor]:
    """Name the spikes of each layer, ``[T, B, N]``, for ``stats``."""
    return {f"{SPIKES}layer_{index}": spikes for index, spikes in enumerate(layers)}


def loop_with_spikes(core: Core, neurons: Iterable[nn.Module], x: Tensor, state: State, starts: Tensor) -> Unrolled:
    """Run the reference loop, and report the spikes of ``neurons`` in the order that they run."""
    calls: dict[nn.Module, list[Tensor]] = {}

    def record(module: nn.Module, _: Any, result: Any) -> None:
        calls.setdefault(module, []).append(result if isinstance(result, Tensor) else result[0])

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(neurons):
            hooks.enter_context(module.register_forward_hook(record))
        output, state, _ = Core.unroll(core, x, state, starts)
    # A module that is called twice in a tick counts as twice as many neurons.
    spikes = (torch.stack(ticks).unflatten(0, (x.shape[0], -1)).transpose(1, 2).flatten(2) for ticks in calls.values())
    return Unrolled(output, state, spike_stats(spikes))


def _sizes(input_size: int, hidden_size: int | Sequence[int], n_layers: int) -> list[tuple[int, int]]:
    if not isinstance(hidden_size, Sequence | np.ndarray):
        return layer_sizes(input_size, hidden_size, n_layers)
    if not len(hidden_size) or n_layers not in (1, len(hidden_size)):
        raise ValueError(f"hidden_size={hidden_size!r} must list one width for each layer, but {n_layers=}.")
    return list(itertools.pairwise([input_size, *(positive_int("hidden_size", size) for size in hidden_size)]))


class SpikingLayer(nn.Module):
    """One layer's synapses and neuron constants, initialised so that it fires whatever its depth."""

    def __init__(
        self,
        input_size: int,
        size: int,
        neuron: Neuron,
        beta: "Decay",
        alpha: "Decay | None",
        threshold: "_Threshold",
        recurrent: bool,
    ) -> None:
        super().__init__()
        self.neuron, self.beta, self.alpha, self.threshold = neuron, beta, alpha, threshold
        self.linear = kernels.Linear(input_size, size)
        self.recurrent = nn.Linear(size, size, bias=False) if recurrent else None
        self._initialise()

    def forward(self, x: Tensor, state: NeuronState) -> tuple[Tensor, NeuronState]:
        """Advance one tick on ``x``, ``[B, F]``. Return the spikes and the new state."""
        alpha = None if self.alpha is None else self.alpha()
        check_parts(state, alpha, self.recurrent)
        drive = self.linear(x) if self.recurrent is None else self.linear(x) + self.recurrent(state.spikes)
        return self.neuron.tick(drive, state, self.beta(), self.threshold(), alpha)

    def weights(self) -> NeuronWeights:
        alpha, recurrent = self.alpha, self.recurrent
        return NeuronWeights(
            self.beta(),
            self.threshold(),
            None if alpha is None else alpha(),
            None if recurrent is None else recurrent.weight,
        )

    @torch.no_grad()
    def _initialise(self) -> None:
        """The bias alone holds each neuron near its threshold, and the input moves it to either side."""
        beta, threshold, alpha, _ = self.weights()
        leak = torch.ones_like(beta) if alpha is None else (1 - alpha).clamp(min=0.05)
        # The bias must make up for what resets take. With no reset, a slow membrane needs only a push to fire.
        refill = _INITIAL_RATE / 5 if self.neuron.reset_mechanism == "none" else _INITIAL_RATE
        gap = 0.5 * leak  # A slow synapse smooths the input, which then moves the membrane less far.
        self.linear.bias.copy_(threshold * leak * ((1 - beta) * (1 - gap) + beta * refill))
        unit = threshold * leak.clamp(min=0.25)  # Below that floor, a slow synapse takes too long to charge.
        for synapses, gain in ((self.linear, _INPUT_GAIN), (self.recurrent, _RECURRENT_GAIN)):
            if synapses is not None:
                weight = synapses.weight.normal_(std=gain / math.sqrt(synapses.in_features))
                if synapses.in_features >= 8:  # Weights that sum to zero let the mean input silence no neuron.
                    weight -= weight.mean(1, keepdim=True)
                weight *= unit.unsqueeze(1)


class Decay(nn.Module):
    """A decay for each neuron. A learned one is a logit, so it keeps its gradient at either end."""

    _MARGIN = 1e-4  # Without a margin, the sigmoid rounds to exactly 1 in float32.

    def __init__(self, name: str, value: float | Sequence[float], size: int, learn: bool) -> None:
        super().__init__()
        ends = np.asarray(value)
        if ends.dtype.kind not in "fiu" or ends.shape not in ((), (2,)) or not ((ends >= 0) & (ends <= 1)).all():
            raise ValueError(f"{name} must be a number in [0, 1] or a pair of them, but got {value!r}.")
        values = torch.linspace(float(ends.flat[0]), float(ends.flat[-1]), size)
        self.learn = learn
        if learn:
            self.logit = nn.Parameter(torch.logit((values - self._MARGIN) / (1 - 2 * self._MARGIN), eps=1e-3))
        else:
            self.fixed = nn.Buffer(values)

    def forward(self) -> Tensor:
        return self.logit.sigmoid() * (1 - 2 * self._MARGIN) + self._MARGIN if self.learn else self.fixed


class _Threshold(nn.Module):
    """A threshold for each neuron. A learned one is a logarithm, so it stays positive."""

    def __init__(self, value: float, size: int, learn: bool) -> None:
        super().__init__()
        values = torch.full((size,), float(value))
        self.learn = learn
        if learn:
            self.log = nn.Parameter(values.log())
        else:
            self.fixed = nn.Buffer(values)

    def forward(self) -> Tensor:
        return self.log.exp() if self.learn else self.fixed
