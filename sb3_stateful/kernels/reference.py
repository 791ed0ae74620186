"""Each scan as a plain loop over time. Every back end has these signatures and these results.

``starts`` is bool ``[T, B]`` and may be on the CPU whatever the input's device. Where it is set,
the state is zeroed before the step.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_map_only

from sb3_stateful.kernels.neuron import Neuron, NeuronState, NeuronWeights


class GateWeights(NamedTuple):
    """The parameters of an ``nn.LSTMCell`` or an ``nn.GRUCell``, in torch's order and layout."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None


def _resets(starts: Tensor, like: Tensor) -> Tensor:
    return starts.to(like.device, non_blocking=True).unsqueeze(-1)


def lstm(x: Tensor, starts: Tensor, h: Tensor, c: Tensor, weights: GateWeights) -> tuple[Tensor, ...]:
    """Scan ``x``, ``[T, B, F]``, from ``h`` and ``c``, ``[B, H]``. Return every ``h``, then the last ``c``."""
    outputs = []
    for gates, reset in zip(linear(x, weights.weight_ih, weights.bias_ih), _resets(starts, x), strict=True):
        h = h.masked_fill(reset, 0)
        c = c.masked_fill(reset, 0)
        write, keep, candidate, read = (gates + linear(h, weights.weight_hh, weights.bias_hh)).chunk(4, -1)
        c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
        h = read.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs), c


def gru(x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> Tensor:
    """Scan ``x``, ``[T, B, F]``, from ``h``, ``[B, H]``. Return every ``h``."""
    outputs = []
    for gates, reset in zip(linear(x, weights.weight_ih, weights.bias_ih), _resets(starts, x), strict=True):
        h = h.masked_fill(reset, 0)
        x_read, x_keep, x_candidate = gates.chunk(3, -1)
        h_read, h_keep, h_candidate = linear(h, weights.weight_hh, weights.bias_hh).chunk(3, -1)
        candidate = (x_candidate + (x_read + h_read).sigmoid() * h_candidate).tanh()
        h = candidate + (x_keep + h_keep).sigmoid() * (h - candidate)
        outputs.append(h)
    return torch.stack(outputs)


def spiking(
    drive: Tensor, starts: Tensor, state: NeuronState, weights: NeuronWeights, neuron: Neuron
) -> tuple[Tensor, NeuronState]:
    """Run ``H`` neurons on ``drive``, ``[T, B, H]``. Return every tick's spikes and the last state."""
    outputs = []
    for drive_now, reset in zip(drive, _resets(starts, drive), strict=True):
        state = tree_map_only(Tensor, partial(Tensor.masked_fill, mask=reset, value=0), state)
        spikes, state = neuron.step(drive_now, state, weights)
        outputs.append(spikes)
    return torch.stack(outputs), state


def affine(drive: Tensor, starts: Tensor, h: Tensor, decay: Tensor, turn: Tensor | None) -> Tensor:
    """Scan ``h = decay * h + turn * swap(h) + drive``, and return every ``h``.

    ``swap`` exchanges the two halves of ``h``. With real parts in one half and imaginary parts in the
    other, ``turn`` makes the product a complex one.

    :param drive: ``[T, B, H]``
    :param h: ``[B, H]``
    :param decay: ``[T, B, H]``, or ``[H]`` if it is the same throughout
    :param turn: ``[H]``, or ``None`` to leave that term out
    """
    outputs = []
    for drive_now, decay_now, reset in zip(drive, decay.expand_as(drive), _resets(starts, drive), strict=True):
        before = h.masked_fill(reset, 0)
        h = decay_now * before + drive_now
        if turn is not None:
            h = h + turn * before.roll(before.shape[-1] // 2, -1)
        outputs.append(h)
    return torch.stack(outputs)


def matrix(
    values: Tensor, starts: Tensor, memory: Tensor, keys: Tensor, queries: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Scan ``memory = decay * memory + outer(value, key)``. Return every ``memory @ query``, then the last memory.

    :param values: ``[T, B, V]``
    :param memory: ``[B, V * K]``, a matrix for each env
    :param keys: ``[T, B, K]``, and so are ``queries``
    :param decay: ``[K]``
    """
    outputs = []
    memory = memory.unflatten(1, (-1, keys.shape[2]))
    for value, key, query, reset in zip(values, keys, queries, _resets(starts, values), strict=True):
        memory = decay * memory.masked_fill(reset.unsqueeze(-1), 0) + value.unsqueeze(-1) * key.unsqueeze(1)
        outputs.append((memory * query.unsqueeze(1)).sum(-1))
    return torch.stack(outputs), memory.flatten(1)
