"""The spiking scan: :meth:`Neuron.step` with its options turned into factors of 0 and 1.

pending  = membrane > threshold
current  = alpha current + drive + recurrent spikes
voltage  = (1 - zero pending) beta membrane + (1 - drop pending) current - subtract pending threshold
spikes   = voltage > threshold
membrane = voltage - immediate (spikes - pending) (subtract threshold + zero voltage)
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
    spikes, membrane, current = _Scan.apply(drive, starts, neuron, *state, *weights)
    return spikes, NeuronState(
        membrane, None if state.current is None else current, None if state.spikes is None else spikes[-1]
    )


@inlined
def _charge(membrane: Any, current: Any, beta: Any, threshold: Any, factors: Any) -> Any:
    """Return whether a reset is pending, and the voltage."""
    subtract, zero, drop = factors[:3]
    pending = ONE if membrane > threshold else ZERO
    kept = (ONE - zero * pending) * beta * membrane
    return pending, kept + (ONE - drop * pending) * current - subtract * pending * threshold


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
    subtract, zero, _, immediate = factors[:4]
    beta, threshold, alpha = constants
    membrane, current, last_spikes = state
    # The history holds the membrane before each tick, and the current during it.
    membranes, currents, spikes = history
    n = len(beta)
    for t in range(len(drive)):
        restart(membrane, starts[t], first, end)
        restart(current, starts[t], first, end)
        if len(panels):
            restart(last_spikes, starts[t], first, end)
            multiply(last_spikes, panels, feedback, first, end, t)
        for b in range(first, end):
            for j in range(n):
                current[b, j] = drive[t, b, j] + feedback[b, j] + alpha[j] * current[b, j]
            for j in range(n):
                before = membrane[b, j]
                pending, voltage = _charge(before, current[b, j], beta[j], threshold[j], factors)
                spike = ONE if voltage > threshold[j] else ZERO
                fall = immediate * (spike - pending) * (subtract * threshold[j] + zero * voltage)
                membranes[t, b, j] = before
                spikes[t, b, j] = spike
                membrane[b, j] = voltage - fall
        if len(currents):
            copy_rows(current, currents[t], first, end)
        if len(panels):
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
    d_constants: Array,  # [3, B, H], for the caller to sum over the batch
    d_drive: Array,
    scratch: Array,  # [2, B, H]
) -> None:
    subtract, zero, drop, immediate, through_pending, through_spike = factors
    beta, threshold, alpha = constants
    d_membrane, d_current, d_last_spikes = d_state
    membranes, currents, spikes = history
    n = len(beta)
    for t in range(len(spikes) - 1, -1, -1):
        for b in range(first, end):
            before, current, spike = membranes[t, b], currents[t, b], spikes[t, b]
            d_beta, d_threshold, d_alpha = d_constants[0, b], d_constants[1, b], d_constants[2, b]
            d_voltage, d_input, excess, slope = d_membrane[b], d_drive[t, b], scratch[0, b], scratch[1, b]

            for j in range(n):
                slope[j] = excess[j] = _charge(before[j], current[j], beta[j], threshold[j], factors)[1] - threshold[j]
            _to_slopes(slope, surrogate, sharpness)
            for j in range(n):  # Go back through the immediate reset, then the spike.
                d_fall = -immediate * d_voltage[j]
                due = spike[j] - (ONE if before[j] > threshold[j] else ZERO)
                height = (subtract + zero) * threshold[j] + zero * excess[j]
                d_spike = d_spikes[t, b, j] + d_last_spikes[b, j] + through_spike * d_fall * height
                d_excess = d_spike * slope[j]
                d_threshold[j] += subtract * d_fall * due - d_excess
                d_voltage[j] = flushed(d_voltage[j] + zero * d_fall * due + d_excess)

            if through_pending:  # Find what the delayed reset adds to the membrane's gradient.
                for j in range(n):
                    slope[j] = before[j] - threshold[j]
                _to_slopes(slope, surrogate, sharpness)
                for j in range(n):
                    height = subtract * threshold[j] + zero * beta[j] * before[j] + drop * current[j]
                    slope[j] *= -d_voltage[j] * height
                    d_threshold[j] -= slope[j]
            for j in range(n):  # Go back through the charging.
                pending = ONE if before[j] > threshold[j] else ZERO
                d_charge = d_voltage[j]
                d_kept = d_charge * (ONE - zero * pending)
                d_input[j] = d_charge * (ONE - drop * pending) + d_current[b, j]
                d_threshold[j] -= d_charge * subtract * pending
                d_beta[j] += d_kept * before[j]
                d_voltage[j] = d_kept * beta[j] + through_pending * slope[j]

            if len(first_current) and not starts[t, b]:
                current_before = currents[t - 1, b] if t else first_current[b]
                for j in range(n):
                    d_alpha[j] += d_input[j] * current_before[j]
                    d_current[b, j] = flushed(d_input[j] * alpha[j])
        if len(panels):
            multiply(d_drive[t], panels, d_last_spikes, first, end, t)
        for part in d_state:
            restart(part, starts[t], first, end)


def _factors(neuron: Neuron, alpha: Tensor | None, recurrent: Tensor | None) -> tuple[float32, ...]:
    """The four in the equations, then whether gradients pass through a delayed and an immediate reset."""
    attached = not neuron.detach_reset
    return tuple(map(float32, (*neuron.reset_factors(alpha, recurrent), attached and neuron.reset_delay, attached)))


def _constants(beta: Tensor, threshold: Tensor, alpha: Tensor | None) -> tuple[Array, ...]:
    return view(beta), view(threshold), view(torch.zeros_like(beta) if alpha is None else alpha)


def _feedback(batch_size: int, n: int) -> Array:
    """Room for the recurrent product, which stays zero if there is none."""
    return zeros(batch_size, -(-n // PANEL) * PANEL)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, starts: Tensor, neuron: Neuron, *tensors: Any) -> Any:
        _, current, last_spikes, beta, threshold, alpha, recurrent = tensors
        steps, batch_size, n = drive.shape
        is_plain = alpha is None and recurrent is None  # A plain neuron's current is its drive, so it is not stored.
        factors = _factors(neuron, alpha, recurrent)
        state = tuple(zeros(batch_size, n) if part is None else copy(part) for part in tensors[:3])
        history = tuple(empty(length, batch_size, n) for length in (steps, 0 if is_plain else steps, steps))
        if recurrent is None:
            panels, feedback = NO_PANELS, zeros(batch_size, n)
        else:
            panels, feedback = prepare_feedback(last_spikes, starts, recurrent)
        arrays = (_constants(beta, threshold, alpha), panels, feedback, view(drive))
        launch(_forward, batch_size, _work(drive, panels), view(starts), factors, *arrays, state, history)

        membranes, currents, spikes = map(torch.from_numpy, history)
        saved = (membranes, drive if is_plain else currents, spikes)
        ctx.save_for_backward(starts, current, last_spikes, beta, threshold, alpha, recurrent, *saved)
        ctx.options = factors, SURROGATES.index(neuron.surrogate), float32(1 / neuron.surrogate_width)
        return spikes, torch.from_numpy(state[0]), torch.from_numpy(state[1])

    @staticmethod
    @first_order
    def backward(ctx: Any, d_spikes: Tensor, d_membrane: Tensor, d_current: Tensor) -> Any:
        starts, current, last_spikes, beta, threshold, alpha, recurrent, *history = ctx.saved_tensors
        _, batch_size, n = d_spikes.shape
        panels = NO_PANELS if recurrent is None else pack(recurrent)
        first_current = view(beta.new_empty(0, n) if current is None else current)
        d_state = (copy(d_membrane), copy(d_current), _feedback(batch_size, n))
        d_constants, d_drive = zeros(3, batch_size, n), empty(*d_spikes.shape)
        inputs = (_constants(beta, threshold, alpha), panels, first_current, tuple(map(view, history)))
        grads = (view(d_spikes), d_state, d_constants, d_drive, empty(2, batch_size, n))
        launch(_backward, batch_size, _work(d_spikes, panels), view(starts), *ctx.options, *inputs, *grads)

        d_recurrent = None
        if ctx.needs_input_grad[-1]:
            heard = torch.cat([last_spikes.unsqueeze(0), history[-1][:-1]]).masked_fill_(starts.unsqueeze(2), 0)
            d_recurrent = product(torch.from_numpy(d_drive).flatten(0, 1).T, heard.flatten(0, 1))
        of_state, of_constants = (
            (torch.from_numpy(part[:, :n]) for part in d_state),
            torch.from_numpy(d_constants).sum(1),
        )
        wanted = zip(
            (torch.from_numpy(d_drive), None, None, *of_state, *of_constants), ctx.needs_input_grad, strict=False
        )
        return *(gradient if needed else None for gradient, needed in wanted), d_recurrent


def _work(drive: Tensor, panels: Array) -> int:
    """A neuron's tick takes about as long as 30 multiply-adds of a matrix product."""
    return drive.numel() * (30 + panels.shape[1])
