"""What the numba kernels share: compiling, launching, and scalar functions that vectorise.

Every constant in a kernel is a float32. One Python float would turn its whole loop into float64. Outside a kernel,
values are computed only by torch or through ``tape.run``, since a plan would not see anything else.
"""

import contextlib
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from numpy import float32
from torch import Tensor

from sb3_stateful.kernels.cpu.cache import KernelCache
from sb3_stateful.kernels.tape import read_only, run, tape

Array = np.ndarray
Function = TypeVar("Function", bound=Callable[..., Any])

ZERO = float32(0)
HALF = float32(0.5)
ONE = float32(1)

# Fusing a multiply and an add is the only liberty taken, so a NaN still spreads as it does in torch.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True, "_nrt": False}
# This is about a millisecond's worth of multiply-adds. With less, starting a thread costs more than it saves.
_WORK_PER_THREAD = 50_000_000


def kernel(function: Function, **options: Any) -> Function:
    """Compile on first call, and cache on disk. A kernel allocates nothing, so it counts no references."""
    dispatcher: Any = numba.njit(function, **_OPTIONS | options)
    with contextlib.suppress(RuntimeError):  # numba raises this if it finds no folder that it may write to.
        dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def summing_kernel(function: Function) -> Function:
    """A kernel whose sums may be taken in any order, which lets them vectorise."""
    return kernel(function, fastmath={"contract", "reassoc"})


def inlined(function: Function) -> Function:
    """Compile into the kernels that call it, so that their loops still vectorise."""
    return cast(Function, numba.njit(function, forceinline=True, **_OPTIONS))


def _type_widest_vectors(_context: Any) -> Any:
    def generate(_context: Any, builder: Any, *_: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own add knows no such name.

    return numba.types.void(), generate


use_widest_vectors: Any = intrinsic(_type_widest_vectors)
"""A kernel that calls this gets whole AVX-512 registers, of which LLVM would use half on Intel's processors."""


def n_threads_for(work: int) -> int:
    """How many of torch's threads ``work`` multiply-adds are worth."""
    return max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD))


def launch(scan: Callable[..., None], batch_size: int, work: int, *args: Any) -> None:
    """Call ``scan(first_row, end_row, *args)`` on the batch, in several threads if ``work`` is worth it."""
    if (n_threads := min(n_threads_for(work), batch_size)) < 2:
        run(scan, 0, batch_size, *args)
    else:
        run(_in_threads, scan, [batch_size * i // n_threads for i in range(n_threads + 1)], *args)


def _in_threads(scan: Callable[..., None], edges: list[int], *args: Any) -> None:
    with ThreadPoolExecutor(len(edges) - 2) as pool:  # A pool that outlived the call would not survive a fork.
        others = [pool.submit(scan, first, end, *args) for first, end in itertools.pairwise(edges[1:])]
        scan(0, edges[1], *args)
        for other in others:
            other.result()


def view(tensor: Tensor) -> Array:
    """The tensor's memory as a C-contiguous array to read. It is copied only if it is not contiguous."""
    return read_only(tensor.numpy(force=True) if tensor.is_contiguous() else copy(tensor))


def copy(tensor: Tensor) -> Array:
    """A C-contiguous copy, for a kernel to write to."""
    return tensor.detach().clone(memory_format=torch.contiguous_format).numpy()


def empty(*shape: int) -> Array:
    """torch aligns its memory to cache lines and NumPy does not. A load that straddles two costs double."""
    recorder = tape.get()
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy() if recorder is None else recorder.empty(shape)


def zeros(*shape: int) -> Array:
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


# tanh(x) = x P(x^2) / Q(x^2): a minimax fit on [0, TANH_LIMIT], with a relative error of 1e-8.
_P1, _P2, _P3, _P4 = map(float32, (1.342835684e-01, 3.552087552e-03, 2.155534962e-05, 1.471149132e-08))
_Q1, _Q2, _Q3, _Q4 = map(float32, (4.676168449e-01, 2.609113928e-02, 3.378669784e-04, 8.321315116e-07))
TANH_LIMIT = float32(8.3)
TINY = float32(1e-30)


@inlined
def tanh_fit(x: Any) -> Any:
    s = x * x
    p = (((_P4 * s + _P3) * s + _P2) * s + _P1) * s + ONE
    q = (((_Q4 * s + _Q3) * s + _Q2) * s + _Q1) * s + ONE
    return x * p / q


@inlined
def tanh(x: Any) -> Any:
    """Unlike the C library's, this one vectorises."""
    y = tanh_fit(x)
    y = ONE if x > TANH_LIMIT else y
    return -ONE if x < -TANH_LIMIT else y


@inlined
def sigmoid(x: Any) -> Any:
    return HALF + HALF * tanh(HALF * x)


@inlined
def flushed(x: Any) -> Any:
    """Round a vanishing value to zero before it turns subnormal, which slows many processors badly."""
    return ZERO if abs(x) < TINY else x


@inlined
def restart(state: Array, starts: Array, first: int, end: int) -> None:
    """Zero those of the rows ``first:end`` of ``state``, ``[B, H]``, where ``starts``, ``[B]``, is set."""
    for b in range(first, end):
        if starts[b]:
            for j in range(state.shape[1]):
                state[b, j] = ZERO


@inlined
def copy_rows(source: Array, target: Array, first: int, end: int) -> None:
    for b in range(first, end):
        source_row = source[b]
        target_row = target[b]
        for j in range(len(target_row)):
            target_row[j] = source_row[j]
