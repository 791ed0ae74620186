"""What stands in for each of torch's operations in a plan.

A stage takes the operation's result and then its arguments, with arrays for tensors. It returns the calls that compute
that result, or ``None`` for arguments that it does not serve. The operation is then left to torch.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_stateful.kernels.cpu import indexing
from sb3_stateful.kernels.cpu.codegen import BOOL, FLOAT, Value
from sb3_stateful.kernels.cpu.formulas import exp, lerp, log, maximum, minimum, sigmoid, tanh
from sb3_stateful.kernels.cpu.jit import empty
from sb3_stateful.kernels.cpu.linear import MOST_WORK, TILES_BEAT_BLAS
from sb3_stateful.kernels.cpu.loops import MAX, SUM, Formula, copied, folded, mapped, same
from sb3_stateful.kernels.cpu.products import product_calls
from sb3_stateful.kernels.tape import Call, read_only

Array = np.ndarray
Calls = list[Call] | None
Stage = Callable[..., Calls]

_LARGEST = float(np.finfo(FLOAT).max)
_CONVERTIBLE = {np.dtype(each) for each in (bool, np.uint8, np.int32, np.int64, np.float32, np.float64)}
_MOST_WORK = MOST_WORK if TILES_BEAT_BLAS else 20_000_000  # With more multiply-adds than this, BLAS is quicker.


def _dtypes(*values: Any) -> set[np.dtype]:
    return {value.dtype for value in values if isinstance(value, np.ndarray)}


def _are_floats(*values: Any) -> bool:
    return _dtypes(*values) <= {FLOAT}


def _are_dense(*arrays: Array) -> bool:
    return all(array.flags.c_contiguous for array in arrays)


def _elementwise(formula: Formula, is_exact: bool = False) -> Stage:
    """:param is_exact: Whether the formula serves float64 too."""

    def stage(out: Array, *operands: Any) -> Calls:
        dtype = FLOAT if out.dtype == BOOL else out.dtype
        # A comparison happens in the dtype of its operands, and any other operation in that of its result.
        if not _dtypes(*operands) <= ({FLOAT, BOOL} if out.dtype == BOOL else _CONVERTIBLE):
            return None
        is_served = dtype == FLOAT or (is_exact and dtype == np.float64)
        return [mapped(formula, out, *operands, dtype=dtype)] if is_served else None

    return stage


def _silu_backward(d_y: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return d_y * gate * (1 + x * (1 - gate))


def _huber(x: Value, y: Value, beta: Value) -> Value:
    size = (x - y).apply("fabs")
    return (size < beta).where(0.5 * size * size / beta, size - 0.5 * beta)


def _huber_backward(d_y: Value, x: Value, y: Value, beta: Value) -> Value:
    error = x - y
    return (error <= -beta).where(-d_y, (error >= beta).where(d_y, d_y * error / beta))


def _sign(x: Value) -> Value:
    return (x > 0).to(FLOAT) - (x < 0).to(FLOAT)


def _nan_to_num(x: Value, nan: Value, highest: Value, lowest: Value) -> Value:
    return (x != x).where(nan, (x == math.inf).where(highest, (x == -math.inf).where(lowest, x)))


_EXACT: dict[str, Formula] = {
    "add": lambda a, b, alpha=None: a + b if alpha is None else a + alpha * b,
    "sub": lambda a, b, alpha=None: a - b if alpha is None else a - alpha * b,
    "rsub": lambda a, b, alpha=None: b - a if alpha is None else b - alpha * a,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_FORMULAS: dict[str, Formula] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: a.to(BOOL) & b.to(BOOL)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: a.to(BOOL) | b.to(BOOL)),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: x == 0),
    **dict.fromkeys(("maximum", "clamp_min"), maximum),
    **dict.fromkeys(("minimum", "clamp_max"), minimum),
    **dict.fromkeys(("sign", "sgn"), _sign),
    "abs": lambda x: x.apply("fabs"),
    "floor": lambda x: x.apply("floor"),
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "exp": exp,
    "log": log,
    "where": Value.where,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "lerp": lerp,
    "relu": lambda x: (x < 0).where(0, x),
    "threshold_backward": lambda d_y, x, threshold: (x <= threshold).where(0, d_y),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "leaky_relu_backward": lambda d_y, x, slope, _: (x > 0).where(d_y, d_y * slope),
    "tanh": tanh,
    "tanh_backward": lambda d_y, y: d_y * (1 - y * y),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda d_y, y: d_y * (1 - y) * y,
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
}
_POWERS = {1: same, 2: lambda x: x * x, 3: lambda x: x * x * x, -1: _FORMULAS["reciprocal"]}


def _between(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


def _clamp(out: Array, x: Array, low: Any = None, high: Any = None) -> Calls:
    return _elementwise(_between)(out, x, -math.inf if low is None else low, math.inf if high is None else high)


def _replace_non_finite(out: Array, x: Array, *given: float | None) -> Calls:
    pairs = itertools.zip_longest(given, (0.0, _LARGEST, -_LARGEST))
    return _elementwise(_nan_to_num)(out, x, *(default if each is None else each for each, default in pairs))


def _power(out: Array, x: Any, power: Any) -> Calls:
    return None if isinstance(power, np.ndarray) or power not in _POWERS else _elementwise(_POWERS[power])(out, x)


def _copy(out: Array, source: Any) -> Calls:
    if not _dtypes(out, source) <= _CONVERTIBLE or (out.dtype == np.uint8 and _dtypes(source) - {BOOL, out.dtype}):
        return None
    return [copied(out, source)]


def _all(*stages: Calls) -> Calls:
    return None if None in stages else [call for calls in stages for call in calls or ()]


def _along(array: Array, axis: int, where: int | slice) -> Array:
    return array[(*[slice(None)] * (axis % array.ndim), where, ...)]  # type: ignore[index]


def _cat(out: Array, parts: list[Array], axis: int = 0) -> Calls:
    parts = [part for part in parts if part.size]
    ends = itertools.pairwise(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    return _all(*(_copy(_along(out, axis, slice(*pair)), part) for pair, part in zip(ends, parts, strict=True)))


def _stack(out: Array, parts: list[Array], axis: int = 0) -> Calls:
    return _all(*(_copy(_along(out, axis, index), part) for index, part in enumerate(parts)))


def _placed(out: Array, gradient: Array, axis: int, where: int | slice) -> Calls:
    """The gradient of taking a part of an axis."""
    return _all(_copy(out, 0), _copy(_along(out, axis, where), gradient))


def _product(out: Array, left: Array, right: Array, bias: Array | None = None) -> Calls:
    is_served = _are_floats(out) and 0 < left.size * right.shape[1] <= _MOST_WORK
    if bias is not None and np.may_share_memory(out, bias):
        return None
    return product_calls(out, left, right, bias) if is_served else None


def _batched_product(out: Array, left: Array, right: Array, bias: Array | None = None) -> Calls:
    if len(out) > 32:  # Each matrix is recorded by itself.
        return None
    biases = [None] * len(out) if bias is None else np.broadcast_to(bias, out.shape)
    return _all(*itertools.starmap(_product, zip(out, left, right, biases, strict=True)))


def _folded_shape(x: Array, axes: Any) -> list[int]:
    folded_axes = {axis % x.ndim for axis in axes or range(x.ndim)} if x.ndim else ()
    return [1 if axis in folded_axes else length for axis, length in enumerate(x.shape)]


def _sum(out: Array, x: Array, axes: Any = None, _keepdim: bool = False) -> Calls:
    is_served = _are_floats(out, x) and _are_dense(out) and x.size < 2**16 * out.size  # Longer sums would round badly.
    return folded(SUM, same, out.reshape(_folded_shape(x, axes)), x) if is_served else None


def _amax(out: Array, x: Array, axes: Any = None, _keepdim: bool = False) -> Calls:
    is_served = _are_floats(out, x) and _are_dense(out) and x.size > 0
    return folded(MAX, same, out.reshape(_folded_shape(x, axes)), x) if is_served else None


def _mean(out: Array, x: Array, *options: Any) -> Calls:
    calls = _sum(out, x, *options)
    return calls and [*calls, mapped(operator.truediv, out, out, x.size // out.size)]


def _dot(out: Array, a: Array, b: Array) -> Calls:
    return folded(SUM, operator.mul, out, a, b) if _are_floats(out) else None


def _shifted_exp(x: Value, shift: Value) -> Value:
    return exp(x - shift)


def _less_both(x: Value, first: Value, second: Value) -> Value:
    return x - first - second


def _log_softmax(out: Array, x: Array, axis: int, _to_float: bool) -> Calls:
    if not _are_floats(out, x):
        return None
    largest, total = (empty(*_folded_shape(x, [axis])) for _ in range(2))
    calls = [*folded(MAX, same, largest, x), *folded(SUM, _shifted_exp, total, x, largest)]
    return [*calls, mapped(log, total, total), mapped(_less_both, out, x, largest, total)]


def _softmax(out: Array, *args: Any) -> Calls:
    calls = _log_softmax(out, *args)
    return calls and [*calls, mapped(exp, out, out)]


def _normalizing_backward(term: Formula, gradient: Formula) -> Stage:
    """Both formulas take the result's gradient and the result, and the second also the sum of the first."""

    def stage(out: Array, d_y: Array, y: Array, axis: int, _dtype: Any) -> Calls:
        if not _are_floats(out, d_y, y):
            return None
        total = empty(*_folded_shape(y, [axis]))
        return [*folded(SUM, term, total, d_y, y), mapped(gradient, out, d_y, y, total)]

    return stage


