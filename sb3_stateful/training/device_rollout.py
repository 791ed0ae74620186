"""One agent's on-policy steps in an env that gives tensors, kept on its device."""

from typing import Any

import numpy as np
import torch

from sb3_stateful._transfer import to_host
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.networks.inference import look_ahead
from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Step, map_parts
from sb3_stateful.training.on_device import OnDevice


class DeviceRollout:
    def __init__(self, envs: OnDevice, policy: Any, buffer: ChunkBuffer, gamma: float) -> None:
        self._envs = envs
        self._policy = policy
        self._buffer = buffer
        self._gamma = gamma
        self._rows: list[dict[str, Any]] = []

    def store(self, turn: Turn, step: Step) -> None:
        envs = self._envs
        if envs.current() is not step.after:
            raise ValueError(
                "A callback has reset the training env in the middle of a rollout, which an env that gives tensors "
                "cannot go on from. Give the callback an env of its own."
            )
        record = turn.record
        if len(self._rows) % self._buffer.bptt_steps == 0:
            self._buffer.states.append(record.state)
        no_starts = torch.zeros_like(envs.timed_out)[None]
        final_values, _ = look_ahead(self._policy, "bootstrap", envs.led_to, step.after.state, no_starts)
        row = {"observations": record.observations, "episode_starts": record.starts, "played": step.played}
        row["rewards"] = step.rewards + torch.where(envs.timed_out, self._gamma * final_values, 0)
        row["actions"] = turn.actions.reshape(len(final_values), -1)
        row |= {"values": turn.decisions.values, "log_probs": turn.decisions.log_probs}
        self._rows.append(row if turn.masks is None else row | {"action_masks": turn.masks})

    def fill_buffer(self) -> None:
        buffer = self._buffer
        for name in self._rows[0]:
            setattr(buffer, name, map_parts(lambda *steps: torch.stack(steps), *(row[name] for row in self._rows)))
        starts, buffer.played = to_host((buffer.episode_starts, buffer.played))
        buffer.episode_starts = starts.astype(np.float32)
        buffer.pos = len(self._rows)
        buffer.full = buffer.pos == buffer.buffer_size
