"""The matrix products outside a time loop."""

from typing import Any

import numpy as np
import torch
from llvmlite import binding
from numba import types
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import ZERO, Array, compiled_once, empty, kernel, summing_kernel
from sb3_stateful.kernels.cpu.matmul import MATRIX, PANEL, fill_panels, multiply_panel
from sb3_stateful.kernels.tape import Call, read_only, tape

# On AMD processors with AVX-512, MKL runs at about half the speed of our tiles. Elsewhere it is as quick.
TILES_BEAT_BLAS = PANEL == 64 and binding.get_host_cpu_name().startswith("znver")
_LEAST_WORK = 500_000  # With fewer multiply-adds than this, BLAS has finished before a product is prepared.
MOST_WORK = 100_000_000
"""With more multiply-adds than this, BLAS and its threads are the ones to use."""
_DEPTH = 128  # This many rows of a panel stay in the first-level cache.
_NO_BIAS = np.empty(0, np.float32)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, contiguous, for matrices with any strides and outside autograd."""
    work = left.numel() * right.shape[1]
    if not (TILES_BEAT_BLAS and _LEAST_WORK < work <= MOST_WORK) or tape.get() is not None:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    out = empty(left.shape[0], right.shape[1])
    inputs = (
        read_only(part.numpy(force=True)) for part in (left, right, *([] if bias is None else [bias.contiguous()]))
    )
    for function, args in product_calls(out, *inputs):
        function(*args)
    return torch.from_numpy(out)


def product_calls(out: Array, left: Array, right: Array, bias: Array = _NO_BIAS) -> list[Call]:
    """Those that set ``out`` to ``left @ right + bias``. The bias is ``[N]`` and contiguous."""
    (n_rows, depth), width, bias = left.shape, right.shape[1], read_only(bias)
    is_thin = n_rows <= 2 or width < PANEL // 4  # Packing would then cost more than it saves.
    if is_thin and left.flags.c_contiguous and right.T.flags.c_contiguous and out.flags.c_contiguous:
        return [Call(_dot_products, (left, right.T, bias, out))]
    if width < min(n_rows, PANEL // 2) and not len(bias):
        return product_calls(out.T, right.T, left.T)
    panels = empty(-(-width // PANEL), min(depth, _DEPTH), PANEL)
    if width % PANEL == 0 and out.flags.c_contiguous:
        return [Call(_tiled_product(), (left, right, bias, panels, out))]
    padded = empty(n_rows, len(panels) * PANEL)
    calls = [Call(_tiled_product(), (left, right, bias, panels, padded))]
    return [*calls, Call(np.copyto, (out, read_only(padded[:, :width])))]


@summing_kernel
def _dot_products(left: Array, columns: Array, bias: Array, out: Array) -> None:
    width, depth = columns.shape
    for i in range(len(left)):
        for j in range(0, width - 3, 4):
            a = b = c = d = ZERO
            for k in range(depth):
                x = left[i, k]
                a, b = a + x * columns[j, k], b + x * columns[j + 1, k]
                c, d = c + x * columns[j + 2, k], d + x * columns[j + 3, k]
            out[i, j], out[i, j + 1], out[i, j + 2], out[i, j + 3] = a, b, c, d
        for j in range(width - width % 4, width):
            a = ZERO
            for k in range(depth):
                a += left[i, k] * columns[j, k]
            out[i, j] = a
        for j in range(len(bias)):
            out[i, j] += bias[j]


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


_VECTOR = types.Array(types.float32, 1, "C", readonly=True)
_tiled_product = compiled_once(_product, MATRIX, MATRIX, _VECTOR, types.float32[:, :, ::1], types.float32[:, ::1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(product(x.flatten(0, 1), weight.T, bias).numpy().reshape(*x.shape[:2], -1))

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
