"""The small matrix product inside a time loop.

BLAS would rearrange the recurrent weights at every step. Here they are packed once per scan, into
panels as wide as a few vector registers, and each tile of the result is summed in registers.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import ZERO, Array, compiled_once, empty, inlined, kernel, zeros
from sb3_stateful.kernels.tape import read_only, run

# A tile is 4 rows of one panel: 16 of AVX-512's 32 registers, or 8 of AVX2's 16.
PANEL = 64 if "+avx512f" in binding.get_host_cpu_features().flatten() else 16
_SIDE = 16 if PANEL == 64 else 8  # This many floats fill a register.
NO_PANELS = empty(0, 0, 0)
MATRIX = types.Array(types.float32, 2, "A", readonly=True)


def pack(matrix: Tensor) -> Array:
    """Cut ``matrix``, ``[K, N]`` with any strides, into zero-padded panels ``[ceil(N / PANEL), K, PANEL]``."""
    depth, width = matrix.shape
    panels = empty(-(-width // PANEL), depth, PANEL)
    run(_fill_panels(), read_only(matrix.numpy(force=True)), panels)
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
    half = _SIDE // 2
    orders = ([first + i // 2 + i % 2 * _SIDE for i in range(_SIDE)] for first in (0, half))
    zips = [ir.Constant(ir.VectorType(ir.IntType(32), _SIDE), order) for order in orders]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, panel, k, j, column = args
        rows, columns = ([builder.add(first, first.type(i)) for i in range(_SIDE)] for first in (k, column))
        sources = [[k, each] for each in columns] if transposes else [[each, column] for each in rows]
        vectors = [
            builder.load(_vector_at(context, builder, signature.args[0], matrix, at, _SIDE), align=4) for at in sources
        ]
        for _ in range(half.bit_length() * transposes):  # That many perfect shuffles make a transposition.
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[i + half], order) for i in range(half) for order in zips
            ]
        for row, vector in zip(rows, vectors, strict=True):
            builder.store(vector, _vector_at(context, builder, signature.args[1], panel, [row, j], _SIDE), align=4)

    @intrinsic
    def copy(_context: Any, matrix: Any, panel: Any, k: Any, j: Any, column: Any) -> Any:
        return types.void(matrix, panel, types.intp, types.intp, types.intp), generate

    return copy


_copy_rows, _copy_columns = _block_copy(False), _block_copy(True)


@kernel
def fill_panels(matrix: Array, panels: Array) -> None:
    depth, width = matrix.shape
    by_rows, by_columns = matrix.strides[1] == 4, matrix.strides[0] == 4
    whole_depth = depth // _SIDE * _SIDE if by_rows or by_columns else 0
    for column in range(0, len(panels) * PANEL, _SIDE):
        panel, j = panels[column // PANEL], column % PANEL
        copied = whole_depth if column + _SIDE <= width else 0
        for k in range(0, copied, _SIDE):
            if by_rows:
                _copy_rows(matrix, panel, k, j, column)
            else:
                _copy_columns(matrix, panel, k, j, column)
        for k in range(copied, depth):
            for i in range(_SIDE):
                panel[k, j + i] = ZERO
            for i in range(min(_SIDE, width - column)):
                panel[k, j + i] = matrix[k, column + i]


_fill_panels = compiled_once(fill_panels, MATRIX, types.float32[:, :, ::1])


def _tile(n_rows: int) -> Any:
    """Make ``tile(left, panels, out, row, p, add)``, which multiplies ``n_rows`` rows by panel ``p``.

    It is written in LLVM's vector types because numba's loops keep their sums in memory.
    """
    vector = ir.VectorType(ir.FloatType(), PANEL)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), PANEL), None)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, p, add = args[3:]
        arrays = [context.make_array(signature.args[i])(context, builder, args[i]) for i in range(3)]
        left, panels, out = range(3)

        def address(which: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, signature.args[which], arrays[which], index)

        def as_vector(pointer: Any) -> Any:
            return builder.bitcast(pointer, vector.as_pointer())

        rows = [builder.add(row, row.type(i)) for i in range(n_rows)]
        targets = [as_vector(address(out, r, builder.mul(p, p.type(PANEL)))) for r in rows]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in rows]
        with builder.if_then(add):
            for total, target in zip(sums, targets, strict=True):
                builder.store(builder.load(target, align=4), total)
        with cgutils.for_range(builder, builder.extract_value(arrays[left].shape, 1)) as loop:
            weights = builder.load(as_vector(address(panels, p, loop.index, p.type(0))), align=4)
            for r, total in zip(rows, sums, strict=True):
                value = builder.load(address(left, r, loop.index))
                lane = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
                term = builder.fmul(builder.shuffle_vector(lane, lane, first_lane), weights, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(total), target, align=4)

    @intrinsic
    def tile(_context: Any, left: Any, panels: Any, out: Any, row: Any, p: Any, add: Any) -> Any:
        return types.void(left, panels, out, types.intp, types.intp, types.boolean), generate

    return tile


_four_rows, _two_rows, _one_row = _tile(4), _tile(2), _tile(1)


@inlined
def multiply_panel(left: Array, panels: Array, out: Array, first: int, end: int, p: int, add: bool) -> None:
    """Write, or ``add``, to ``out`` the rows ``first:end`` of ``left`` times panel ``p``."""
    row = first
    while row + 4 <= end:
        _four_rows(left, panels, out, row, p, add)
        row += 4
    if row + 2 <= end:
        _two_rows(left, panels, out, row, p, add)
        row += 2
    if row < end:
        _one_row(left, panels, out, row, p, add)


@kernel
def multiply(left: Array, panels: Array, out: Array, first: int, end: int, step: int) -> None:
    """Set the rows ``first:end`` of ``out`` to those of ``left @ matrix``.

    Odd steps visit the panels backwards, so that each step starts on those still in the cache.
    """
    for i in range(len(panels)):
        multiply_panel(left, panels, out, first, end, len(panels) - 1 - i if step % 2 else i, False)
