"""Target networks, which follow the trained ones slowly."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class Target(nn.Module):
    """A frozen copy of a whole policy, so that whatever its class overrides holds for targets too.

    It finds the source of each weight by name, so that a source may be pruned or parametrised.

    :param shared: Modules that are not copied.
    """

    def __init__(self, policy: nn.Module, shared: Iterable[object]) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy, {id(part): part for part in shared})
        self._sources = list(policy.modules())
        pairs = [pair for pair in zip(self._sources, self.policy.modules(), strict=True) if pair[0] is not pair[1]]
        self._weights = [(*pair, name) for pair in pairs for name, _ in pair[1].named_parameters(recurse=False)]
        buffers = ((*pair, name) for pair in pairs for name, _ in pair[1].named_buffers(recurse=False))
        self._statistics = [(source, target, name) for source, target, name in buffers if "running_" in name]
        for _, target, name in self._weights:
            getattr(target, name).requires_grad_(False)
        for _, target in pairs:
            target.training = False
            for name in [name for name, child in target._modules.items() if child in self._sources]:
                vars(target)[name] = target._modules.pop(name)  # Or a state_dict would hold its tensors twice.

    def follows(self, policy: nn.Module) -> bool:
        """Whether ``policy``, which holds this target, still has the modules that were copied."""
        return set(self._sources) == {each for name, each in policy.named_modules() if name.split(".")[0] != "target"}

    def train(self, mode: bool = True) -> "Target":
        """It stays in evaluation mode."""
        return self

    @torch.no_grad()
    def move(self, tau: float) -> None:
        """As in SB3, batch norm's running statistics are copied rather than averaged."""
        targets = [_weight(target, name) for _, target, name in self._weights]
        torch._foreach_lerp_(targets, [_weight(source, name) for source, _, name in self._weights], tau)
        for source, target, name in self._statistics:
            getattr(target, name).copy_(getattr(source, name))


def _weight(module: nn.Module, name: str) -> Any:
    """A module's ``__getattr__`` takes ten times as long."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)
