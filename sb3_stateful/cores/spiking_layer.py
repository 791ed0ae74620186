"""One layer of a :class:`SpikingCore`, and the constants of its neurons."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful.cores.plain import is_plain
from sb3_stateful.cores.quantized import QuantizedLinear, applied_weight
from sb3_stateful.kernels import Neuron, NeuronState, NeuronWeights
from sb3_stateful.kernels.arguments import check_parts

_INITIAL_RATE = 0.25
_INPUT_GAIN = 1.5
_RECURRENT_GAIN = 0.5
_LIFETIMES = {"threshold": (10, 200), "current": (10, 100)}  # In ticks, an adaptation starts out lasting this long.
_JUMP = 2.0  # A neuron that fired at every tick would adapt by this many thresholds.


class SpikingLayer(nn.Module):
    """One layer's synapses and neuron constants, initialised so that it fires whatever its depth."""

    def __init__(
        self,
        input_size: int,
        size: int,
        neuron: Neuron,
        beta: "Decay",
        alpha: "Decay | None",
        threshold: "Positive",
        recurrent: bool,
        weight_bits: int | None,
    ) -> None:
        super().__init__()
        self.neuron = neuron
        self.beta = beta
        self.alpha = alpha
        self.threshold = threshold
        self.linear = synapses(kernels.Linear, input_size, size, True, weight_bits)
        self.recurrent = synapses(nn.Linear, size, size, False, weight_bits) if recurrent else None
        self.adaptation = None if neuron.adaptation is None else Adaptation(neuron.adaptation, threshold().detach())
        self._initialise()

    def forward(self, x: Tensor, state: NeuronState) -> tuple[Tensor, NeuronState]:
        """Advance one tick on ``x``, ``[B, F]``. Return the spikes and the new state."""
        check_parts(state, self.neuron, self.alpha, self.recurrent, self.adaptation)
        drive = self.linear(x) if self.recurrent is None else self.linear(x) + self.recurrent(state.spikes)
        return self.neuron.tick(drive, state, self._constants())

    def weights(self) -> NeuronWeights:
        return self._constants()._replace(recurrent=None if self.recurrent is None else applied_weight(self.recurrent))

    def _constants(self) -> NeuronWeights:
        beta = self.beta()
        alpha = None if self.alpha is None else self.alpha()
        adaptation = None if self.adaptation is None else self.adaptation(beta)
        return NeuronWeights(beta, self.threshold(), alpha, None, adaptation)

    @torch.no_grad()
    def _initialise(self) -> None:
        """The bias alone holds each neuron near its threshold, and the input moves it to either side."""
        beta, threshold, alpha, *_ = self._constants()
        leak = torch.ones_like(beta) if alpha is None else (1 - alpha).clamp(min=0.05)
        # The bias must make up for what resets take. With no reset, a slow membrane needs only a push to fire.
        refill = _INITIAL_RATE / 5 if self.neuron.reset_mechanism == "none" else _INITIAL_RATE
        gap = 0.5 * leak  # A slow synapse smooths the input, which then moves the membrane less far.
        self.linear.bias.copy_(threshold * leak * ((1 - beta) * (1 - gap) + beta * refill))
        unit = threshold * leak.clamp(min=0.25)  # Below that floor, a slow synapse takes too long to charge.
        for linear, gain in ((self.linear, _INPUT_GAIN), (self.recurrent, _RECURRENT_GAIN)):
            if linear is not None:
                weight = linear.weight.normal_(std=gain / math.sqrt(linear.in_features))
                if linear.in_features >= 8:  # Weights that sum to zero let the mean input silence no neuron.
                    weight -= weight.mean(1, keepdim=True)
                weight *= unit.unsqueeze(1)


def synapses(plain: type[nn.Linear], n_in: int, n_out: int, bias: bool, weight_bits: int | None) -> nn.Linear:
    return plain(n_in, n_out, bias) if weight_bits is None else QuantizedLinear(n_in, n_out, bias, weight_bits)


def is_scannable(layer: Any) -> bool:
    """The scan calls a layer's other children, but of its recurrent synapses it reads only the weight."""
    if not is_plain(layer, SpikingLayer):
        return False
    recurrent = layer.recurrent
    return recurrent is None or (is_plain(recurrent, nn.Linear, QuantizedLinear) and recurrent.bias is None)


class Decay(nn.Module):
    """A decay for each neuron. A learned one is a logit, so it keeps its gradient at either end."""

    _MARGIN = 1e-4  # Without a margin, the sigmoid rounds to exactly 1 in float32.

    def __init__(self, name: str, value: float | Sequence[float] | Tensor, size: int, learn: bool) -> None:
        super().__init__()
        given = _numbers(value)
        if given is None or given.shape not in ((), (2,), (size,)) or not ((given >= 0) & (given <= 1)).all():
            raise ValueError(
                f"{name} must be a number in [0, 1], a pair of them, or one for each of the {size} neurons, but got "
                f"{value!r}."
            )
        is_range = given.size <= 2
        values = torch.linspace(given.flat[0], given.flat[-1], size) if is_range else torch.tensor(given).float()
        self.learn = learn
        if learn:
            self.logit = nn.Parameter(torch.logit((values - self._MARGIN) / (1 - 2 * self._MARGIN), eps=1e-3))
        else:
            self.fixed = nn.Buffer(values)

    def forward(self) -> Tensor:
        return self.logit.sigmoid() * (1 - 2 * self._MARGIN) + self._MARGIN if self.learn else self.fixed


class Positive(nn.Module):
    """A positive number for each neuron. A learned one is a logarithm, so it stays positive."""

    def __init__(self, name: str, value: float | Sequence[float] | Tensor, size: int, learn: bool) -> None:
        super().__init__()
        given = _numbers(value)
        if given is None or given.shape not in ((), (1,), (size,)) or not ((given > 0) & (given < math.inf)).all():
            raise ValueError(
                f"{name} must be above 0, as one number or one for each of the {size} neurons, but got {value!r}."
            )
        values = torch.tensor(given).float().expand(size).clone()
        self.learn = learn
        if learn:
            self.log = nn.Parameter(values.log())
        else:
            self.fixed = nn.Buffer(values)

    def forward(self) -> Tensor:
        return self.log.exp() if self.learn else self.fixed


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value.tolist() if isinstance(value, Tensor) else value)
    except ValueError:  # It is ragged.
        return None
    return array.astype(float) if array.dtype.kind in "fiu" else None


class Adaptation(nn.Module):
    """The learned constants of adaptive neurons: ALIF's for ``"threshold"``, and adLIF's for ``"current"``."""

    def __init__(self, kind: str, threshold: Tensor) -> None:
        super().__init__()
        size = len(threshold)
        shortest, longest = map(math.log10, _LIFETIMES[kind])
        # The order is random, since the membranes' decays may rise along the layer.
        decay = 1 - 1 / torch.logspace(shortest, longest, size)[torch.randperm(size)]
        self.decay = Decay("decay", decay, size, learn=True)
        self.jump = Positive("jump", _JUMP * threshold * (1 - decay), size, learn=True)
        # Neurons with little leak then ring at all frequencies alike, up to the highest that ticks can show.
        share = (torch.rand(size) * (math.pi / 2)).sin().square()
        self.coupling = Decay("coupling", share, size, learn=True) if kind == "current" else None

    def forward(self, beta: Tensor) -> Tensor:
        """The coupling is learned as a share of the largest at which an oscillation still dies away."""
        decay = self.decay()
        coupling = torch.zeros_like(decay) if self.coupling is None else self.coupling() * (1 + beta) * (1 + decay)
        return torch.stack([decay, self.jump(), coupling])
