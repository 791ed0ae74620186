"""One agent's actions, in each form that they take.

An actor gives *outputs*: logits, or a Box's values before tanh. Critics and the replay buffer hold the *encoded*
action, of the same width: one-hot on each axis, or in [-1, 1]. The joint action holds the *decoded* one: one number
per axis, in the agent's own units.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_stateful.masking.layout import MaskLayout


class BoxActions:
    """Continuous actions. ``low`` and ``high`` bound the decoded action."""

    mask_width = 0
    initial_gains = (1.0, 0.1)  # An actor starts near the middle of the range, where tanh has its gradient.

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.low, self.high = space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32)
        self.width = self.n_outputs = len(self.low)

    def encode(self, outputs: Tensor, masks: Tensor, sample: bool) -> Tensor:
        return outputs.tanh()

    def random(self, masks: Tensor) -> Tensor:
        return torch.rand(*masks.shape[:-1], self.width, device=masks.device) * 2 - 1

    def smoothed(self, outputs: Tensor, masks: Tensor, std: float, limit: float) -> Tensor:
        return (outputs.tanh() + (torch.randn_like(outputs) * std).clamp(-limit, limit)).clamp(-1, 1)

    def size(self, outputs: Tensor, masks: Tensor) -> Tensor:
        return outputs.square().mean(-1)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return np.clip(self.low + (encoded + 1) * ((self.high - self.low) / 2), self.low, self.high)

    def encoded(self, decoded: np.ndarray) -> np.ndarray:
        return 2 * (decoded - self.low) / np.maximum(self.high - self.low, 1e-30) - 1

    def for_env(self, decoded: np.ndarray) -> Any:
        action = decoded.reshape(self.space.shape).astype(self.space.dtype)
        return np.minimum(np.maximum(action, self.space.low), self.space.high)


class GaussianActions(BoxActions):
    """SAC's continuous actions. An actor gives the means before tanh, and then the logarithms of the deviations."""

    initial_gains = (1.0, 1.0)

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.n_outputs = 2 * self.width

    def encode(self, outputs: Tensor, masks: Tensor, sample: bool) -> Tensor:
        return self.sampled(outputs)[0] if sample else outputs[..., : self.width].tanh()

    def sampled(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions that the gradient passes through, and their log-probabilities. The two constants are SB3's."""
        mean, log_std = outputs.chunk(2, -1)
        log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
        actions = (mean + log_std.exp() * noise).tanh()
        surprise = 0.5 * noise.square() + log_std + (1 - actions.square() + 1e-6).log()
        return actions, -0.5 * math.log(2 * math.pi) * self.width - surprise.sum(-1)


class DiscreteActions:
    """Discrete, MultiDiscrete or MultiBinary actions. A decoded one is rounded to the nearest choice."""

    # He's initialisation, so that choices depend on the observation from the start. If a message means nothing,
    # nobody learns to listen to it, and then nobody gains by giving it a meaning.
    initial_gains = (math.sqrt(6), math.sqrt(6))

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.layout = space, MaskLayout(space)
        self.width = self.n_outputs = self.mask_width = self.layout.width
        self._first = np.broadcast_to(np.ravel(getattr(space, "start", 0)), len(self.layout.sizes))
        self._last = self._first + self.layout.sizes - 1
        # Half a step on each side, so that a uniform number is a uniform choice.
        self.low, self.high = (self._first - 0.5).astype(np.float32), (self._last + 0.5).astype(np.float32)

    def encode(self, outputs: Tensor, masks: Tensor, sample: bool) -> Tensor:
        """The best legal choice, or a straight-through Gumbel-softmax sample of the legal ones."""
        scores = torch.where(masks, outputs + gumbel_like(outputs) if sample else outputs, -math.inf)
        axes = [_one_hot_of_best(axis) for axis in scores.split(self.layout.sizes, -1)]
        return axes[0] if len(axes) == 1 else torch.cat(axes, -1)

    def random(self, masks: Tensor) -> Tensor:
        return self.encode(torch.zeros(masks.shape, device=masks.device), masks, sample=True)

    def smoothed(self, outputs: Tensor, masks: Tensor, std: float, limit: float) -> Tensor:
        """Choices have no neighbours to smooth over, so this is a sample from the policy."""
        return self.encode(outputs, masks, sample=True)

    def size(self, outputs: Tensor, masks: Tensor) -> Tensor:
        return torch.where(masks, outputs, 0).square().mean(-1)

    def axes(self, array: np.ndarray) -> list[np.ndarray]:
        edges = itertools.accumulate(self.layout.sizes, initial=0)
        return [array[..., start:stop] for start, stop in itertools.pairwise(edges)]

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        choices = np.concatenate([axis.argmax(-1, keepdims=True) for axis in self.axes(encoded)], -1)
        return np.add(choices, self._first, dtype=np.float32)

    def encoded(self, decoded: np.ndarray) -> np.ndarray:
        choices = zip(self.layout.sizes, np.rint(decoded - self._first), strict=True)
        return np.concatenate([np.arange(size) == choice for size, choice in choices])

    def for_env(self, decoded: np.ndarray) -> Any:
        choices = np.minimum(np.maximum(np.rint(decoded), self._first), self._last)
        if isinstance(self.space, spaces.Discrete):
            return int(choices[0])  # An array would not do, since mpe2 writes into it.
        return choices.reshape(self.space.shape).astype(self.space.dtype)


class ValuedActions(DiscreteActions):
    """DQN's actions. An actor gives the value of each, and the best legal one is taken."""

    initial_gains = (1.0, 1.0)

    def encode(self, outputs: Tensor, masks: Tensor, sample: bool) -> Tensor:
        return super().encode(outputs, masks, sample=False)

    def random(self, masks: Tensor) -> Tensor:
        return self.encode(torch.rand(masks.shape, device=masks.device), masks, sample=False)


Actions = BoxActions | DiscreteActions


def actions_for(agent: Any, space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise ValueError(
            f"Agent {agent!r} has the action space {space}, which is not supported. Use a Box of floats, Discrete, "
            "MultiDiscrete or MultiBinary."
        )
    if not (np.abs([space.low, space.high]) < 1e30).all():  # The largest float often stands for infinity.
        raise ValueError(
            f"Agent {agent!r} has the unbounded action space {space}, but an actor's output is squashed into a "
            "range. Give the Box finite bounds."
        )
    return BoxActions(space)


def gumbel_like(x: Tensor) -> Tensor:
    return -(-torch.rand_like(x).clamp_(min=1e-20).log_()).log_()


def _one_hot_of_best(scores: Tensor) -> Tensor:
    """Its gradient is that of the softmax."""
    hard = torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1.0)
    if not scores.requires_grad:
        return hard
    soft = scores.softmax(-1)
    return hard + (soft - soft.detach())
