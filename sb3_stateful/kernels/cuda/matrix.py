# mypy: allow-untyped-defs
"""The matrix memory's scan in Triton. A program holds one env's whole matrix, and no step's matrix is stored.

So the backward kernel first scans forwards again, for the gradients that need the matrix: those of the queries and of
the decay. For the second, it carries the matrix's own derivative by the decay.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sb3_stateful.kernels.cuda.launch import launch
from sb3_stateful.kernels.first_order import first_order


def matrix(
    values: Tensor, starts: Tensor, memory: Tensor, keys: Tensor, queries: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    return _Scan.apply(values, starts.to(values.device, non_blocking=True), memory, keys, queries, decay)


@triton.jit
def _load(array, row, size, BLOCK: tl.constexpr):
    units = tl.arange(0, BLOCK)
    return tl.load(array + row * size + units, units < size, other=0.0)


@triton.jit
def _store(array, row, size, vector, BLOCK: tl.constexpr):
    units = tl.arange(0, BLOCK)
    tl.store(array + row * size + units, vector, units < size)


@triton.jit
def _entries(env, n_values, n_keys, V: tl.constexpr, K: tl.constexpr):
    v = tl.arange(0, V)[:, None]
    k = tl.arange(0, K)[None, :]
    return (env * n_values + v) * n_keys + k, (v < n_values) & (k < n_keys)


@triton.jit(do_not_specialize=["steps", "n_envs"])
def _forward(
    values, starts, keys, queries, decay, first, out, last, n_keys, steps, n_envs, n_values,
    V: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    env = tl.program_id(0).to(tl.int64)
    entries, real = _entries(env, n_values, n_keys, V, K)
    kept = _load(decay, 0, n_keys, K)[None, :]
    memory = tl.load(first + entries, real, other=0.0)
    for t in range(steps):
        row = t * n_envs + env
        written = _load(values, row, n_values, V)[:, None] * _load(keys, row, n_keys, K)[None, :]
        memory = kept * tl.where(tl.load(starts + row), 0.0, memory) + written
        _store(out, row, n_values, tl.sum(memory * _load(queries, row, n_keys, K)[None, :], 1), V)
    tl.store(last + entries, memory, real)


@triton.jit(do_not_specialize=["steps", "n_envs"])
def _backward(
    values, starts, keys, queries, decay, first, d_out, d_last, d_values, d_first, d_keys, d_queries, d_decay,
    n_keys, steps, n_envs, n_values, V: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    env = tl.program_id(0).to(tl.int64)
    entries, real = _entries(env, n_values, n_keys, V, K)
    kept = _load(decay, 0, n_keys, K)[None, :]
    memory = tl.load(first + entries, real, other=0.0)
    slope = tl.zeros([V, K], tl.float32)
    d_kept = tl.zeros([V, K], tl.float32)
    for t in range(steps):
        row = t * n_envs + env
        is_start = tl.load(starts + row)
        old = tl.where(is_start, 0.0, memory)
        slope = kept * tl.where(is_start, 0.0, slope) + old
        memory = kept * old + _load(values, row, n_values, V)[:, None] * _load(keys, row, n_keys, K)[None, :]
        d_read = _load(d_out, row, n_values, V)[:, None]
        _store(d_queries, row, n_keys, tl.sum(d_read * memory, 0), K)
        d_kept += slope * d_read * _load(queries, row, n_keys, K)[None, :]
    d_memory = tl.load(d_last + entries, real, other=0.0)
    _store(d_decay, env, n_keys, tl.sum(d_kept + slope * d_memory, 0), K)

    for back in range(steps):
        row = (steps - 1 - back) * n_envs + env
        d_new = d_memory + _load(d_out, row, n_values, V)[:, None] * _load(queries, row, n_keys, K)[None, :]
        _store(d_values, row, n_values, tl.sum(d_new * _load(keys, row, n_keys, K)[None, :], 1), V)
        _store(d_keys, row, n_keys, tl.sum(d_new * _load(values, row, n_values, V)[:, None], 0), K)
        d_memory = tl.where(tl.load(starts + row), 0.0, kept * d_new)
    tl.store(d_first + entries, d_memory, real)


def _launch(kernel: Any, values: Tensor, starts: Tensor, keys: Tensor, *rest: Tensor) -> None:
    n_keys = keys.shape[2]
    blocks = {"V": triton.next_power_of_2(values.shape[2]), "K": triton.next_power_of_2(n_keys)}
    launch(kernel, values, starts, keys, *rest, n_keys, n_blocks=1, **blocks)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, starts: Tensor, memory: Tensor, keys: Tensor, queries: Tensor, decay: Tensor
    ) -> Any:
        scanned = values, starts, keys, queries, decay, memory
        ctx.save_for_backward(*scanned)
        results = values.new_empty(values.shape), memory.new_empty(memory.shape)
        _launch(_forward, *scanned, *results)
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> Any:
        values, _, keys, queries, _, memory = ctx.saved_tensors
        grads = [each.new_empty(each.shape) for each in (values, memory, keys, queries)]
        d_decay_by_env = keys.new_empty(keys.shape[1:])
        _launch(_backward, *ctx.saved_tensors, d_out, d_last, *grads, d_decay_by_env)
        return grads[0], None, *grads[1:], d_decay_by_env.sum(0)
