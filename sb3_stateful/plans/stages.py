"""What stands in for each of torch's operations in a plan: a kernel, a NumPy function, or else torch itself.

A stage takes the operation's result and then its arguments, with arrays for tensors. It returns the calls that compute
that result again in the same memory, or ``None`` for arguments that it does not serve.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from sb3_stateful.kernels.cpu import pointwise
from sb3_stateful.kernels.cpu.linear import MOST_WORK, TILES_BEAT_BLAS, product_calls
from sb3_stateful.kernels.tape import Call, read_only

Array = np.ndarray
Calls = list[Call] | None

_LARGEST = torch.finfo(torch.float32).max
_NARROW = 15  # torch's softmax is the quicker one on longer rows, which fill its vectors.
# Past this many multiply-adds, packing and padding the matrices costs more than calling BLAS.
_MOST_WORK = MOST_WORK if TILES_BEAT_BLAS else 4_000_000
_LEAST_DEPTH = 64  # A shallower product takes as long, since it waits for memory.


def _are_floats(*values: Any) -> bool:
    return all(getattr(value, "dtype", np.float32) == np.float32 for value in values)


def _are_dense(*arrays: Array) -> bool:
    return all(array.flags.c_contiguous for array in arrays)


def _operand(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else read_only(np.array(value, np.float32))


def _ufunc(ufunc: np.ufunc, is_reversed: bool = False) -> Callable[..., Calls]:
    def stage(out: Array, *inputs: Any) -> Calls:
        operands = list(map(_operand, inputs[:: -1 if is_reversed else 1]))
        # NumPy gives other mixtures of dtypes another result than torch does.
        if len(inputs) != ufunc.nin or not all(each.dtype in (np.float32, bool) for each in operands):
            return None
        is_alike = ufunc.resolve_dtypes((*(each.dtype for each in operands), None))[-1] == out.dtype
        return [Call(ufunc, (*operands, out))] if is_alike else None

    return stage


def _elementwise(kernel: Callable[..., None], *defaults: float) -> Callable[..., Calls]:
    """:param defaults: Those of the numbers that follow the arrays."""

    def stage(*args: Any) -> Calls:
        arrays = [each for each in args if isinstance(each, np.ndarray)]
        pairs = zip([*args[len(arrays) :], *[None] * len(defaults)], defaults, strict=False)
        numbers = [np.float32(default if given is None else given) for given, default in pairs]
        is_alike = _are_floats(*arrays) and _are_dense(*arrays) and len({array.shape for array in arrays}) == 1
        return [Call(kernel, (*(array.reshape(-1) for array in arrays), *numbers))] if is_alike else None

    return stage


def _on_last_axis(kernel: Callable[..., None], axis: int, *arrays: Array, widest: float = math.inf) -> Calls:
    if axis not in (-1, arrays[0].ndim - 1) or not (_are_floats(*arrays) and _are_dense(*arrays)):
        return None
    width = math.prod(arrays[0].shape[-1:])
    return [Call(kernel, tuple(array.reshape(-1, width) for array in arrays))] if 0 < width <= widest else None


def _copy(out: Array, source: Array, *_: Any, **__: Any) -> Calls:
    return [Call(np.copyto, (out, source, "unsafe"))]


def _where(out: Array, condition: Array, chosen: Any, other: Array) -> Calls:
    if not _are_floats(out, chosen, other):
        return None
    return [Call(np.copyto, (out, other)), Call(np.copyto, (out, _operand(chosen), "no", condition))]


def _clamp(out: Array, x: Array, low: Any = None, high: Any = None) -> Calls:
    if not _are_floats(out, x, low, high):
        return None
    limits = [(ufunc, limit) for ufunc, limit in ((np.maximum, low), (np.minimum, high)) if limit is not None]
    sources = (x, read_only(out))
    return [
        Call(functools.partial(_into, ufunc), (out, source, _operand(limit)))
        for (ufunc, limit), source in zip(limits, sources, strict=False)
    ]


def _into(ufunc: np.ufunc, out: Array, *inputs: Array) -> None:
    ufunc(*inputs, out=out)


def _cat(out: Array, parts: list[Array], axis: int = 0) -> Calls:
    return [Call(np.concatenate, (tuple(parts), axis, out))] if all(part.ndim == out.ndim for part in parts) else None


def _product(out: Array, left: Array, right: Array, bias: Array | None = None) -> Calls:
    if not _are_floats(out) or not left.size or not 0 < out.size * max(len(right), _LEAST_DEPTH) <= _MOST_WORK:
        return None
    if bias is None or (bias.shape == out.shape[1:] and _are_dense(bias)):
        return product_calls(out, left, right, *([] if bias is None else [bias]))
    return [*product_calls(out, left, right), Call(np.add, (read_only(out), bias, out))]


def _batched_product(out: Array, left: Array, right: Array, bias: Array | None = None) -> Calls:
    biases = [None] * len(out) if bias is None else np.broadcast_to(bias, out.shape)
    stages = [_product(*matrices) for matrices in zip(out, left, right, biases, strict=True)]
    return None if None in stages else [call for calls in stages for call in calls or ()]


def _sum(out: Array, x: Array, axes: Any = None, _keepdim: bool = False) -> Calls:
    axes = list(axes or range(x.ndim))
    if not (x.ndim and x.size and _are_floats(out, x) and _are_dense(out, x)):
        return None
    first, *_, last = sorted([axis % x.ndim for axis in axes] * 2)
    if last - first >= len(axes):
        return None
    before = math.prod(x.shape[:first])
    after = math.prod(x.shape[last + 1 :])
    if after == 1 and x.size > 2048 * before:  # A long run of neighbours is what NumPy sums best.
        return [Call(np.add.reduce, (x.reshape(before, -1), 1, None, out.reshape(before)))]
    return [Call(pointwise.total, (out.reshape(before, after), x.reshape(before, -1, after)))]


def _gather(out: Array, x: Array, axis: int, index: Array) -> Calls:
    is_one_per_row = axis in (-1, x.ndim - 1) and index.shape == (*x.shape[:-1], 1) and index.dtype == np.int64
    if not (is_one_per_row and _are_floats(x) and _are_dense(out, x, index)):
        return None
    return [Call(pointwise.gather, (out.reshape(-1), x.reshape(out.size, -1), index.reshape(-1)))]


def _mean(out: Array, x: Array, *options: Any) -> Calls:
    calls = _sum(out, x, *options)
    return calls and [*calls, Call(np.divide, (read_only(out), _operand(x.size // out.size), out))]


def _scatter(out: Array, x: Array, axis: int, index: Array, values: Any, adds: bool) -> Calls:
    is_one_per_row = axis in (-1, x.ndim - 1) and index.shape == (*x.shape[:-1], 1) and index.dtype == np.int64
    if not (is_one_per_row and out.dtype == np.float32 and _are_dense(out, index, values := _operand(values))):
        return None
    values = np.broadcast_to(values.reshape(-1), index.size) if values.size in (1, index.size) else None
    call = Call(pointwise.scatter, (out.reshape(index.size, -1), index.reshape(-1), values, adds))
    return None if values is None else [call] if np.may_share_memory(out, x) else [Call(np.copyto, (out, x)), call]


def _power(out: Array, x: Array, power: Any) -> Calls:
    if isinstance(power, np.ndarray) or power not in (1, 2):
        return None
    return _copy(out, x) if power == 1 else _ufunc(np.square)(out, x)


def _stack(out: Array, parts: list[Array], axis: int = 0) -> Calls:
    return _cat(out, [np.expand_dims(part, axis) for part in parts], axis)


def _placed(out: Array, gradient: Array, axis: int, where: int | slice) -> Calls:
    """The gradient of taking a part of an axis."""
    index: Any = (*[slice(None)] * (axis % out.ndim), where, ...)
    return [Call(np.ndarray.fill, (out, 0)), Call(np.copyto, (out[index], gradient))]


def _argmax(out: Array, x: Array, axis: int | None = None, _keepdim: bool = False) -> Calls:
    if axis not in (-1, x.ndim - 1) or not _are_dense(out):
        return None
    return [Call(np.ndarray.argmax, (x, -1, out.reshape(x.shape[:-1])))]


_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative}
_UFUNCS |= {"exp": np.exp, "log": np.log, "sqrt": np.sqrt, "floor": np.floor, "reciprocal": np.reciprocal}
_UFUNCS |= {"ge": np.greater_equal, "le": np.less_equal, "gt": np.greater, "eq": np.equal, "cos": np.cos, "sin": np.sin}
_UFUNCS |= {"logical_and": np.logical_and, "isfinite": np.isfinite, "abs": np.abs, "lt": np.less, "ne": np.not_equal}
_ACTIVATIONS = ("relu", "tanh", "tanh_backward", "sigmoid", "sigmoid_backward", "silu", "silu_backward")
_STAGES: dict[str, Callable[..., Calls]] = {
    **{name + suffix: _ufunc(ufunc) for name, ufunc in _UFUNCS.items() for suffix in ("", "_")},
    **{name: _elementwise(getattr(pointwise, name)) for name in _ACTIVATIONS},
    "rsub": _ufunc(np.subtract, is_reversed=True),
    "pow": _power,
    "nan_to_num": _elementwise(pointwise.nan_to_num, 0, _LARGEST, -_LARGEST),
    "minimum": lambda out, x, limit: _clamp(out, x, None, limit),
    "maximum": _clamp,
    "leaky_relu": _elementwise(pointwise.leaky_relu, 0.01),
    "leaky_relu_backward": _elementwise(pointwise.leaky_relu_backward, 0.01),
    "_softmax": lambda out, x, axis, _: _on_last_axis(pointwise.softmax, axis, out, x, widest=_NARROW),
    "_softmax_backward_data": lambda *args: _on_last_axis(
        pointwise.softmax_backward, args[3], *args[:3], widest=_NARROW
    ),
    "mean": _mean,
    "stack": _stack,
    "bmm": _batched_product,
    "scatter_": functools.partial(_scatter, adds=False),
    "scatter_add": functools.partial(_scatter, adds=True),
    "masked_fill_": lambda out, _, mask, value: [Call(np.copyto, (out, read_only(np.asarray(value)), "unsafe", mask))],
    "select_backward": lambda out, gradient, _, axis, index: _placed(out, gradient, axis, index),
    "slice_backward": lambda out, gradient, _, axis, *ends: _placed(out, gradient, axis, slice(*ends)),
    "clamp": _clamp,
    "clamp_": _clamp,
    "threshold_backward": _elementwise(pointwise.threshold_backward, 0),
    "_log_softmax": lambda out, x, axis, _: _on_last_axis(pointwise.log_softmax, axis, out, x),
    "_log_softmax_backward_data": lambda *args: _on_last_axis(pointwise.log_softmax_backward, args[3], *args[:3]),
    "mm": _product,
    "addmm": lambda out, bias, left, right: _product(out, left, right, bias),
    "baddbmm": lambda out, bias, left, right: _batched_product(out, left, right, bias),
    "sum": _sum,
    "gather": _gather,
    "argmax": _argmax,
    "where": _where,
    "masked_fill": lambda out, x, mask, value: _where(out, mask, value, x),
    "cat": _cat,
    "clone": _copy,
    "_to_copy": _copy,
    "copy_": lambda out, _, source, *__: _copy(out, source),
}


def calls_for(operation: OpOverload, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Calls:
    """``None`` leaves the operation to torch."""
    stage = _STAGES.get(operation.overloadpacket.__name__)
    if stage is None or "out" in kwargs or (stage is not _copy and any(value is not None for value in kwargs.values())):
        return None
    return stage(result.numpy(force=True), *map(_as_array, args))


def _as_array(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_array(part) for part in value]
    return read_only(value.numpy(force=True)) if isinstance(value, torch.Tensor) else value
