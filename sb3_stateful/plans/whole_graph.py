"""Noticing when an island needs the graph of the whole loss, which a plan does not build."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sb3_stateful.plans.gradients import nodes_behind
from sb3_stateful.plans.memory import UnrecordableError
from sb3_stateful.plans.trees import tensors_in

_DIFFERENTIATING = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_WATCHING = Tensor.register_hook, Tensor.retain_grad


class NoWholeGraph(TorchFunctionMode):
    """Inside ``with``, raises where the cut at an island's arguments would change a gradient.

    :param leaves: Where the graphs of a plan's islands end.
    :param given: The running island's arguments, which compiled parts may read too.
    """

    def __init__(self, name: str, leaves: Sequence[Tensor], given: Sequence[Tensor]) -> None:
        super().__init__()
        self._name = name
        self._leaves = leaves
        self._given = given

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _WATCHING and any(args[0] is each for each in self._given):
            raise UnrecordableError(f"{self._name} asks for the gradient of one of its arguments")
        if function in _DIFFERENTIATING and _reach(tensors_in(args[0]), self._leaves):
            raise UnrecordableError(f"{self._name} takes a gradient through the rest of the network")
        return function(*args, **kwargs or {})


def _reach(results: Iterable[Tensor], leaves: Sequence[Tensor]) -> bool:
    ends = set(map(id, leaves))
    reached = (earlier for node in nodes_behind(results) for earlier, _ in node.next_functions)
    return any(id(getattr(node, "variable", None)) in ends for node in reached)
