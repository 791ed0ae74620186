"""A vector env that gives tensors, played and stored without a look at any value."""

from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sb3_stateful._finite import check_finite
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.gymnasium_vector import FINAL_KEYS, GymnasiumVecEnv
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout
from sb3_stateful.masking.parts import is_composite
from sb3_stateful.networks.inference import look_ahead
from sb3_stateful.plans.transfer import to_device, to_host
from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Collector, Record, Step


class Shown(Tensor):
    """A tensor for callbacks. SB3's own give it to NumPy's functions, which then read it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return function(*tree_map_only(Tensor, lambda each: each.numpy(force=True), args), **kwargs)


class OnDevice:
    """Stands in for the collector during one rollout, and keeps that rollout. :meth:`hand_over` gives both back.

    It stores what the collector would through :class:`GymnasiumVecEnv`, with a ``where`` in the place of each ``if``.
    """

    @staticmethod
    def serves(env: Any, device: torch.device) -> bool:
        """The host must take part in each step if it resets the envs, or if it asks each of them for its mask."""
        if not isinstance(env, GymnasiumVecEnv) or env.device != torch.empty(0, device=device).device:
            return False
        asks_each = env.layer_with("action_masks") is None and env.has_attr("action_masks")
        return env.mode is not AutoresetMode.DISABLED and not asks_each

    @staticmethod
    def reads(collector: Collector, policy: Any) -> bool:
        """Whether the actions and the masks are flat. Only the host reads any with parts or tables."""
        if is_composite(policy.action_space):
            return False
        masks = collector.masks(collector.current())
        return masks is None or masks.shape[1] == policy.actions.layout.n_choices

    def __init__(self, collector: Collector, policy: Any, buffer: ChunkBuffer, gamma: float) -> None:
        self._collector = collector
        self._policy = policy
        self._buffer = buffer
        self._gamma = gamma
        self._env = cast(GymnasiumVecEnv, collector.env)
        self._source = collector.mask_source()
        record = collector.current()
        collector.drop()
        arrays = record.observations, record.starts, record.info_masks, self._env.resets_next.copy()
        self._obs, self._starts, self._info_masks, self._idle = to_device(arrays, policy.device)
        self._state = record.state
        self._rows: list[dict[str, Any]] = []

    def current(self) -> Record:
        self._require_untouched()
        return Record(self._obs, None, self._starts, self._info_masks, self._state)

    def masks(self, record: Record) -> Tensor | None:
        self._given_masks = self._info_masks
        if self._source == "observation":
            self._given_masks = self._obs[MASK_KEY].flatten(1)
        elif self._source == "method":
            layer: Any = self._env.layer_with("action_masks")
            masks = torch.as_tensor(layer.action_masks()).to(self._idle.device)
            self._given_masks = masks.masked_fill(self._idle[:, None], 1)
        return None if self._given_masks is None else self._given_masks.bool()

    def step(self, actions: Tensor, state: Any) -> Step:
        before = self.current()
        played = ~self._idle
        timing = self._collector.timing
        began = perf_counter()
        new_obs, rewards, terminated, truncated, info = self._env.vector_env.step(actions)
        timing.env += perf_counter() - began
        timing.n_steps += len(played)
        self._outcome = torch.stack([rewards.float(), terminated.float(), truncated.float()])
        self._final = self._move_on(new_obs, terminated.logical_or(truncated), info)
        self._state = state
        shown: Any = self._outcome[0].clone().as_subclass(Shown)
        return Step(before, self.current(), shown, shown, self._starts, info, played)  # type: ignore[arg-type]

    def store(self, turn: Turn, step: Step) -> None:
        record = turn.record
        if len(self._rows) % self._buffer.bptt_steps == 0:
            self._buffer.states.append(record.state)
        no_starts = torch.zeros_like(self._starts)[None]
        final_values, _ = look_ahead(self._policy, "bootstrap", self._final, self._state, no_starts)
        _, terminated, truncated = self._outcome
        row = {"obs": record.observations, "starts": record.starts, "played": step.played, "outcome": self._outcome}
        row |= {"actions": turn.actions, "values": turn.decisions.values, "log_probs": turn.decisions.log_probs}
        row["rewards"] = step.rewards + torch.where(truncated > terminated, self._gamma * final_values, 0)
        self._rows.append(row if self._given_masks is None else row | {"masks": self._given_masks})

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
        self._starts = ended | self._idle
        self._idle = waits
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

    def hand_over(self) -> list[dict[str, Any]]:
        """Check the rollout and store it, with one wait for the device. Return the infos of the episodes that ended."""
        self._require_untouched()
        rows = {name: _stacked([row[name] for row in self._rows]) for name in self._rows[0]}
        is_sound = torch.stack([each.isfinite().all() for each in tree_leaves((rows["obs"], rows["outcome"]))]).all()
        if "masks" in rows:
            legal = rows["masks"].bool()
            axes = legal.split(MaskLayout(self._policy.action_space).sizes, 2)
            is_sound &= torch.stack([(legal == rows["masks"]).all(), *(axis.any(2).all() for axis in axes)]).all()
        wanted = {name: rows[name] for name in ("starts", "played", "outcome")}
        wanted |= {"is_sound": is_sound, "obs": self._obs, "next_starts": self._starts}
        host = to_host(wanted | ({"masks": self._info_masks.bool()} if self._source == "info" else {}))
        if not host["is_sound"]:
            self._name_the_fault()
        check_finite("observation", host["obs"])

        buffer = self._buffer
        for name in ("rewards", "values", "log_probs"):
            setattr(buffer, name, rows[name])
        buffer.observations = rows["obs"]
        buffer.action_masks = legal if "masks" in rows else None
        buffer.actions = rows["actions"].reshape(*rows["starts"].shape, -1)
        buffer.episode_starts = host["starts"].astype(np.float32)
        buffer.played = host["played"]
        buffer.pos = len(self._rows)
        buffer.full = buffer.pos == buffer.buffer_size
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
