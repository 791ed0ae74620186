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

from sb3_stateful.kernels.cpu.jit import ZERO, Array, empty, inlined, kernel, zeros

# A tile is 4 rows of one panel: 16 of AVX-512's 32 registers, or 8 of AVX2's 16.
PANEL = 64 if "+avx512f" in binding.get_host_cpu_features().flatten() else 16


def pack(matrix: Tensor) -> Array:
    """Cut ``matrix``, ``[K, N]`` with any strides, into zero-padded panels ``[ceil(N / PANEL), K, PANEL]``."""
    depth, width = matrix.shape
    panels = empty(-(-width // PANEL), depth, PANEL)
    fill_panels(matrix.numpy(force=True), panels)
    return panels


def product_space(batch_size: int, panels: Array) -> Array:
    """Room for what :func:`multiply` writes. Columns past the matrix's own are padding."""
    return zeros(batch_size, len(panels) * PANEL)


@kernel
def fill_panels(matrix: Array, panels: Array) -> None:
    for p in range(len(panels)):
        for k in range(len(matrix)):
            source, target = matrix[k][p * PANEL : (p + 1) * PANEL], panels[p, k]
            for j in range(len(source)):
                target[j] = source[j]
            for j in range(len(source), PANEL):
                target[j] = ZERO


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
