"""Gradient clipping and Adam's step for all parameters in one call.

With the time loop gone, torch's dozens of small calls for this are a fifth of a small network's update.
The arithmetic and the optimiser's state are torch's own, so either can take any step.
"""

import gc
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from numpy import float32
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.kernels.cpu.guard import Guard
from sb3_stateful.kernels.cpu.jit import ONE, Array, flushed, kernel, summing_kernel, use_widest_vectors

_MOST_ELEMENTS = 2_000_000  # With more weights than this the calls no longer matter, and any threads of torch's do.
_UNSUPPORTED_OPTIONS = ("weight_decay", "amsgrad", "maximize", "differentiable", "capturable")
_STATE: Any = operator.itemgetter("exp_avg", "exp_avg_sq", "step")
_GRAD = operator.attrgetter("grad")
_KIND = operator.attrgetter("dtype", "is_cpu")


class AdamStep:
    """Steps a plain ``torch.optim.Adam`` through the addresses of its tensors.

    It looks them up at every step, since a user may replace any of them between two steps.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._found: tuple[list[Tensor], Array] | None = None

    @classmethod
    def of(cls, optimizer: Optimizer) -> "AdamStep | None":
        """``None`` unless the kernel would do exactly what ``optimizer.step()`` does, hooks included."""
        if not _is_plain_adam(optimizer):
            return None
        parameters = optimizer.param_groups[0]["params"]
        n_elements = sum(map(Tensor.numel, parameters))
        is_worth_it = n_elements > 0 and (n_elements <= _MOST_ELEMENTS or torch.get_num_threads() == 1)
        return cls(optimizer) if is_worth_it and backend_for(parameters[0]) == "cpu" else None

    def __call__(self, loss: Tensor, max_grad_norm: float) -> bool | None:
        """Clip the gradients in place and step, unless they or ``loss`` are not finite. Return whether it stepped.

        ``None`` means that nothing was changed, and leaves this step to torch. That happens when the optimiser has
        gained a hook or an option, when a parameter has no state yet, and when a tensor is not as the kernel needs it.
        """
        self._found = self._look_up()
        if self._found is None:
            return None
        parameters, table = self._found
        return _clip_and_step(self._optimizer, parameters, table, table[2], loss, max_grad_norm)

    def repeated(self, gradients: Sequence[Tensor | None]) -> "RepeatedStep | None":
        """A quicker way to take more steps like the last, for which each ``grad`` was a clone from ``gradients``."""
        if self._found is None or not all(each is None or each.is_contiguous() for each in gradients):
            return None
        return RepeatedStep(self._optimizer, *self._found, gradients)

    def _look_up(self) -> tuple[list[Tensor], Array] | None:
        """The parameters that have gradients, and a table with a column for each.

        Its rows are the sizes, then the addresses of the weights, gradients, two moments and counts of steps. ``None``
        unless all are dense float32 tensors of those sizes on the CPU.
        """
        if not _is_plain_adam(self._optimizer):
            return None
        parameters = [each for each in self._optimizer.param_groups[0]["params"] if each.grad is not None]
        try:
            means, squares, counts = zip(*map(_STATE, map(self._optimizer.state.get, parameters)), strict=True)
            tensors: list[Any] = [*parameters, *map(_GRAD, parameters), *means, *squares, *counts]
            sizes = list(map(Tensor.numel, tensors))
        except (KeyError, TypeError, ValueError):  # A parameter has no state yet, or none has a gradient.
            return None
        n = len(parameters)
        if sizes != 4 * sizes[:n] + [1] * n or list(map(_KIND, tensors)) != [(torch.float32, True)] * len(tensors):
            return None
        if not all(map(Tensor.is_contiguous, tensors)):
            return None
        return parameters, np.array([*sizes[:n], *map(Tensor.data_ptr, tensors)], np.int64).reshape(6, n)


class RepeatedStep:
    """Steps from the tensors in which a plan leaves its gradients, with no look-up and no allocation.

    Off policy, each of many small optimisers takes one step between two runs of a user's code. So this outlives a call
    of ``train``, and :meth:`holds` has no loop that is Python's. It keeps no reference to the optimiser.
    """

    def __init__(
        self, optimizer: Optimizer, parameters: list[Tensor], table: Array, gradients: Sequence[Tensor | None]
    ) -> None:
        self._parameters = parameters
        self._table = table
        self._sources = np.array([each.data_ptr() for each in gradients if each is not None], np.int64)
        self._states = [optimizer.state[each] for each in parameters]
        self._grads = list(map(_GRAD, parameters))
        moments = (each for state in self._states for each in _STATE(state))
        containers = [optimizer.param_groups[0]["params"], *self._states]
        self._guard = Guard(containers=containers, tensors=[*parameters, *self._grads, *moments])
        self._grad_storages = [each.untyped_storage()._cdata for each in self._grads]
        self._objects = self._current_objects(optimizer, gradients)
        self._counts = self._current_counts()

    def _current_objects(self, optimizer: Optimizer, gradients: Sequence[Tensor | None]) -> list[Any]:
        parameters = optimizer.param_groups[0]["params"]
        return [parameters, *gc.get_referents(optimizer.state), *map(_GRAD, parameters), *gradients]

    def _current_counts(self) -> list[int]:
        """Whoever keeps a grad, or a view or an array of it, raises one of these."""
        return [
            *map(sys.getrefcount, self._grads),
            *map(Tensor._use_count, self._grads),  # type: ignore[attr-defined]
            *map(torch._C._storage_Use_Count, self._grad_storages),
        ]

    def holds(self, optimizer: Optimizer, gradients: Sequence[Tensor | None]) -> bool:
        """Whether no tensor has been replaced, and nobody else would see a weight's ``grad`` being overwritten."""
        return (
            _is_plain_adam(optimizer)
            and not self._guard.has_changed()
            and self._are_recorded(self._current_objects(optimizer, gradients))
            and self._current_counts() == self._counts
        )

    def _are_recorded(self, objects: list[Any]) -> bool:
        return len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))

    def __call__(self, optimizer: Optimizer, loss: Tensor, max_grad_norm: float) -> bool:
        return _clip_and_step(optimizer, self._parameters, self._table, self._sources, loss, max_grad_norm)


