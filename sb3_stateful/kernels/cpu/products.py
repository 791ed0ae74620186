"""Matrix products of any strides, as calls that a plan can make."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from sb3_stateful.kernels.cpu.codegen import FLOAT, Value, loop, words_at
from sb3_stateful.kernels.cpu.jit import ZERO, Array, empty, summing_kernel
from sb3_stateful.kernels.cpu.loops import copied, mapped
from sb3_stateful.kernels.cpu.matmul import PANEL, SIDE, packing, sum_tile
from sb3_stateful.kernels.cpu.programs import Routine
from sb3_stateful.kernels.tape import Call, read_only

_DEPTH = 256  # This many rows of a panel stay near the processor while the rows of the left matrix pass.
_NO_BIAS = read_only(np.empty(0, FLOAT))


def product_calls(out: Array, left: Array, right: Array, bias: Array | None = None) -> list[Call]:
    """Those that set ``out`` to ``left @ right + bias``, in the quickest of three ways. The bias broadcasts."""
    left = read_only(left)
    right = read_only(right)
    ways: dict[Callable[..., list[Call]], float] = {
        _tiled: _cycles_tiled(out, left, right),
        _transposed: _cycles_tiled(out.T, right.T, left.T),
        _dotted: _cycles_dotted(out, left, right),
    }
    way = min(ways, key=ways.__getitem__)
    if way is not _transposed and (bias is None or (bias.shape == out.shape[1:] and bias.flags.c_contiguous)):
        return way(out, left, right, _NO_BIAS if bias is None else read_only(bias))
    calls = way(out, left, right, _NO_BIAS)
    return calls if bias is None else [*calls, mapped(Value.__add__, out, out, bias)]


def _has_dense_rows(matrix: Array) -> bool:
    return matrix.shape[1] == 1 or matrix.strides[1] == 4


def _cycles_tiled(out: Array, left: Array, right: Array) -> float:
    n_vectors = -(-out.shape[1] // SIDE)
    to_pack = 0 if _has_dense_rows(right) else len(right) * max(out.shape[1] / 2, PANEL / 4)
    to_copy = 0 if _has_dense_rows(out) else out.size
    return (left.size + 4 * len(out)) * n_vectors * (0.8 if n_vectors == 1 else 0.55) + to_pack + to_copy


def _cycles_dotted(out: Array, left: Array, right: Array) -> float:
    is_possible = left.flags.c_contiguous and right.flags.f_contiguous and out.flags.c_contiguous
    return out.size * (5 + len(right) // 8 + len(right) % 8) if is_possible else math.inf


def _dotted(out: Array, left: Array, right: Array, bias: Array) -> list[Call]:
    return [Call(_dot_products, (left, right.T, bias, out))]


def _transposed(out: Array, left: Array, right: Array, bias: Array) -> list[Call]:
    return _tiled(out.T, right.T, left.T, bias)


def _tiled(out: Array, left: Array, right: Array, bias: Array) -> list[Call]:
    if not _has_dense_rows(out):
        dense = empty(*out.shape)
        return [*_tiled(dense, left, right, bias), copied(out, dense)]
    depth, width = right.shape
    calls = []
    columns = range(0, width, PANEL)
    panels = [right[:, first : first + PANEL] for first in columns]
    if not _has_dense_rows(right):
        calls.append(packing(right))
        panels = list(read_only(calls[0].args[1]))
    for k, (first, panel) in itertools.product(range(0, depth, _DEPTH), zip(columns, panels, strict=True)):
        target = out[:, first : first + PANEL]
        start = read_only(target) if k else bias[None, first : first + PANEL]
        calls.append(_panel_call(target, left[:, k : k + _DEPTH], panel[k : k + _DEPTH], start))
    return calls


def _panel_call(out: Array, left: Array, panel: Array, start: Array) -> Call:
    """:param start: What the sums start from: all rows, one for all, or nothing."""
    n_rows, width = out.shape
    n_vectors = -(-width // SIDE)
    tallest = 6 if n_vectors * SIDE == PANEL else 8  # The sums must fit in the registers.
    height = 1 if n_rows == 1 else 4 if n_rows + -n_rows % 4 < 0.9 * (n_rows + -n_rows % tallest) else tallest
    routine = _routine(height, n_vectors, width % SIDE > 0, start.size > 0)
    strides = out.strides[0], *left.strides, panel.strides[0], start.strides[0] * (len(start) > 1)
    return Call(routine, (out, left, panel, start, n_rows, left.shape[1], width % SIDE, *strides))


@functools.cache
def _routine(height: int, n_vectors: int, has_tail: bool, has_start: bool) -> Routine:
    def write(address: Value) -> None:
        words = words_at(address)
        out, left, panel, start, n_rows, depth, tail = itertools.islice(words, 7)
        out_stride, left_stride, left_step, panel_stride, start_stride = itertools.islice(words, 5)
        tails = tail.to(np.dtype(np.int32)).spread(SIDE)
        masks = [None] * (n_vectors - 1) + [tails > range(SIDE) if has_tail else None]

        def load_row(first: Value) -> list[Value]:
            return [(first + 4 * SIDE * index).load(FLOAT, SIDE, mask) for index, mask in enumerate(masks)]

        def tile(first: Value) -> None:
            # Past the last row, that row is computed again.
            rows = [(first + i < n_rows).where(first + i, n_rows - 1) for i in range(height)]
            zeros = [first.like(0).to(FLOAT).spread(SIDE)] * n_vectors
            starts = [load_row(start + row * start_stride) if has_start else zeros for row in rows]
            lefts = [left + row * left_stride for row in rows]
            sums = sum_tile(starts, lefts, left_step, depth, lambda k: load_row(panel + k * panel_stride))
            for row, vectors in zip(rows, sums, strict=True):
                for index, (vector, mask) in enumerate(zip(vectors, masks, strict=True)):
                    (out + row * out_stride + 4 * SIDE * index).store(vector, mask)

        loop(0, n_rows, height, tile)

    return Routine(write)


@summing_kernel
def _dot_products(left: Array, columns: Array, bias: Array, out: Array) -> None:
    width, depth = columns.shape
    for i in range(len(left)):
        for j in range(0, width - 3, 4):
            a = b = c = d = ZERO
            for k in range(depth):
                x = left[i, k]
                a = a + x * columns[j, k]
                b = b + x * columns[j + 1, k]
                c = c + x * columns[j + 2, k]
                d = d + x * columns[j + 3, k]
            out[i, j], out[i, j + 1], out[i, j + 2], out[i, j + 3] = a, b, c, d
        for j in range(width - width % 4, width):
            a = ZERO
            for k in range(depth):
                a += left[i, k] * columns[j, k]
            out[i, j] = a
        for j in range(len(bias)):
            out[i, j] += bias[j]
