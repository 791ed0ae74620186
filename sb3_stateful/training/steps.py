"""Clipped optimiser steps that a non-finite loss or gradient cannot get through."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.plans.gradients import have_hooks
from sb3_stateful.training.ranks import Ranks

_repeated_steps: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
"""The ``RepeatedStep`` of each optimiser, which serves from one call of ``train`` to the next."""


class GuardedSteps:
    """The steps of one optimiser in one call of ``train``. Parameters that are frozen then stay as they are.

    :param ranks: Without them, as off policy, the loss reaches this optimiser's parameters alone.
    :param policy: If its planner uses CUDA graphs, the clipping and the step are one.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_grad_norm: float,
        ranks: Ranks | None = None,
        policy: Any = None,
    ) -> None:
        self._policy: Any = policy if policy is not None and policy.planner.uses_graphs else None
        self._optimizer = optimizer
        self._max_grad_norm = max_grad_norm
        self._sum_gradients: Any = None if ranks is None or ranks.size == 1 else ranks.sum_gradients
        self.trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        self._inputs = self.trained if ranks is None else None
        self._is_laid_out = False
        self._checked: tuple[Any, Any] = None, None  # A repeated step, and the gradients that it last served here
        self._n_steps = 0
        self._n_skipped: Tensor | int = 0

    @property
    def graph_obstacle(self) -> str | None:
        """Why a CUDA graph cannot serve all these steps, if it cannot."""
        optimizer = self._optimizer
        hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
        hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
        if any(hooks) or "step" in vars(optimizer) or not type(optimizer).__module__.startswith("torch.optim."):
            return "the optimiser has hooks or is not one of torch's, so a step may replace the weights"
        return "a weight has a hook on its gradient" if have_hooks(self.trained) else None

    def take(self, loss: Tensor, gradients: Sequence[Tensor | None] | None = None) -> None:
        """Backpropagate ``loss``, clip and step, or skip the step if anything is not finite.

        :param gradients: Those of :attr:`trained`, if a plan has computed them. It gives the same tensors every time.
        """
        optimizer = self._optimizer
        may_repeat = gradients is not None and self._sum_gradients is None
        repeated = _repeated_steps.get(optimizer) if may_repeat else None
        is_checked = self._checked[0] is repeated and self._checked[1] is gradients
        if repeated is not None and (is_checked or repeated.holds(optimizer, gradients)):
            self._checked = repeated, gradients
            return self._count(not repeated(optimizer, loss, self._max_grad_norm))
        self._checked = None, None
        self._set_gradients(loss, gradients)
        if all(parameter.grad is None for parameter in self.trained):
            return
        loss = loss.detach()
        if self._sum_gradients is not None:
            loss = self._sum_gradients(self.trained, loss)
        kernel = self._find_kernel()
        if kernel is not None and (stepped := kernel(loss, self._max_grad_norm)) is not None:
            _repeated_steps[optimizer] = kernel.repeated(gradients) if may_repeat else None
            return self._count(not stepped)
        if not self._is_laid_out:
            _lay_out_as_weights(optimizer)
            self._is_laid_out = True
        step = self._step_in_torch if self._policy is None or gradients is None else self._step_in_graph
        self._count(step(loss))

    def _set_gradients(self, loss: Tensor, gradients: Sequence[Tensor | None] | None) -> None:
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        if gradients is not None:  # A callback may keep a weight's grad, and a plan overwrites its results.
            self._assign([None if each is None else each.clone() for each in gradients])
        elif self.trained and loss.requires_grad:
            loss.backward(inputs=self._inputs)

    def _assign(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            parameter.grad = gradient

    def _count(self, skipped: Tensor | int) -> None:
        self._n_steps += 1
        self._n_skipped = self._n_skipped + skipped

    def _find_kernel(self) -> Any:
        if backend_for(self.trained[0]) != "cpu":
            return None
        from sb3_stateful.kernels.cpu.adam import AdamStep  # Importing the package must load no compiler.

        return AdamStep.of(self._optimizer)

    def _step_in_graph(self, loss: Tensor) -> Tensor:
        def step(loss: Tensor, gradients: list[Tensor | None]) -> Tensor:
            self._assign(gradients)
            return self._step_in_torch(loss)

        args = loss, [parameter.grad for parameter in self.trained]
        key = self._max_grad_norm, *map(id, self.trained)
        skip = (self._policy.planner.graphed("step", self._policy, step, args, key, [self._optimizer]) or step)(*args)
        self._assign(args[1])  # A capture leaves the weights with the graph's own inputs.
        return skip

    @torch.no_grad()
    def _step_in_torch(self, loss: Tensor) -> Tensor:
        """Return 1 if the step was skipped. A fused optimiser decides that on the device, so nothing waits."""
        optimizer = self._optimizer
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.trained if p.grad is not None])
        torch.nn.utils.clip_grads_with_norm_(self.trained, self._max_grad_norm, norm)
        skip = (loss + norm).isfinite().logical_not().float()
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
