# mypy: allow-untyped-defs
"""The LSTM and GRU scans in Triton, with gates in torch's order. A GRU is the case in which ``c`` is ``None``.

A program takes one env through the whole sequence, so none ever waits for another, and a reset costs nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sb3_stateful.kernels.cuda.launch import launch
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.reference import GateWeights

_TILE = 16384  # A program holds this many recurrent weights at once.


def lstm(x: Tensor, starts: Tensor, h: Tensor, c: Tensor, weights: GateWeights) -> tuple[Tensor, ...]:
    return _Scan.apply(x, starts.to(x.device, non_blocking=True), h, c, *weights)


def gru(x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> Tensor:
    return _Scan.apply(x, starts.to(x.device, non_blocking=True), h, None, *weights)[0]


@triton.jit
def _times(vector, matrix, depth, width, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    """``vector @ matrix``, a few rows at a time. The program's threads have just stored ``vector`` between them."""
    tl.debug_barrier()
    columns = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([TILE // COLUMNS, COLUMNS], tl.float32)
    for first in range(0, depth, TILE // COLUMNS):
        rows = first + tl.arange(0, TILE // COLUMNS)[:, None]
        weights = tl.load(matrix + rows * width + columns, (rows < depth) & (columns < width), other=0.0)
        total += tl.load(vector + rows, rows < depth, other=0.0) * weights
    return tl.sum(total, 0)


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _both(drive, feedback, at, real):
    return tl.load(drive + at, real, other=0.0) + tl.load(feedback + at, real, other=0.0)


@triton.jit
def _lstm_gates(drive, feedback, at, width, real):
    write = tl.sigmoid(_both(drive, feedback, at, real))
    keep = tl.sigmoid(_both(drive, feedback, at + width, real))
    proposed = _tanh(_both(drive, feedback, at + 2 * width, real))
    return write, keep, proposed, tl.sigmoid(_both(drive, feedback, at + 3 * width, real))


@triton.jit
def _gru_gates(drive, feedback, at, width, real):
    read = tl.sigmoid(_both(drive, feedback, at, real))
    keep = tl.sigmoid(_both(drive, feedback, at + width, real))
    recalled = tl.load(feedback + at + 2 * width, real, other=0.0)
    return read, keep, recalled, _tanh(tl.load(drive + at + 2 * width, real, other=0.0) + read * recalled)


@triton.jit(do_not_specialize=["steps", "n_envs"])
def _forward(
    outputs, starts, drive, weight_transposed, bias, first_h, first_c,
    feedback, h_before, c_before, last_c,  # The kernel writes to these, and to the outputs.
    gates_width, steps, n_envs, width, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    env = tl.program_id(0).to(tl.int64)
    units, columns = tl.arange(0, BLOCK), tl.arange(0, 4 * BLOCK)
    real = units < width
    own = env * width + units
    h = tl.load(first_h + own, real, other=0.0)
    c = h if first_c is None else tl.load(first_c + own, real, other=0.0)
    for t in range(steps):
        row = t * n_envs + env
        at = row * width + units
        gate = row * gates_width + units
        start = tl.load(starts + row)
        h = tl.where(start, 0.0, h)
        tl.store(h_before + at, h, real)
        fed = _times(h_before + row * width, weight_transposed, width, gates_width, 4 * BLOCK, TILE)
        if bias is not None:
            fed += tl.load(bias + columns, columns < gates_width, other=0.0)
        tl.store(feedback + row * gates_width + columns, fed, columns < gates_width)
        tl.debug_barrier()  # A unit's gates were summed by other threads than its own.
        if first_c is None:
            read, keep, _, proposed = _gru_gates(drive, feedback, gate, width, real)
            h = proposed + keep * (h - proposed)
        else:
            write, keep, proposed, read = _lstm_gates(drive, feedback, gate, width, real)
            c = tl.where(start, 0.0, c)
            tl.store(c_before + at, c, real)
            c = keep * c + write * proposed
            h = read * _tanh(c)
        tl.store(outputs + at, h, real)
    if first_c is not None:
        tl.store(last_c + own, c, real)


@triton.jit(do_not_specialize=["steps", "n_envs"])
def _backward(
    d_outputs, starts, drive, weight, feedback, h_before, c_before, d_last_c,
    d_drive, d_feedback, d_first_h, d_first_c,  # The kernel writes to these. An LSTM's first two are one array.
    gates_width, steps, n_envs, width, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    env = tl.program_id(0).to(tl.int64)
    units = tl.arange(0, BLOCK)
    real = units < width
    own = env * width + units
    d_h = tl.zeros([BLOCK], tl.float32)
    d_c = d_h if c_before is None else tl.load(d_last_c + own, real, other=0.0)
    for back in range(steps):
        row = (steps - 1 - back) * n_envs + env
        at = row * width + units
        gate = row * gates_width + units
        start = tl.load(starts + row)
        d_h += tl.load(d_outputs + at, real, other=0.0)
        if c_before is None:
            read, keep, recalled, proposed = _gru_gates(drive, feedback, gate, width, real)
            d_keep = d_h * (tl.load(h_before + at, real, other=0.0) - proposed) * keep * (1 - keep)
            d_candidate = d_h * (1 - keep) * (1 - proposed * proposed)
            d_read = d_candidate * recalled * read * (1 - read)
            tl.store(d_drive + gate, d_read, real)
            tl.store(d_drive + gate + width, d_keep, real)
            tl.store(d_drive + gate + 2 * width, d_candidate, real)
            tl.store(d_feedback + gate, d_read, real)
            tl.store(d_feedback + gate + width, d_keep, real)
            tl.store(d_feedback + gate + 2 * width, d_candidate * read, real)
            d_kept = d_h * keep
        else:
            write, keep, proposed, read = _lstm_gates(drive, feedback, gate, width, real)
            c = tl.load(c_before + at, real, other=0.0)
            squashed = _tanh(keep * c + write * proposed)
            d_c += d_h * read * (1 - squashed * squashed)
            tl.store(d_feedback + gate, d_c * proposed * write * (1 - write), real)
            tl.store(d_feedback + gate + width, d_c * c * keep * (1 - keep), real)
            tl.store(d_feedback + gate + 2 * width, d_c * write * (1 - proposed * proposed), real)
            tl.store(d_feedback + gate + 3 * width, d_h * squashed * read * (1 - read), real)
            d_c = tl.where(start, 0.0, d_c * keep)
            d_kept = tl.zeros_like(d_h)
        d_fed = _times(d_feedback + row * gates_width, weight, gates_width, width, BLOCK, TILE)
        d_h = tl.where(start, 0.0, d_kept + d_fed)
    tl.store(d_first_h + own, d_h, real)
    if c_before is not None:
        tl.store(d_first_c + own, d_c, real)


def _launch(kernel: Any, outputs: Tensor, starts: Tensor, drive: Tensor, *rest: Tensor | None) -> None:
    block = max(32, triton.next_power_of_2(outputs.shape[2]))
    tile = min(_TILE, 4 * block * block)
    sizes = {"BLOCK": block, "TILE": tile, "num_warps": max(8, tile // 1024)}  # With fewer warps, registers spill.
    launch(kernel, outputs, starts, drive, *rest, drive.shape[2], n_blocks=1, **sizes)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, starts: Tensor, h: Tensor, c: Tensor | None, *weights: Any) -> Any:
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        drive = torch.nn.functional.linear(x, weight_ih, bias_ih)
        shape = (len(x), *h.shape)
        feedback = drive.new_empty(drive.shape)
        h_before = x.new_empty(shape)
        outputs = x.new_empty(shape)
        c_before, last_c = (None, None) if c is None else (x.new_empty(shape), x.new_empty(h.shape))
        _launch(_forward, outputs, starts, drive, weight_hh.T, bias_hh, h, c, feedback, h_before, c_before, last_c)
        ctx.save_for_backward(x, weight_ih, starts, drive, weight_hh, feedback, h_before, c_before)
        return outputs, last_c

    @staticmethod
    @first_order
    def backward(ctx: Any, d_outputs: Tensor, d_last_c: Tensor | None) -> Any:
        x, weight_ih, *saved = ctx.saved_tensors
        _, drive, _, _, h_before, c_before = saved
        d_feedback = drive.new_empty(drive.shape)
        d_h = x.new_empty(d_outputs.shape[1:])
        d_drive, d_c = (
            (drive.new_empty(drive.shape), None) if c_before is None else (d_feedback, x.new_empty(d_h.shape))
        )
        _launch(_backward, d_outputs, *saved, d_last_c, d_drive, d_feedback, d_h, d_c)

        needs_x, *_, needs_bias_ih, needs_bias_hh = ctx.needs_input_grad
        return (
            d_drive @ weight_ih if needs_x else None,
            None,
            d_h,
            d_c,
            d_drive.flatten(0, 1).T @ x.flatten(0, 1),
            d_feedback.flatten(0, 1).T @ h_before.flatten(0, 1),
            d_drive.sum((0, 1)) if needs_bias_ih else None,
            d_feedback.sum((0, 1)) if needs_bias_hh else None,
        )
