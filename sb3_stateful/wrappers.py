"""Gymnasium wrappers for tasks that need memory, masks or sets."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from sb3_stateful._values import ByPart, positive_int, rule
from sb3_stateful.envs.spaces import by_path, parts_of, storage, unnested
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.masking.parts import leaves_of, parts_in

_ACTIONS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class PreviousActionReward(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Add ``obs["previous_action"]`` and ``obs["previous_reward"]``. Both are all zeros after a reset.

    A core sees only observations, so without them it cannot remember what it tried or what that paid.
    The action is a flat vector, one-hot where it is discrete. A Dict observation gains the two keys; any other
    goes under ``"observation"``, and the parts of a Tuple under ``"observation/0"`` and so on. Action masks pass
    through, wherever the env gives them.

    :param env: An env with Box, Discrete, MultiDiscrete or MultiBinary actions, or a Dict or Tuple of them.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        if not all(isinstance(leaf, _ACTIONS) for leaf in leaves_of(env.action_space).values()):
            raise ValueError(
                "PreviousActionReward needs Box, Discrete, MultiDiscrete or MultiBinary actions, or a Dict or Tuple "
                f"of them, but got {env.action_space}. Convert them with gymnasium.wrappers.TransformAction."
            )
        self._leaves = list(leaves_of(env.action_space).values())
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
        pairs = zip(self._leaves, parts_in(self.action_space, action), strict=True)
        parts: Any = [spaces.flatten(leaf, np.asarray(own, leaf.dtype).reshape(leaf.shape)) for leaf, own in pairs]
        taken = np.concatenate(parts, dtype=np.float32)  # Copied before the step, since an env may change its argument.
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

    :param env: An env with Discrete, MultiDiscrete or MultiBinary actions, or parts of actions.
    :param depends_on: The policy's, if a mask is a table. Each part gets a key, such as ``"action_mask/job"``.
    """

    def __init__(self, env: gym.Env, depends_on: Mapping[Any, Any] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, depends_on=depends_on)
        gym.Wrapper.__init__(self, env)
        if has_mask_key(unnested(env.observation_space)):
            raise ValueError(f"The observation already holds {MASK_KEY!r}. Use the env without this wrapper.")
        self._layout = MaskLayout(env.action_space, rule(ByPart)("depends_on", depends_on))
        self._has_method = env.has_wrapper_attr("action_masks")
        shapes = self._layout.shapes_by_key(joint=False)
        added = {key: spaces.MultiBinary(shape if len(shape) > 1 else shape[0]) for key, shape in shapes.items()}
        self.observation_space = _with_spaces(env.observation_space, added)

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
            return np.ones(self._layout.width, bool)
        else:
            raise ValueError(
                f"MaskInObservation found no mask. Give the env an action_masks() method, or put "
                f"{MASK_KEY!r} in the info of both reset() and step()."
            )
        # Nothing acts on an episode's last observation, so it may allow no action.
        return self._layout.validate([mask], 1, "the env", may_be_empty=ended, joint=False)[0]

    def _with_mask(self, obs: Any, mask: np.ndarray) -> dict[str, Any]:
        return _with_parts(self, obs, {key: part.astype(np.int8) for key, part in self._layout.by_key(mask).items()})


class PadSequences(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Turn each ``Sequence`` observation ``key`` into padded rows, and add ``key_present``, which flags the real ones.

    A row is one item, flattened, and one-hot where it is discrete. A nested key goes by its path, such as
    ``"shop/jobs"``, and an observation that is no Dict goes under ``"observation"``.

    :param env: An env whose observation is a Sequence, or holds some.
    :param max_length: The number of rows, or a dict of those by key. A longer sequence is an error.
    """

    def __init__(self, env: gym.Env, max_length: int | Mapping[str, int]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_length=max_length)
        gym.ObservationWrapper.__init__(self, env)
        self._inner: Any = _with_spaces(env.observation_space, {})
        parts = parts_of(self._inner)
        self._sequences = {key: part for key, part in parts.items() if isinstance(part, spaces.Sequence)}
        lengths = max_length if isinstance(max_length, Mapping) else dict.fromkeys(self._sequences, max_length)
        if not self._sequences or lengths.keys() != self._sequences.keys():
            raise ValueError(
                f"PadSequences needs a max_length for each Sequence, and at least one of those. It got {max_length!r}, "
                f"and the Sequences of {env.observation_space} are {list(self._sequences)}."
            )
        for key, sequence in self._sequences.items():
            if f"{key}_present" in parts:
                raise ValueError(f"The observation already holds '{key}_present'. Rename it.")
            if not sequence.feature_space.is_np_flattenable:
                raise ValueError(f"The items of {key!r} must have a fixed size, but are {sequence.feature_space}.")
            item: Any = spaces.flatten_space(sequence.feature_space)
            n_rows = positive_int("max_length", lengths[key])
            dtype: Any = np.promote_types(item.dtype, np.float32) if item.dtype.kind == "f" else np.float32
            low, high = (
                np.tile(end, (n_rows, 1)).astype(dtype) for end in (item.low.clip(max=0), item.high.clip(min=0))
            )
            parts |= {key: spaces.Box(low, high, dtype=dtype), f"{key}_present": spaces.MultiBinary(n_rows)}
        self.observation_space: Any = spaces.Dict(parts)

    def observation(self, observation: Any) -> dict[str, Any]:
        is_dict = isinstance(self.env.observation_space, spaces.Dict)
        parts = by_path(observation if is_dict else {"observation": observation}, self._inner)
        for key, sequence in self._sequences.items():
            items = list(iterate(sequence.stacked_feature_space, parts[key]) if sequence.stack else parts[key])
            rows = parts[key] = storage(self.observation_space[key])
            if len(items) > len(rows):
                raise ValueError(f"{key!r} has {len(items)} items, but max_length is {len(rows)}. Raise it.")
            for row, item in zip(rows, items, strict=False):
                row[:] = spaces.flatten(sequence.feature_space, item)
            parts[f"{key}_present"] = (np.arange(len(rows)) < len(items)).astype(np.int8)
        return parts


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
