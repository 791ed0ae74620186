"""What each scan requires of its arguments. The kernels check no bounds, so this runs before every one of them.

The check of a scan has the scan's name and arguments.
"""

import torch
from torch import Tensor

from sb3_stateful.kernels.neuron import Neuron, NeuronState, NeuronWeights
from sb3_stateful.kernels.reference import GateWeights


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _require("a Linear layer's weight", weight, (*weight.shape[:1], x.shape[2]), x)
    _require("a Linear layer's bias", bias, weight.shape[:1], x)


def lstm(x: Tensor, starts: Tensor, h: Tensor, c: Tensor, weights: GateWeights) -> None:
    _gated(4, x, starts, h, weights)
    _require("the state c", c, h.shape, x)


def gru(x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> None:
    _gated(3, x, starts, h, weights)


def spiking(drive: Tensor, starts: Tensor, state: NeuronState, weights: NeuronWeights, neuron: Neuron) -> None:
    _, batch_size, width = _sequence(drive, starts)
    check_parts(state, neuron, weights.alpha, weights.recurrent, weights.adaptation)
    names = "the membrane", "the synaptic current", "the last spikes", "the adaptation"
    for name, part in zip(names, state, strict=True):
        _require(name, part, (batch_size, width), drive)
    _require("beta", weights.beta, (width,), drive)
    _require("the threshold", weights.threshold, (width,), drive)
    _require("alpha", weights.alpha, (width,), drive)
    _require("the recurrent weight", weights.recurrent, (width, width), drive)
    _require("the adaptation's constants", weights.adaptation, (3, width), drive)


def affine(drive: Tensor, starts: Tensor, h: Tensor, decay: Tensor, turn: Tensor | None) -> None:
    _, batch_size, width = _sequence(drive, starts)
    if turn is not None and width % 2:
        raise ValueError(f"turn pairs the two halves of the state, so the width must be even, but got {width}.")
    _require("the state h", h, (batch_size, width), drive)
    _require("the decay", decay, drive.shape if decay.ndim == 3 else (width,), drive)
    _require("the turn", turn, (width,), drive)


def matrix(values: Tensor, starts: Tensor, memory: Tensor, keys: Tensor, queries: Tensor, decay: Tensor) -> None:
    n_steps, batch_size, n_values = _sequence(values, starts)
    n_keys = keys.shape[-1]
    _require("the memory", memory, (batch_size, n_values * n_keys), values)
    _require("the keys", keys, (n_steps, batch_size, n_keys), values)
    _require("the queries", queries, (n_steps, batch_size, n_keys), values)
    _require("the decay", decay, (n_keys,), values)


def check_parts(state: NeuronState, neuron: Neuron, alpha: object, recurrent: object, adaptation: object) -> None:
    """Raise unless ``state`` has the parts that these neurons use, and no others."""
    lacks = state.current is None, state.spikes is None, state.adaptation is None, neuron.adaptation is None
    if lacks != (alpha is None, recurrent is None and adaptation is None, adaptation is None, adaptation is None):
        raise ValueError(
            "A layer's alpha or recurrent synapses were added or removed, or its adaptation was, so its state no "
            "longer fits it. Build a new core with those options."
        )


def _gated(n_gates: int, x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> None:
    _, batch_size, n_features = _sequence(x, starts)
    width = h.shape[-1]
    rows = n_gates * width
    _require("the state h", h, (batch_size, width), x)
    _require("weight_ih", weights.weight_ih, (rows, n_features), x)
    _require("weight_hh", weights.weight_hh, (rows, width), x)
    _require("bias_ih", weights.bias_ih, (rows,), x)
    _require("bias_hh", weights.bias_hh, (rows,), x)


def _sequence(x: Tensor, starts: Tensor) -> torch.Size:
    """Return the shape of ``x``, ``[T, B, F]``."""
    shape = x.shape
    if x.ndim != 3 or starts.shape != (shape[0], shape[1]) or starts.dtype is not torch.bool:
        raise ValueError(
            f"A scan takes an input of shape [T, B, F] and bool starts of shape [T, B], but got {list(shape)} "
            f"and {starts.dtype} {list(starts.shape)}."
        )
    return shape


def _require(name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(
            f"For an input of shape {list(x.shape)}, {name} must have shape {list(shape)}, but has "
            f"{list(tensor.shape)}. A weight or a layer that replaces another must keep its shape."
        )
    # Autocast mixes dtypes on purpose, and no kernel runs under it.
    if tensor.device != x.device or (tensor.dtype is not x.dtype and not torch._C._is_any_autocast_enabled()):
        raise ValueError(
            f"The input is {x.dtype} on {x.device}, but {name} is {tensor.dtype} on {tensor.device}. "
            "Convert one of them with .to()."
        )
