# mypy: allow-untyped-defs
"""The affine scan in Triton. A program holds ``[BLOCK, 2]``: units of the lower half beside their partners."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sb3_stateful.kernels.cuda.launch import launch
from sb3_stateful.kernels.first_order import first_order

_BLOCK = 64


def affine(drive: Tensor, starts: Tensor, h: Tensor, decay: Tensor, turn: Tensor | None) -> Tensor:
    return _Scan.apply(drive, starts.to(drive.device, non_blocking=True), h, decay, turn)


@triton.jit
def _units(width, BLOCK: tl.constexpr):
    half = (width + 1) // 2
    lower = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    units = lower + half * tl.arange(0, 2)[None, :]
    return units, (lower < half) & (units < width)


@triton.jit
def _swap(pairs):
    lower, upper = tl.split(pairs)
    return tl.join(upper, lower)


@triton.jit(do_not_specialize=["decay_stride", "steps", "n_envs"])
def _forward(drive, starts, decay, turn, first, before, out, decay_stride, steps, n_envs, width, BLOCK: tl.constexpr):
    env = tl.program_id(0).to(tl.int64)
    units, real = _units(width, BLOCK)
    h = tl.load(first + env * width + units, real, other=0.0)
    for t in range(steps):
        row = t * n_envs + env
        at = row * width + units
        old = tl.where(tl.load(starts + row), 0.0, h)
        h = tl.load(decay + row * decay_stride + units, real, other=0.0) * old + tl.load(drive + at, real, other=0.0)
        if turn is not None:
            h += tl.load(turn + units, real, other=0.0) * _swap(old)
        tl.store(before + at, old, real)
        tl.store(out + at, h, real)


@triton.jit(do_not_specialize=["decay_stride", "steps", "n_envs"])
def _backward(d_out, starts, decay, turn, d_first, d_drive, decay_stride, steps, n_envs, width, BLOCK: tl.constexpr):
    env = tl.program_id(0).to(tl.int64)
    units, real = _units(width, BLOCK)
    d_h = tl.zeros([BLOCK, 2], tl.float32)
    for back in range(steps):
        row = (steps - 1 - back) * n_envs + env
        at = row * width + units
        d_new = d_h + tl.load(d_out + at, real, other=0.0)
        tl.store(d_drive + at, d_new, real)
        d_old = tl.load(decay + row * decay_stride + units, real, other=0.0) * d_new
        if turn is not None:
            d_old += _swap(tl.load(turn + units, real, other=0.0) * d_new)
        d_h = tl.where(tl.load(starts + row), 0.0, d_old)
    tl.store(d_first + env * width + units, d_h, real)


def _launch(kernel: Any, drive: Tensor, starts: Tensor, decay: Tensor, *rest: Tensor | None) -> None:
    width = drive.shape[2]
    decay_stride = 0 if decay.ndim == 1 else width
    launch(kernel, drive, starts, decay, *rest, decay_stride, n_blocks=triton.cdiv(width, 2 * _BLOCK), BLOCK=_BLOCK)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, starts: Tensor, h: Tensor, decay: Tensor, turn: Tensor | None) -> Any:
        before = drive.new_empty(drive.shape)
        out = drive.new_empty(drive.shape)
        _launch(_forward, drive, starts, decay, turn, h, before, out)
        ctx.save_for_backward(starts, decay, turn, before)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> Any:
        starts, decay, turn, before = ctx.saved_tensors
        d_h = d_out.new_empty(d_out.shape[1:])
        d_drive = d_out.new_empty(d_out.shape)
        _launch(_backward, d_out, starts, decay, turn, d_h, d_drive)
        d_turn = None if turn is None else (d_drive * before.roll(len(turn) // 2, -1)).sum((0, 1))
        return d_drive, None, d_h, (d_drive * before).sum_to_size(decay.shape), d_turn
