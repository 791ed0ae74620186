"""Gymnasium wrappers for tasks that need memory or masks."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key


class PreviousActionReward(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Add ``obs["previous_action"]`` and ``obs["previous_reward"]``. Both are all zeros after a reset.

    A core sees only observations, so without them it cannot remember what it tried or what that paid.
    The action is a flat vector, one-hot where it is discrete. A Dict observation gains the two keys; any other
    goes under ``"observation"``. Action masks pass through, wherever the env gives them.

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
        low, high = np.minimum(action.low, 0, dtype=np.float32), np.maximum(action.high, 0, dtype=np.float32)
        added = {"previous_action": spaces.Box(low, high), "previous_reward": spaces.Box(-np.inf, np.inf, (1,))}
        inner = env.observation_space
        self._is_dict, self._action_size = isinstance(inner, spaces.Dict), len(low)
        parts = inner.spaces if isinstance(inner, spaces.Dict) else {"observation": inner}
        if taken := sorted(added.keys() & parts.keys()):
            raise ValueError(
                f"The observation already holds {taken}. Rename them, or use the env without this wrapper."
            )
        self.observation_space = spaces.Dict({**parts, **added})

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
        parts = obs if self._is_dict else {"observation": obs}
        return {**parts, "previous_action": action, "previous_reward": np.array(reward, np.float32).reshape(1)}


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
        inner = env.observation_space
        self._is_dict = isinstance(inner, spaces.Dict)
        parts = inner.spaces if isinstance(inner, spaces.Dict) else {"observation": inner}
        self.observation_space = spaces.Dict({**parts, MASK_KEY: spaces.MultiBinary(self._layout.width)})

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
        return {**(obs if self._is_dict else {"observation": obs}), MASK_KEY: mask.astype(np.int8)}
