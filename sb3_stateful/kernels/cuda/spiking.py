# mypy: allow-untyped-defs
"""The spiking scan in Triton, with the equations that ``kernels/cpu/spiking.py`` sets out.

A program keeps a block of one env's neurons in registers for the whole sequence. With recurrent synapses
that block is the whole layer, so no program ever waits for another. Parts that a neuron lacks are ``None``.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sb3_stateful.kernels.cuda.launch import launch
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.neuron import SURROGATES, Neuron, NeuronState, NeuronWeights

_ATAN, _FAST_SIGMOID, _SIGMOID = (tl.constexpr(SURROGATES.index(name)) for name in ("atan", "fast_sigmoid", "sigmoid"))
_PI = tl.constexpr(math.pi)
_BLOCK = 128
_TILE = 4096  # A program holds this many recurrent weights at once.


def spiking(
    drive: Tensor, starts: Tensor, state: NeuronState, weights: NeuronWeights, neuron: Neuron
) -> tuple[Tensor, NeuronState]:
    starts = starts.to(drive.device, non_blocking=True)
    spikes, membrane, current, adaptation = _Scan.apply(drive, starts, neuron, *state, *weights)
    return spikes, state.with_parts(membrane, current, spikes[-1], adaptation)


@triton.jit
def _read(pointer, at, real):
    return tl.zeros(real.shape, tl.float32) if pointer is None else tl.load(pointer + at, real, other=0.0)


@triton.jit
def _times(vector, matrix, width, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """``vector @ matrix``, a few rows at a time."""
    columns = tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, width, ROWS):
        rows = first + tl.arange(0, ROWS)
        real = (rows[:, None] < width) & (columns < width)
        total += tl.gather(vector, rows, 0)[:, None] * _read(matrix, rows[:, None] * width + columns, real)
    return tl.sum(total, 0)


@triton.jit
def _charge(membrane, current, pending, beta, threshold, subtract, zero, drop):
    """The voltage, before any adaptation and any immediate reset."""
    kept = (1 - zero * pending) * beta * membrane
    return kept + (1 - drop * pending) * current - subtract * pending * threshold


@triton.jit
def _adapting(constants, units, real, width):
    """The adaptation's decay, jump and coupling."""
    decay = _read(constants, units, real)
    jump = _read(constants, width + units, real)
    return decay, jump, _read(constants, 2 * width + units, real)


@triton.jit
def _slope(excess, surrogate, sharpness):
    z = tl.abs(excess) * sharpness
    if surrogate == _ATAN:
        slope = sharpness / (1 + (z * _PI) * (z * _PI))
    elif surrogate == _FAST_SIGMOID:
        slope = 1 / ((1 + z) * (1 + z))
    elif surrogate == _SIGMOID:
        tail = tl.exp(-z)
        slope = sharpness * tail / ((1 + tail) * (1 + tail))
    else:
        slope = (z < 0.5).to(tl.float32)
    return slope


