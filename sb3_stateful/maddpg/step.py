"""One optimiser step for all the actors, or all the critics, in which each network stays on its own."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_stateful._finite import step_unless
from sb3_stateful.maddpg.networks import clip_gradients


class Learner:
    """Trains some networks and moves their targets.

    One optimiser serves them all. Adam works entry by entry, so no agent's moments touch another's.

    :param networks: Modules that each have ``cores`` and a ``head``.
    """

    def __init__(self, networks: Any, targets: nn.Module, optimizer: Optimizer) -> None:
        self._networks, self._optimizer = list(networks), optimizer
        self._weights: list[Tensor] = list(networks.parameters())
        self._target_weights: list[Tensor] = list(targets.parameters())
        self._trained = [weight for weight in self._weights if weight.requires_grad]
        pairs = zip(networks.named_buffers(), targets.buffers(), strict=True)
        self._statistics = [(ours, theirs) for (name, ours), theirs in pairs if "running_" in name]
        self.skipped: list[Tensor] = []
        """For each step since this was cleared, 1 if it was skipped."""

    def step(self, loss: Tensor, max_grad_norm: float) -> None:
        """Backpropagate into these networks alone, clip, and step unless something is not finite."""
        for weight in self._trained:
            weight.grad = None
        loss.backward(inputs=self._trained)
        norms = torch.cat([clip_gradients(part.cores, part.head, max_grad_norm) for part in self._networks])
        skipped = (norms.sum() + loss.detach()).isfinite().logical_not().float()
        self.skipped.append(skipped)
        step_unless(skipped, self._optimizer)

    @torch.no_grad()
    def move_targets(self, tau: float) -> None:
        torch._foreach_lerp_(self._target_weights, self._weights, tau)
        for ours, theirs in self._statistics:
            theirs.copy_(ours)

    def raise_if_steps_were_skipped(self, name: str, losses: Mapping[Any, float]) -> None:
        if any(self.skipped):
            culprits = [agent for agent, loss in losses.items() if not math.isfinite(loss)]
            raise FloatingPointError(
                f"The {name} of {culprits or 'an agent'}, or its gradient, was not finite. That step was skipped, so "
                "the weights are still finite. Scale the rewards and observations down, or lower learning_rate."
            )