def _clip_and_step(
    optimizer: Optimizer, parameters: list[Tensor], table: Array, sources: Array, loss: Tensor, max_norm: float
) -> bool:
    """:param sources: The addresses of the gradients. They are written, clipped, to those in the table."""
    group = optimizer.param_groups[0]
    settings: list[Any] = [max_norm, group["lr"], *group["betas"], group["eps"]]
    has_stepped = _step(table, sources, loss.item(), *map(float, settings))
    torch.autograd.graph.increment_version(parameters)
    return has_stepped


def _is_plain_adam(optimizer: Optimizer) -> bool:
    return type(optimizer) is torch.optim.Adam and not (
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or len(optimizer.param_groups) != 1
        or any(map(optimizer.param_groups[0].get, _UNSUPPORTED_OPTIONS))
    )


def _type_pointer(_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


_pointer: Any = intrinsic(_type_pointer)


@summing_kernel
def _squared_norm(sizes: Array, sources: Array) -> float:
    use_widest_vectors()
    total = 0.0
    for i in range(len(sizes)):
        gradient = _pointer(sources[i])
        for j in range(sizes[i]):
            total += gradient[j] * gradient[j]
    return total


@kernel
def _step(
    table: Array, sources: Array, loss: float, max_norm: float, lr: float, beta1: float, beta2: float, eps: float
) -> bool:
    use_widest_vectors()
    norm = math.sqrt(_squared_norm(table[0], sources))
    is_finite = math.isfinite(norm + loss)
    scale = float32(min(1.0, max_norm / (norm + 1e-6)) if is_finite else 1.0)
    for i in range(table.shape[1]):
        source = _pointer(sources[i])
        weight = _pointer(table[1, i])
        gradient = _pointer(table[2, i])
        mean = _pointer(table[3, i])
        square = _pointer(table[4, i])
        count = _pointer(table[5, i])
        if sources[i] != table[2, i]:
            for j in range(table[0, i]):
                gradient[j] = source[j]
        if not is_finite:
            continue
        count[0] += ONE
        rate = float32(lr / (1 - beta1 ** count[0]))
        unbias = float32(1 / math.sqrt(1 - beta2 ** count[0]))
        for j in range(table[0, i]):
            gradient[j] = clipped = gradient[j] * scale
            mean[j] = first = flushed(mean[j] + float32(1 - beta1) * (clipped - mean[j]))
            square[j] = second = flushed(float32(beta2) * square[j] + float32(1 - beta2) * clipped * clipped)
            weight[j] -= rate * first / (np.sqrt(second) * unbias + float32(eps))
    return is_finite
