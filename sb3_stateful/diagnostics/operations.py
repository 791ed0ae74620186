"""Counting effective synaptic operations, as NeuroBench does."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# Where each product's two factors start among its arguments. Those before them are the bias.
_FIRST_FACTOR = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}


class Operations(NamedTuple):
    """Effective operations per action."""

    accumulates: float
    multiply_accumulates: float


class OperationCounter(TorchDispatchMode):
    """Counts the matrix products and convolutions that run inside ``with``, whichever module makes them.

    An operation is effective when its weight and its input are both non-zero. A layer accumulates if all
    the input that it ever gets is -1, 0 or 1, and multiplies too if not.

    :param owner: A layer is named for the submodule of this that holds its weight.
    """

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self._names = {_address(weight): name.removesuffix(".weight") for name, weight in owner.named_parameters()}
        self._counts: Counter[str] = Counter()
        self._multiplying: set[str] = set()

    def add(self, layer: str, count: int, inputs: Tensor | None) -> None:
        """:param inputs: What the layer got, or ``None`` if it multiplies whatever it gets."""
        self._counts[layer] += count
        if inputs is None or ((inputs != 0) & (inputs.abs() != 1)).any():
            self._multiplying.add(layer)

    def per_action(self, n_actions: int) -> dict[str, Operations]:
        return {
            layer: Operations(0.0, count / n_actions)
            if layer in self._multiplying
            else Operations(count / n_actions, 0.0)
            for layer, count in self._counts.items()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _FIRST_FACTOR:
            left, right = args[_FIRST_FACTOR[func.overloadpacket] :]
            count = ((left != 0).sum(-2) * (right != 0).sum(-1)).sum()
            inputs, weight = (right, left) if _address(left) in self._names else (left, right)
            self.add(self._names.get(_address(weight), "other"), int(count), inputs)
        elif func.overloadpacket is aten.convolution:
            inputs, weight, _, *geometry = args
            count = func((inputs != 0).float(), (weight != 0).float(), None, *geometry).round().long().sum()
            self.add(self._names.get(_address(weight), "other"), int(count), inputs)
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    """The same for a weight and its transpose."""
    return tensor.untyped_storage().data_ptr()
