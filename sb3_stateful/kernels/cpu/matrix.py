"""The matrix memory's scan. Each strip of 16 entries goes through all the steps in a register.

numba's loops over so short a row take five times as long. The backward pass computes each strip's past again, so
the forward pass keeps none.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.kernels.cpu.codegen import BOOL, FLOAT, Value, loop, words_at
from sb3_stateful.kernels.cpu.jit import TINY, copy, empty, view, zeros
from sb3_stateful.kernels.cpu.loops import SUM, WIDTH, across_lanes
from sb3_stateful.kernels.cpu.programs import Routine
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.tape import run


def matrix(
    values: Tensor, starts: Tensor, memory: Tensor, keys: Tensor, queries: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    return _Scan.apply(values, starts, memory, keys, queries, decay)


class _Place:
    """A number, or with a mask the lanes that it sets, at an index of a float32 array."""

    def __init__(self, array: Value, index: Value, mask: Value | None = None) -> None:
        self._address = array + FLOAT.itemsize * index
        self._mask = mask

    def get(self) -> Value:
        """A number fills every lane."""
        if self._mask is None:
            return self._address.load(FLOAT).spread(WIDTH)
        return self._address.load(FLOAT, WIDTH, self._mask)

    def set(self, lanes: Value) -> None:
        self._address.store(lanes, self._mask)

    def add(self, lanes: Value) -> None:
        """A number gets the sum of the lanes."""
        if self._mask is None:
            self.set(self._address.load(FLOAT, 1) + across_lanes(SUM, lanes))
        else:
            self.set(self.get() + lanes)


class _Strip:
    """The entries ``[b, v, k : k + 16]`` of the memory, and the parts of other arrays that they meet."""

    def __init__(self, sizes: list[Value], scanned: list[Value], b: Value, v: Value, k: Value) -> None:
        self.n_steps, self._batch_size, self._n_values, self._n_keys = sizes
        self._starts, self.values, self.keys, self.queries, self.decay, self.memory = scanned
        self._b = b
        self._v = v
        self._k = k
        n_left = (self._n_keys - k).to(np.dtype(np.int32)).spread(WIDTH)
        self._mask = n_left > range(WIDTH)

    def own(self, array: Value) -> _Place:
        """In ``[B, V, K]``"""
        return _Place(array, (self._b * self._n_values + self._v) * self._n_keys + self._k, self._mask)

    def by_key(self, array: Value, t: Value | None = None) -> _Place:
        """In ``[T, B, K]``, or without a step in ``[K]``"""
        row = 0 if t is None else t * self._batch_size + self._b
        return _Place(array, row * self._n_keys + self._k, self._mask)

    def by_value(self, array: Value, t: Value) -> _Place:
        """In ``[T, B, V]``"""
        return _Place(array, (t * self._batch_size + self._b) * self._n_values + self._v)

    def by_step(self, array: Value, t: Value) -> _Place:
        """In ``[T, 16]``"""
        return _Place(array, t * WIDTH, self._mask)

    def reset(self, t: Value, lanes: Value) -> Value:
        return (self._starts + t * self._batch_size + self._b).load(BOOL).where(0, lanes)

    def scan(self, visit: Callable[[Value, Value, Value], None]) -> Value:
        """Call ``visit`` with each step, and the strip before and after its write. Return the last strip."""
        decay = self.by_key(self.decay).get()

        def step(t: Value, held: Value) -> list[Value]:
            old = self.reset(t, held)
            new = decay * old + self.by_value(self.values, t).get() * self.by_key(self.keys, t).get()
            visit(t, old, new)
            return [_flushed(new)]

        return loop(0, self.n_steps, 1, step, self.own(self.memory).get())[0]


def _flushed(lanes: Value) -> Value:
    return (lanes.apply("fabs") < TINY).where(0, lanes)


def _forward(strip: _Strip, out: Value, last: Value) -> None:
    def read(t: Value, _: Value, new: Value) -> None:
        strip.by_value(out, t).add(new * strip.by_key(strip.queries, t).get())

    strip.own(last).set(strip.scan(read))


def _backward(
    strip: _Strip,
    d_out: Value,
    past: Value,
    d_values: Value,
    d_memory: Value,
    d_keys: Value,
    d_queries: Value,
    d_decay: Value,
) -> None:
    def note(t: Value, old: Value, new: Value) -> None:
        strip.by_step(past, t).set(old)
        strip.by_key(d_queries, t).add(new * strip.by_value(d_out, t).get())

    def step_back(n_done: Value, d_later: Value, d_decay_so_far: Value) -> list[Value]:
        t = strip.n_steps - 1 - n_done
        d_new = d_later + strip.by_value(d_out, t).get() * strip.by_key(strip.queries, t).get()
        strip.by_value(d_values, t).add(d_new * strip.by_key(strip.keys, t).get())
        strip.by_key(d_keys, t).add(d_new * strip.by_value(strip.values, t).get())
        return [strip.reset(t, _flushed(d_new * decay)), d_decay_so_far + d_new * strip.by_step(past, t).get()]

    strip.scan(note)
    decay = strip.by_key(strip.decay).get()
    d_first, d_own_decay = loop(0, strip.n_steps, 1, step_back, strip.own(d_memory).get(), decay.like(0))
    strip.own(d_memory).set(d_first)
    strip.by_key(d_decay).add(d_own_decay)


@functools.cache
def _for_each_strip(body: Callable[..., None], n_arrays: int) -> Routine:
    """It takes ``T, B, V, K``, the six arrays that are scanned, and then the ``n_arrays`` of ``body``."""

    def write(address: Value) -> None:
        words: Iterator[Value] = words_at(address)
        sizes, scanned, arrays = (list(itertools.islice(words, n)) for n in (4, 6, n_arrays))
        _, batch_size, n_values, n_keys = sizes

        def along_row(b: Value, v: Value) -> None:
            loop(0, n_keys, WIDTH, lambda k: body(_Strip(sizes, scanned, b, v, k), *arrays))

        loop(0, batch_size, 1, lambda b: loop(0, n_values, 1, functools.partial(along_row, b)))

    return Routine(write)


def _run(body: Callable[..., None], scanned: tuple[Tensor, ...], *arrays: np.ndarray) -> None:
    _, values, keys, *_ = scanned
    run(_for_each_strip(body, len(arrays)), *values.shape, keys.shape[2], *map(view, scanned), *arrays)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, starts: Tensor, memory: Tensor, keys: Tensor, queries: Tensor, decay: Tensor
    ) -> Any:
        scanned = starts, values, keys, queries, decay, memory
        ctx.save_for_backward(*scanned)
        results = zeros(*values.shape), empty(*memory.shape)
        _run(_forward, scanned, *results)
        return tuple(map(torch.from_numpy, results))

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> Any:
        _, values, keys, queries, decay, _ = ctx.saved_tensors
        grads = zeros(*values.shape), copy(d_last), *(zeros(*each.shape) for each in (keys, queries, decay))
        _run(_backward, ctx.saved_tensors, view(d_out), empty(len(values), WIDTH), *grads)
        d_values, *others = map(torch.from_numpy, grads)
        return d_values, None, *others
