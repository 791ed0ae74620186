"""Checks and conversions for what users hand to ``predict``: NumPy on the outside, tensors on the inside."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_stateful._finite import check_finite
from sb3_stateful._transfer import as_array
from sb3_stateful.envs.spaces import by_path, parts_of
from sb3_stateful.masking.layout import is_mask_key


def refuse_reset_pair(observation: Any, space: spaces.Space) -> None:
    is_pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
    if is_pair and not any(str(key).startswith("1/") for key in parts_of(space)):
        raise ValueError("predict got the (obs, info) pair that a Gymnasium reset() returns. Pass obs alone.")


def start_flags(episode_start: Any, n_envs: int) -> np.ndarray:
    """One flag per env, given as bools, ints or floats, as bool ``[1, n_envs]``."""
    if episode_start is None:
        return np.zeros((1, n_envs), bool)
    flags = as_array(episode_start)
    if flags.size != n_envs or (flags.dtype != bool and (flags != flags.astype(bool)).any()):
        raise ValueError(
            f"episode_start must hold one flag, 0 or 1, for each of the {n_envs} envs, but got {episode_start!r}. "
            "Pass the dones of the last step, not the indices of the envs that ended."
        )
    return flags.astype(bool).reshape(1, n_envs)


def checked_batch(observation: Any, needed: spaces.Space, whole: spaces.Space) -> tuple[Any, int, bool]:
    """A batch of new arrays, its size, and whether it came as one. A Dict keeps its mask and the ``needed`` keys."""
    refuse_reset_pair(observation, whole)
    if not isinstance(needed, spaces.Dict):
        array, is_batch = _as_batch(observation, needed)
        check_finite("observation", array)
        return array, len(array), is_batch
    given = by_path(observation, whole)
    if not needed.keys() <= given.keys():
        keys = list(observation) if isinstance(observation, dict) else list(given)
        found = f"its keys are {keys}" if keys or isinstance(observation, dict) else f"it is a {type(observation)}"
        raise ValueError(f"The observation must be a dict with the keys {list(needed)}, but {found}.")
    read = {
        key: _as_batch(part, parts_of(whole)[key])
        for key, part in given.items()
        if key in needed.spaces or is_mask_key(key)
    }
    check_finite("observation", batch := {key: array for key, (array, _) in read.items()})
    if len(sizes := set(map(len, batch.values()))) > 1:
        raise ValueError(f"Each key of the observation must hold as many envs, but they hold {sorted(sizes)}.")
    return batch, sizes.pop(), any(is_batch for _, is_batch in read.values())


def _as_batch(observation: Any, space: spaces.Space) -> tuple[np.ndarray, bool]:
    """What SB3's ``obs_to_tensor`` does short of making a tensor. Return a new array, and whether it was a batch."""
    array = as_array(observation).copy()
    shape = space.shape or ()
    if array.shape == shape:
        return array[None], False
    if array.shape[1:] != shape:
        if is_image_space(space) and array.ndim >= 3:  # As in SB3, its channels may be first or last.
            orders = np.moveaxis(array, -1, -3), np.moveaxis(array, -3, -1)
            array = next((each for each in orders if each.shape[-3:] == shape), array)
        is_batch = is_vectorized_observation(array, space)  # It raises for any other shape.
        return array.reshape(-1, *shape), is_batch
    return array, True


class DroppedStateWatch:
    """Warns once when a model with memory is asked to act again and again without its state."""

    _PATIENCE = 5

    def __init__(self) -> None:
        self._calls = 0
        self._warned = False

    def observe(self, dropped: bool) -> None:
        self._calls = self._calls + 1 if dropped else 0
        if self._calls >= self._PATIENCE and not self._warned:
            self._warned = True
            warnings.warn(
                f"This model has memory, but was asked to act {self._calls} times in a row with state=None, so "
                "it forgets everything at each step. Pass back the state that it returns: "
                "`action, state = model.predict(obs, state, episode_start)`.",
                stacklevel=4,
            )
