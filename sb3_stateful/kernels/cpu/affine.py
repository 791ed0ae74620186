"""The affine scan. A decay that is the same throughout is held as one step's worth, ``[1, B, H]``."""

from typing import Any

import torch
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import Array, copy, empty, flushed, kernel, restart, view, zeros
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.tape import run


def affine(drive: Tensor, starts: Tensor, h: Tensor, decay: Tensor, turn: Tensor | None) -> Tensor:
    return _Scan.apply(drive, starts, h, decay, turn)


@kernel
def _forward(starts: Array, drive: Array, decay: Array, turn: Array, h: Array, before: Array, out: Array) -> None:
    batch_size, n = h.shape
    half = len(turn) // 2
    for t in range(len(drive)):
        restart(h, starts[t], 0, batch_size)
        for b in range(batch_size):
            old = before[t, b]
            new = out[t, b]
            factor = decay[t % len(decay), b]
            for j in range(n):
                old[j] = h[b, j]
                new[j] = factor[j] * h[b, j] + drive[t, b, j]
            old_upper = old[half:]
            new_upper = new[half:]
            turn_upper = turn[half:]
            for j in range(half):
                new[j] += turn[j] * old_upper[j]
                new_upper[j] += turn_upper[j] * old[j]
            for j in range(n):
                h[b, j] = flushed(new[j])


@kernel
def _backward(
    starts: Array,
    decay: Array,
    turn: Array,
    before: Array,
    d_out: Array,
    d_h: Array,
    d_drive: Array,
    d_decay: Array,
    d_turn: Array,
) -> None:
    batch_size, n = d_h.shape
    half = len(turn) // 2
    for t in range(len(before) - 1, -1, -1):
        for b in range(batch_size):
            old = before[t, b]
            d_old = d_h[b]
            d_new = d_drive[t, b]
            factor = decay[t % len(decay), b]
            d_factor = d_decay[t % len(decay), b]
            for j in range(n):
                d_new[j] = flushed(d_old[j] + d_out[t, b, j])
            for j in range(n):
                d_factor[j] += d_new[j] * old[j]
                d_old[j] = d_new[j] * factor[j]
            for into, source in ((0, half), (half, 0)):
                d_target = d_new[into:]
                origin = old[source:]
                d_origin = d_old[source:]
                gain = turn[into:]
                d_gain = d_turn[into:]
                for j in range(half):
                    d_gain[j] += d_target[j] * origin[j]
                    d_origin[j] += d_target[j] * gain[j]
        restart(d_h, starts[t], 0, batch_size)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, starts: Tensor, h: Tensor, decay: Tensor, turn: Tensor | None) -> Any:
        ctx.save_for_backward(starts, decay, turn)
        ctx.before = empty(*drive.shape)
        out = empty(*drive.shape)
        run(_forward, view(starts), view(drive), *_factors(decay, turn, len(h)), copy(h), ctx.before, out)
        return torch.from_numpy(out)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> Any:
        starts, decay, turn = ctx.saved_tensors
        factors = _factors(decay, turn, d_out.shape[1])
        grads = (zeros(*d_out.shape[1:]), empty(*d_out.shape), *(zeros(*part.shape) for part in factors))
        run(_backward, view(starts), *factors, ctx.before, view(d_out), *grads)
        d_h, d_drive, d_decay, d_turn = map(torch.from_numpy, grads)
        return d_drive, None, d_h, d_decay.sum_to_size(decay.shape), None if turn is None else d_turn


def _factors(decay: Tensor, turn: Tensor | None, batch_size: int) -> tuple[Array, Array]:
    if decay.ndim == 1:
        decay = decay.expand(1, batch_size, -1)
    return view(decay), view(decay.new_empty(0) if turn is None else turn)
