"""The matrix products outside a time loop."""

from typing import Any

import torch
from llvmlite import binding
from torch import Tensor

from sb3_stateful.kernels.cpu.codegen import HAS_AVX512
from sb3_stateful.kernels.cpu.jit import empty
from sb3_stateful.kernels.cpu.products import product_calls
from sb3_stateful.kernels.cpu.programs import program
from sb3_stateful.kernels.tape import tape

# On AMD processors with AVX-512, MKL runs at about half the speed of our tiles. Elsewhere it is as quick.
TILES_BEAT_BLAS = HAS_AVX512 and binding.get_host_cpu_name().startswith("znver")
_LEAST_WORK = 4_000_000  # With fewer multiply-adds than this, BLAS has finished before a product is prepared.
MOST_WORK = 100_000_000
"""With more multiply-adds than this, BLAS and its threads are the ones to use."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, contiguous, for matrices with any strides and outside autograd."""
    work = left.numel() * right.shape[1]
    if not (TILES_BEAT_BLAS and _LEAST_WORK < work <= MOST_WORK) or tape.get() is not None:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    out = empty(left.shape[0], right.shape[1])
    arrays = (part.numpy(force=True) for part in (left, right, bias) if part is not None)
    program(product_calls(out, *arrays))()
    return torch.from_numpy(out)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(product(x.flatten(0, 1), weight.T, bias).numpy().reshape(*x.shape[:2], -1))

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        d_rows = d_output.flatten(0, 1)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        # A second derivative needs a graph of this pass, which only torch's own product records.
        multiply: Any = torch.matmul if torch.is_grad_enabled() else product
        return (
            multiply(d_rows, weight).unflatten(0, x.shape[:2]) if needs_x else None,
            multiply(d_rows.T, x.flatten(0, 1)) if needs_weight else None,
            d_rows.sum(0) if needs_bias else None,
        )
