"""Clipped optimiser steps that a non-finite loss or gradient cannot get through."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.training.ranks import Ranks


class GuardedSteps:
    """The steps of one optimiser in one call of ``train``. Parameters that are frozen then stay as they are.

    :param ranks: Without them, as off policy, the loss reaches this optimiser's parameters alone.
    :param clip: Clips the gradients of several networks, each by its own norm, and returns the sum of the norms.
        Without it, they are clipped together.
    :param policy: If its planner uses CUDA graphs, the clipping and the step are one.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_grad_norm: float,
        ranks: Ranks | None = None,
        clip: Callable[[float], Tensor | float] | None = None,
        policy: Any = None,
    ) -> None:
        self._policy: Any = policy if policy is not None and policy.planner.uses_graphs else None
        self._optimizer, self._max_grad_norm, self._ranks, self._clip = optimizer, max_grad_norm, ranks, clip
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        _lay_out_as_weights(optimizer)
        self._kernel: Any = None
        self._gradients: Sequence[Tensor | None] | None = None
        self._n_steps = 0
        self._n_skipped: Tensor | int = 0

    @property
    def obstacle(self) -> str | None:
        """Why a plan cannot serve all these steps, if it cannot."""
        optimizer = self._optimizer
        hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
        hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
        if any(hooks) or "step" in vars(optimizer) or not type(optimizer).__module__.startswith("torch.optim."):
            return "the optimiser has hooks or is not one of torch's, so a step may replace the weights"
        if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in self.trained):
            return "a weight has a hook on its gradient"
        return None if self.trained else "every weight is frozen"

    def take(self, loss: Tensor, gradients: Sequence[Tensor | None] | None = None) -> None:
        """Backpropagate ``loss``, clip and step, or skip the step if anything is not finite.

        :param gradients: Those of :attr:`trained`, if a plan has computed them. It gives the same tensors every time.
        """
        is_repeat = (
            gradients is not None and gradients is self._gradients and (self._ranks is None or self._ranks.size == 1)
        )
        if not is_repeat:
            for parameter in self._parameters:
                parameter.grad = None
            if gradients is not None:
                for parameter, gradient in zip(self.trained, gradients, strict=True):
                    parameter.grad = gradient
            elif self.trained and loss.requires_grad:
                loss.backward(inputs=self.trained if self._ranks is None else None)
            if all(parameter.grad is None for parameter in self.trained):
                return
        self._gradients = gradients
        loss = loss.detach()
        if self._ranks is not None:
            loss = self._ranks.sum_gradients(self.trained, loss)
        if self._policy is not None and gradients is not None:
            return self._count(self._step_in_graph(loss))
        loss, max_norm = self._clipped_apart(loss)
        if self._kernel is None and self._n_steps < 2:  # An optimiser has no state until its first step.
            self._kernel = self._find_kernel()
        stepped = None if self._kernel is None else self._kernel(loss, max_norm, is_repeat)
        self._count(self._step_in_torch(loss, max_norm) if stepped is None else not stepped)

    def _clipped_apart(self, loss: Tensor) -> tuple[Tensor, float]:
        """Apply ``clip``. Return a number that is finite if the step may be taken, and the limit still to apply."""
        return (loss, self._max_grad_norm) if self._clip is None else (loss + self._clip(self._max_grad_norm), math.inf)

    def _count(self, skipped: Tensor | int) -> None:
        self._n_steps, self._n_skipped = self._n_steps + 1, self._n_skipped + skipped

    def _step_in_graph(self, loss: Tensor) -> Tensor:
        def step(loss: Tensor, gradients: list[Tensor | None]) -> Tensor:
            for parameter, gradient in zip(self.trained, gradients, strict=True):
                parameter.grad = gradient
            return self._step_in_torch(*self._clipped_apart(loss))

        args, self._gradients = (loss, [parameter.grad for parameter in self.trained]), None
        key = self._max_grad_norm, *map(id, self.trained)
        return (self._policy.planner.graphed("step", self._policy, step, args, key, [self._optimizer]) or step)(*args)

    def _find_kernel(self) -> Any:
        if backend_for(self._parameters[0]) != "cpu":
            return None
        from sb3_stateful.kernels.cpu.adam import AdamStep  # Importing the package must load no compiler.

        return AdamStep.of(self._optimizer)

    @torch.no_grad()
    def _step_in_torch(self, loss: Tensor, max_norm: float) -> Tensor:
        """Return 1 if the step was skipped. A fused optimiser decides that on the device, so nothing waits."""
        if self._clip is None:
            norm = torch.nn.utils.get_total_norm([p.grad for p in self.trained if p.grad is not None])
            torch.nn.utils.clip_grads_with_norm_(self.trained, max_norm, norm)
            loss = loss + norm
        skip, optimizer = loss.isfinite().logical_not().float(), self._optimizer
        if all(group.get("fused") for group in optimizer.param_groups):
            vars(optimizer)["found_inf"] = skip  # This is how torch's GradScaler skips a step.
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["found_inf"]
        elif not skip:
            optimizer.step()
        return skip

    def raise_if_any_was_skipped(self, name_of_loss: Callable[[], str] = lambda: "loss") -> None:
        if count := int(self._n_skipped):
            raise FloatingPointError(
                f"The {name_of_loss()} or its gradient was not finite (NaN or infinity) in {count} of {self._n_steps} "
                "minibatches. Those steps were skipped, so the weights are still finite. Look for huge rewards or "
                "observations (VecNormalize helps), too high a learning rate, or a fault in a custom network."
            )


def _lay_out_as_weights(optimizer: Optimizer) -> None:
    """A fused optimiser pairs a weight with its moments in the order of memory, which ``channels_last`` changes."""
    for weight, state in optimizer.state.items():
        for name, moment in state.items():
            if (
                isinstance(moment, Tensor)
                and moment.ndim > 1
                and moment.stride() != weight.stride()
                and moment.shape == weight.shape
            ):
                state[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)
