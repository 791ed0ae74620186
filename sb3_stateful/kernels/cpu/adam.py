"""Gradient clipping and Adam's step for all parameters in one call.

With the time loop gone, torch's dozens of small calls for this are a fifth of a small network's update.
The arithmetic and the optimiser's state are torch's own, so either can take any step.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from numpy import float32
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import ONE, Array, flushed, kernel, summing_kernel

_MOST_ELEMENTS = 2_000_000  # beyond this the calls no longer matter, and torch's threads do
_UNSUPPORTED_OPTIONS = ("weight_decay", "amsgrad", "maximize", "differentiable")


class AdamStep:
    """Steps a plain ``torch.optim.Adam`` through the addresses of its tensors, so it lasts for one update only."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._group = optimizer.param_groups[0]
        self._parameters = [parameter for parameter in self._group["params"] if parameter in optimizer.state]
        self._others = [parameter for parameter in self._group["params"] if parameter not in optimizer.state]
        states = (optimizer.state[parameter] for parameter in self._parameters)
        self._tensors = [
            (p, s["exp_avg"], s["exp_avg_sq"], s["step"]) for p, s in zip(self._parameters, states, strict=True)
        ]
        self._table = np.array([(row[0].numel(), *(t.data_ptr() for t in row)) for row in self._tensors], np.int64)

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "AdamStep | None":
        """``None`` unless the kernel would do exactly what ``optimizer.step()`` does, hooks included."""
        group, *more_groups = optimizer.param_groups
        is_watched = (
            "step" in vars(optimizer) or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        )
        if type(optimizer) is not torch.optim.Adam or more_groups or is_watched or not optimizer.state:
            return None
        if any(group[option] for option in _UNSUPPORTED_OPTIONS):
            return None
        step = cls(optimizer)
        same_shapes = all(row[0].shape == row[1].shape == row[2].shape for row in step._tensors)
        is_plain = all(
            t.is_cpu and t.dtype is torch.float32 and t.is_contiguous() for row in step._tensors for t in row
        )
        return step if same_shapes and is_plain and step._table[:, 0].sum() <= _MOST_ELEMENTS else None

    def __call__(self, loss: Tensor, max_grad_norm: float) -> bool | None:
        """Clip the gradients in place and step, unless they or ``loss`` are not finite. Return whether it stepped.

        ``None`` leaves the step to torch: other parameters have gradients than before, or these are not dense.
        """
        addresses = [g.data_ptr() for p in self._parameters if (g := p.grad) is not None and g.is_contiguous()]
        if len(addresses) < len(self._parameters) or any(parameter.grad is not None for parameter in self._others):
            return None
        gradients = np.array(addresses, np.int64)
        norm = math.sqrt(_squared_norm(self._table, gradients))
        if not math.isfinite(norm + loss.item()):
            return False
        scale, group = min(1.0, max_grad_norm / (norm + 1e-6)), self._group
        _step(self._table, gradients, *map(float, (scale, group["lr"], *group["betas"], group["eps"])))
        torch.autograd.graph.increment_version(self._parameters)
        return True


def _type_pointer(_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


_pointer: Any = intrinsic(_type_pointer)


@summing_kernel
def _squared_norm(table: Array, gradients: Array) -> float:
    total = 0.0
    for i in range(len(table)):
        gradient = _pointer(gradients[i])
        for j in range(table[i, 0]):
            total += gradient[j] * gradient[j]
    return total


@kernel
def _step(table: Array, gradients: Array, scale: float, lr: float, beta1: float, beta2: float, eps: float) -> None:
    for i in range(len(table)):
        weight, mean, square = _pointer(table[i, 1]), _pointer(table[i, 2]), _pointer(table[i, 3])
        gradient, count = _pointer(gradients[i]), _pointer(table[i, 4])
        count[0] += ONE
        rate, unbias = float32(lr / (1 - beta1 ** count[0])), float32(1 / math.sqrt(1 - beta2 ** count[0]))
        for j in range(table[i, 0]):
            gradient[j] = clipped = gradient[j] * float32(scale)
            mean[j] = first = flushed(mean[j] + float32(1 - beta1) * (clipped - mean[j]))
            square[j] = second = flushed(float32(beta2) * square[j] + float32(1 - beta2) * clipped * clipped)
            weight[j] -= rate * first / (np.sqrt(second) * unbias + float32(eps))
