"""The LSTM scan. Gates are stacked in torch's order: input, forget, candidate, output."""

from typing import Any

import torch
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import (
    ONE,
    Array,
    copy,
    copy_rows,
    empty,
    flushed,
    kernel,
    launch,
    restart,
    sigmoid,
    tanh,
    use_widest_vectors,
    view,
)
from sb3_stateful.kernels.cpu.linear import product
from sb3_stateful.kernels.cpu.matmul import multiply, pack, prepare_feedback, product_space
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.reference import GateWeights


def lstm(x: Tensor, starts: Tensor, h: Tensor, c: Tensor, weights: GateWeights) -> tuple[Tensor, ...]:
    return _Scan.apply(x, starts, h, c, *weights)


@kernel
def _forward(
    first: int,
    end: int,
    starts: Array,
    panels: Array,
    feedback: Array,
    gates: Array,  # [T, B, 4H]: the input's share comes in, the activations go out
    h: Array,
    c: Array,
    h_before: Array,
    c_before: Array,
    outputs: Array,
) -> None:
    use_widest_vectors()
    n = h.shape[1]
    for t in range(len(gates)):
        restart(h, starts[t], first, end)
        restart(c, starts[t], first, end)
        copy_rows(h, h_before[t], first, end)
        copy_rows(c, c_before[t], first, end)
        multiply(h, panels, feedback, first, end, t)
        for b in range(first, end):
            row = gates[t, b]
            extra = feedback[b]
            for j in range(2 * n):
                row[j] = sigmoid(row[j] + extra[j])
            write, keep, candidate, read = row, row[n:], row[2 * n :], row[3 * n :]
            extra_candidate, extra_read = extra[2 * n :], extra[3 * n :]
            for j in range(n):
                candidate[j] = tanh(candidate[j] + extra_candidate[j])
                read[j] = sigmoid(read[j] + extra_read[j])
            for j in range(n):
                cell = keep[j] * c[b, j] + write[j] * candidate[j]
                c[b, j] = cell
                h[b, j] = read[j] * tanh(cell)
        copy_rows(h, outputs[t], first, end)


@kernel
def _backward(
    first: int,
    end: int,
    starts: Array,
    panels: Array,
    gates: Array,
    c_before: Array,
    d_outputs: Array,
    d_h: Array,
    d_c: Array,
    d_gates: Array,
) -> None:
    use_widest_vectors()
    n = d_c.shape[1]
    for t in range(len(gates) - 1, -1, -1):
        for b in range(first, end):
            row = gates[t, b]
            d_row = d_gates[t, b]
            write, keep, candidate, read = row, row[n:], row[2 * n :], row[3 * n :]
            d_write, d_keep, d_candidate, d_read = d_row, d_row[n:], d_row[2 * n :], d_row[3 * n :]
            cell_before = c_before[t, b]
            d_output = d_outputs[t, b]
            d_hidden = d_h[b]
            d_cell = d_c[b]
            for j in range(n):
                squashed = tanh(keep[j] * cell_before[j] + write[j] * candidate[j])
                d_squashed = flushed(d_output[j] + d_hidden[j]) * read[j]
                d_read[j] = d_squashed * squashed * (ONE - read[j])
                d_cell[j] = flushed(d_cell[j] + d_squashed * (ONE - squashed * squashed))
            for j in range(n):
                d_written = d_cell[j] * write[j]
                proposed = candidate[j]
                d_write[j] = d_written * proposed * (ONE - write[j])
                d_candidate[j] = d_written * (ONE - proposed * proposed)
            for j in range(n):
                d_kept = d_cell[j] * keep[j]
                d_keep[j] = d_kept * cell_before[j] * (ONE - keep[j])
                d_cell[j] = d_kept
        multiply(d_gates[t], panels, d_h, first, end, t)
        restart(d_h, starts[t], first, end)
        restart(d_c, starts[t], first, end)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, starts: Tensor, h: Tensor, c: Tensor, *weights: Any) -> Any:
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        steps = len(x)
        batch_size, n = h.shape
        bias = bias_hh if bias_ih is None else bias_ih if bias_hh is None else bias_ih + bias_hh
        gates = product(x.flatten(0, 1), weight_ih.T, bias).numpy().reshape(steps, batch_size, -1)
        panels, feedback = prepare_feedback(h, starts, weight_hh)
        h_before, c_before, outputs = (empty(steps, batch_size, n) for _ in range(3))
        c_last = copy(c)
        arrays = (feedback, gates, copy(h), c_last, h_before, c_before, outputs)
        launch(_forward, batch_size, gates.size * n, view(starts), panels, *arrays)
        ctx.save_for_backward(x, starts, weight_ih, weight_hh)
        ctx.history = gates, h_before, c_before
        return torch.from_numpy(outputs), torch.from_numpy(c_last)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_outputs: Tensor, d_c_last: Tensor) -> Any:
        x, starts, weight_ih, weight_hh = ctx.saved_tensors
        gates, h_before, c_before = ctx.history
        batch_size, n = d_c_last.shape
        panels = pack(weight_hh)
        d_h = product_space(batch_size, panels)
        d_c = copy(d_c_last)
        d_gates = empty(*gates.shape)
        arrays = (gates, c_before, view(d_outputs), d_h, d_c, d_gates)
        launch(_backward, batch_size, gates.size * n, view(starts), panels, *arrays)

        d_rows = torch.from_numpy(d_gates.reshape(-1, 4 * n))
        needs_x, _, needs_h, needs_c, _, _, needs_bias_ih, needs_bias_hh = ctx.needs_input_grad
        d_bias = d_rows.sum(0) if needs_bias_ih or needs_bias_hh else None
        return (
            product(d_rows, weight_ih).unflatten(0, x.shape[:2]) if needs_x else None,
            None,
            torch.from_numpy(d_h[:, :n]) if needs_h else None,
            torch.from_numpy(d_c) if needs_c else None,
            product(d_rows.T, x.flatten(0, 1)),
            product(d_rows.T, torch.from_numpy(h_before.reshape(-1, n))),
            d_bias if needs_bias_ih else None,
            d_bias if needs_bias_hh else None,
        )
