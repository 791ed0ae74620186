"""The memory of a plan. A block serves again once torch has dropped the tensor in it, so a plan needs about as much
as the torch path does at its peak.
"""

import bisect
import contextlib
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LINE = 64


class UnrecordableError(BaseException):
    """The code does something that a list of calls cannot repeat. No ``except Exception`` of a user's may hide this."""


def needs_usual_layout(error: Exception) -> bool:
    """Whether it is that of a ``view``, which works only on some orders of memory."""
    return "view size is not compatible" in str(error)


def array_of(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError) as error:
        raise UnrecordableError(f"it has a tensor that NumPy cannot view: {error}") from None


class Block:
    def __init__(self, n_bytes: int) -> None:
        unaligned = np.empty(n_bytes + _LINE, np.uint8)
        self.bytes = unaligned[-unaligned.ctypes.data % _LINE :][:n_bytes]
        self.address = self.bytes.ctypes.data
        self.lease: Any = None
        """A weak reference to the array of the tensor that is in it."""
        self.turn = 0
        """How many tensors had been given out before that one."""


class Memory:
    """:param least_to_reuse: Until it has this many bytes, each tensor gets a new block."""

    def __init__(self, least_to_reuse: float = 0) -> None:
        self.n_bytes = 0
        self.n_turns = 0
        self.blocks: list[Block] = []
        """By address."""
        self.outside: list[int] = []
        """The address of each array that was asked about, and is in no block."""
        self._least_to_reuse = least_to_reuse
        self._addresses: list[int] = []
        self._free: dict[int, list[Block]] = defaultdict(list)

    def like(self, tensor: Tensor, is_contiguous: bool = False) -> Tensor:
        """A blank tensor. Unless it ``is_contiguous``, it has the same strides."""
        array = array_of(tensor)
        return self.blank(array.shape, array.dtype, None if is_contiguous else array.strides)

    def blank(self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> Tensor:
        if 0 in shape:
            return torch.from_numpy(np.empty(shape, dtype))
        if strides is None:
            n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        else:
            n_bytes = dtype.itemsize + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        block = self._block(n_bytes + -n_bytes % _LINE)
        array = np.ndarray(shape, dtype, block.bytes, 0, strides)
        block.lease = weakref.ref(array, functools.partial(_release, self._free[len(block.bytes)], block))
        block.turn = self.n_turns
        self.n_turns += 1
        return torch.from_numpy(array)

    def _block(self, n_bytes: int) -> Block:
        if self._free[n_bytes] and self.n_bytes >= self._least_to_reuse:
            return self._free[n_bytes].pop()  # The last to be freed is the likeliest to be in the cache.
        block = Block(n_bytes)
        place = bisect.bisect(self._addresses, block.address)
        self._addresses.insert(place, block.address)
        self.blocks.insert(place, block)
        self.n_bytes += n_bytes
        return block

    @contextlib.contextmanager
    def without_reuse(self) -> Iterator[None]:
        before = self._least_to_reuse
        self._least_to_reuse = math.inf
        try:
            yield
        finally:
            self._least_to_reuse = before

    def block_at(self, address: int) -> Block | None:
        place = bisect.bisect(self._addresses, address)
        block = self.blocks[place - 1] if place else None
        return block if block is not None and address < block.address + len(block.bytes) else None

    def unleased(self, array: np.ndarray) -> np.ndarray:
        """The same memory, for a call to hold without keeping its block from being freed."""
        address = array.ctypes.data
        if (block := self.block_at(address)) is None or not array.size:
            self.outside.append(address)
            return array
        view = np.ndarray(array.shape, array.dtype, block.bytes, address - block.address, array.strides)
        view.flags.writeable = array.flags.writeable
        return view

    def alias(self, tensor: Tensor) -> Tensor:
        """:meth:`unleased`, for a tensor."""
        with torch._C._DisableTorchDispatch():
            return torch.from_numpy(self.unleased(array_of(tensor)))


def _release(free: list[Block], block: Block, _: Any) -> None:
    block.lease = None
    free.append(block)
