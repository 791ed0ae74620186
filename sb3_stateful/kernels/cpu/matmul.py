"""The small matrix product inside a time loop.

BLAS would rearrange the recurrent weights at every step. Here they are packed once per scan, into
panels as wide as a few vector registers, and each tile of the result is summed in registers.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sb3_stateful.kernels.cpu.codegen import FLOAT, HAS_AVX512, WORD, Value, loop
from sb3_stateful.kernels.cpu.jit import ZERO, Array, empty, kernel, zeros
from sb3_stateful.kernels.cpu.programs import Build
from sb3_stateful.kernels.tape import Call, read_only, run

# Four rows of a panel take 16 of AVX-512's 32 registers, or 8 of AVX2's 16.
PANEL = 64 if HAS_AVX512 else 16
SIDE = 16 if HAS_AVX512 else 8  # This many floats fill a register.
NO_PANELS = empty(0, 0, 0)


def packing(matrix: Array) -> Call:
    """The call that cuts ``matrix``, ``[K, N]`` with any strides, into zero-padded panels ``[N / PANEL, K, PANEL]``."""
    depth, width = matrix.shape
    return Call(_packer(), (read_only(matrix), empty(-(-width // PANEL), depth, PANEL)))


def pack(matrix: Tensor) -> Array:
    function, (source, panels) = packing(matrix.numpy(force=True))
    run(function, source, panels)
    return panels


def prepare_feedback(h: Tensor, starts: Tensor, weight: Tensor) -> tuple[Array, Array]:
    """The panels of a recurrent ``weight``, and room for its product with the state.

    A single step is not worth packing for. It gets no panels, and the product with ``h`` in the room.
    """
    if len(starts) > 1:
        panels = pack(weight.T)
        return panels, product_space(len(h), panels)
    return NO_PANELS, (h.masked_fill(starts.T, 0) @ weight.T).numpy()


def product_space(batch_size: int, panels: Array) -> Array:
    """Room for what :func:`multiply` writes. Columns past the matrix's own are padding."""
    return zeros(batch_size, len(panels) * PANEL)


def _vector_at(context: Any, builder: Any, array_type: Any, array: Any, index: list[Any], length: int) -> Any:
    """A pointer to the ``length`` floats that start at ``array[index]``."""
    pointer = cgutils.get_item_pointer(
        context, builder, array_type, context.make_array(array_type)(context, builder, array), index
    )
    return builder.bitcast(pointer, ir.VectorType(ir.FloatType(), length).as_pointer())


def _block_copy(transposes: bool) -> Any:
    """Make ``copy(matrix, panel, k, j, column)``, which moves a square from ``matrix[k, column]`` to ``panel[k, j]``.

    It loads whole rows, or with ``transposes`` whole columns, so those must be contiguous.
    """
    half = SIDE // 2
    orders = ([first + i // 2 + i % 2 * SIDE for i in range(SIDE)] for first in (0, half))
    zips = [ir.Constant(ir.VectorType(ir.IntType(32), SIDE), order) for order in orders]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, panel, k, j, column = args
        rows, columns = ([builder.add(first, first.type(i)) for i in range(SIDE)] for first in (k, column))
        sources = [[k, each] for each in columns] if transposes else [[each, column] for each in rows]
        vectors = [
            builder.load(_vector_at(context, builder, signature.args[0], matrix, at, SIDE), align=4) for at in sources
        ]
        for _ in range(half.bit_length() * transposes):  # That many perfect shuffles make a transposition.
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[i + half], order) for i in range(half) for order in zips
            ]
        for row, vector in zip(rows, vectors, strict=True):
            builder.store(vector, _vector_at(context, builder, signature.args[1], panel, [row, j], SIDE), align=4)

    @intrinsic
    def copy(_context: Any, matrix: Any, panel: Any, k: Any, j: Any, column: Any) -> Any:
        return types.void(matrix, panel, types.intp, types.intp, types.intp), generate

    return copy


_copy_rows, _copy_columns = _block_copy(False), _block_copy(True)


