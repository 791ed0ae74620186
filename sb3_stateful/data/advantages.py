"""Scaling advantages by their size over many rollouts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MEMORY = 32  # In rollouts


class RunningSpread:
    """A rollout that met no reward holds only the critic's noise. Scaled by its own spread, that would be learned."""

    def __init__(self) -> None:
        self.n_rollouts = 0
        self.variance = 0.0

    def normalized(self, advantages: Any, played: Any, total: Callable[[Tensor], Tensor]) -> Tensor:
        """Count a rollout's ``advantages``, ``[T, B]``, and return them with mean 0, divided by the running spread.

        :param played: bool ``[T, B]``, set for those that are learned from.
        :param total: Sums a tensor over all ranks.
        """
        advantages = torch.as_tensor(advantages)
        counted = torch.from_numpy(played).to(advantages.device, torch.float64)
        count = total(counted.sum()).clamp(min=1)
        centred = advantages - total((advantages * counted).sum()) / count
        variance = float(total((centred.square() * counted).sum()) / count)
        if math.isfinite(variance):  # If it is not, the update raises, and later ones must not suffer for it.
            self.n_rollouts += 1
            self.variance += (variance - self.variance) / min(self.n_rollouts, _MEMORY)
        return centred / (math.sqrt(self.variance) or 1.0)