@triton.jit(do_not_specialize=["steps", "n_envs"])
def _forward(
    drive, starts, betas, thresholds, alphas, recurrent_transposed, adapting,
    first_membrane, first_current, first_spikes, first_adaptation,
    membranes, currents, spikes, pendings, adaptations,  # The kernel writes these,
    last_membrane, last_current, last_adaptation,  # and these.
    subtract, zero, drop, immediate, lift, sink, steps, n_envs, width, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    env = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = units < width
    own = env * width + units
    beta = _read(betas, units, real)
    threshold = _read(thresholds, units, real)
    alpha = _read(alphas, units, real)
    decay, jump, coupling = _adapting(adapting, units, real, width)
    membrane = _read(first_membrane, own, real)
    current = _read(first_current, own, real)
    spike = _read(first_spikes, own, real)
    adaptation = _read(first_adaptation, own, real)
    for t in range(steps):
        row = t * n_envs + env
        at = row * width + units
        start = tl.load(starts + row)
        before = tl.where(start, 0.0, membrane)
        heard = tl.where(start, 0.0, spike)
        arriving = _read(drive, at, real)
        if recurrent_transposed is not None:
            arriving += _times(heard, recurrent_transposed, width, BLOCK, ROWS)
        current = arriving + alpha * tl.where(start, 0.0, current)
        if adapting is None:
            pending = (before > threshold).to(tl.float32)
        else:
            pending = (1 - immediate) * heard
            adaptation = tl.where(start, 0.0, adaptation)
            tl.store(pendings + at, pending, real)
            tl.store(adaptations + at, adaptation, real)
        voltage = _charge(before, current, pending, beta, threshold, subtract, zero, drop) - sink * adaptation
        spike = (voltage > threshold + lift * adaptation).to(tl.float32)
        membrane = voltage - immediate * (spike - pending) * (subtract * threshold + zero * voltage)
        if adapting is not None:
            adaptation = decay * adaptation + jump * spike + coupling * membrane
        tl.store(membranes + at, before, real)
        tl.store(currents + at, current, real)
        tl.store(spikes + at, spike, real)
    tl.store(last_membrane + own, membrane, real)
    tl.store(last_current + own, current, real)
    tl.store(last_adaptation + own, adaptation, real)


@triton.jit(do_not_specialize=["surrogate", "steps", "n_envs"])
def _backward(
    d_spikes, starts, betas, thresholds, alphas, recurrent, adapting,
    membranes, currents, spikes, pendings, adaptations, d_last_membrane, d_last_current, d_last_adaptation,
    d_drive, d_first_membrane, d_first_current, d_first_spikes, d_first_adaptation,  # It writes these, for each env,
    d_betas, d_thresholds, d_decays, d_jumps, d_couplings,  # and these too.
    subtract, zero, drop, immediate, lift, sink, attached, surrogate, sharpness,
    steps, n_envs, width, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    env = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = units < width
    own = env * width + units
    beta = _read(betas, units, real)
    threshold = _read(thresholds, units, real)
    alpha = _read(alphas, units, real)
    decay, jump, coupling = _adapting(adapting, units, real, width)
    d_membrane = _read(d_last_membrane, own, real)
    d_current = _read(d_last_current, own, real)
    d_adaptation = _read(d_last_adaptation, own, real)
    d_heard = tl.zeros_like(beta)
    d_beta = tl.zeros_like(beta)
    d_threshold = tl.zeros_like(beta)
    d_decay = tl.zeros_like(beta)
    d_jump = tl.zeros_like(beta)
    d_coupling = tl.zeros_like(beta)
    for back in range(steps):
        row = (steps - 1 - back) * n_envs + env
        at = row * width + units
        start = tl.load(starts + row)
        before = _read(membranes, at, real)
        current = _read(currents, at, real)
        spike = _read(spikes, at, real)
        pending = (before > threshold).to(tl.float32) if adapting is None else _read(pendings, at, real)
        adaptation = _read(adaptations, at, real)
        voltage = _charge(before, current, pending, beta, threshold, subtract, zero, drop) - sink * adaptation
        due = spike - pending
        depth = subtract * threshold + zero * voltage

        # Go back through the adaptation's update, the immediate reset, and then the spike.
        if adapting is not None:
            d_decay += d_adaptation * adaptation
            d_jump += d_adaptation * spike
            d_coupling += d_adaptation * (voltage - immediate * due * depth)
            d_membrane += d_adaptation * coupling
            d_heard += d_adaptation * jump
        d_fall = -immediate * d_membrane
        d_spike = _read(d_spikes, at, real) + d_heard + attached * d_fall * depth
        d_excess = d_spike * _slope(voltage - threshold - lift * adaptation, surrogate, sharpness)
        d_voltage = d_membrane + zero * d_fall * due + d_excess

        # Go back through the charging.
        d_kept = d_voltage * (1 - zero * pending)
        d_input = d_voltage * (1 - drop * pending) + d_current
        d_beta += d_kept * before
        d_threshold += subtract * (d_fall * due - d_voltage * pending) - d_excess
        tl.store(d_drive + at, d_input, real)

        # Go back through the delayed reset, to the membrane or the spike that it was read from.
        height = subtract * threshold + zero * beta * before + drop * current
        d_pending = -attached * (1 - immediate) * d_voltage * height
        d_membrane = d_kept * beta
        if adapting is None:
            d_excess_before = d_pending * _slope(before - threshold, surrogate, sharpness)
            d_membrane += d_excess_before
            d_threshold -= d_excess_before
            d_heard = tl.zeros_like(beta)
        else:
            d_adaptation = tl.where(start, 0.0, d_adaptation * decay - lift * d_excess - sink * d_voltage)
            d_heard = d_pending
        if recurrent is not None:
            d_heard += _times(d_input, recurrent, width, BLOCK, ROWS)
        d_membrane = tl.where(start, 0.0, d_membrane)
        d_heard = tl.where(start, 0.0, d_heard)
        d_current = tl.where(start, 0.0, d_input * alpha)
    tl.store(d_first_membrane + own, d_membrane, real)
    tl.store(d_first_current + own, d_current, real)
    tl.store(d_first_spikes + own, d_heard, real)
    tl.store(d_first_adaptation + own, d_adaptation, real)
    tl.store(d_betas + own, d_beta, real)
    tl.store(d_thresholds + own, d_threshold, real)
    tl.store(d_decays + own, d_decay, real)
    tl.store(d_jumps + own, d_jump, real)
    tl.store(d_couplings + own, d_coupling, real)


def _launch(kernel: Any, drive: Tensor, starts: Tensor, weights: NeuronWeights, *rest: Any) -> None:
    width = drive.shape[2]
    block = _BLOCK if weights.recurrent is None else max(_BLOCK, triton.next_power_of_2(width))
    sizes = {"BLOCK": block, "ROWS": max(1, _TILE // block), "num_warps": min(16, block // 32)}
    launch(kernel, drive, starts, *weights, *rest, n_blocks=triton.cdiv(width, block), **sizes)


def _factors(neuron: Neuron, weights: NeuronWeights) -> list[float]:
    return list(map(float, neuron.factors(weights)))


def _previous(first: Tensor, history: Tensor, starts: Tensor) -> Tensor:
    """What each tick found of the state whose values after each tick are ``history``."""
    return torch.cat([first.unsqueeze(0), history[:-1]]).masked_fill_(starts.unsqueeze(-1), 0)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, starts: Tensor, neuron: Neuron, *tensors: Any) -> Any:
        state = NeuronState(*tensors[:4])
        weights = NeuronWeights(*tensors[4:])
        membranes, currents, spikes = (drive.new_empty(drive.shape) for _ in range(3))
        of_adaptation = [None if weights.adaptation is None else drive.new_empty(drive.shape) for _ in range(2)]
        history = membranes, currents, spikes, *of_adaptation
        last = [drive.new_empty(drive.shape[1:]) for _ in range(3)]
        transposed = weights if weights.recurrent is None else weights._replace(recurrent=weights.recurrent.T)
        _launch(_forward, drive, starts, transposed, *state, *history, *last, *_factors(neuron, weights))
        ctx.save_for_backward(starts, state.current, state.spikes, *history, *weights)
        ctx.neuron = neuron
        return spikes, *last

    @staticmethod
    @first_order
    def backward(ctx: Any, d_spikes: Tensor, *d_last: Tensor) -> Any:
        starts, first_current, first_spikes, *rest = ctx.saved_tensors
        neuron = ctx.neuron
        history = rest[:5]
        weights = NeuronWeights(*rest[5:])
        _, currents, spikes, *_ = history
        d_drive = spikes.new_empty(spikes.shape)
        per_env = [spikes.new_empty(spikes.shape[1:]) for _ in range(9)]
        surrogate = SURROGATES.index(neuron.surrogate), 1 / neuron.surrogate_width
        options = *_factors(neuron, weights), float(not neuron.detach_reset), *surrogate
        _launch(_backward, d_spikes, starts, weights, *history, *d_last, d_drive, *per_env, *options)

        d_alpha = d_recurrent = None
        if ctx.needs_input_grad[-3]:
            d_alpha = (d_drive * _previous(first_current, currents, starts)).sum((0, 1))
        if ctx.needs_input_grad[-2]:
            d_recurrent = d_drive.flatten(0, 1).T @ _previous(first_spikes, spikes, starts).flatten(0, 1)
        summed = torch.stack(per_env[4:]).sum(1)
        gradients = (d_drive, None, None, *per_env[:4], *summed[:2], d_alpha, d_recurrent, summed[2:])
        return tuple(grad if needed else None for grad, needed in zip(gradients, ctx.needs_input_grad, strict=True))
