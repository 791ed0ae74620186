"""The GRU scan. Gates are stacked in torch's order: reset, update, candidate."""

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
    zeros,
)
from sb3_stateful.kernels.cpu.linear import product
from sb3_stateful.kernels.cpu.matmul import multiply, pack, prepare_feedback, product_space
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.reference import GateWeights


def gru(x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> Tensor:
    return _Scan.apply(x, starts, h, *weights)


@kernel
def _forward(
    first: int,
    end: int,
    starts: Array,
    panels: Array,
    feedback: Array,
    bias: Array,
    gates: Array,  # [T, B, 3H]: the input's share comes in, the activations go out
    h: Array,
    h_before: Array,
    recalled: Array,  # [T, B, H]: the state's share of the candidate, before the reset gate scales it
    outputs: Array,
) -> None:
    use_widest_vectors()
    n = h.shape[1]
    for t in range(len(gates)):
        restart(h, starts[t], first, end)
        copy_rows(h, h_before[t], first, end)
        multiply(h, panels, feedback, first, end, t)
        for b in range(first, end):
            row = gates[t, b]
            extra = feedback[b]
            for j in range(2 * n):
                row[j] = sigmoid(row[j] + extra[j] + bias[j])
            read, keep, candidate = row, row[n:], row[2 * n :]
            extra_candidate = extra[2 * n :]
            bias_candidate = bias[2 * n :]
            for j in range(n):
                recalled[t, b, j] = extra_candidate[j] + bias_candidate[j]
            for j in range(n):
                proposed = tanh(candidate[j] + read[j] * recalled[t, b, j])
                candidate[j] = proposed
                h[b, j] = proposed + keep[j] * (h[b, j] - proposed)
        copy_rows(h, outputs[t], first, end)


@kernel
def _backward(
    first: int,
    end: int,
    starts: Array,
    panels: Array,
    d_feedback: Array,
    gates: Array,
    h_before: Array,
    recalled: Array,
    d_outputs: Array,
    d_h: Array,
    d_input_gates: Array,
    d_state_gates: Array,
) -> None:
    use_widest_vectors()
    n = d_h.shape[1]
    for t in range(len(gates) - 1, -1, -1):
        for b in range(first, end):
            row = gates[t, b]
            d_row = d_input_gates[t, b]
            d_state_row = d_state_gates[t, b]
            read, keep, candidate = row, row[n:], row[2 * n :]
            d_read, d_keep, d_candidate = d_row, d_row[n:], d_row[2 * n :]
            d_recalled = d_state_row[2 * n :]
            for j in range(n):
                d_h[b, j] = flushed(d_h[b, j] + d_outputs[t, b, j])
            for j in range(n):
                d_proposed = d_h[b, j] * (ONE - keep[j])
                proposed = candidate[j]
                d_keep[j] = d_proposed * keep[j] * (h_before[t, b, j] - proposed)
                d_candidate[j] = d_proposed * (ONE - proposed * proposed)
            for j in range(n):
                d_gated = d_candidate[j] * read[j]
                d_read[j] = d_gated * recalled[t, b, j] * (ONE - read[j])
                d_recalled[j] = d_gated
            for j in range(2 * n):
                d_state_row[j] = d_row[j]
        multiply(d_state_gates[t], panels, d_feedback, first, end, t)
        for b in range(first, end):
            keep = gates[t, b, n:]
            for j in range(n):
                d_h[b, j] = d_h[b, j] * keep[j] + d_feedback[b, j]
        restart(d_h, starts[t], first, end)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, starts: Tensor, h: Tensor, *weights: Any) -> Tensor:
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        steps = len(x)
        batch_size, n = h.shape
        gates = product(x.flatten(0, 1), weight_ih.T, bias_ih).numpy().reshape(steps, batch_size, -1)
        bias = view(h.new_zeros(3 * n) if bias_hh is None else bias_hh)
        panels, feedback = prepare_feedback(h, starts, weight_hh)
        h_before, recalled, outputs = (empty(steps, batch_size, n) for _ in range(3))
        arrays = (feedback, bias, gates, copy(h), h_before, recalled, outputs)
        launch(_forward, batch_size, gates.size * n, view(starts), panels, *arrays)
        ctx.save_for_backward(x, starts, weight_ih, weight_hh)
        ctx.history = gates, h_before, recalled
        return torch.from_numpy(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        x, starts, weight_ih, weight_hh = ctx.saved_tensors
        gates, h_before, recalled = ctx.history
        _, batch_size, n = d_outputs.shape
        panels = pack(weight_hh)
        d_h = zeros(batch_size, n)
        d_gates = (empty(*gates.shape), empty(*gates.shape))
        arrays = (product_space(batch_size, panels), gates, h_before, recalled, view(d_outputs), d_h, *d_gates)
        launch(_backward, batch_size, gates.size * n, view(starts), panels, *arrays)

        d_input_rows, d_state_rows = (torch.from_numpy(part.reshape(-1, 3 * n)) for part in d_gates)
        needs_x, *_, needs_bias_ih, needs_bias_hh = ctx.needs_input_grad
        return (
            product(d_input_rows, weight_ih).unflatten(0, x.shape[:2]) if needs_x else None,
            None,
            torch.from_numpy(d_h),
            product(d_input_rows.T, x.flatten(0, 1)),
            product(d_state_rows.T, torch.from_numpy(h_before.reshape(-1, n))),
            d_input_rows.sum(0) if needs_bias_ih else None,
            d_state_rows.sum(0) if needs_bias_hh else None,
        )
