"""Target networks, which follow the trained ones slowly."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sb3_stateful.kernels.backend import backend_for


class Target(nn.Module):
    """A frozen copy of a whole policy, so that whatever its class overrides holds for targets too.

    It finds the source of each weight by name, so that a source may be pruned or parametrised.

    :param shared: Modules that are not copied.
    """

    def __init__(self, policy: nn.Module, shared: Iterable[object]) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy, {id(part): part for part in shared})
        self._kernel: Any = None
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

    def move(self, tau: float) -> None:
        """As in SB3, batch norm's running statistics are copied rather than averaged."""
        if self._kernel is None or self._kernel.guard.has_changed():
            self._kernel = self._bound_kernel()
        if self._kernel is not None:
            self._kernel(tau)
        else:
            with torch.no_grad():
                torch._foreach_lerp_(*self._targets_and_sources(), tau)
        for source, target, name in self._statistics:
            getattr(target, name).copy_(getattr(source, name))

    def _targets_and_sources(self) -> tuple[list[Any], list[Any]]:
        targets = [_weight(target, name) for _, target, name in self._weights]
        return targets, [_weight(source, name) for source, _, name in self._weights]

    def _bound_kernel(self) -> Any:
        """``None`` unless every weight is a parameter that the CPU's kernels take, and has its target's shape."""
        entries: list[Any] = [(module._parameters, name) for *pair, name in self._weights for module in pair]
        if not all(name in table and backend_for(table[name]) == "cpu" for table, name in entries):
            return None
        targets, sources = self._targets_and_sources()
        if [each.shape for each in targets] != [each.shape for each in sources]:
            return None
        from sb3_stateful.kernels.cpu.polyak import Polyak  # Importing the package must load no compiler.

        return Polyak(targets, sources, entries)


def _weight(module: nn.Module, name: str) -> Any:
    """A module's ``__getattr__`` takes ten times as long."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)
