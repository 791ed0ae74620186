"""One agent's replay buffer as tensors on a device. Neither a write nor a draw waits for it.

These are the kernels of ``kernels/cpu/replay.py``, for all envs or windows at once.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_stateful._transfer import to_device
from sb3_stateful.data.replay import COLUMNS, ReplayBuffer
from sb3_stateful.data.windows import EMPTY, Batch, Sampling, Steps, as_batch
from sb3_stateful.envs.games import Observed


class DeviceReplay:
    """It has the rows and the attributes of the :class:`ReplayBuffer` that it is made from."""

    masks: Tensor
    actions: Tensor
    rewards: Tensor
    acting: Tensor
    truncated: Tensor

    def __init__(self, buffer: ReplayBuffer, device: torch.device) -> None:
        self.game = buffer.game
        self.n_envs = buffer.n_envs
        self.n_rows = self.buffer_size = buffer.n_rows
        self.packing = buffer.packing
        self.row_bytes = buffer.row_bytes
        self.is_blank = not buffer.written.any()
        filled = slice(buffer.written.max())

        def moved(column: np.ndarray) -> Tensor:
            whole = torch.zeros_like(torch.from_numpy(column), device=device)
            whole[:, filled] = torch.from_numpy(column[:, filled])
            return whole

        self.observations = {key: moved(part) for key, part in buffer.observations.items()}
        for key, ends in self.packing.ranges.items():
            self.observations[key].clamp_(*(torch.as_tensor(end, device=device) for end in ends))
        for name in COLUMNS:
            setattr(self, name, moved(getattr(buffer, name)))
        self.written, self.ended = to_device((buffer.written.copy(), buffer.ended.copy()), device)
        self._envs = torch.arange(self.n_envs, device=device)
        self._counts: Tensor | None = None
        """How many transitions there are up to each place, until the next is added."""

    def on_host(self) -> ReplayBuffer:
        buffer = ReplayBuffer(self.n_rows * self.n_envs, self.game, self.n_envs)
        buffer.written[:] = self.written.numpy(force=True)
        buffer.ended[:] = self.ended.numpy(force=True)
        filled = slice(buffer.written.max())
        pairs = [(buffer.observations[key], part) for key, part in self.observations.items()]
        for theirs, ours in pairs + [(getattr(buffer, name), getattr(self, name)) for name in COLUMNS]:
            theirs[:, filled] = ours[:, filled].numpy(force=True)
        return buffer

    def size(self) -> int:
        return int(self.acting.sum())

    def save(self, path: Any) -> None:
        self.on_host().save(path)

    def add(
        self,
        observed: Observed,
        starts: Tensor,
        actions: Tensor,
        rewards: Tensor,
        after: Observed,
        goes_on: Tensor,
        dones: Tensor,
    ) -> None:
        """As :meth:`ReplayBuffer.add`."""
        before, following = (self._as_stored(each.observations) for each in (observed, after))
        is_new_run = self.ended | starts
        newest = self._envs, (self.written - 1) % self.n_rows
        for key, stored in self.observations.items():
            is_new_run |= (stored[newest] != before[key]).reshape(self.n_envs, -1).any(1)
        written = self.written + 1 + is_new_run
        row, closing = ((self._envs, (written - back) % self.n_rows) for back in (2, 1))
        acted: Any = observed.acting
        columns = [(stored, before[key], following[key]) for key, stored in self.observations.items()]
        columns += [
            (self.actions, actions.float(), torch.zeros_like(actions, dtype=torch.float32)),
            (self.rewards, rewards, torch.zeros_like(rewards)),
            (self.acting, acted, torch.zeros_like(acted)),
            (self.truncated, self.truncated[row] & ~(acted | is_new_run[:, None]), goes_on),
        ]
        anything = self.masks.new_ones(self.n_envs, self.masks.shape[2])
        columns.append((self.masks, *(anything if each.masks is None else each.masks for each in (observed, after))))  # type: ignore[arg-type]
        self.is_blank = False
        self._counts = None
        try:
            self._write(columns, row, closing, written, dones)
        except KeyboardInterrupt:  # It must not leave half of a step, and writing one again changes nothing.
            self._write(columns, row, closing, written, dones)
            raise

    def _as_stored(self, observations: Any) -> dict[Any, Tensor]:
        parts: Any = self.packing.packed(observations)
        stored = self.observations.items()
        return {key: parts[key].to(each.dtype).reshape(self.n_envs, *each.shape[2:]) for key, each in stored}

    def _write(self, columns: list[Any], row: Any, closing: Any, written: Tensor, dones: Tensor) -> None:
        for column, in_row, in_closing in columns:
            column[row] = in_row
            column[closing] = in_closing
        self.written = written
        self.ended = dones

    def sample(self, batch_size: int, plan: Sampling) -> Batch:
        """As :meth:`ReplayBuffer.sample`."""
        if self.is_blank:
            raise ValueError(EMPTY)
        if self._counts is None:
            self._counts = self.acting.flatten().cumsum(0)
        drawn = torch.randint(2**62, (plan.n_windows(batch_size),), device=self._counts.device)
        places = torch.searchsorted(self._counts, drawn % self._counts[-1].clamp(min=1), right=True)
        return self.batch_at(places // self.n_rows % self.n_envs, places % self.n_rows, plan)

    def batch_at(self, envs: Tensor, rows: Tensor, plan: Sampling) -> Batch:
        burn_in, length = plan.window or (0, 1)
        targets, ahead = self._targets(envs, rows, length, plan)
        if plan.window is None:
            return as_batch(plan, [self._steps(envs, each, 0) for each in (rows[None], rows + ahead)], ahead, targets)
        offsets = torch.arange(-burn_in, length + plan.n_steps, device=rows.device)
        return as_batch(plan, [self._steps(envs, rows + offsets[:, None], burn_in)], ahead, targets)

    def _targets(self, envs: Tensor, rows: Tensor, length: int, plan: Sampling) -> tuple[Tensor, Tensor]:
        """The returns, discounts and weights, ``[3, 1, L, B]``, and how far ahead of its row each window bootstraps."""
        times, lags = (torch.arange(count, device=rows.device) for count in (length, plan.n_steps))
        firsts = rows + times[:, None]
        summed = envs, (firsts + lags[:, None, None]) % self.n_rows, 0
        acting = self.acting[summed]
        counts = (acting | ~acting[0]).cumprod(0)
        returns = (counts * plan.gamma ** lags[:, None, None] * self.rewards[summed]).sum(0)
        n_summed = counts.sum(0)
        last = envs, (firsts + n_summed) % self.n_rows, 0
        discounts = plan.gamma**n_summed * (self.acting[last] | self.truncated[last])
        weights = acting[0] / acting[0].sum().clamp(min=1)
        return torch.stack([returns, discounts, weights])[:, None], times[:, None] + n_summed

    def _steps(self, envs: Tensor, rows: Tensor, burn_in: int) -> Steps:
        """:param rows: ``[T, B]``, which may run past either end of the ring."""
        index = envs, rows % self.n_rows
        acting = self.acting[index]
        is_present = acting | self.truncated[index]
        follows_on = torch.cat([torch.zeros_like(acting[:1]), acting[:-1]])
        parts = {key: part[index] for key, part in self.observations.items()}
        actions = self.actions[index]
        encoded = self.game.team.members[0].actions.encoded(actions) * acting
        starts = (is_present & ~follows_on).movedim(2, 0).contiguous()
        masks = self.masks[index] | ~is_present  # A row that was never written would allow nothing.
        return Steps(parts.get(None, parts), masks, actions, encoded, is_present[None].float(), starts, burn_in)
