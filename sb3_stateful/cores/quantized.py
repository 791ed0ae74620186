"""Weights that a chip can hold: whole multiples of one step for each matrix."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful._values import Count, rule

bit_count = rule(Annotated[Count, Field(ge=2, le=16)], optional=True)


def quantized(weight: Tensor, bits: int | None) -> Tensor:
    """``weight``, rounded to signed integers of ``bits`` bits times one step. The gradient is straight through."""
    if bits is None:
        return weight
    exact = weight.detach()
    step = step_of(exact, bits)
    return (exact / step).round() * step + (weight - exact)


def step_of(weight: Tensor, bits: int) -> Tensor:
    """It is the same before and after rounding, since the largest weight stays as it is."""
    return weight.abs().max().clamp(min=1e-12) / (2 ** (bits - 1) - 1)


class QuantizedLinear(kernels.Linear):
    """Trains full-precision weights, and applies them rounded. The bias is not rounded."""

    def __init__(self, in_features: int, out_features: int, bias: bool, weight_bits: int) -> None:
        super().__init__(in_features, out_features, bias)
        self.weight_bits = weight_bits

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, applied_weight(self), self.bias)


class _QuantizedConvolution(nn.modules.conv._ConvNd):
    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, applied_weight(self), self.bias)


class QuantizedConv1d(_QuantizedConvolution, nn.Conv1d):  # type: ignore[misc]
    pass


class QuantizedConv2d(_QuantizedConvolution, nn.Conv2d):  # type: ignore[misc]
    pass


QUANTIZED: dict[type, type] = {nn.Linear: QuantizedLinear, nn.Conv1d: QuantizedConv1d, nn.Conv2d: QuantizedConv2d}


def quantize(network: nn.Module, weight_bits: int) -> None:
    """Make each of torch's plain layers apply its weights rounded. Their names in a ``state_dict`` stay."""
    layer: Any
    for layer in network.modules():
        if type(layer) in QUANTIZED:
            layer.__class__ = QUANTIZED[type(layer)]
            layer.weight_bits = weight_bits


def applied_weight(layer: Any) -> Tensor:
    return quantized(layer.weight, getattr(layer, "weight_bits", None))


@torch.no_grad()
def round_for_good(network: nn.Module) -> None:
    """Replace each quantised layer's weights with those that it applies, in a copy that will not train."""
    layer: Any
    for layer in network.modules():
        # A pruned or parametrised weight is computed anew at each call, so it goes on being rounded there.
        if type(layer) in QUANTIZED.values() and "weight" in layer._parameters:
            layer.weight.copy_(applied_weight(layer))
            layer.weight_bits = None
