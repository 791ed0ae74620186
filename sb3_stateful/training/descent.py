"""The optimiser steps of an off-policy ``train``."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sb3_stateful.networks.one_pass import one_pass
from sb3_stateful.training.replayed import Learners
from sb3_stateful.training.steps import GuardedSteps

Losses = list[dict[str, Tensor]]
"""For each learner, scalars by their names in the log. The first is its loss."""


class _Prepared(NamedTuple):
    """A loss with its gradients, and all that it was prepared for."""

    settings: tuple[Any, ...]
    objects: tuple[Any, ...]
    job: Callable[..., Any]


class Descent:
    """Each group has an optimiser for its actor and one for its critics, and so is clipped by its own norms.

    A group's loss depends on no other's weights, so one backward pass through the sum serves all.
    """

    def __init__(self, learners: Learners) -> None:
        self._learners = learners
        self._prepared: dict[str, _Prepared] = {}
        self._measured: dict[tuple[str, ...], list[Any]] = defaultdict(list)
        self._unchecked: list[GuardedSteps] = []

    def begin(self, max_grad_norm: float) -> "Descent":
        """Call this at the start of each ``train``."""
        self._max_grad_norm = max_grad_norm
        self._steps: dict[str, list[GuardedSteps]] = {}
        return self

    def step(self, optimizer: str, losses_of: Callable[..., Losses], *inputs: Any, **settings: Any) -> None:
        """Move each group's ``optimizer`` down ``losses_of(learners, *inputs, **settings)``.

        :param inputs: Tensors, which may change from step to step. A change of ``settings`` needs a new plan.
        """
        if (steps := self._steps.get(optimizer)) is None:
            owners = (each.policy for each in self._learners.groups)
            steps = [GuardedSteps(getattr(each, optimizer), self._max_grad_norm, policy=each) for each in owners]
            self._steps[optimizer] = steps
            self._unchecked += steps
        trained = steps[0].trained if len(steps) == 1 else [weight for each in steps for weight in each.trained]
        (loss, logged, names), gradients = self._job(optimizer, losses_of, inputs, settings, trained)(*inputs)
        if len(steps) == 1:
            steps[0].take(loss, gradients)
        else:
            remaining = iter(gradients or _gradients(loss, trained))
            for each in steps:
                each.take(loss, [next(remaining) for _ in each.trained])
        # A plan overwrites its results, and reading a device's would wait for it.
        self._measured[names].append(logged.tolist() if logged.is_cpu else logged.clone())

    def _job(self, optimizer: str, losses_of: Any, inputs: Any, settings: Any, trained: list[Tensor]) -> Any:
        """Replay mostly refills the same batch, and then the last one serves."""
        learners = self._learners
        planner = learners.policy.planner
        key = losses_of, *settings.items(), learners.key, torch.get_num_threads()
        objects = *inputs, *trained, planner.is_on
        last = self._prepared.get(optimizer)
        is_same = last is not None and last.settings == (key, len(objects)) and not planner.uses_graphs
        if last is not None and is_same and all(map(operator.is_, objects, last.objects)):
            return last.job

        def loss_of(*inputs: Any) -> tuple[Tensor, Tensor, tuple[str, ...]]:
            with one_pass():
                by_group = losses_of(learners, *inputs, **settings)
            first, *others = (next(iter(terms.values())) for terms in by_group)
            logged = torch.stack([term.detach() for terms in by_group for term in terms.values()])
            return sum(others, first), logged, tuple(by_group[0])

        obstacles = (each.graph_obstacle for each in self._steps[optimizer] if planner.uses_graphs)
        obstacle = "extra_loss runs in torch" if settings.get("extra_loss") else next(filter(None, obstacles), None)
        job = planner.differentiation(learners.policy, loss_of, trained, inputs, key, graph_obstacle=obstacle)
        self._prepared[optimizer] = _Prepared((key, len(objects)), objects, job)
        return job

    def finish(self) -> dict[str, list[float]]:
        """Wait for the device, and raise if a step was skipped. Return the mean of each logged value, by learner.

        That covers all steps since the last call.
        """
        measured = self._measured
        unchecked = self._unchecked
        self._measured = defaultdict(list)
        self._unchecked = []
        means = {}
        for names, rows in measured.items():
            on_host = torch.stack(rows).tolist() if isinstance(rows[0], Tensor) else rows
            values = on_host[0] if len(rows) == 1 else [sum(each) / len(rows) for each in zip(*on_host, strict=True)]
            for index, name in enumerate(names):
                means[name] = values[index :: len(names)]
        for steps in unchecked:
            steps.raise_if_any_was_skipped(lambda: self._name_of_loss([names[0] for names in measured], means))
        return means

    def _name_of_loss(self, losses: list[str], means: dict[str, list[float]]) -> str:
        for name in losses:
            pairs = zip(self._learners.groups, means[name], strict=True)
            culprits = [agent for group, mean in pairs if not math.isfinite(mean) for agent in group.names]
            if culprits and not self._learners.game.is_solo:
                return f"{name} of {culprits}"
        return "loss"


def _gradients(loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
    for weight in weights:
        weight.grad = None
    if weights and loss.requires_grad:
        loss.backward(inputs=weights)
    return [weight.grad for weight in weights]
