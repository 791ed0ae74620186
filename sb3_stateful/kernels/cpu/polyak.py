"""Polyak's average of many small tensors in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.kernels.cpu.formulas import lerp
from sb3_stateful.kernels.cpu.guard import Guard
from sb3_stateful.kernels.cpu.loops import mapped
from sb3_stateful.kernels.cpu.programs import program


class Polyak:
    """Moves float32 ``targets`` towards ``sources``, until one of those or of the dicts' ``entries`` is replaced."""

    def __init__(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor], entries: Iterable[tuple[Any, str]]
    ) -> None:
        self.guard = Guard(entries, tensors=[*targets, *sources])
        self._targets = targets
        self._tau = np.zeros((), np.float32)
        pairs = (
            (target.detach().numpy(), source.detach().numpy()) for target, source in zip(targets, sources, strict=True)
        )
        self._move = program(mapped(lerp, target, target, source, self._tau) for target, source in pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, tau: float) -> None:
        self._tau[...] = tau
        self._move()
        torch.autograd.graph.increment_version(self._targets)
