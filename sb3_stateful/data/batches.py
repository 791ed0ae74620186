"""Reading batches from the replay buffer."""

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sb3_stateful.data.packing import as_bytes
from sb3_stateful.data.windows import EMPTY, Batch, Sampling, Steps, as_batch
from sb3_stateful.kernels.tape import Call

if TYPE_CHECKING:
    from sb3_stateful.data.replay import ReplayBuffer


class BatchReader:
    """Memory for batches of one shape. Each overwrites the last, and on the CPU it is mostly the very same object."""

    def __init__(self, buffer: "ReplayBuffer", n_windows: int, plan: Sampling) -> None:
        from sb3_stateful.kernels.cpu import programs, replay  # Importing the package must load no compiler.

        self._buffer = buffer
        self._memory = buffer.memory()
        self._shape = n_windows, plan.window, plan.n_steps, plan.device
        burn_in, length = plan.window or (0, 1)
        n_agents = buffer.game.team.n_agents
        self.envs, self.rows = np.zeros((2, n_windows), np.int64)
        self._uniform = np.empty(2 * n_windows)
        self._n_found = np.zeros(1, np.int64)
        self._settings = np.empty(2 + n_agents)
        self._targets = np.empty((3, n_agents, length, n_windows), np.float32)
        self._ahead = np.empty((length, n_windows), np.int64)
        if plan.window is None:
            self._readers = [_StepsReader(buffer, offsets) for offsets in (np.zeros_like(self._ahead), self._ahead)]
        else:
            offsets = np.arange(-burn_in, length + plan.n_steps, dtype=np.int64)[:, None].repeat(n_windows, 1)
            self._readers = [_StepsReader(buffer, offsets)]
        drawn = buffer.acting, buffer.written, self._uniform, self.envs, self.rows, self._n_found
        self._draw = programs.program([Call(replay.draw, drawn)])
        where = buffer.columns(), self.envs, self.rows
        calls = [Call(replay.targets, (*where, plan.n_steps, self._settings, self._targets, self._ahead))]
        self._read = programs.program(calls + [call for each in self._readers for call in each.calls(replay, where)])
        self._last: tuple[list[Any], Batch] | None = None

    def fits(self, buffer: "ReplayBuffer", n_windows: int, plan: Sampling) -> bool:
        return self._shape == (n_windows, plan.window, plan.n_steps, plan.device) and buffer.is_in(self._memory)

    def sample(self, plan: Sampling) -> Batch:
        """Windows that start at transitions drawn uniformly."""
        self._n_found[0] = n_found = 0
        while n_found < len(self.envs):
            self._uniform[:] = np.random.random(len(self._uniform))
            self._draw()
            if not ((n_found := self._n_found.item()) or self._buffer.size()):
                raise ValueError(EMPTY)
        return self.read(plan)

    def read(self, plan: Sampling) -> Batch:
        """The windows whose learned parts start at :attr:`rows` of :attr:`envs`."""
        self._settings[0] = plan.gamma
        self._settings[2:], self._settings[1] = plan.reward_scale or (1.0, math.inf)
        self._read()
        arrays = [each for reader in self._readers for each in reader.arrays(plan)]
        if self._last is None or plan.device.type != "cpu" or not all(map(operator.is_, arrays, self._last[0])):
            self._last = arrays, self._as_batch(arrays, plan)
        return self._last[1]

    def _as_batch(self, arrays: list[Any], plan: Sampling) -> Batch:
        burn_in, _ = plan.window or (0, 1)

        def as_steps(*arrays: Any) -> Steps:
            return Steps(*map(plan.tensor, arrays[:-1]), torch.from_numpy(arrays[-1]), burn_in)  # type: ignore[call-arg]

        steps = [as_steps(*arrays[first : first + 6]) for first in range(0, len(arrays), 6)]
        return as_batch(plan, steps, plan.tensor(self._ahead), plan.tensor(self._targets))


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
            np.empty(1, bool),
        )

    def calls(self, kernels: Any, where: tuple[Any, ...]) -> list[Call]:
        buffer = self._buffer
        pairs = ((as_bytes(buffer.observations[key], 2), as_bytes(part, 2)) for key, part in self._parts.items())
        takes = [Call(kernels.take, (stored, self._out[0], part)) for stored, part in pairs]
        return [Call(kernels.steps, (*where, self._offsets, buffer.packing.encoding, self._out)), *takes]

    def arrays(self, plan: Sampling) -> tuple[Any, ...]:
        """Those of :class:`Steps`, once the calls have been made."""
        buffer = self._buffer
        places, masks, actions, encoded, present, starts, has_lone_truncation = self._out
        if has_lone_truncation[0]:  # That agent is valued as if it had stayed, while the others know that it left.
            acting, truncated = (each[np.divmod(places, buffer.n_rows)] for each in (buffer.acting, buffer.truncated))
            present = (acting | (truncated & truncated.transpose(2, 0, 1)[..., None])).astype(np.float32)
        return buffer.packing.unpacked(self._parts, plan.statistics), masks, actions, encoded, present, starts
