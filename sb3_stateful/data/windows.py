"""What an update asks of replay, and what it gets."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful.envs.normalization import Statistics

EMPTY = (
    "The replay buffer is empty. Call learn(), or load_replay_buffer(), before train(), and make buffer_size several "
    "times the number of envs."
)


class Window(NamedTuple):
    """How many steps a window of replay has before and in the part that is learned from."""

    burn_in: int
    length: int


class Sampling(NamedTuple):
    """How rows are made into a batch."""

    n_steps: int
    gamma: float
    device: torch.device
    window: Window | None = None
    """``None`` for networks without memory."""
    statistics: Statistics | None = None
    reward_scale: tuple[np.ndarray, float] | None = None
    """What to divide each agent's rewards by, and where to clip them."""

    def n_windows(self, batch_size: int) -> int:
        return batch_size if self.window is None else max(round(batch_size / self.window.length), 1)

    def n_rows(self, batch_size: int) -> int:
        """How many rows of replay a batch reads."""
        burn_in, length = self.window or (0, 1)
        return self.n_windows(batch_size) * (burn_in + length * self.n_steps)

    def tensor(self, array: Any) -> Any:
        if isinstance(array, dict):
            return {key: self.tensor(part) for key, part in array.items()}
        return torch.from_numpy(array).to(self.device, non_blocking=True)


def scaled(rewards: np.ndarray, scale: tuple[np.ndarray, float] | None) -> np.ndarray:
    """``rewards``, ``[..., N]``, under a :attr:`Sampling.reward_scale`."""
    return rewards if scale is None else np.clip(rewards / scale[0], -scale[1], scale[1])


class Steps(NamedTuple):
    """Consecutive rows of the buffer."""

    observations: Any
    """``[T, B, ...]``: a plain env's own, or a team's features."""
    masks: Tensor
    """bool ``[T, B, mask_width]``"""
    actions: Tensor
    """``[T, B, n_axes]``, as networks give them."""
    encoded: Tensor
    """``[T, B, action_width]``: the same as critics read them, with zeros where nobody acted."""
    present: Tensor
    """``[N or 1, T, B, N]``: 1 for each agent that each critic, or every critic, takes to be in the game."""
    starts: Tensor
    """bool ``[N, T, B]``, on the CPU if replay is: set at each agent's first step."""
    burn_in: int
    """The number of first rows that only warm up the state. Networks give no output for them."""


class Batch(NamedTuple):
    """``L`` counts the rows of ``now`` after its burn-in."""

    now: Steps
    ahead: Steps
    """The rows that targets bootstrap from."""
    bootstrap_rows: Tensor | None
    """``[L, B]``: which row of ``ahead``, after its burn-in, each target uses. ``None`` if they line up."""
    returns: Tensor
    """``[N, L, B]``: the discounted rewards before that row."""
    discounts: Tensor
    """``[N, L, B]``: the weight of that row's value, which is 0 for an agent that has terminated."""
    weights: Tensor
    """``[N, L, B]``: they sum to 1 over the rows in which the agent acted, and are 0 in the others."""


def as_batch(plan: Sampling, steps: list[Steps], bootstrap_rows: Tensor, targets: Tensor) -> Batch:
    """:param steps: ``now`` and ``ahead``. With memory it is ``ahead`` alone, whose first rows are ``now``."""
    if plan.window is None:
        return Batch(*steps, None, *targets)  # type: ignore[call-arg, arg-type]
    (ahead,) = steps
    n_rows = sum(plan.window)
    by_step = tree_map(lambda part: part[:n_rows], ahead[:4])
    by_agent = (part[:, :n_rows] for part in (ahead.present, ahead.starts))
    return Batch(Steps(*by_step, *by_agent, ahead.burn_in), ahead, bootstrap_rows, *targets)  # type: ignore[call-arg]
