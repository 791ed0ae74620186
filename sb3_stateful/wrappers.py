"""Gymnasium wrappers for tasks that need memory or masks."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_stateful.envs.spaces import by_path, parts_of, unnested
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key


class PreviousActionReward(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Add ``obs["previous_action"]`` and ``obs["previous_reward"]``. Both are all zeros after a reset.

    A core sees only observations, so without them it cannot remember what it tried or what that paid.
    The action is a flat vector, one-hot where it is discrete. A Dict observation gains the two keys; any other
    goes under ``"observation"``, and the parts of a Tuple under ``"observation/0"`` and so on. Action masks pass
    through, wherever the env gives them.

    :param env: An env with Box, Discrete, MultiDiscrete or MultiBinary actions.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        if not isinstance(env.action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(
                f"PreviousActionReward needs Box, Discrete, MultiDiscrete or MultiBinary actions, but got "
                f"{env.action_space}. Convert them with gymnasium.wrappers.TransformAction."
            )
        action: Any = spaces.flatten_space(env.action_space)
        # The bounds must admit the zeros of a reset.
        low = np.minimum(action.low, 0, dtype=np.float32)
        high = np.maximum(action.high, 0, dtype=np.float32)
        added = {"previous_action": spaces.Box(low, high), "previous_reward": spaces.Box(-np.inf, np.inf, (1,))}
        self._action_size = len(low)
        if taken := sorted(added.keys() & parts_of(env.observation_space).keys()):
            raise ValueError(
                f"The observation already holds {taken}. Rename them, or use the env without this wrapper."
            )
        self.observation_space = _with_spaces(env.observation_space, added)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._extended(obs, np.zeros(self._action_size, np.float32), 0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        space = self.action_space
        # Copied before the step, since an env may change its argument.
        taken = np.array(spaces.flatten(space, np.asarray(action, space.dtype).reshape(space.shape or ())), np.float32)
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._extended(obs, taken, reward), reward, terminated, truncated, info

    def _extended(self, obs: Any, action: np.ndarray, reward: SupportsFloat) -> dict[str, Any]:
        added = {"previous_action": action, "previous_reward": np.array(reward, np.float32).reshape(1)}
        return _with_parts(self, obs, added)


class MaskInObservation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Put the mask from ``action_masks()`` or ``info["action_mask"]`` in ``obs["action_mask"]``.

    There it also reaches tools that pass no masks, such as stock ``RecurrentPPO``, SB3's own
    ``evaluate_policy`` and RL Zoo, and it becomes an input of the network. A Dict observation gains the
    key; any other becomes ``{"observation": ..., "action_mask": ...}``.

    :param env: An env with Discrete, MultiDiscrete or MultiBinary actions.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        if has_mask_key(env.observation_space):
            raise ValueError(f"The observation already holds {MASK_KEY!r}. Use the env without this wrapper.")
        self._layout = MaskLayout(env.action_space)
        self._has_method = env.has_wrapper_attr("action_masks")
        self.observation_space = _with_spaces(env.observation_space, {MASK_KEY: spaces.MultiBinary(self._layout.width)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._with_mask(obs, self._read(info)), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (self._with_mask(obs, self._read(info, terminated or truncated)), reward, terminated, truncated, info)

    def _read(self, info: dict[str, Any], ended: bool = False) -> np.ndarray:
        if self._has_method:
            mask = self.env.get_wrapper_attr("action_masks")()
        elif MASK_KEY in info:
            mask = info[MASK_KEY]
        elif ended:
            mask = np.ones(self._layout.width, bool)
        else:
            raise ValueError(
                f"MaskInObservation found no mask. Give the env an action_masks() method, or put "
                f"{MASK_KEY!r} in the info of both reset() and step()."
            )
        # Nothing acts on an episode's last observation, so it may allow no action.
        return self._layout.validate([mask], 1, "the env", may_be_empty=ended)[0]

    def _with_mask(self, obs: Any, mask: np.ndarray) -> dict[str, Any]:
        return _with_parts(self, obs, {MASK_KEY: mask.astype(np.int8)})


def _with_spaces(inner: spaces.Space, added: dict[str, Any]) -> spaces.Space:
    """SB3's VecEnvs take no nested space."""
    parts = inner.spaces if isinstance(inner, spaces.Dict) else {"observation": inner}
    return unnested(spaces.Dict({**parts, **added}))


def _with_parts(wrapper: gym.Wrapper, obs: Any, added: dict[str, Any]) -> dict[str, Any]:
    parts = {**(obs if isinstance(obs, Mapping) else {"observation": obs}), **added}
    return (
        parts
        if parts.keys() == parts_of(wrapper.observation_space).keys()
        else by_path(parts, wrapper.observation_space)
    )
