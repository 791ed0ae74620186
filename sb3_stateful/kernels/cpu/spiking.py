"""The spiking scan: :meth:`Neuron.step` with its options turned into factors of 0 and 1.

pending    = membrane > threshold; or with adaptation, (1 - immediate) last spikes
current    = alpha current + drive + recurrent spikes
voltage    = (1 - zero pending) beta membrane + (1 - drop pending) current - subtract pending threshold
             - sink adaptation
spikes     = voltage > threshold + lift adaptation
membrane   = voltage - immediate (spikes - pending) (subtract threshold + zero voltage)
adaptation = decay adaptation + jump spikes + coupling membrane
"""

import math
from typing import Any

import torch
from numpy import float32
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import (
    HALF,
    ONE,
    ZERO,
    Array,
    copy,
    copy_rows,
    empty,
    flushed,
    inlined,
    kernel,
    launch,
    restart,
    sigmoid,
    view,
    zeros,
)
from sb3_stateful.kernels.cpu.linear import product
from sb3_stateful.kernels.cpu.matmul import NO_PANELS, PANEL, multiply, pack, prepare_feedback
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.neuron import SURROGATES, Neuron, NeuronState, NeuronWeights

_ATAN, _FAST_SIGMOID, _SIGMOID = map(SURROGATES.index, ("atan", "fast_sigmoid", "sigmoid"))
_PI = float32(math.pi)


def spiking(
    drive: Tensor, starts: Tensor, state: NeuronState, weights: NeuronWeights, neuron: Neuron
) -> tuple[Tensor, NeuronState]:
    spikes, membrane, current, adaptation = _Scan.apply(drive, starts, neuron, *state, *weights)
    return spikes, state.with_parts(membrane, current, spikes[-1], adaptation)


@inlined
def _pending(membrane: Any, last_spike: Any, threshold: Any, factors: Any) -> Any:
    """1 if a reset is left over from the last tick."""
    immediate, lift, sink = factors[3:6]
    if lift + sink:
        return (ONE - immediate) * last_spike
    return ONE if membrane > threshold else ZERO


@inlined
def _charge(membrane: Any, current: Any, adaptation: Any, pending: Any, beta: Any, threshold: Any, factors: Any) -> Any:
    """The voltage, before any immediate reset."""
    subtract, zero, drop, _, _, sink = factors[:6]
    kept = (ONE - zero * pending) * beta * membrane
    return kept + (ONE - drop * pending) * current - subtract * pending * threshold - sink * adaptation


@inlined
def _to_slopes(excess: Array, surrogate: int, sharpness: Any) -> None:
    """Replace each voltage above the threshold with the surrogate gradient there."""
    if surrogate == _ATAN:
        for j in range(len(excess)):
            z = _PI * sharpness * excess[j]
            excess[j] = sharpness / (ONE + z * z)
    elif surrogate == _FAST_SIGMOID:
        for j in range(len(excess)):
            z = ONE + sharpness * abs(excess[j])
            excess[j] = ONE / (z * z)
    elif surrogate == _SIGMOID:
        for j in range(len(excess)):
            z = sigmoid(sharpness * excess[j])
            excess[j] = sharpness * z * (ONE - z)
    else:
        for j in range(len(excess)):
            excess[j] = ONE if sharpness * abs(excess[j]) < HALF else ZERO


@kernel
def _forward(
    first: int,
    end: int,
    starts: Array,
    factors: Any,
    constants: Any,
    panels: Array,
    feedback: Array,
    drive: Array,
    state: Any,
    history: Any,
) -> None:
    subtract, zero, _, immediate, lift = factors[:5]
    beta, threshold, alpha, adapting = constants
    membrane, current, last_spikes, adaptation = state
    # The history holds the current during each tick, the spikes that it gave, and the rest as it found them.
    membranes, currents, spikes, earlier_spikes, adaptations = history
    n = len(beta)
    for t in range(len(drive)):
        for part in state:
            restart(part, starts[t], first, end)
        if len(panels):
            multiply(last_spikes, panels, feedback, first, end, t)
        if len(adapting):
            copy_rows(last_spikes, earlier_spikes[t], first, end)
            copy_rows(adaptation, adaptations[t], first, end)
        for b in range(first, end):
            for j in range(n):
                current[b, j] = drive[t, b, j] + feedback[b, j] + alpha[j] * current[b, j]
            for j in range(n):
                before = membrane[b, j]
                pending = _pending(before, last_spikes[b, j], threshold[j], factors)
                voltage = _charge(before, current[b, j], adaptation[b, j], pending, beta[j], threshold[j], factors)
                spike = ONE if voltage > threshold[j] + lift * adaptation[b, j] else ZERO
                fall = immediate * (spike - pending) * (subtract * threshold[j] + zero * voltage)
                membranes[t, b, j] = before
                spikes[t, b, j] = spike
                membrane[b, j] = voltage - fall
            if len(adapting):
                for j in range(n):
                    rise = adapting[1, j] * spikes[t, b, j] + adapting[2, j] * membrane[b, j]
                    adaptation[b, j] = flushed(adapting[0, j] * adaptation[b, j] + rise)
        if len(currents):
            copy_rows(current, currents[t], first, end)
        if len(panels) or len(adapting):
            copy_rows(spikes[t], last_spikes, first, end)


