"""The optimiser steps of one call of an off-policy ``train``."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sb3_stateful.networks.stacked import clip_each
from sb3_stateful.training.steps import GuardedSteps

Losses = tuple[Tensor, dict[str, Tensor]]
"""Each agent's loss, ``[N]``, and what to log, each ``[N]``."""


class Descent:
    """One optimiser serves all critics, and one all actors. Adam works entry by entry, so agents stay apart.

    :param policy: A :class:`TeamPolicy`. Each of its networks is clipped by its own norm.
    """

    def __init__(self, policy: Any, max_grad_norm: float) -> None:
        self._policy, self._max_grad_norm = policy, max_grad_norm
        self._steps: dict[str, GuardedSteps] = {}
        self.measured: dict[str, list[Tensor]] = defaultdict(list)
        self._losses: dict[str, list[Tensor]] = defaultdict(list)

    def step(self, network: str, losses_of: Callable[..., Losses], *inputs: Any, **settings: Any) -> None:
        """Move the ``"actor"`` or the ``"critic"`` down ``losses_of(policy, *inputs, **settings)``.

        :param inputs: Tensors, which may change from step to step. A change of ``settings`` needs a new plan.
        """
        policy, steps = self._policy, self._steps_of(network)

        def loss_of(*inputs: Any) -> tuple[Tensor, Tensor, list[str]]:
            losses, logged = losses_of(policy, *inputs, **settings)
            return (losses * policy.shares).sum(), torch.stack([losses, *logged.values()]).detach(), list(logged)

        key = losses_of, *settings.items(), torch.get_num_threads()
        job = policy.planner.differentiation(policy, loss_of, steps.trained, inputs, key, steps.obstacle)
        (loss, rows, names), gradients = job(*inputs)
        steps.take(loss, gradients)
        losses, *logged = rows.clone()  # A plan overwrites them.
        self._losses[network].append(losses)
        for name, values in zip(names, logged, strict=True):
            self.measured[name].append(values)

    def _steps_of(self, network: str) -> GuardedSteps:
        if network not in self._steps:
            policy, networks = self._policy, getattr(self._policy, network)
            is_one = policy.team.n_agents * len(networks) == 1
            clip = None if is_one or self._max_grad_norm == math.inf else partial(clip_each, networks)
            optimizer = getattr(policy, f"{network}_optimizer")
            self._steps[network] = GuardedSteps(optimizer, self._max_grad_norm, clip=clip, policy=policy)
        return self._steps[network]

    def finish(self) -> dict[str, list[float]]:
        """Wait for the device, and raise if a step was skipped. Return the mean of each logged value, by agent."""
        for network, steps in self._steps.items():
            steps.raise_if_any_was_skipped(partial(self._name_of_loss, network))
        return {name: (sum(values[1:], values[0]) / len(values)).tolist() for name, values in self.measured.items()}

    def _name_of_loss(self, network: str) -> str:
        is_finite = torch.stack(self._losses[network]).isfinite().all(0).tolist()
        culprits = [agent for agent, finite in zip(self._policy.team.agents, is_finite, strict=True) if not finite]
        return "loss" if self._policy.is_solo else f"{network}_loss of {culprits or 'an agent'}"
