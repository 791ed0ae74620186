"""An observation as a flat row of floats, which is how a game holds it: one-hot choices, and images in [0, 1]."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space


def columns_of(is_chosen: Callable[[Any, Any], bool], space: spaces.Space, key: Any = None) -> np.ndarray:
    """bool ``[size]``: set for each part whose key and space are chosen."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([columns_of(is_chosen, part, key) for key, part in space.items()])
    return np.full(spaces.flatdim(space), is_chosen(key, space))


def row_space(space: spaces.Space, dtype: Any = np.float32) -> spaces.Box:
    """The space of what :func:`write_flat` writes."""
    flat: Any = spaces.flatten_space(space)
    high = np.where(columns_of(lambda _, part: is_image_space(part), space), 1, flat.high)
    with np.errstate(over="ignore"):  # A bound beyond float32 stands for infinity.
        return spaces.Box(flat.low.astype(dtype), high.astype(dtype), dtype=dtype)


def write_flat(row: np.ndarray, space: spaces.Space, value: Any, subject: str) -> None:
    try:
        row[:] = _flatten(space, value).reshape(row.shape)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise ValueError(f"{subject} does not fit its space, {space}: {error!r}. Make the two agree.") from error


def _flatten(space: spaces.Space, value: Any) -> np.ndarray:
    """Gymnasium's flattening, with images scaled as SB3 scales them, and with choices checked."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        flat = np.asarray(value).reshape(-1)
        return flat / np.float32(255) if is_image_space(space) else flat
    if isinstance(space, spaces.Dict):
        return np.concatenate([_flatten(part, value[key]) for key, part in space.items()])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        value = np.asarray(value).astype(space.dtype).reshape(space.shape or ())
        if value not in space:
            raise ValueError(f"{value} is out of range")
    return np.asarray(spaces.flatten(space, value))
