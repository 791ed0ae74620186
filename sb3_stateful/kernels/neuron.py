"""The one spiking neuron, as plain torch. The fused kernels compute the same thing."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

RESET_MECHANISMS = ("subtract", "zero", "none")
SURROGATES = ("atan", "fast_sigmoid", "sigmoid", "rectangular")


class NeuronState(NamedTuple):
    """Each part is ``[B, H]``, or ``None`` where the neuron has no use for it."""

    membrane: Tensor
    current: Tensor | None  # Only a neuron with a synaptic decay has this.
    spikes: Tensor | None  # Only a neuron with recurrent synapses has these.


class NeuronWeights(NamedTuple):
    beta: Tensor  # [H], the membrane's decay
    threshold: Tensor  # [H]
    alpha: Tensor | None  # [H], the synaptic current's decay
    recurrent: Tensor | None  # [H, H], laid out as an nn.Linear's weight


@dataclass(frozen=True)
class Neuron:
    """The settings of a neuron that are not tensors. :class:`SpikingCore` documents them."""

    reset_mechanism: str
    reset_delay: bool
    detach_reset: bool
    surrogate: str
    surrogate_width: float

    def __post_init__(self) -> None:
        for name, allowed in (("reset_mechanism", RESET_MECHANISMS), ("surrogate", SURROGATES)):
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

    def reset_factors(self, alpha: Tensor | None, recurrent: Tensor | None) -> tuple[bool, bool, bool, bool]:
        """``subtract``, ``zero``, ``drop`` and ``immediate``: the reset as factors, so one kernel serves every kind."""
        zero, is_plain = self.reset_mechanism == "zero", alpha is None and recurrent is None
        return self.reset_mechanism == "subtract", zero, zero and not is_plain, not self.reset_delay

    def step(self, drive: Tensor, state: NeuronState, weights: NeuronWeights) -> tuple[Tensor, NeuronState]:
        """Advance one tick on the input ``drive``, ``[B, H]``, and return the spikes and the new state."""
        beta, threshold, alpha, recurrent = weights
        if recurrent is not None and state.spikes is not None:
            drive = drive + state.spikes @ recurrent.T
        return self.tick(drive, state, beta, threshold, alpha)

    def tick(
        self, current: Tensor, state: NeuronState, beta: Tensor, threshold: Tensor, alpha: Tensor | None
    ) -> tuple[Tensor, NeuronState]:
        """:meth:`step`, for a ``current`` that already includes what the recurrent synapses bring.

        The equations are snntorch's, down to two oddities. A membrane that is still above the threshold
        after an immediate reset is reset again at the next tick. And a zero reset that falls on the next
        tick also drops that tick's input, unless the neuron is a plain leaky one.
        """
        if alpha is not None and state.current is not None:
            current = current + alpha * state.current

        pending = self.fire(state.membrane - threshold)
        if self.detach_reset or not self.reset_delay:
            pending = pending.detach()
        if self.reset_mechanism == "none":
            voltage = beta * state.membrane + current
        elif self.reset_mechanism == "subtract":
            voltage = beta * state.membrane + current - pending * threshold
        elif alpha is None and state.spikes is None:
            voltage = (1 - pending) * beta * state.membrane + current
        else:
            voltage = (1 - pending) * (beta * state.membrane + current)

        spikes = self.fire(voltage - threshold)
        if not self.reset_delay and self.reset_mechanism != "none":
            due = (spikes.detach() if self.detach_reset else spikes) - pending
            voltage = voltage - due * (threshold if self.reset_mechanism == "subtract" else voltage)
        last_spikes = None if state.spikes is None else spikes
        return spikes, NeuronState(voltage, None if alpha is None else current, last_spikes)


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