def _is_one_per_row(x: Array, axis: int, index: Array) -> bool:
    return axis in (-1, x.ndim - 1) and index.shape == (*x.shape[:-1], 1) and index.dtype == np.int64 and x.size > 0


def _gather(out: Array, x: Array, axis: int, index: Array) -> Calls:
    if not (_is_one_per_row(x, axis, index) and _are_floats(x) and _are_dense(out, x, index)):
        return None
    return [Call(indexing.gather, (out.reshape(-1), x.reshape(out.size, -1), index.reshape(-1)))]


def _scatter(out: Array, x: Array, axis: int, index: Array, values: Any, adds: bool) -> Calls:
    if not (_is_one_per_row(x, axis, index) and _are_floats(out) and _are_dense(out, index)):
        return None
    if np.shape(values) not in ((), index.shape):
        return None
    dense = empty(*index.shape)
    call = Call(indexing.scatter, (out.reshape(index.size, -1), index.reshape(-1), read_only(dense.ravel()), adds))
    return [*[copied(out, x)] * (not np.may_share_memory(out, x)), copied(dense, values), call]


def _argmax(out: Array, x: Array, axis: int | None = None, _keepdim: bool = False) -> Calls:
    if axis not in (-1, x.ndim - 1) or not (x.size and _are_floats(x) and _are_dense(out, x)):
        return None
    return [Call(indexing.argmax, (out.reshape(-1), x.reshape(out.size, -1)))]