@kernel
def _backward(
    first: int,
    end: int,
    starts: Array,
    factors: Any,
    surrogate: int,
    sharpness: Any,
    constants: Any,
    panels: Array,
    first_current: Array,
    history: Any,
    d_spikes: Array,
    d_state: Any,
    d_constants: Array,  # [3 or 6, B, H], for the caller to sum over the batch
    d_drive: Array,
    scratch: Array,  # [4, B, H]
) -> None:
    subtract, zero, drop, immediate, lift, sink, through_pending, through_spike = factors
    beta, threshold, alpha, adapting = constants
    d_membrane, d_current, d_last_spikes, d_adaptation = d_state
    membranes, currents, spikes, earlier_spikes, adaptations = history
    n = len(beta)
    for t in range(len(spikes) - 1, -1, -1):
        at = t if len(adapting) else 0
        for b in range(first, end):
            before = membranes[t, b]
            current = currents[t, b]
            spike = spikes[t, b]
            adaptation = adaptations[at, b]
            d_beta, d_threshold, d_alpha = d_constants[0, b], d_constants[1, b], d_constants[2, b]
            d_voltage = d_membrane[b]
            d_input = d_drive[t, b]
            d_fired = d_last_spikes[b]
            d_level = d_adaptation[b]
            pending, voltage, slope, d_pending = scratch[0, b], scratch[1, b], scratch[2, b], scratch[3, b]

            for j in range(n):
                pending[j] = _pending(before[j], earlier_spikes[at, b, j], threshold[j], factors)
                voltage[j] = _charge(before[j], current[j], adaptation[j], pending[j], beta[j], threshold[j], factors)
                slope[j] = voltage[j] - threshold[j] - lift * adaptation[j]
            _to_slopes(slope, surrogate, sharpness)
            if len(adapting):  # Go back through the adaptation's update.
                for j in range(n):
                    fall = immediate * spike[j] * (subtract * threshold[j] + zero * voltage[j])
                    d_constants[3, b, j] += d_level[j] * adaptation[j]
                    d_constants[4, b, j] += d_level[j] * spike[j]
                    d_constants[5, b, j] += d_level[j] * (voltage[j] - fall)
                for j in range(n):
                    d_fired[j] += d_level[j] * adapting[1, j]
                    d_voltage[j] += d_level[j] * adapting[2, j]
            for j in range(n):  # Go back through the immediate reset, then the spike.
                d_fall = -immediate * d_voltage[j]
                due = spike[j] - pending[j]
                height = subtract * threshold[j] + zero * voltage[j]
                slope[j] *= d_spikes[t, b, j] + d_fired[j] + through_spike * d_fall * height
                d_threshold[j] += subtract * d_fall * due - slope[j]
                d_voltage[j] = flushed(d_voltage[j] + zero * d_fall * due + slope[j])
            if len(adapting):
                for j in range(n):
                    d_level[j] = flushed(d_level[j] * adapting[0, j] - lift * slope[j] - sink * d_voltage[j])

            if through_pending:  # Go back through the delayed reset.
                for j in range(n):
                    height = subtract * threshold[j] + zero * beta[j] * before[j] + drop * current[j]
                    d_pending[j] = -d_voltage[j] * height
            for j in range(n):  # Go back through the charging.
                d_charge = d_voltage[j]
                d_kept = d_charge * (ONE - zero * pending[j])
                d_input[j] = d_charge * (ONE - drop * pending[j]) + d_current[b, j]
                d_threshold[j] -= d_charge * subtract * pending[j]
                d_beta[j] += d_kept * before[j]
                d_voltage[j] = d_kept * beta[j]
            if through_pending and not len(adapting):  # That reset was read off the membrane.
                for j in range(n):
                    slope[j] = before[j] - threshold[j]
                _to_slopes(slope, surrogate, sharpness)
                for j in range(n):
                    d_voltage[j] += d_pending[j] * slope[j]
                    d_threshold[j] -= d_pending[j] * slope[j]

            if len(first_current) and not starts[t, b]:
                current_before = currents[t - 1, b] if t else first_current[b]
                for j in range(n):
                    d_alpha[j] += d_input[j] * current_before[j]
                    d_current[b, j] = flushed(d_input[j] * alpha[j])
        if len(panels):
            multiply(d_drive[t], panels, d_last_spikes, first, end, t)
        if len(adapting):  # An adaptive neuron's delayed reset is its last spike.
            for b in range(first, end):
                for j in range(n):
                    d_last_spikes[b, j] = scratch[3, b, j] + (d_last_spikes[b, j] if len(panels) else ZERO)
        for part in d_state:
            restart(part, starts[t], first, end)


