"""Refusing a second derivative through a hand-written backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``backward`` raise if autograd wants a graph of it.

    torch's ``once_differentiable`` does not serve. It raises only if the incoming gradient has a graph, so
    for most losses it returns a constant, whose derivative is a silent 0.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A fused kernel has no second derivative, which create_graph=True asks for. Use its reference, "
                "which has one: Core.unroll(core, x, state, starts) for a core, or reference_loss for PPO's loss."
            )
        return backward(ctx, *gradients)

    return guarded
