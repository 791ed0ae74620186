"""The steps between two off-policy updates, in an env that gives tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sb3_stateful._transfer import to_device
from sb3_stateful.algorithms.exploration import Exploration
from sb3_stateful.envs.games import Observed
from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Step, map_parts
from sb3_stateful.training.on_device import OnDevice, where


class DeviceExploration(Exploration):
    """Its random numbers are drawn on the host, which needs no wait, and so they are those of any other env."""

    def _random_actions(self, turn: Turn) -> Tensor:
        actions = self._model.game.team.members[0].actions
        n_envs = len(turn.actions)
        if turn.masks is None:
            return to_device(actions.random(n_envs, None), turn.actions.device).to(turn.actions.dtype)
        scores = to_device(np.random.random(turn.masks.shape), turn.actions.device) + turn.masks
        choices = [axis.argmax(1) for axis in scores.split(actions.layout.sizes, 1)]
        return torch.stack(choices, 1).to(turn.actions.dtype)

    def _with_noise(self, actions: Tensor) -> Tensor:
        return (actions + to_device(self._noise().astype(np.float32), actions.device)).clamp(-1, 1)

    def _add(self, turn: Turn, step: Step) -> None:
        """A step that is not sound is stored as no transition, until the next hand-over names its fault."""
        envs: OnDevice = self._model._on_device
        dones: Any = step.dones
        seen = step.before.observations, envs.led_to
        actions = turn.actions.reshape(len(dones), -1)
        rewards: Any = step.rewards[:, None]
        acted = step.played & _are_finite(*seen, actions, rewards)
        before, after, actions, rewards = (map_parts(_finite, each) for each in (*seen, actions, rewards))
        masks: Any = None
        masks_after: Any = None
        if (found := envs.masks_led_to()) is not None:
            is_legal = envs.allow_an_action(turn.masks)
            acted &= is_legal
            masks = turn.masks | ~is_legal[:, None]
            masks_after, are_known = found
            masks_after = where(are_known, masks_after, masks)
            after = where(are_known, after, before)
        goes_on = acted & (~dones | (envs.timed_out & self._bootstraps_at_time_limits))
        observed = Observed(before, acted[:, None], masks)
        following = Observed(after, goes_on[:, None], masks_after)
        self._replay.add(observed, step.before.starts, actions, rewards, following, following.acting, dones)

    def _end_episodes(self, step: Step) -> None:
        """They are counted at the hand-over."""


def _are_finite(*batches: Any) -> Tensor:
    floats = (part for part in tree_leaves(batches) if part.is_floating_point())
    return torch.stack([part.isfinite().reshape(len(part), -1).all(1) for part in floats]).all(0)


def _finite(batch: Tensor) -> Tensor:
    return batch.nan_to_num(0, 0, 0) if batch.is_floating_point() else batch
