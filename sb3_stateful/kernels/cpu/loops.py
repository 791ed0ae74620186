"""Loops that apply a formula to arrays of any strides, which broadcast, and that may fold the results."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_stateful.kernels.cpu.codegen import FLOAT, Value, joined, loop, words_at
from sb3_stateful.kernels.cpu.formulas import maximum
from sb3_stateful.kernels.cpu.programs import Routine
from sb3_stateful.kernels.tape import Call, read_only

Formula = Callable[..., Value]
Axis = tuple[int, list[int]]  # Its length, and each array's stride along it

WIDTH = 16


class Fold(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: float


SUM = Fold(Value.__add__, 0.0)
MAX = Fold(maximum, -math.inf)


def same(x: Value) -> Value:
    return x


def across_lanes(fold: Fold, lanes: Value) -> Value:
    """The result is a vector of one lane."""
    while half := (lanes.width or 0) // 2:
        lanes = fold.combine(lanes.shuffled(range(half)), lanes.shuffled(range(half, 2 * half)))
    return lanes


def mapped(formula: Formula, out: np.ndarray, *operands: Any, dtype: np.dtype = FLOAT, fold: Any = None) -> Call:
    """The call that sets ``out`` to ``formula(*operands)``, computed in ``dtype``. An operand may be a number."""
    arrays = [out, *(read_only(each if type(each) is np.ndarray else np.array(each, dtype)) for each in operands)]
    routine, words = _prepared(formula, dtype, fold, *((each.shape, each.strides, each.dtype) for each in arrays))
    return Call(routine, (*arrays, *words))


def copied(out: np.ndarray, source: Any) -> Call:
    """``source`` is converted as it is copied, which only the common dtypes can be."""
    if type(source) is not np.ndarray or source.dtype == out.dtype:
        bits = np.dtype(f"i{out.itemsize}")
        return mapped(same, out.view(bits), np.asarray(source, out.dtype).view(bits), dtype=bits)
    return mapped(same, out, source, dtype=out.dtype)


def folded(fold: Fold, formula: Formula, out: np.ndarray, *operands: Any) -> list[Call]:
    """The calls that fold ``formula(*operands)`` over each axis on which ``out`` is 1 long."""
    return [copied(out, fold.identity), mapped(formula, out, *operands, fold=fold)]


@functools.lru_cache(4096)
def _prepared(formula: Formula, dtype: np.dtype, fold: Fold | None, *layouts: Any) -> tuple[Routine, list[int]]:
    axes = _axes(layouts)
    steps = zip(layouts, axes[-1][1], strict=True)
    operands = tuple((each, {0: "same", each.itemsize: "dense"}.get(step, "apart")) for (*_, each), step in steps)
    words = [word for length, strides in axes for word in (length, *strides)]
    return _routine(formula, dtype, fold, len(axes), operands), words


def _axes(layouts: Sequence[Any]) -> list[Axis]:
    """From the outermost to the innermost. Neighbours are merged where they can be, and there are at least two."""
    shape = np.broadcast_shapes(*(shape for shape, *_ in layouts))
    found = [
        (length, [strides[axis] if len(own) >= -axis and own[axis] > 1 else 0 for own, strides, _ in layouts])
        for axis, length in enumerate(shape, -len(shape))
        if length != 1
    ]
    axes: list[Axis] = []
    for length, strides in sorted(found, key=lambda axis: -sum(axis[1])):
        if axes and axes[-1][1] == [length * stride for stride in strides]:
            length *= axes.pop()[0]
        axes.append((length, strides))
    axes = [(1, [dtype.itemsize for *_, dtype in layouts])] * (2 - len(axes)) + axes
    if axes[-1][0] < WIDTH // 2 and axes[-2][0] >= WIDTH:  # Gathering a vector's lanes beats having no vector.
        axes[-2:] = axes[-1], axes[-2]
    return axes


class _Row(NamedTuple):
    """One array along the innermost axis."""

    address: Value
    stride: Value
    dtype: np.dtype
    spacing: str

    def _places(self, index: Value, width: int) -> list[Value]:
        return list(itertools.accumulate([self.stride] * (width - 1), initial=self.address + index * self.stride))

    def load(self, index: Value, width: int) -> Value:
        if self.spacing == "same":
            return self.address.load(self.dtype).spread(width)
        if self.spacing == "dense":
            return (self.address + index * self.dtype.itemsize).load(self.dtype, width)
        return joined([place.load(self.dtype) for place in self._places(index, width)])

    def store(self, index: Value, value: Any) -> None:
        if self.spacing == "dense":
            return (self.address + index * self.dtype.itemsize).store(value)
        for lane, place in enumerate(self._places(index, value.width)):
            place.store(value.shuffled([lane]))


@functools.cache
def _routine(formula: Formula, dtype: np.dtype, fold: Fold | None, n_axes: int, operands: Any) -> Routine:
    def write(address: Value) -> None:
        words = words_at(address)
        addresses = [next(words) for _ in operands]
        nest([(next(words), [next(words) for _ in operands]) for _ in range(n_axes)], addresses)

    def nest(axes: list[Any], addresses: list[Value]) -> None:
        (length, strides), *inner = axes
        pairs = list(zip(addresses, strides, strict=True))
        if inner:
            loop(0, length, 1, lambda index: nest(inner, [first + index * stride for first, stride in pairs]))
        else:
            out, *rows = (_Row(*pair, *operand) for pair, operand in zip(pairs, operands, strict=True))
            _write_row(out, length, fold, lambda *at: formula(*(row.load(*at).to(dtype) for row in rows)))

    return Routine(write)


def _write_row(out: _Row, length: Value, fold: Any, compute: Callable[[Value, int], Value]) -> None:
    """Whole vectors come first, and then the rest one by one."""
    whole = length & -WIDTH
    if fold is not None and out.spacing == "same":
        total = out.load(length.like(0), 1)
        lanes = total.shuffled([0] * WIDTH).like(fold.identity)
        (lanes,) = loop(0, whole, WIDTH, lambda index, lanes: [fold.combine(lanes, compute(index, WIDTH))], lanes)
        total = fold.combine(total, across_lanes(fold, lanes))
        (total,) = loop(whole, length, 1, lambda index, total: [fold.combine(total, compute(index, 1))], total)
        return out.address.store(total)

    def store(width: int, index: Value) -> None:
        value = compute(index, width).to(out.dtype)
        out.store(index, value if fold is None else fold.combine(out.load(index, width), value))

    loop(0, whole, WIDTH, functools.partial(store, WIDTH))
    loop(whole, length, 1, functools.partial(store, 1))
