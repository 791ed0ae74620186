"""The optimiser steps of one call of an off-policy ``train``."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sb3_stateful.training.replayed import Learners
from sb3_stateful.training.steps import GuardedSteps

Losses = list[dict[str, Tensor]]
"""For each learner, scalars by their names in the log. The first is its loss."""


class Descent:
    """Each group has an optimiser for its actor and one for its critics, and so is clipped by its own norms.

    A group's loss depends on no other's weights, so one backward pass through the sum serves all.
    """

    def __init__(self, learners: Learners, max_grad_norm: float) -> None:
        self._learners = learners
        self._max_grad_norm = max_grad_norm
        self._steps: dict[str, list[GuardedSteps]] = {}
        self._measured: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)

    def step(self, optimizer: str, losses_of: Callable[..., Losses], *inputs: Any, **settings: Any) -> None:
        """Move each group's ``optimizer`` down ``losses_of(learners, *inputs, **settings)``.

        :param inputs: Tensors, which may change from step to step. A change of ``settings`` needs a new plan.
        """
        learners = self._learners
        policy = learners.policy
        if optimizer not in self._steps:
            owners = (each.policy for each in learners.groups)
            self._steps[optimizer] = [
                GuardedSteps(getattr(x, optimizer), self._max_grad_norm, policy=x) for x in owners
            ]
        steps = self._steps[optimizer]

        def loss_of(*inputs: Any) -> tuple[Tensor, Tensor, tuple[str, ...]]:
            by_group = losses_of(learners, *inputs, **settings)
            first, *others = (next(iter(terms.values())) for terms in by_group)
            logged = torch.stack([term.detach() for terms in by_group for term in terms.values()])
            return sum(others, first), logged.view(len(by_group), -1), tuple(by_group[0])

        trained = [weight for each in steps for weight in each.trained]
        obstacles = [each.graph_obstacle for each in steps]
        obstacle = "extra_loss runs in torch" if settings.get("extra_loss") else next(filter(None, obstacles), None)
        key = losses_of, *settings.items(), learners.key, torch.get_num_threads()
        job = policy.planner.differentiation(policy, loss_of, trained, inputs, key, graph_obstacle=obstacle)
        (loss, logged, names), gradients = job(*inputs)
        if gradients is None and len(steps) > 1:
            gradients = _gradients(loss, trained)
        for each in steps:
            each.take(loss, None if gradients is None else gradients[: len(each.trained)])
            gradients = gradients and gradients[len(each.trained) :]
        self._measured[names].append(logged.clone())  # A plan overwrites its results.

    def finish(self) -> dict[str, list[float]]:
        """Wait for the device, and raise if a step was skipped. Return the mean of each logged value, by learner."""
        for steps in self._steps.values():
            for each in steps:
                each.raise_if_any_was_skipped(self._name_of_loss)
        means = {names: (sum(rows[1:], rows[0]) / len(rows)).T.tolist() for names, rows in self._measured.items()}
        return {name: values for names, rows in means.items() for name, values in zip(names, rows, strict=True)}

    def _name_of_loss(self) -> str:
        for (name, *_), rows in self._measured.items():
            is_finite = torch.stack(rows)[..., 0].isfinite().all(0).tolist()
            pairs = zip(self._learners.groups, is_finite, strict=True)
            culprits = [agent for group, finite in pairs if not finite for agent in group.names]
            if culprits and not self._learners.game.is_solo:
                return f"{name} of {culprits}"
        return "loss"


def _gradients(loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
    for weight in weights:
        weight.grad = None
    if weights and loss.requires_grad:
        loss.backward(inputs=weights)
    return [weight.grad for weight in weights]