def _factors(neuron: Neuron, weights: NeuronWeights) -> tuple[float32, ...]:
    """The six in the equations, then whether gradients pass through a delayed and an immediate reset."""
    attached = not neuron.detach_reset
    return tuple(map(float32, (*neuron.factors(weights), attached and neuron.reset_delay, attached)))


def _constants(weights: NeuronWeights) -> tuple[Array, ...]:
    beta, threshold, alpha, _, adaptation = weights
    alpha = torch.zeros_like(beta) if alpha is None else alpha
    return tuple(map(view, (beta, threshold, alpha, beta.new_empty(0, 0) if adaptation is None else adaptation)))


def _feedback(batch_size: int, n: int) -> Array:
    """Room for the recurrent product, which stays zero if there is none."""
    return zeros(batch_size, -(-n // PANEL) * PANEL)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, starts: Tensor, neuron: Neuron, *tensors: Any) -> Any:
        given = NeuronState(*tensors[:4])
        weights = NeuronWeights(*tensors[4:])
        steps, batch_size, n = drive.shape
        is_plain = weights.alpha is None and weights.recurrent is None  # Its current is its drive, and is not stored.
        factors = _factors(neuron, weights)
        state = tuple(zeros(batch_size, n) if part is None else copy(part) for part in given)
        history = tuple(empty(length, batch_size, n) for length in (steps, 0 if is_plain else steps, steps))
        if weights.adaptation is None:  # One tick of zeros stands for all.
            history += (zeros(1, batch_size, n),) * 2
        else:
            history += empty(*drive.shape), empty(*drive.shape)
        if weights.recurrent is None:
            panels = NO_PANELS
            feedback = zeros(batch_size, n)
        else:
            panels, feedback = prepare_feedback(tensors[2], starts, weights.recurrent)
        arrays = (_constants(weights), panels, feedback, view(drive))
        launch(_forward, batch_size, _work(drive, panels), view(starts), factors, *arrays, state, history)

        membranes, currents, spikes, *rest = map(torch.from_numpy, history)
        saved = (membranes, drive if is_plain else currents, spikes, *rest)
        ctx.save_for_backward(starts, given.current, given.spikes, *weights, *saved)
        ctx.options = factors, SURROGATES.index(neuron.surrogate), float32(1 / neuron.surrogate_width)
        membrane, current, _, adaptation = map(torch.from_numpy, state)
        return spikes, membrane, current, adaptation

    @staticmethod
    @first_order
    def backward(ctx: Any, d_spikes: Tensor, d_membrane: Tensor, d_current: Tensor, d_adaptation: Tensor) -> Any:
        starts, current, last_spikes, *rest = ctx.saved_tensors
        weights = NeuronWeights(*rest[:5])
        history = rest[5:]
        _, batch_size, n = d_spikes.shape
        panels = NO_PANELS if weights.recurrent is None else pack(weights.recurrent)
        first_current = view(d_spikes.new_empty(0, n) if current is None else current)
        d_state = (copy(d_membrane), copy(d_current), _feedback(batch_size, n), copy(d_adaptation))
        d_constants = zeros(3 if weights.adaptation is None else 6, batch_size, n)
        d_drive = empty(*d_spikes.shape)
        inputs = (_constants(weights), panels, first_current, tuple(map(view, history)))
        grads = (view(d_spikes), d_state, d_constants, d_drive, zeros(4, batch_size, n))
        launch(_backward, batch_size, _work(d_spikes, panels), view(starts), *ctx.options, *inputs, *grads)

        d_recurrent = None
        if ctx.needs_input_grad[-2]:
            heard = torch.cat([last_spikes.unsqueeze(0), history[2][:-1]]).masked_fill_(starts.unsqueeze(2), 0)
            d_recurrent = product(torch.from_numpy(d_drive).flatten(0, 1).T, heard.flatten(0, 1))
        of_state = (torch.from_numpy(part[:, :n]) for part in d_state)
        summed = torch.from_numpy(d_constants).sum(1)
        gradients = (torch.from_numpy(d_drive), None, None, *of_state, *summed[:3], d_recurrent, summed[3:])
        return tuple(grad if needed else None for grad, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def _work(drive: Tensor, panels: Array) -> int:
    """A neuron's tick takes about as long as 30 multiply-adds of a matrix product."""
    return drive.numel() * (30 + panels.shape[1])
