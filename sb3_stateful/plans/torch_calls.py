"""Replaying in torch an operation that has no stage."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from sb3_stateful.kernels.cpu.programs import Bound
from sb3_stateful.kernels.tape import Call, read_only
from sb3_stateful.plans.trees import tensors_in

_GENERATOR = np.empty(1)  # Every call that draws numbers names this array as written, to keep their order.


def draws(operation: OpOverload) -> bool:
    """Attention is tagged for its dropout, which its CPU kernel does not have."""
    return torch.Tag.nondeterministic_seeded in operation.tags and "attention" not in operation.__name__


def changed_by(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that ``operation`` writes to."""
    pairs = enumerate(operation._schema.arguments) if operation._schema.is_mutable else ()
    return tensors_in([kwargs.get(each.name, args[i : i + 1]) for i, each in pairs if each.is_write])


def torch_call(operation: OpOverload, result: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    """The call that computes ``result`` again in the same memory."""
    arrays = [read_only(each.numpy()) for each in tensors_in(args, kwargs)]
    arrays += [each.numpy() for each in tensors_in(result, changed_by(operation, args, kwargs))]
    step = Bound(operation.overloadpacket.__name__, _step(operation, result, args, kwargs))
    return Call(step, (*arrays, *[_GENERATOR] * draws(operation)))


def _step(operation: OpOverload, result: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    name = operation.overloadpacket.__name__
    if name in ("uniform_", "normal_"):  # A method is called more quickly.
        return functools.partial(getattr(Tensor, name), *args, **kwargs)
    if name in ("rand", "rand_like", "randn", "randn_like") and result.is_contiguous():
        method = Tensor.normal_ if "randn" in name else Tensor.uniform_
        return functools.partial(method, result, generator=kwargs.get("generator"))
    if operation._schema.is_mutable:
        return functools.partial(operation, *args, **kwargs)
    if isinstance(result, Tensor) and (with_out := _with_out(operation)) is not None:
        return functools.partial(with_out, *args, **kwargs, **{with_out._schema.arguments[-1].name: result})

    def step() -> None:
        for output, value in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
            output.copy_(value)

    return step


@functools.cache
def _with_out(operation: OpOverload) -> OpOverload | None:
    """The overload that has the same arguments, and one more for the result."""

    def split(overload: OpOverload) -> tuple[list[Any], int]:
        arguments = overload._schema.arguments
        rest = [(each.name, each.type) for each in arguments if not each.is_out]
        return rest, len(arguments) - len(rest)

    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads())
    return next((each for each in overloads if split(each) == (split(operation)[0], 1)), None)
