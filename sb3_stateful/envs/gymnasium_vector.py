"""Gymnasium's vector envs, in each autoreset mode, as SB3's."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sb3_stateful.envs.episodes import ONLY_RESET, EpisodeInfos
from sb3_stateful.envs.simulators import Simulator, is_simulator, wrappers_of
from sb3_stateful.masking.layout import MASK_KEY
from sb3_stateful.masking.parts import is_composite, sizes_of

FINAL_KEYS = ("final_obs", "final_observation")
"""The keys of the info under which an env that resets within a step may give the final observations."""


class GymnasiumVecEnv(VecEnv):
    """An env that spends a step on its reset repeats its last observation and mask for that step.

    The step then counts as an episode of its own, with :data:`ONLY_RESET` in its info and no statistics. So state,
    stacked frames and advantages all stop on either side of it.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not hasattr(env, "single_observation_space"):
            raise TypeError(
                f"{type(env).__name__} has no single_observation_space, which a Gymnasium VectorEnv needs. From "
                "SuperSuit, ask for base_class='stable_baselines3'."
            )
        self.device: torch.device | None = None
        """Where the env keeps its observations, once a reset has shown that they are tensors."""
        self.vector_env = env
        self.mode = _autoreset_mode(env)
        self.resets_next = np.zeros(env.num_envs, bool)
        self.keeps_final_masks = False
        """Whether to ask ``action_masks()`` about an env that a time limit has ended, if it is not yet reset."""
        self.before_use: Callable[[], None] | None = None
        """Set while someone steps the vector env itself. It makes them call :meth:`catch_up`."""
        self._episodes = EpisodeInfos(env.num_envs)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    @classmethod
    def of(cls, env: Any) -> "GymnasiumVecEnv":
        """An env keeps its one adapter, which knows where its episodes stand whichever model plays it."""
        if "_sb3_adapter" not in vars(env):
            vars(env)["_sb3_adapter"] = cls(Simulator(env) if is_simulator(env) else env)
        return vars(env)["_sb3_adapter"]

    def reset(self) -> Any:
        if self.before_use is not None:
            self.before_use()
        observations, info = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.device = first.device if isinstance(first := tree_leaves(observations)[0], Tensor) else None
        observations, info = self._on_host((observations, info))
        self._reset_seeds()
        self._reset_options()
        self._episodes.restart()
        self.resets_next[:] = False
        self.reset_infos = self._by_env(info)
        self._last = _as_arrays(observations), list(self.reset_infos)
        return self._last[0]

    def step_async(self, actions: np.ndarray) -> None:
        if self.before_use is not None:
            self.before_use()
        self._actions = actions

    def step_wait(self) -> Any:
        actions: Any = self._actions
        if is_composite(space := self.action_space):
            batch: Any = create_empty_array(space, self.num_envs)
            actions = concatenate(space, actions, batch)
        if self.device is not None:
            actions = tree_map(lambda part: torch.tensor(part, device=self.device), actions)
        observations, rewards, terminated, truncated, info = self._on_host(self.vector_env.step(actions))
        observations = _as_arrays(observations)
        infos = self._by_env(info)
        rewards = np.array(rewards, np.float32)
        ended = np.logical_or(terminated, truncated)
        if self.keeps_final_masks and self.mode is not AutoresetMode.SAME_STEP and np.any(truncated):
            masks = self.env_method("action_masks")
            for env in np.flatnonzero(truncated).tolist():
                infos[env][MASK_KEY] = copy.deepcopy(masks[env])
        for env in np.flatnonzero(ended).tolist():
            self._end_episode(env, observations, infos)
        dones = self._episodes.add(rewards, terminated, truncated, infos)
        if self.mode is AutoresetMode.DISABLED and ended.any():
            observations = self._reset_some(ended, observations)
        elif self.mode is AutoresetMode.NEXT_STEP:
            idle = self.resets_next
            self.resets_next = ended
            self._episodes.restart(idle)
            for env in np.flatnonzero(idle).tolist():
                self.reset_infos[env] = infos[env]
                infos[env] = {ONLY_RESET: True, "terminal_observation": _row(observations, env)}
            dones |= idle
        self._last = observations, [self.reset_infos[env] if dones[env] else each for env, each in enumerate(infos)]
        return observations, rewards, dones, infos

    def _on_host(self, results: Any) -> Any:
        return results if self.device is None else tree_map_only(Tensor, lambda each: each.numpy(force=True), results)

    def catch_up(
        self, outcomes: np.ndarray, statistics: list[dict[str, Any]], observations: Any, masks: np.ndarray | None
    ) -> list[dict[str, Any]]:
        """Take note of steps that were played on the vector env itself. Return the infos of the episodes that ended.

        :param outcomes: ``[T, 3, n_envs]``: the rewards, and whether each step terminated and was truncated.
        :param statistics: Each step's ``info["episode"]``.
        :param observations: The last step's, and ``masks`` are those for the next if they come in infos.
        """
        ended: list[dict[str, Any]] = []
        for (rewards, terminated, truncated), own in zip(outcomes, statistics, strict=True):
            envs = np.flatnonzero(terminated + truncated).tolist()
            infos: Any = {env: {"episode": {key: self._share(env, x) for key, x in own.items()}} for env in envs}
            dones = self._episodes.add(rewards, terminated, truncated, infos)
            self._episodes.restart(self.resets_next)
            self.resets_next = dones & (self.mode is AutoresetMode.NEXT_STEP)
            ended += infos.values()
        self._last = observations, [{} if masks is None else {MASK_KEY: masks[env]} for env in range(self.num_envs)]
        return ended

    def _end_episode(self, env: int, observations: Any, infos: list[dict[str, Any]]) -> None:
        if self.mode is AutoresetMode.SAME_STEP:
            self.reset_infos[env] = info = infos[env]
            statistics = {"episode": info.pop("episode")} if "episode" in info else {}
            finals = [info.pop(key) for key in FINAL_KEYS if key in info] or [_row(self._last[0], env)]
            infos[env] = info.pop("final_info", {}) | statistics | {"terminal_observation": finals[0]}
            return
        infos[env]["terminal_observation"] = _row(observations, env)
        wrappers = wrappers_of(self.vector_env)
        if self.mode is AutoresetMode.DISABLED and any(isinstance(x, RecordEpisodeStatistics) for x in wrappers):
            infos[env].pop("episode", None)  # That wrapper starts every env's count again when any one is reset.
        if self.mode is AutoresetMode.NEXT_STEP:  # A final observation's mask may allow nothing.
            last_observations, last_infos = self._last
            _copy_rows(last_observations, observations, env)
            self.reset_infos[env] = dict(last_infos[env])

    def _reset_some(self, ended: np.ndarray, observations: Any) -> Any:
        mask = ended.copy() if self.device is None else torch.tensor(ended, device=self.device)
        fresh, info = self._on_host(self.vector_env.reset(options={"reset_mask": mask}))
        _copy_rows(_as_arrays(fresh), observations, ended)
        for env, each in enumerate(self._by_env(info)):
            if ended[env]:
                self.reset_infos[env] = each
        return observations

    def _by_env(self, info: Any) -> list[dict[str, Any]]:
        """Gymnasium holds an array under each key, and under ``_key`` the envs that gave it."""
        if isinstance(info, list):
            return [dict(each) for each in info]
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for key, values in info.items():
            if not (str(key).startswith("_") and key[1:] in info):
                values = self._by_env(values) if isinstance(values, dict) else copy.copy(values)
                for env in np.flatnonzero(info.get(f"_{key}", np.ones(self.num_envs))).tolist():
                    infos[env][key] = self._share(env, values)
        return infos

    def _share(self, env: int, values: Any) -> Any:
        """One env's entry of ``values``, unless they are of the whole batch."""
        has_rows = getattr(values, "ndim", isinstance(values, list)) and len(values) == self.num_envs
        return values[env] if has_rows else values

    def layer_with(self, name: str) -> VectorEnv | None:
        return next((layer for layer in wrappers_of(self.vector_env) if hasattr(layer, name)), None)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return list(self.vector_env.unwrapped.call(name, *args, **kwargs))  # type: ignore[attr-defined]

    def has_attr(self, attr_name: str) -> bool:
        """Asking an ``AsyncVectorEnv`` for an attribute that is missing would end its processes."""
        if self.layer_with(attr_name) is not None:
            return True
        return hasattr(self.vector_env.unwrapped, "call") and all(self._call("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self.has_attr(attr_name):
            raise AttributeError(f"{self.vector_env} has no attribute {attr_name!r}.")
        layer = self.layer_with(attr_name)
        values = [getattr(layer, attr_name)] * self.num_envs if layer else self._call("get_wrapper_attr", attr_name)
        return [values[env] for env in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        _require_all_envs(indices)
        if (layer := self.layer_with(attr_name)) is not None:
            setattr(layer, attr_name, value)
        else:
            self._call("set_wrapper_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        _require_all_envs(indices)
        layer = self.layer_with(method_name)
        results = getattr(layer, method_name)(*args, **kwargs) if layer else self._call(method_name, *args, **kwargs)
        results = self._on_host(results)
        if (
            method_name == "action_masks"
            and layer
            and isinstance(results, dict | tuple)
            and is_composite(self.action_space)
        ):
            results = [_row(results, env) for env in range(self.num_envs)]
        if method_name == "action_masks" and self.resets_next.any() and (sizes := sizes_of(self.action_space)):
            anything: Any = {} if is_composite(self.action_space) else np.ones(sum(sizes), bool)
            return [anything if is_idle else mask for mask, is_idle in zip(results, self.resets_next, strict=True)]
        return results

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Any:
        return self.vector_env.render()

    def close(self) -> None:
        self.vector_env.close()


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The attribute comes first, since vector envs of one class of env can share their ``metadata``."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        warnings.warn(
            f"{type(env).__name__} has no metadata['autoreset_mode'], so it is taken to reset in the step after an "
            "episode's last, which is Gymnasium's default. Set that entry.",
            stacklevel=2,
        )
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _as_arrays(batch: Any) -> Any:
    """A copy. Gymnasium batches a text as a tuple, with one for each env."""
    return tree_map(np.array, batch, is_leaf=lambda part: isinstance(part, tuple) and isinstance(part[0], str))


def _row(batch: Any, env: int) -> Any:
    return tree_map(lambda part: None if part is None else part[env].copy(), batch)


def _copy_rows(source: Any, target: Any, envs: Any) -> None:
    if isinstance(target, np.ndarray):
        target[envs] = source[envs]
        return
    for key in target if isinstance(target, dict) else range(len(target)):
        _copy_rows(source[key], target[key], envs)


def _require_all_envs(indices: VecEnvIndices) -> None:
    if indices is not None:
        raise ValueError(f"A Gymnasium vector env reaches all its envs at once, but got {indices=}. Leave them out.")
