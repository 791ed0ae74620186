"""Writing steps to the replay buffer."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_stateful.data.packing import as_bytes
from sb3_stateful.envs.games import Observed
from sb3_stateful.kernels.tape import Call

if TYPE_CHECKING:
    from sb3_stateful.data.replay import ReplayBuffer


class StepWriter:
    """Room for one step of every env, from which a kernel stores it. Ctrl-C therefore leaves no half of one."""

    def __init__(self, buffer: "ReplayBuffer") -> None:
        from sb3_stateful.kernels.cpu import programs, replay  # Importing the package must load no compiler.

        self.memory = buffer.memory()
        self._packing = buffer.packing
        self._before, self._after = (
            {key: _row_of(part) for key, part in buffer.observations.items()} for _ in range(2)
        )
        flags = buffer.ended.copy(), buffer.ended.copy()
        columns = buffer.masks, buffer.masks, buffer.acting, buffer.acting, buffer.actions, buffer.rewards
        self._step = *flags, *map(_row_of, columns)
        stored = tuple(as_bytes(part, 2) for part in buffer.observations.values())
        rows = (tuple(as_bytes(part, 1) for part in each.values()) for each in (self._before, self._after))
        call = Call(replay.add, (buffer.columns(), stored, buffer.written, buffer.ended, *rows, self._step))
        self._store = programs.program([call])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def write(self, observed: Observed, after: Observed, starts: Any, dones: Any, *others: np.ndarray) -> None:
        """:param others: Who goes on, the actions and the rewards."""
        for rows, seen in ((self._before, observed), (self._after, after)):
            parts = self._packing.packed(seen.observations)
            for key, row in rows.items():
                row[...] = parts[key]
        masks = True if observed.masks is None else observed.masks, True if after.masks is None else after.masks
        for target, source in zip(self._step, (starts, dones, *masks, observed.acting, *others), strict=True):
            target[...] = source
        self._store()


def _row_of(column: np.ndarray) -> np.ndarray:
    return np.zeros_like(column[:, 0], order="C")
