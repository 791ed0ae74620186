"""Removing an actor's weakest weights as it trains, on the schedule of Zhu and Gupta (arXiv 1710.01878)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

FanIn = float | Sequence[float | None] | None

_SPAN = 0.1, 0.5  # The weights are removed between these shares of a run.


class Pruning:
    """Serves one call of ``train``. A removed weight is simply 0, so there is nothing more to save."""

    def __init__(self, policies: Iterable[Any], fan_in: FanIn) -> None:
        self._targets = [] if fan_in is None else [pair for each in policies for pair in targets_of(each, fan_in)]
        # A layer that has too few weights already, such as one that starts at zero, may grow more.
        self._masks = [(weight != 0) | (weight.count_nonzero() < n_kept) for weight, n_kept in self._targets]

    def hold(self) -> None:
        """Undo what an optimiser's step did to the removed weights."""
        for (weight, _), mask in zip(self._targets, self._masks, strict=True):
            weight.mul_(mask)

    def prune(self, progress_remaining: float) -> None:
        """Most go early, while the others still have time to make up for them."""
        for weight, n_kept in self._targets:
            share_left = np.interp(1 - progress_remaining, _SPAN, (1, 0)) ** 3
            n_removed = round((weight.numel() - n_kept) * (1 - share_left))
            weakest = weight.abs().flatten().topk(n_removed, largest=False, sorted=False).indices
            weight.put_(weakest, weight.new_zeros(n_removed))


def targets_of(policy: Any, fan_in: float | Sequence[float | None]) -> list[tuple[Tensor, int]]:
    """Each matrix that is to lose weights, and how many it keeps."""
    network = policy.actor_network
    parts = network.core, *network.layers
    layers = [layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear)]
    wanted = fan_in if isinstance(fan_in, Sequence) else [fan_in] * len(layers)
    if len(wanted) > len(layers):
        sizes = ", ".join(f"{layer.in_features} to {layer.out_features}" for layer in layers)
        raise ValueError(
            f"target_fan_in has {len(wanted)} entries, but the actor has {len(layers)} Linear layers: {sizes}."
        )
    return [
        (layer.weight.detach(), round(n_inputs * layer.out_features))
        for layer, n_inputs in zip(layers, wanted, strict=False)
        if n_inputs is not None and n_inputs < layer.in_features and _is_trained(layer)
    ]


def _is_trained(layer: nn.Linear) -> bool:
    """A weight that is frozen, or that torch computes from others, is the user's to look after."""
    return isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad
