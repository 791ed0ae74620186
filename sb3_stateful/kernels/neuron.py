"""The one spiking neuron, as plain torch. The fused kernels compute the same thing."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

RESET_MECHANISMS = ("subtract", "zero", "none")
SURROGATES = ("atan", "fast_sigmoid", "sigmoid", "rectangular")
ADAPTATIONS = (None, "threshold", "current")


class NeuronState(NamedTuple):
    """Each part is ``[B, H]``, or ``None`` where the neuron has no use for it."""

    membrane: Tensor
    current: Tensor | None  # Only a neuron with a synaptic decay has this.
    spikes: Tensor | None  # Only a neuron with recurrent synapses or adaptation has these.
    adaptation: Tensor | None = None

    def with_parts(self, *parts: Tensor | None) -> "NeuronState":
        """A state that has ``parts`` wherever this one has a tensor."""
        return NeuronState._make(None if old is None else new for old, new in zip(self, parts, strict=True))


class NeuronWeights(NamedTuple):
    beta: Tensor  # [H], the membrane's decay
    threshold: Tensor  # [H]
    alpha: Tensor | None  # [H], the synaptic current's decay
    recurrent: Tensor | None  # [H, H], laid out as an nn.Linear's weight
    adaptation: Tensor | None = None  # [3, H]: its decay, its jump at a spike, and how far it follows the membrane


@dataclass(frozen=True)
class Neuron:
    """The settings of a neuron that are not tensors. :class:`SpikingCore` documents them."""

    reset_mechanism: str
    reset_delay: bool
    detach_reset: bool
    surrogate: str
    surrogate_width: float
    adaptation: str | None = None

    def __post_init__(self) -> None:
        choices = {"reset_mechanism": RESET_MECHANISMS, "surrogate": SURROGATES, "adaptation": ADAPTATIONS}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {list(allowed)}, but got {getattr(self, name)!r}.")
        if not 0 < self.surrogate_width < math.inf:
            raise ValueError(f"surrogate_width must be above 0, but got {self.surrogate_width!r}.")

    def slope(self, excess: Tensor) -> Tensor:
        """The surrogate gradient of a spike, where the voltage is ``excess`` above the threshold."""
        z = excess / self.surrogate_width
        if self.surrogate == "atan":
            return 1 / (self.surrogate_width * (1 + (math.pi * z) ** 2))
        if self.surrogate == "fast_sigmoid":
            return 1 / (1 + z.abs()) ** 2
        if self.surrogate == "sigmoid":
            return torch.sigmoid(z) * torch.sigmoid(-z) / self.surrogate_width
        return (z.abs() < 0.5).to(z.dtype)

    def fire(self, excess: Tensor) -> Tensor:
        """1 where the voltage is above the threshold, with :meth:`slope` for its gradient."""
        return _Spike.apply(excess, self)

    def factors(self, weights: NeuronWeights) -> tuple[bool, ...]:
        """``subtract``, ``zero``, ``drop``, ``immediate``, ``lift`` and ``sink``: with these, one kernel serves all."""
        subtract = self.reset_mechanism == "subtract"
        zero = self.reset_mechanism == "zero"
        drop = zero and self.adaptation is None and (weights.alpha is not None or weights.recurrent is not None)
        return subtract, zero, drop, not self.reset_delay, self.adaptation == "threshold", self.adaptation == "current"

    def step(self, drive: Tensor, state: NeuronState, weights: NeuronWeights) -> tuple[Tensor, NeuronState]:
        """Advance one tick on the input ``drive``, ``[B, H]``, and return the spikes and the new state."""
        if weights.recurrent is not None and state.spikes is not None:
            drive = drive + state.spikes @ weights.recurrent.T
        return self.tick(drive, state, weights)

    def tick(self, current: Tensor, state: NeuronState, weights: NeuronWeights) -> tuple[Tensor, NeuronState]:
        """:meth:`step`, for a ``current`` that already includes what the recurrent synapses bring.

        Without adaptation the equations are snntorch's, down to two oddities. A membrane that is still above the
        threshold after an immediate reset is reset again at the next tick. And a zero reset that falls on the next
        tick also drops that tick's input, unless the neuron is a plain leaky one.
        """
        beta, threshold, alpha, _, constants = weights
        membrane, last_current, last_spikes, adaptation = state
        if alpha is not None and last_current is not None:
            current = current + alpha * last_current

        if adaptation is None or last_spikes is None:
            pending = self.fire(membrane - threshold)
            inflow = current
            bar = threshold
        elif self.adaptation == "threshold":
            pending = last_spikes * self.reset_delay
            inflow = current
            bar = threshold + adaptation
        else:
            pending = last_spikes * self.reset_delay
            inflow = current - adaptation
            bar = threshold
        if self.detach_reset or not self.reset_delay:
            pending = pending.detach()
        if self.reset_mechanism == "none":
            voltage = beta * membrane + inflow
        elif self.reset_mechanism == "subtract":
            voltage = beta * membrane + inflow - pending * threshold
        elif adaptation is not None or (alpha is None and last_spikes is None):
            voltage = (1 - pending) * beta * membrane + inflow
        else:
            voltage = (1 - pending) * (beta * membrane + inflow)

        spikes = self.fire(voltage - bar)
        if not self.reset_delay and self.reset_mechanism != "none":
            due = (spikes.detach() if self.detach_reset else spikes) - pending
            voltage = voltage - due * (threshold if self.reset_mechanism == "subtract" else voltage)
        if adaptation is not None and constants is not None:
            # Following the new voltage, and not the old one, keeps an oscillation from growing.
            decay, jump, coupling = constants
            adaptation = decay * adaptation + jump * spikes + coupling * voltage
        return spikes, state.with_parts(voltage, current, spikes, adaptation)


class _Spike(torch.autograd.Function):
    """A step function whose gradient is the neuron's surrogate."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor, neuron: Neuron) -> Tensor:
        ctx.save_for_backward(excess)
        ctx.neuron = neuron
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.neuron.slope(*ctx.saved_tensors), None
