"""Target networks, which follow the trained ones slowly."""

import torch
from torch import nn


class Targets:
    """Finds the source of each target weight by name, so that a source may be pruned or parametrised.

    :param pairs: Each is a network and its target.
    """

    def __init__(self, *pairs: tuple[nn.Module, nn.Module]) -> None:
        modules = [each for pair in pairs for each in zip(*(network.modules() for network in pair), strict=True)]
        self._weights = [(*pair, name) for pair in modules for name, _ in pair[1].named_parameters(recurse=False)]
        buffers = ((*pair, name) for pair in modules for name, _ in pair[1].named_buffers(recurse=False))
        self._statistics = [(source, target, name) for source, target, name in buffers if "running_" in name]

    @torch.no_grad()
    def move(self, tau: float) -> None:
        """As in SB3, batch norm's running statistics are copied rather than averaged."""
        targets = [getattr(target, name) for _, target, name in self._weights]
        torch._foreach_lerp_(targets, [getattr(source, name) for source, _, name in self._weights], tau)
        for source, target, name in self._statistics:
            getattr(target, name).copy_(getattr(source, name))
