"""The large matrix products before and after a time loop."""

from typing import Any

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import ZERO, Array, empty, kernel, n_threads_for, view
from sb3_stateful.kernels.cpu.matmul import PANEL, fill_panels, multiply_panel

# On AMD processors with AVX-512, MKL runs at about half the speed of our tiles. Elsewhere it is the one to use.
_TILES_BEAT_BLAS = PANEL == 64 and binding.get_host_cpu_name().startswith("znver")
_LEAST_WORK = 500_000  # With fewer multiply-adds than this, BLAS has finished before a panel is packed.
_DEPTH = 128  # This many rows of a panel stay in the first-level cache.
_NO_BIAS = empty(0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias`` for matrices with any strides, outside autograd."""
    (n_rows, depth), width = left.shape, right.shape[1]
    if width < 32 <= n_rows and depth > width and bias is None:  # BLAS and tiles are both slow on a narrow result.
        return product(right.T, left.T).T
    n_panels = -(-width // PANEL)
    work = n_rows * depth * width
    is_worth_it = work > _LEAST_WORK and n_panels * PANEL < 1.5 * width and n_threads_for(work) == 1
    if not (_TILES_BEAT_BLAS and is_worth_it):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    out, panels = empty(n_rows, n_panels * PANEL), empty(n_panels, min(depth, _DEPTH), PANEL)
    _product(left.numpy(force=True), right.numpy(force=True), _NO_BIAS if bias is None else view(bias), panels, out)
    return torch.from_numpy(np.ascontiguousarray(out[:, :width]))


@kernel
def _product(left: Array, right: Array, bias: Array, panels: Array, out: Array) -> None:
    if len(bias):
        for row in out:
            for j in range(len(bias)):
                row[j] = bias[j]
            for j in range(len(bias), len(row)):
                row[j] = ZERO
    for k in range(0, len(right), _DEPTH):
        fill_panels(right[k : k + _DEPTH], panels)
        for p in range(len(panels)):
            multiply_panel(left[:, k : k + _DEPTH], panels, out, 0, len(out), p, k > 0 or len(bias) > 0)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(view(product(x.flatten(0, 1), weight.T, bias)).reshape(*x.shape[:2], -1))

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        d_rows, (needs_x, needs_weight, needs_bias) = d_output.flatten(0, 1), ctx.needs_input_grad
        # A second derivative needs a graph of this pass, which only torch's own product records.
        multiply: Any = torch.matmul if torch.is_grad_enabled() else product
        return (
            multiply(d_rows, weight).unflatten(0, x.shape[:2]) if needs_x else None,
            multiply(d_rows.T, x.flatten(0, 1)) if needs_weight else None,
            d_rows.sum(0) if needs_bias else None,
        )
