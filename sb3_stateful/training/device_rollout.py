"""A rollout in a vector env that gives tensors, played without a look at any value."""

from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful._finite import check_finite
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.gymnasium_vector import FINAL_KEYS, GymnasiumVecEnv
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout
from sb3_stateful.networks.actor import env_action_map
from sb3_stateful.networks.inference import decider, look_ahead
from sb3_stateful.plans.transfer import to_device, to_host
from sb3_stateful.training.collector import Collector, Record


class DeviceRollout:
    """Takes the collector's record to the device, and gives it back in :meth:`finish`.

    It stores what the collector would through :class:`GymnasiumVecEnv`, with a ``where`` in the place of each ``if``.
    """

    @staticmethod
    def serves(env: Any, device: torch.device) -> bool:
        """The host must take part in each step if it resets the envs, or if it asks each of them for its mask."""
        if not isinstance(env, GymnasiumVecEnv) or env.device != torch.empty(0, device=device).device:
            return False
        asks_each = env.layer_with("action_masks") is None and env.has_attr("action_masks")
        return env.mode is not AutoresetMode.DISABLED and not asks_each

    def __init__(self, collector: Collector, policy: Any, gamma: float, bptt_steps: int) -> None:
        self._collector, self._policy, self._gamma, self._bptt_steps = collector, policy, gamma, bptt_steps
        self._env = cast(GymnasiumVecEnv, collector.env)
        record, self._source = collector.current(), collector.mask_source()
        collector.masks(record)  # This checks their layout.
        collector.drop()
        arrays = record.observations, record.starts, record.info_masks, self._env.resets_next.copy()
        self._obs, self._starts, self._info_masks, self._idle = to_device(arrays, policy.device)
        self._state = record.state
        self._to_env = env_action_map(policy.action_space, policy.squash_output, policy.device)
        self._rows: list[dict[str, Any]] = []
        self._states: list[Any] = []

    def step(self) -> dict[str, Any]:
        """Play one step. Return what a callback is to see."""
        self._require_untouched()
        obs, starts, timing, began = self._obs, self._starts, self._collector.timing, perf_counter()
        given_masks = self._masks()
        masks = None if given_masks is None else given_masks.bool()
        if len(self._rows) % self._bptt_steps == 0:
            self._states.append(self._state)
        decide = decider(self._policy, obs, self._state, starts, masks)
        actions, values, log_probs, self._state = decide(obs, self._state, starts, masks)
        env_actions, acted = self._to_env(actions), perf_counter()
        new_obs, rewards, terminated, truncated, info = self._env.vector_env.step(env_actions)
        timing.acting, timing.env = timing.acting + acted - began, timing.env + perf_counter() - acted
        timing.n_steps += len(starts)

        outcome = torch.stack([rewards.float(), terminated.float(), truncated.float()])
        row = {"obs": obs, "starts": starts, "idle": self._idle, "actions": actions, "values": values}
        final = self._move_on(new_obs, terminated.logical_or(truncated), info)
        final_values, _ = look_ahead(self._policy, "bootstrap", final, self._state, torch.zeros_like(starts)[None])
        bonus = torch.where(outcome[2] > outcome[1], self._gamma * final_values, 0)
        row |= {"log_probs": log_probs, "outcome": outcome, "rewards": outcome[0].clone(), "bonus": bonus}
        self._rows.append(row if given_masks is None else row | {"masks": given_masks})
        shown = {"obs_tensor": obs, "action_masks": masks, "actions": actions, "clipped_actions": env_actions}
        shown |= {"values": values.unsqueeze(1), "log_probs": log_probs, "rewards": row["rewards"]}
        return shown | {"new_obs": self._obs, "dones": self._starts, "infos": info}

    def _masks(self) -> Tensor | None:
        if self._source == "observation":
            return self._obs[MASK_KEY].flatten(1)
        if self._source == "method":
            layer: Any = self._env.layer_with("action_masks")
            masks = torch.as_tensor(layer.action_masks()).to(self._idle.device)
            return masks.masked_fill(self._idle[:, None], 1)
        return self._info_masks

    def _move_on(self, new_obs: Any, ended: Tensor, info: dict[str, Any]) -> Any:
        """Return what stands for the final observation in each env whose episode has ended."""
        waits = ended if self._env.mode is AutoresetMode.NEXT_STEP else torch.zeros_like(ended)

        def unless_waiting(new: Tensor, last: Tensor) -> Tensor:
            return torch.where(waits.view(-1, *[1] * (new.ndim - 1)), last, new)

        if self._env.mode is AutoresetMode.NEXT_STEP:
            final = new_obs
        else:
            final = next((info[key] for key in FINAL_KEYS if key in info), self._obs)
        self._obs = tree_map(unless_waiting, new_obs, self._like(new_obs))
        if self._source == "info":
            self._info_masks = unless_waiting(info[MASK_KEY], self._info_masks)
        self._starts, self._idle = ended | self._idle, waits
        return final

    def _like(self, obs: Any) -> Any:
        """The current observations, with their keys in the order of ``obs``."""
        return {key: self._obs[key] for key in obs} if isinstance(obs, dict) else self._obs

    def _require_untouched(self) -> None:
        if self._collector.were_reset():
            raise ValueError(
                "A callback has reset the training env in the middle of a rollout, which an env that gives tensors "
                "cannot go on from. Give the callback an env of its own."
            )

    def finish(self, buffer: ChunkBuffer) -> list[dict[str, Any]]:
        """Check the rollout and store it, with one wait for the device. Return the infos of the episodes that ended."""
        self._require_untouched()
        rows = {name: _stacked([row[name] for row in self._rows]) for name in self._rows[0]}
        is_sound = torch.stack([each.isfinite().all() for each in tree_leaves((rows["obs"], rows["outcome"]))]).all()
        if "masks" in rows:
            legal = rows["masks"].bool()
            axes = legal.split(MaskLayout(self._policy.action_space).sizes, 2)
            is_sound &= torch.stack([(legal == rows["masks"]).all(), *(axis.any(2).all() for axis in axes)]).all()
        wanted = {name: rows[name] for name in ("starts", "idle", "outcome")}
        wanted |= {"is_sound": is_sound, "obs": self._obs, "next_starts": self._starts}
        host = to_host(wanted | ({"masks": self._info_masks.bool()} if self._source == "info" else {}))
        if not host["is_sound"]:
            self._name_the_fault()
        check_finite("observation", host["obs"])

        buffer.observations, buffer.action_masks = rows["obs"], legal if "masks" in rows else None
        buffer.actions = rows["actions"].reshape(*rows["starts"].shape, -1)
        buffer.rewards = rows["rewards"] + rows["bonus"]
        buffer.values, buffer.log_probs, buffer.states = rows["values"], rows["log_probs"], self._states
        buffer.episode_starts, buffer.played = host["starts"].astype(np.float32), ~host["idle"]
        buffer.pos, buffer.full = len(self._rows), len(self._rows) == buffer.buffer_size
        episodes = self._env.catch_up(host["outcome"], host["obs"], host.get("masks"))
        self._collector.record = Record(host["obs"], None, host["next_starts"], host.get("masks"), self._state)
        return episodes

    def _name_the_fault(self) -> None:
        for row in self._rows:
            check_finite("observation", tree_map(lambda each: each.numpy(force=True), row["obs"]))
            if "masks" in row:
                MaskLayout(self._policy.action_space).validate(row["masks"], len(row["masks"]))
            check_finite("reward", row["outcome"][0].numpy(force=True))


def _stacked(steps: list[Any]) -> Any:
    if isinstance(steps[0], dict):
        return {key: torch.stack([step[key] for step in steps]) for key in steps[0]}
    return torch.stack(steps)
