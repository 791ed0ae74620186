"""LSTM and GRU as one cuDNN call each.

cuDNN cannot reset a state inside a sequence, so each stretch between two resets becomes a sequence of its
own in a packed batch. The packing is planned on the CPU, from ``starts``, so the device is never waited for.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.reference import GateWeights


def lstm(x: Tensor, starts: Tensor, h: Tensor, c: Tensor, weights: GateWeights) -> tuple[Tensor, ...]:
    outputs, (_, c) = _scan(_lstm, x, starts, (h, c), weights)
    return outputs, c


def gru(x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> Tensor:
    return _scan(_gru, x, starts, (h,), weights)[0]


class Packing(NamedTuple):
    """Sequences are numbered from the longest down. A row is a position in ``[T, B]`` flattened."""

    batch_sizes: Tensor
    """How many sequences have a first step, a second, and so on. cuDNN reads it on the CPU."""
    rows: Tensor
    """The row at each packed position."""
    positions: Tensor
    """The packed position of each row."""
    sources: Tensor
    """The env whose state each sequence starts from, or ``B`` for zeros."""
    last: Tensor
    """Each env's last sequence."""


def plan(starts: np.ndarray, device: torch.device) -> Packing:
    """Pack the stretches between the resets in ``starts``, bool ``[T, B]``, and send the indices in one copy."""
    steps, n_envs = starts.shape
    begins = starts.T.copy()  # With the env axis first, each sequence is a run of neighbours.
    begins[:, 0] = True
    firsts = np.flatnonzero(begins)
    lengths = np.diff(firsts, append=begins.size)
    order = np.argsort(-lengths, kind="stable")
    batch_sizes = np.cumsum(np.bincount(lengths)[:0:-1])[::-1].copy()

    run = np.cumsum(begins) - 1
    sequence = np.argsort(order)[run]
    age = np.arange(begins.size) - firsts[run]
    positions = ((np.cumsum(batch_sizes) - batch_sizes)[age] + sequence).reshape(n_envs, steps).T.ravel()
    rows = np.empty_like(positions)
    rows[positions] = np.arange(len(rows))
    env, first_step = np.divmod(firsts[order], steps)
    parts = (rows, positions, np.where(starts[first_step, env], n_envs, env), sequence[steps - 1 :: steps])

    indices = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
    if device.type == "cuda":  # A copy from pageable memory may wait for the device.
        indices = indices.pin_memory()
    on_device = indices.to(device, non_blocking=True).split([len(part) for part in parts])
    return Packing(torch.from_numpy(batch_sizes).long(), *on_device)


def _scan(
    network: Callable[..., Any], x: Tensor, starts: Tensor, state: Sequence[Tensor], weights: GateWeights
) -> tuple[Tensor, list[Tensor]]:
    if not (starts := starts.cpu())[1:].any():  # With no reset after the first step, there is nothing to pack.
        reset = starts[0].to(x.device, non_blocking=True).unsqueeze(1)
        outputs, *last = _run(network, (x.contiguous(),), [part.masked_fill(reset, 0) for part in state], weights)
        return outputs, last
    packing = plan(starts.numpy(), x.device)
    packed = x.flatten(0, 1).index_select(0, packing.rows), packing.batch_sizes
    first = [torch.nn.functional.pad(part, (0, 0, 0, 1)).index_select(0, packing.sources) for part in state]
    outputs, *last = _run(network, packed, first, weights)
    outputs = outputs.index_select(0, packing.positions).unflatten(0, x.shape[:2])
    return outputs, [part.index_select(0, packing.last) for part in last]


def _run(network: Callable[..., Any], batch: Sequence[Tensor], state: list[Tensor], weights: GateWeights) -> Any:
    """:param batch: A dense batch alone, or a packed one and its batch sizes."""
    # cuDNN wants the weights and both biases side by side in one buffer, and warns at each call if they are not.
    parts = [weights.weight_hh.new_zeros(len(weights.weight_hh)) if part is None else part for part in weights]
    buffer = torch.cat([part.flatten() for part in parts])
    x, *batch_sizes = batch

    def call(x: Tensor, buffer: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        pieces = buffer.split([part.numel() for part in parts])
        views = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        # The options are has_biases, num_layers, dropout, train, bidirectional and, for a dense batch, batch_first.
        options = (True, 1, 0.0, torch.is_grad_enabled(), False, *([] if batch_sizes else [False]))
        outputs, *last = network((x, *batch_sizes), [part.contiguous()[None] for part in state], views, *options)
        return outputs, *(part[0] for part in last)

    if torch.is_grad_enabled():
        return _InFullFloat32.apply(call, x, buffer, *state)
    with full_float32():
        return call(x, buffer, *state)


def _lstm(batch: Sequence[Tensor], state: list[Tensor], *rest: Any) -> Any:
    return torch.lstm(*batch, state, *rest)  # type: ignore[call-overload]


def _gru(batch: Sequence[Tensor], state: list[Tensor], *rest: Any) -> Any:
    return torch.gru(*batch, *state, *rest)  # type: ignore[call-overload]


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Keep cuDNN's RNNs from rounding to TF32, which they do by default, and then put the settings back."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        # The RNNs' own setting comes last, because once it is written it no longer follows the wider ones.
        for level in (cudnn, cudnn.rnn):
            if cudnn.rnn.fp32_precision == "tf32":
                undo.callback(_restore, level, level.fp32_precision)
                level.fp32_precision = "ieee"
        yield


def _restore(level: Any, precision: str) -> None:
    # torch does not show whether a setting was inherited, so try inheriting ("none") before setting it outright.
    level.fp32_precision = "none"
    if level.fp32_precision != precision:
        level.fp32_precision = precision


class _InFullFloat32(torch.autograd.Function):
    """cuDNN reads the precision again in the backward pass, so that pass has to run from here too."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.call = call
        ctx.graph = _graph(call, tensors)
        return tuple(output.detach() for output in ctx.graph[1])

    @staticmethod
    @first_order
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        # The first backward pass uses the graph up. Any later one builds it again.
        leaves, outputs = ctx.graph or _graph(ctx.call, ctx.saved_tensors)
        ctx.graph = None
        with full_float32():
            return None, *torch.autograd.grad(outputs, leaves, d_outputs)


def _graph(call: Callable[..., Any], tensors: Sequence[Tensor]) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad(), full_float32():
        return leaves, call(*leaves)