def _unreduced(formula: Formula, n_arrays: int) -> Stage:
    """For a loss whose arrays are followed by its reduction and its beta."""

    def stage(out: Array, *args: Any) -> Calls:
        reduction, beta, *_ = (*args[n_arrays:], 1.0, 1.0)
        return None if reduction else _elementwise(formula)(out, *args[:n_arrays], beta)

    return stage


_STAGES: dict[str, Stage] = {
    **{name: _elementwise(formula, is_exact=True) for name, formula in _EXACT.items()},
    **{name: _elementwise(formula) for name, formula in _FORMULAS.items()},
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh"), _copy),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda out, *_: _copy(out, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda out, *_: _copy(out, 1)),
    **dict.fromkeys(("fill", "full", "full_like", "new_full", "scalar_tensor"), lambda out, *x: _copy(out, x[-1])),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), lambda *_: []),
    "copy": lambda out, _, source, *__: _copy(out, source),
    "clamp": _clamp,
    "nan_to_num": _replace_non_finite,
    "pow": _power,
    "smooth_l1_loss": _unreduced(_huber, 2),
    "smooth_l1_loss_backward": _unreduced(_huber_backward, 3),
    "cat": _cat,
    "stack": _stack,
    "select_backward": lambda out, gradient, _, axis, index: _placed(out, gradient, axis, index),
    "slice_backward": lambda out, gradient, _, axis, *ends: _placed(out, gradient, axis, slice(*ends)),
    "mm": _product,
    "bmm": _batched_product,
    "addmm": lambda out, bias, left, right: _product(out, left, right, bias),
    "baddbmm": lambda out, bias, left, right: _batched_product(out, left, right, bias),
    "sum": _sum,
    "amax": _amax,
    "mean": _mean,
    "dot": _dot,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _normalizing_backward(operator.mul, lambda d_y, y, total: y * (d_y - total)),
    "_log_softmax_backward_data": _normalizing_backward(lambda d_y, _: d_y, lambda d_y, y, total: d_y - exp(y) * total),
    "gather": _gather,
    "scatter": functools.partial(_scatter, adds=False),
    "scatter_add": functools.partial(_scatter, adds=True),
    "argmax": _argmax,
}
_SHOWN_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def calls_for(name: str, out: Array, args: list[Any], kwargs: dict[str, Any]) -> Calls:
    """:param name: The operation's. One that works in place has the stage of one that does not."""
    stage = _STAGES.get(name.removesuffix("_"))
    options = {key: value for key, value in kwargs.items() if value is not None and key not in _SHOWN_BY_THE_RESULT}
    alpha = [options.pop("alpha")] if "alpha" in options and name.removesuffix("_") in _EXACT else []
    return None if stage is None or options else stage(out, *args, *alpha)
