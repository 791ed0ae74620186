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
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.kernels.cpu.jit import ONE, Array, flushed, kernel, summing_kernel

_MOST_ELEMENTS = 2_000_000  # With more weights than this the calls no longer matter, and torch's threads do.
_UNSUPPORTED_OPTIONS = ("weight_decay", "amsgrad", "maximize", "differentiable", "capturable")


class AdamStep:
    """Steps a plain ``torch.optim.Adam`` through the addresses of its tensors.

    It looks them up at every step unless it is told not to, since a user may replace any of them between two steps.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._found: tuple[list[Tensor], Array] | None = None

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "AdamStep | None":
        """``None`` unless the kernel would do exactly what ``optimizer.step()`` does, hooks included."""
        if not _is_plain_adam(optimizer):
            return None
        parameters = optimizer.param_groups[0]["params"]
        is_worth_it = 0 < sum(map(Tensor.numel, parameters)) <= _MOST_ELEMENTS
        return cls(optimizer) if is_worth_it and backend_for(parameters[0]) == "cpu" else None

    def __call__(self, loss: Tensor, max_grad_norm: float, same_tensors: bool = False) -> bool | None:
        """Clip the gradients in place and step, unless they or ``loss`` are not finite. Return whether it stepped.

        ``None`` means that nothing was changed, and leaves this step to torch. That happens when the optimiser has
        gained a hook or an option, when a parameter has no state yet, and when a tensor is not as the kernel needs it.

        :param same_tensors: Whether the gradients are those of the last step, with no code of a user's run since.
        """
        if not same_tensors or self._found is None:
            self._found = self._look_up()
        if self._found is None:
            return None
        (parameters, table), group = self._found, self._optimizer.param_groups[0]
        norm = math.sqrt(_squared_norm(table))
        if not math.isfinite(norm + loss.item()):
            return False
        scale = min(1.0, max_grad_norm / (norm + 1e-6))
        _step(table, *map(float, (scale, group["lr"], *group["betas"], group["eps"])))
        torch.autograd.graph.increment_version(parameters)
        return True

    def _look_up(self) -> tuple[list[Tensor], Array] | None:
        if not _is_plain_adam(self._optimizer):
            return None
        parameters = [
            parameter for parameter in self._optimizer.param_groups[0]["params"] if parameter.grad is not None
        ]
        rows = [_row(parameter, self._optimizer.state.get(parameter, {})) for parameter in parameters]
        return None if not rows or None in rows else (parameters, np.array(rows, np.int64))


def _is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.Adam and not (
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or len(optimizer.param_groups) != 1
        or any(map(optimizer.param_groups[0].get, _UNSUPPORTED_OPTIONS))
    )


def _row(parameter: Tensor, state: dict[str, Any]) -> list[int] | None:
    """The size, then the addresses of the weight, its gradient, its two moments and its count of steps.

    ``None`` unless all five are dense float32 tensors on the CPU, of the shapes that the kernel assumes.
    """
    row, shape, count = [parameter.numel()], parameter.shape, state.get("step")
    for tensor in (parameter, parameter.grad, state.get("exp_avg"), state.get("exp_avg_sq"), count):
        if not (isinstance(tensor, Tensor) and tensor.dtype is torch.float32 and tensor.is_cpu):
            return None
        if tensor.shape != (() if tensor is count else shape) or not tensor.is_contiguous():
            return None
        row.append(tensor.data_ptr())
    return row


def _type_pointer(_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


_pointer: Any = intrinsic(_type_pointer)


@summing_kernel
def _squared_norm(table: Array) -> float:
    total = 0.0
    for i in range(len(table)):
        gradient = _pointer(table[i, 2])
        for j in range(table[i, 0]):
            total += gradient[j] * gradient[j]
    return total


@kernel
def _step(table: Array, scale: float, lr: float, beta1: float, beta2: float, eps: float) -> None:
    for i in range(len(table)):
        weight, gradient = _pointer(table[i, 1]), _pointer(table[i, 2])
        mean, square, count = _pointer(table[i, 3]), _pointer(table[i, 4]), _pointer(table[i, 5])
        count[0] += ONE
        rate, unbias = float32(lr / (1 - beta1 ** count[0])), float32(1 / math.sqrt(1 - beta2 ** count[0]))
        for j in range(table[i, 0]):
            gradient[j] = clipped = gradient[j] * float32(scale)
            mean[j] = first = flushed(mean[j] + float32(1 - beta1) * (clipped - mean[j]))
            square[j] = second = flushed(float32(beta2) * square[j] + float32(1 - beta2) * clipped * clipped)
            weight[j] -= rate * first / (np.sqrt(second) * unbias + float32(eps))
