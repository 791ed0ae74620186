"""Keeping an optimiser in step with a network whose weights a user adds to or replaces."""

from torch import nn
from torch.optim import Optimizer


class Trained:
    """The weights that one optimiser is for.

    :param built: The optimiser that was built for them. One that a user puts in its place gets no new weights.
    """

    def __init__(self, built: Optimizer, weights: dict[str, nn.Parameter]) -> None:
        self._built = built
        self._weights = weights

    def update(self, optimizer: Optimizer, weights: dict[str, nn.Parameter]) -> None:
        """A weight that has replaced another of its name takes that one's place, and its moments if they fit."""
        alive = set(weights.values())
        known = {*self._weights.values(), *(each for group in optimizer.param_groups for each in group["params"])}
        new = {name: weight for name, weight in weights.items() if weight not in known}
        successors = {old: new.pop(name) for name, old in self._weights.items() if old not in alive and name in new}
        for old, weight in successors.items():
            if (moments := optimizer.state.pop(old, None)) is not None and old.shape == weight.shape:
                optimizer.state[weight] = moments
        for group in optimizer.param_groups:
            group["params"] = [successors.get(each, each) for each in group["params"]]
        if optimizer is self._built:
            optimizer.param_groups[0]["params"] += new.values()
        self._weights = weights