@kernel
def _fill_panels(matrix: Array, panels: Array) -> None:
    depth, width = matrix.shape
    by_rows, by_columns = matrix.strides[1] == 4, matrix.strides[0] == 4
    whole_depth = depth // SIDE * SIDE if by_rows or by_columns else 0
    for column in range(0, len(panels) * PANEL, SIDE):
        panel = panels[column // PANEL]
        j = column % PANEL
        copied = whole_depth if column + SIDE <= width else 0
        for k in range(0, copied, SIDE):
            if by_rows:
                _copy_rows(matrix, panel, k, j, column)
            else:
                _copy_columns(matrix, panel, k, j, column)
        for k in range(copied, depth):
            for i in range(SIDE):
                panel[k, j + i] = ZERO
            for i in range(min(SIDE, width - column)):
                panel[k, j + i] = matrix[k, column + i]


@functools.cache
def _packer() -> Build:
    """One build serves all strides."""
    return Build(_fill_panels, (types.Array(types.float32, 2, "A", readonly=True), types.float32[:, :, ::1]))


def sum_tile(
    sums: list[list[Value]], lefts: list[Value], step: Any, depth: Value, right_at: Callable[[Value], list[Value]]
) -> list[list[Value]]:
    """Write the loop that adds a product to ``sums``, which are the vectors of a few rows, and stay in registers.

    :param lefts: The address of each of those rows in the left matrix, whose elements are ``step`` bytes apart.
    :param right_at: Gives the vectors of a row of the right matrix.
    """

    def add_terms(k: Value, *totals: Value) -> list[Value]:
        rights = right_at(k)
        factors = [(left + k * step).load(FLOAT).spread(SIDE) for left in lefts]
        return [total + a * b for total, (a, b) in zip(totals, itertools.product(factors, rights), strict=True)]

    totals = iter(loop(0, depth, 1, add_terms, *itertools.chain(*sums)))
    return [[next(totals) for _ in row] for row in sums]


def _tile(n_rows: int) -> Any:
    """Make ``tile(left, panels, out, row, p)``, which multiplies ``n_rows`` rows by panel ``p``.

    It is written in vectors because numba's loops keep their sums in memory.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = [context.make_array(signature.args[i])(context, builder, args[i]) for i in range(3)]
        left, panels, out = range(3)
        first, p = (Value(builder, each, WORD) for each in args[3:])

        def address(which: int, *index: Any) -> Value:
            codes = [p.like(each).code for each in index]
            pointer = cgutils.get_item_pointer(context, builder, signature.args[which], arrays[which], codes)
            return Value(builder, builder.ptrtoint(pointer, p.code.type), WORD)

        columns = range(0, PANEL, SIDE)
        rows = [first + i for i in range(n_rows)]
        zeros = [p.like(0).to(FLOAT).spread(SIDE)] * len(columns)
        lefts = [address(left, row, 0) for row in rows]
        depth = Value(builder, builder.extract_value(arrays[left].shape, 1), WORD)
        panel = address(panels, p, 0, 0)

        def right_at(k: Value) -> list[Value]:
            return [(panel + 4 * (k * PANEL + column)).load(FLOAT, SIDE) for column in columns]

        for row, vectors in zip(rows, sum_tile([zeros] * n_rows, lefts, 4, depth, right_at), strict=True):
            for column, vector in zip(columns, vectors, strict=True):
                address(out, row, p * PANEL + column).store(vector)

    @intrinsic
    def tile(_context: Any, left: Any, panels: Any, out: Any, row: Any, p: Any) -> Any:
        return types.void(left, panels, out, types.intp, types.intp), generate

    return tile


_four_rows = _tile(4)
_two_rows = _tile(2)
_one_row = _tile(1)


@kernel
def multiply(left: Array, panels: Array, out: Array, first: int, end: int, step: int) -> None:
    """Set the rows ``first:end`` of ``out`` to those of ``left @ matrix``. Both are contiguous.

    Odd steps visit the panels backwards, so that each step starts on those still in the cache.
    """
    for i in range(len(panels)):
        p = len(panels) - 1 - i if step % 2 else i
        row = first
        while row + 4 <= end:
            _four_rows(left, panels, out, row, p)
            row += 4
        if row + 2 <= end:
            _two_rows(left, panels, out, row, p)
            row += 2
        if row < end:
            _one_row(left, panels, out, row, p)
