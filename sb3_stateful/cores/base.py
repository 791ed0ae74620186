"""The protocol that every core follows, and the reference loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sb3_stateful._options import positive_int

State = tuple[Tensor, ...]
"""Real floats with the batch axis first and fixed shapes. A memoryless core's state is ``()``."""


class Unrolled(NamedTuple):
    """What :meth:`Core.unroll` returns."""

    output: Tensor
    """``[T, B, output_size]``"""
    state: State
    """The state after the last step."""
    stats: dict[str, Tensor]
    """Measurements, each ``[T, B, ...]``. A spiking core gives each layer's spikes: their mean is its rate."""


class Core(nn.Module):
    """A network that is a pure function of its input and state.

    A subclass calls ``super().__init__(input_size)``, sets ``output_size``, and writes
    :meth:`initial_state` and :meth:`step`. It keeps no tensor from one call to the next.
    Test it with :func:`check_core`.

    :param input_size: The number of features in each input.
    """

    output_size: int

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.input_size = positive_int("input_size", input_size)

    def initial_state(self, batch_size: int) -> State:
        """The state at the start of an episode. It may be learned, and may be on any device."""
        raise NotImplementedError(f"{type(self).__name__} must define initial_state(batch_size).")

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Advance one step on ``x``, ``[B, input_size]``. Return the output and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define step(x, state).")

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        """Run a sequence. This loop is the reference that faster versions are tested against.

        :param x: ``[T, B, input_size]``
        :param state: The state before the first step.
        :param starts: ``[T, B]``, set where an episode starts, so the state is reset before that step.
            It may stay on the CPU.
        """
        initial = _like(x, self.initial_state(self._batch_size(x)))
        state, starts = self._checked(x, state, starts, [part.shape[1:] for part in initial])
        outputs = []
        for x_now, start in zip(x, starts.to(x.device, non_blocking=True), strict=True):
            state = tuple(
                torch.where(start.view(-1, *[1] * (part.ndim - 1)), fresh, part)
                for fresh, part in zip(initial, state, strict=True)
            )
            output, state = self.step(x_now, state)
            outputs.append(output)
        return Unrolled(torch.stack(outputs), state, {})

    def _batch_size(self, x: Tensor) -> int:
        if x.ndim != 3 or x.shape[2] != self.input_size or x.shape[0] == 0:
            raise ValueError(
                f"{type(self).__name__} takes x of shape [T, B, {self.input_size}] with at least one step, "
                f"but got {list(x.shape)}."
            )
        return x.shape[1]

    def _checked(
        self, x: Tensor, state: State, starts: Any, state_shapes: Sequence[Sequence[int]]
    ) -> tuple[State, Tensor]:
        """Return ``state`` on ``x``'s device and ``starts`` as bool. The kernels trust these shapes."""
        batch_size = self._batch_size(x)
        if not isinstance(starts, Tensor) or starts.dtype != torch.bool:
            starts = torch.as_tensor(starts).bool()
        if starts.shape != x.shape[:2]:
            raise ValueError(f"starts must have shape [T, B] = {list(x.shape[:2])}, but got {list(starts.shape)}.")
        expected = [(batch_size, *shape) for shape in state_shapes]
        if [part.shape for part in state] != expected:
            raise ValueError(
                f"{type(self).__name__}'s state for a batch of {batch_size} has shapes {expected}, but got "
                f"{[tuple(part.shape) for part in state]}. Start from initial_state({batch_size})."
            )
        return _like(x, state), starts


class FusedCore(Core):
    """A core that starts from zeros and has a way to unroll, :meth:`_scan`, with no Python loop over time."""

    state_shapes: list[tuple[int, ...]]
    """The shape of each part of the state, without the batch axis."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited scan would silently ignore a subclass's own equations.
        if {"step", "initial_state"} & vars(cls).keys() and not {"_scan", "unroll"} & vars(cls).keys():
            cls.unroll = Core.unroll  # type: ignore[method-assign]

    def initial_state(self, batch_size: int) -> State:
        like = next(self.parameters())
        return tuple(like.new_zeros(batch_size, *shape) for shape in self.state_shapes)

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return self._scan(x, *self._checked(x, state, starts, self.state_shapes))

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        raise NotImplementedError


def _like(x: Tensor, state: State) -> State:
    """A copy from the host need not be waited for, and one to the host must be."""
    return tuple(
        part if part.dtype == x.dtype and part.device == x.device else part.to(x, non_blocking=part.is_cpu)
        for part in state
    )


def layer_sizes(input_size: int, hidden_size: int, n_layers: int) -> list[tuple[int, int]]:
    """The input and output size of each of ``n_layers`` equally wide layers."""
    width, depth = positive_int("hidden_size", hidden_size), positive_int("n_layers", n_layers)
    return [(input_size, width)] + [(width, width)] * (depth - 1)


def start_state(core: Core, batch_size: int, device: torch.device) -> State:
    """The core's initial state as float32 on ``device``, outside any graph."""
    return tuple(part.detach().to(device, torch.float32) for part in core.initial_state(batch_size))
