"""Reading batches from the replay buffer."""

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from sb3_stateful.data.windows import Batch, Sampling, Steps

if TYPE_CHECKING:
    from sb3_stateful.data.replay import ReplayBuffer


class BatchReader:
    """Memory for batches of one shape. Each overwrites the last, and on the CPU it is mostly the very same object."""

    def __init__(self, buffer: "ReplayBuffer", n_windows: int, plan: Sampling) -> None:
        from sb3_stateful.kernels.cpu import replay  # Importing the package must load no compiler.

        self._kernels = replay
        self._buffer = buffer
        self._shape = n_windows, plan.window, plan.n_steps, plan.device
        burn_in, length = plan.window or (0, 1)
        n_agents = buffer.game.team.n_agents
        self.envs = np.zeros(n_windows, np.int64)
        self.rows = np.zeros(n_windows, np.int64)
        self._unscaled = np.ones(n_agents), math.inf
        self._targets = np.empty((3, n_agents, length, n_windows), np.float32)
        self._ahead = np.empty((length, n_windows), np.int64)
        if plan.window is None:
            self._readers = [_StepsReader(buffer, offsets) for offsets in (np.zeros_like(self._ahead), self._ahead)]
        else:
            offsets = np.arange(-burn_in, length + plan.n_steps, dtype=np.int64)[:, None].repeat(n_windows, 1)
            self._readers = [_StepsReader(buffer, offsets)]
        self._last: tuple[list[Any], Batch] | None = None

    def fits(self, buffer: "ReplayBuffer", n_windows: int, plan: Sampling) -> bool:
        return buffer is self._buffer and self._shape == (n_windows, plan.window, plan.n_steps, plan.device)

    def sample(self, plan: Sampling) -> Batch:
        """Windows that start at transitions drawn uniformly."""
        buffer = self._buffer
        n_found = 0
        while n_found < len(self.envs):
            uniform = np.random.random(2 * len(self.envs))
            n_found = self._kernels.draw(buffer.acting, buffer.written, uniform, self.envs, self.rows, n_found)
            if not (n_found or buffer.size()):
                raise ValueError(
                    "The replay buffer is empty. Call learn(), or load_replay_buffer(), before train(), and make "
                    "buffer_size several times the number of envs."
                )
        return self.read(plan)

    def read(self, plan: Sampling) -> Batch:
        """The windows whose learned parts start at :attr:`rows` of :attr:`envs`."""
        where = self._buffer.columns(), self.envs, self.rows
        scales, limit = self._unscaled
        if plan.reward_scale is not None:
            scales, limit = scales * plan.reward_scale[0], float(plan.reward_scale[1])
        self._kernels.targets(*where, (plan.n_steps, float(plan.gamma), limit), scales, self._targets, self._ahead)
        arrays = [each for reader in self._readers for each in reader.read(self._kernels.steps, where, plan)]
        if self._last is None or plan.device.type != "cpu" or not all(map(operator.is_, arrays, self._last[0])):
            self._last = arrays, self._as_batch(arrays, plan)
        return self._last[1]

    def _as_batch(self, arrays: list[Any], plan: Sampling) -> Batch:
        burn_in, length = plan.window or (0, 1)

        def as_steps(*arrays: Any) -> Steps:
            return Steps(*map(plan.tensor, arrays[:-1]), torch.from_numpy(arrays[-1]), burn_in)  # type: ignore[call-arg]

        targets = plan.tensor(self._targets)
        if plan.window is None:
            return Batch(as_steps(*arrays[:6]), as_steps(*arrays[6:]), None, *targets)
        ahead = as_steps(*arrays)
        by_step = tree_map(lambda part: part[: burn_in + length], ahead[:4])
        by_agent = (part[:, : burn_in + length] for part in (ahead.present, ahead.starts))
        return Batch(Steps(*by_step, *by_agent, burn_in), ahead, plan.tensor(self._ahead), *targets)  # type: ignore[call-arg]


class _StepsReader:
    """:param offsets: ``[T, B]``, of the rows from each window's own."""

    def __init__(self, buffer: "ReplayBuffer", offsets: np.ndarray) -> None:
        team = buffer.game.team
        size = offsets.shape
        self._buffer = buffer
        self._offsets = offsets
        self._parts = {key: np.empty((*size, *part.shape[2:]), part.dtype) for key, part in buffer.observations.items()}
        self._out = (
            np.empty(size, np.int64),
            np.empty((*size, team.mask_width), bool),
            np.empty((*size, team.n_axes), np.float32),
            np.empty((*size, team.action_width), np.float32),
            np.empty((1, *size, team.n_agents), np.float32),
            np.empty((team.n_agents, *size), bool),
        )

    def read(self, read_steps: Any, where: tuple[Any, ...], plan: Sampling) -> tuple[Any, ...]:
        """The arrays of :class:`Steps`."""
        buffer = self._buffer
        has_lone_truncation = read_steps(*where, self._offsets, buffer.packing.encoding, self._out)
        places, masks, actions, encoded, present, starts = self._out
        for key, stored in buffer.observations.items():
            _by_place(stored).take(places, 0, self._parts[key], "clip")  # The default mode would copy twice.
        if has_lone_truncation:  # That agent is valued as if it had stayed, while the others know that it left.
            acting, truncated = (_by_place(column)[places] for column in (buffer.acting, buffer.truncated))
            present = (acting | (truncated & truncated.transpose(2, 0, 1)[..., None])).astype(np.float32)
        return buffer.packing.unpacked(self._parts, plan.statistics), masks, actions, encoded, present, starts


def _by_place(column: np.ndarray) -> np.ndarray:
    return column.reshape(math.prod(column.shape[:2]), *column.shape[2:])
