"""A loss and its gradients, by a plan."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sb3_stateful.kernels.cpu.loops import copied
from sb3_stateful.kernels.cpu.programs import Step, program
from sb3_stateful.plans.gradients import Gradients, have_hooks, hooks_held_back, through_hooks
from sb3_stateful.plans.jobs import Job
from sb3_stateful.plans.plan import Plan
from sb3_stateful.plans.trees import tensors_in


class Differentiation:
    """See :meth:`Planner.differentiation`."""

    def __init__(self, job: Job, function: Any, in_torch: Callable[..., Any], weights: list[Tensor]) -> None:
        self._job = job
        self._function = function
        self._in_torch = in_torch
        self._weights = weights
        self._last: tuple[Any, ...] = ()
        self._copy_again: Step | None = None

    def __call__(self, *args: Any) -> tuple[Any, Gradients | None]:
        if not have_hooks(self._weights):
            return self._run(args) or self._in_torch(*args)
        with hooks_held_back(self._weights):
            found = self._run(args)
        return self._in_torch(*args) if found is None else (found[0], through_hooks(found[1], self._weights))

    def _run(self, args: tuple[Any, ...]) -> tuple[Any, Gradients] | None:
        if (plan := self._job.run(self._function, args, self._write)) is None:
            return None
        if not plan.islands:
            return plan.result
        result, compiled = plan.result
        gradients = plan.islands.added_to(compiled)
        plan.islands.clear()
        return result, gradients

    def _write(self, plan: Plan, args: tuple[Any, ...]) -> None:
        """A caller that refills the same tensors has them copied by machine code, from the third call on."""
        if not (self._last and all(map(operator.is_, (plan, *args), self._last))):
            self._last = plan, *args
            self._copy_again = None
            return torch._foreach_copy_(plan.input_tensors, tensors_in(*args))
        if self._copy_again is None:
            self._copy_again = program(map(copied, plan.inputs, (each.numpy() for each in tensors_in(*args))))
        self._copy_again()
