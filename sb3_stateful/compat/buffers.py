"""Learning through a rollout buffer that a user has put in the place of ours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor

from sb3_stateful.data.rollout import ChunkBuffer

_COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns")


class MirroredBuffer(ChunkBuffer):
    """Fills one of SB3's or sb3-contrib's buffers as their algorithms would, and keeps what that one has no room for.

    :param theirs: Its ``reset``, ``add`` and ``compute_returns_and_advantage`` are called.
    :param packed: Turns a state, and a tensor with a row for each env, into sb3-contrib's ``lstm_states``.
    """

    def __init__(self, theirs: RolloutBuffer, packed: Callable[..., Any], bptt_steps: int) -> None:
        self.theirs = theirs
        self._packed = packed
        spaces = theirs.observation_space, theirs.action_space
        super().__init__(theirs.buffer_size, *spaces, theirs.device, n_envs=theirs.n_envs, bptt_steps=bptt_steps)

    def reset(self) -> None:
        if self.theirs.buffer_size != self.buffer_size:
            raise ValueError(
                f"The rollout_buffer holds {self.theirs.buffer_size} steps, but n_steps is {self.buffer_size}. Replace "
                "it with one of that size."
            )
        super().reset()
        self.theirs.reset()

    def add(self, *step: Any) -> None:  # type: ignore[override]
        super().add(*step)
        obs, actions, rewards, starts, values, log_probs, masks, state = step
        values = torch.from_numpy(values).unsqueeze(1)
        extras = {}
        if isinstance(self.theirs, RecurrentRolloutBuffer | RecurrentDictRolloutBuffer):
            extras["lstm_states"] = self._packed(state, values.to(self.device))
        elif isinstance(self.theirs, MaskableRolloutBuffer | MaskableDictRolloutBuffer):
            extras["action_masks"] = masks
        self.theirs.add(obs, actions, rewards, starts, values, torch.from_numpy(log_probs), **extras)

    def compute_returns_and_advantage(self, last_values: Tensor, dones: np.ndarray) -> None:
        self.theirs.compute_returns_and_advantage(last_values, dones)

    def updated(self) -> ChunkBuffer:
        """This buffer, with whatever the other holds by now. Sampling from that one flattens it, env by env."""

        def copy(source: np.ndarray, target: np.ndarray) -> None:
            if self.theirs.generator_ready:
                source = source.reshape(self.n_envs, self.buffer_size, -1).swapaxes(0, 1)
            target[:] = source.reshape(target.shape)

        for ours, theirs in ((getattr(self, name), getattr(self.theirs, name)) for name in _COLUMNS):
            for key in ours if isinstance(ours, dict) else [...]:
                copy(theirs[key], ours[key])
        return self
