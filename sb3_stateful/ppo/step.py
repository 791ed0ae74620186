"""Clipped optimiser steps that a non-finite loss or gradient cannot get through."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sb3_stateful._finite import step_unless
from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.ppo.ranks import Ranks


class GuardedSteps:
    """The optimiser steps of one update."""

    def __init__(self, optimizer: Optimizer, max_grad_norm: float, ranks: Ranks) -> None:
        self._optimizer, self._max_grad_norm, self._ranks = optimizer, max_grad_norm, ranks
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._kernel = self._find_kernel()
        self._n_steps = 0
        self._n_skipped: Tensor | int = 0

    def take(self, loss: Tensor) -> None:
        """Backpropagate ``loss``, clip and step, or skip the step if anything is not finite."""
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        loss = self._ranks.sum_gradients(self._parameters, loss)
        self._n_steps += 1
        if self._kernel is not None and (stepped := self._kernel(loss, self._max_grad_norm)) is not None:
            self._n_skipped += not stepped
        else:
            self._n_skipped = self._n_skipped + self._step_in_torch(loss)
            if self._n_steps == 1:  # an optimiser has no state until its first step
                self._kernel = self._find_kernel()

    def _find_kernel(self) -> Any:
        if backend_for(self._parameters[0]) != "cpu":
            return None
        from sb3_stateful.kernels.cpu.adam import AdamStep  # here, so that importing the package loads no compiler

        return AdamStep.of(self._optimizer)

    @torch.no_grad()
    def _step_in_torch(self, loss: Tensor) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        skipped = (norm + loss).isfinite().logical_not().float()
        torch.nn.utils.clip_grads_with_norm_(self._parameters, self._max_grad_norm, norm)
        step_unless(skipped, self._optimizer)
        return skipped

    def raise_if_any_was_skipped(self) -> None:
        if count := int(self._n_skipped):
            raise FloatingPointError(
                f"The loss or its gradient was not finite (NaN or infinity) in {count} of {self._n_steps} "
                "minibatches. Those steps were skipped, so the weights are still finite. Look for huge rewards or "
                "observations (VecNormalize helps), too high a learning rate, or a fault in a custom network."
            )
