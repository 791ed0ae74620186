"""The protocol that every core follows, and the reference loop."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from sb3_stateful._values import positive_int
from sb3_stateful.cores import hooks, spikes
from sb3_stateful.cores.derived import derived_weights, refresh_derived_weights
from sb3_stateful.cores.plain import has_own_hooks, is_intercepted
from sb3_stateful.kernels.tape import Tensors, scan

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
        self._divert_to_hooks()

    def initial_state(self, batch_size: int) -> State:
        """The state at the start of an episode. It may be learned, and may be on any device."""
        raise NotImplementedError(f"{type(self).__name__} must define initial_state(batch_size).")

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Advance one step on ``x``, ``[B, input_size]``. Return the output and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define step(x, state).")

    def spiking_layers(self) -> Iterable[nn.Module]:
        """The modules that give spikes when :meth:`step` calls them, as their output or its first item.

        Their spikes are logged, penalised by ``firing_rate_coef`` and counted by ``spike_report``.
        """
        return ()

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        """Run a sequence. This loop is the reference that faster versions are tested against.

        :param x: ``[T, B, input_size]``
        :param state: The state before the first step.
        :param starts: ``[T, B]``, set where an episode starts, so the state is reset before that step.
            It may stay on the CPU.
        """
        initial = _like(x, self.initial_state(self._batch_size(x)))
        state, starts = self._checked(x, state, starts, [part.shape[1:] for part in initial])
        n_calls: list[int] = []

        def advance(now: Tensors, state: Tensors, initial: Tensors) -> tuple[Tensors, State]:
            x_now, start = now
            pairs = zip(initial, state, strict=True)
            state = tuple(torch.where(start.view(-1, *[1] * (part.ndim - 1)), fresh, part) for fresh, part in pairs)
            fired.clear()
            output, state = self.step(x_now, state)
            n_calls[:] = map(len, fired.values())
            return [output, *itertools.chain(*fired.values())], state

        with spikes.recording(self.spiking_layers()) as fired:
            (output, *calls), last = scan(advance, (x, starts.to(x.device, non_blocking=True)), state, initial, self)
        return Unrolled(output, tuple(last), spikes.spike_stats(spikes.by_layer(calls, n_calls)))

    def forward(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        """Calling a core is :meth:`unroll`. Its hooks see these arguments and this result, however it was called."""
        unroll = hooks.method_in_progress(self) or type(self).unroll
        with hooks.in_progress(self, unroll):
            return unroll(self, x, state, starts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._divert_to_hooks()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A pruned weight is the result of a graph, which torch refuses to copy. The next call computes it again.
        for module in self.modules():
            for weight in map(vars(module).__getitem__, derived_weights(module)):
                memo.setdefault(id(weight), weight.detach().clone())
        new = memo[id(self)] = type(self).__new__(type(self))
        # torch makes the __getstate__ of a parametrised module raise.
        new.__setstate__(copy.deepcopy(vars(self) if is_parametrized(self) else self.__getstate__(), memo))
        return new

    def _divert_to_hooks(self) -> None:
        # __init_subclass__ is too early for this, because cloudpickle creates a class before it gives it methods.
        hooks.divert(type(self), "unroll", unroll_with_hooks)
        hooks.divert(type(self), "step", _step_with_hooks)
        hooks.divert(type(self), "initial_state", _fresh_initial_state)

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
        """Return ``state`` on ``x``'s device and ``starts`` as bool, or raise if a shape is wrong."""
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


def unroll_with_hooks(core: Core, unroll: Callable[..., Unrolled], x: Tensor, state: State, starts: Tensor) -> Unrolled:
    """Return ``unroll(core, x, state, starts)``, with the core's own hooks run once around it."""
    if not is_intercepted(core) or hooks.method_in_progress(core) is not None:
        return unroll(core, x, state, starts)
    with hooks.in_progress(core, unroll):
        if type(core).forward is Core.forward:
            return Unrolled(*core(x, state, starts))
        if has_own_hooks(core):
            raise TypeError(
                f"{type(core).__name__} has hooks, which pruning also adds, but it overrides forward, which a core "
                "needs to run them. Give that method another name."
            )
        return unroll(core, x, state, starts)


def _step_with_hooks(core: Core, step: hooks.Method, x: Tensor, state: State) -> tuple[Tensor, State]:
    """The hooks see a step as a sequence of one."""

    def unroll(core: Core, x: Tensor, state: State, _: Tensor) -> Unrolled:
        output, state = step(core, x[0], state)
        return Unrolled(output.unsqueeze(0), state, {})

    no_starts = torch.zeros(1, x.shape[0], dtype=torch.bool)
    output, state, _ = unroll_with_hooks(core, unroll, x.unsqueeze(0), state, no_starts)
    return output[0], state


def _fresh_initial_state(core: Core, initial_state: Callable[[Core, int], State], batch_size: int) -> State:
    """This is not a call, so no hook runs. But a learned initial state may be pruned."""
    refresh_derived_weights(core)
    return initial_state(core, batch_size)


class FusedCore(Core):
    """A core that starts from zeros and has a way to unroll, :meth:`_scan`, with no Python loop over time.

    A call takes the reference loop instead whenever the scan would leave out something that ``step`` does.
    """

    state_shapes: list[tuple[int, ...]]
    """The shape of each part of the state, without the batch axis."""
    _scanned_methods: ClassVar[tuple[hooks.Method, ...]] = ()
    """The ``step`` and ``initial_state`` whose results :meth:`_scan` gives."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_scan" in vars(cls):
            cls._scanned_methods = cls.step, cls.initial_state
        if "forward" in vars(cls):
            warnings.warn(
                f"{cls.__name__} defines forward, which no algorithm calls. To change what a core computes, "
                "override step.",
                stacklevel=2,
            )

    def initial_state(self, batch_size: int) -> State:
        like = next(self.parameters())
        return tuple(like.new_zeros(batch_size, *shape) for shape in self.state_shapes)

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        if self._has_own_equations() or not self._can_scan():
            return Core.unroll(self, x, state, starts)
        return self._scan(x, *self._checked(x, state, starts, self.state_shapes))

    def _has_own_equations(self) -> bool:
        """Whether ``step`` or ``initial_state`` was overridden, which the inherited scan would ignore."""
        cls = type(self)
        own = self.__dict__
        return (cls.step, cls.initial_state) != cls._scanned_methods or "step" in own or "initial_state" in own

    def _can_scan(self) -> bool:
        """Whether each module that :meth:`step` calls and :meth:`_scan` does not is plain."""
        return True

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        raise NotImplementedError


def _like(x: Tensor, state: State) -> State:
    """Give ``state`` the dtype and device of ``x``. Only a copy to the host has to be waited for."""
    return tuple(
        part if part.dtype == x.dtype and part.device == x.device else part.to(x, non_blocking=part.is_cpu)
        for part in state
    )


def layer_sizes(input_size: int, hidden_size: int, n_layers: int) -> list[tuple[int, int]]:
    """The input and output size of each of ``n_layers`` equally wide layers."""
    width = positive_int("hidden_size", hidden_size)
    depth = positive_int("n_layers", n_layers)
    return [(input_size, width)] + [(width, width)] * (depth - 1)


def start_state(core: Core, batch_size: int, device: torch.device) -> State:
    """The core's initial state as float32 on ``device``, outside any graph."""
    return tuple(part.detach().to(device, torch.float32) for part in core.initial_state(batch_size))
