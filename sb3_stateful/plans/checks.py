"""Telling a wrong result from one that is only rounded differently."""

import math
from collections.abc import Sequence

import numpy as np

_TOLERANCE = 1e-4


@np.errstate(all="ignore")
def agrees(actual: np.ndarray, expected: np.ndarray, inputs: Sequence[np.ndarray] = ()) -> bool:
    """:param inputs: What both were computed from. Where large terms cancel, the rounding is that of the terms."""
    if expected.dtype.kind != "f" or not expected.size:
        return np.array_equal(actual, expected)
    if np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max() < math.inf:
        return True
    is_finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), is_finite):
        return False
    sizes = [max(_size(each), 1) for each in inputs]
    n_terms = max((each.size for each in inputs), default=1)
    rounding = np.finfo(expected.dtype).eps * math.prod(sizes) * math.sqrt(n_terms)
    return _size(actual - expected) <= _TOLERANCE * _size(expected) + 10 * rounding


def _size(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
