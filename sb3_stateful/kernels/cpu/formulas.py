"""Functions of float32 vectors, for generated loops. NaN and infinity spread as they do in torch."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from sb3_stateful.kernels.cpu import jit
from sb3_stateful.kernels.cpu.codegen import FLOAT, Value

_INT = np.dtype(np.int32)
_FRACTION_BITS = 23
_EXPONENT_BIAS = 127
_LOG_2_HIGH = 355 / 512  # It has so few bits that its product with an exponent is exact.
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_LARGEST_LOG = math.log(np.finfo(FLOAT).max)
_LEAST_LOG = -86.5  # Below this, exp is nearly subnormal, which slows many processors badly. It gives 0 instead.


def maximum(a: Value, b: Value) -> Value:
    return ((a > b) | (a != a)).where(a, b)


def minimum(a: Value, b: Value) -> Value:
    return ((a < b) | (a != a)).where(a, b)


def lerp(start: Value, end: Value, share: Value) -> Value:
    """From the nearer end, as in torch, so that a share of 1 gives ``end`` exactly."""
    return (share.apply("fabs") < 0.5).where(start + share * (end - start), end - (end - start) * (1 - share))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """:param coefficients: From that of the highest power to the constant."""
    return functools.reduce(lambda total, each: total * x + each, coefficients[1:], x.like(coefficients[0]))


def exp(x: Value) -> Value:
    """``2^n exp(rest)``, where the rest is small enough for Taylor's series."""
    inside = (x > _LEAST_LOG).where((x < _LARGEST_LOG).where(x, _LARGEST_LOG), _LEAST_LOG)
    n = (inside * (1 / math.log(2))).apply("rint")
    rest = inside - n * _LOG_2_HIGH - n * _LOG_2_LOW
    half_power = ((n.to(_INT) + (_EXPONENT_BIAS - 1)) << _FRACTION_BITS).view(FLOAT)  # 2^128 is no float.
    y = _polynomial(rest, [2 / math.factorial(power) for power in range(7, -1, -1)]) * half_power
    return (x < _LEAST_LOG).where(0, (x < _LARGEST_LOG).where(y, x * math.inf))


def log(x: Value) -> Value:
    """``n log(2) + log(m)``, with ``m`` within a factor of sqrt(2) from 1, where ``2 atanh`` converges quickly."""
    is_subnormal = x < np.finfo(FLOAT).tiny
    bits = is_subnormal.where(x * 2**_FRACTION_BITS, x).view(_INT)
    n = (bits - np.float32(math.sqrt(0.5)).view(_INT)) >> _FRACTION_BITS
    m = (bits - (n << _FRACTION_BITS)).view(FLOAT)
    s = (m - 1) / (m + 1)
    power = is_subnormal.where(n - _FRACTION_BITS, n).to(FLOAT)
    y = s * _polynomial(s * s, [2 / odd for odd in range(9, 0, -2)]) + power * math.log(2)
    return (x > 0).where((x < math.inf).where(y, x), (x == 0).where(-math.inf, x.like(math.nan)))


def tanh(x: Value) -> Value:
    y = jit.tanh_fit.py_func(x)  # type: ignore[attr-defined]
    return (x > jit.TANH_LIMIT).where(1, (x < -jit.TANH_LIMIT).where(-1, y))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))
