"""What a mask looks like for an action space, and the check of masks that come from outside."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from sb3_stateful.masking.categorical import describe_non_binary

MASK_KEY = "action_mask"


class MaskLayout:
    """sb3-contrib's layout: each axis's choices side by side, with two (off, on) for a MultiBinary's bit.

    :param action_space: A Discrete, MultiDiscrete or MultiBinary space.
    """

    def __init__(self, action_space: spaces.Space) -> None:
        if isinstance(action_space, spaces.Discrete):
            self.sizes = [int(action_space.n)]
        elif isinstance(action_space, spaces.MultiDiscrete):
            self.sizes = action_space.nvec.ravel().tolist()
        elif isinstance(action_space, spaces.MultiBinary):
            self.sizes = [2] * int(np.prod(action_space.shape))
        else:
            raise ValueError(
                f"Action masks need Discrete, MultiDiscrete or MultiBinary actions, but got {action_space}. "
                "Give no mask, or pass use_masking=False."
            )
        self.width = sum(self.sizes)
        self.offsets = np.cumsum([0, *self.sizes[:-1]])

    def validate(self, masks: Any, n_envs: int, owner: str = "env {}", may_be_empty: bool = False) -> np.ndarray:
        """Return ``masks`` as a new bool ``[n_envs, width]`` array, or raise an error that names the cause.

        :param masks: One mask per env, each flat or one array per axis. A single env's may come bare.
        :param owner: What to call an env in an error, with ``{}`` for its index.
        :param may_be_empty: Whether to accept a mask that allows no action.
        """
        rows = self._as_rows(masks.numpy(force=True) if isinstance(masks, Tensor) else masks, n_envs, owner)
        legal = rows.astype(bool)
        if rows.dtype != bool and (odd := rows != legal).any():
            subject = f"The action mask of {owner.format(np.argwhere(odd)[0, 0])}"
            raise ValueError(
                f"{describe_non_binary(subject, rows[odd][0].item())} If VecNormalize has scaled it, leave "
                f"{MASK_KEY!r} out of norm_obs_keys."
            )
        has_choice = np.logical_or.reduceat(legal, self.offsets, axis=1)
        if not (may_be_empty or has_choice.all()):
            env, axis = np.argwhere(~has_choice)[0]
            where = f" on axis {axis}" if len(self.sizes) > 1 else ""
            raise ValueError(
                f"{owner.format(env)} has no legal action{where}: its mask is all False. "
                "Allow at least one action, or end the episode."
            )
        return legal

    def allows_an_action(self, mask: np.ndarray) -> bool:
        return bool(np.logical_or.reduceat(mask, self.offsets, axis=-1).all())

    def axes(self, rows: np.ndarray) -> list[np.ndarray]:
        """From ``[..., width]`` to the columns of each axis."""
        return np.split(rows, self.offsets[1:], -1)

    def newest(self, observed: Any) -> Any:
        """``[N, width]`` from a batch of the masks in observations, an array or a tensor, whose frames may be stacked.

        Gymnasium stacks frames on a new first axis, and SB3 joins them along the last. Either puts the newest last.
        """
        n_frames, rest = divmod(math.prod(observed.shape[1:]), self.width)
        if n_frames > 1 and not rest:
            size = observed.shape[-1]
            observed = observed[:, -1] if size == self.width else observed[..., size - size // n_frames :]
        return observed.reshape(observed.shape[0], -1)

    def _as_rows(self, masks: Any, n_envs: int, owner: str) -> np.ndarray:
        array = _numeric(masks)
        if array is not None and array.shape == (n_envs, self.width):
            return array
        if n_envs == 1 and (row := self._as_row(masks)) is not None:
            return row[None]
        culprit = "The action masks"
        received = masks
        if _length(masks) == n_envs:
            rows = [self._as_row(mask) for mask in masks]
            if not (bad := [env for env, row in enumerate(rows) if row is None]):
                return np.array(rows)
            if not np.isscalar(masks[bad[0]]):
                culprit = f"The action mask of {owner.format(bad[0])}"
                received = masks[bad[0]]
        shape = getattr(_numeric(received), "shape", None)
        hint = " It looks transposed." if array is not None and array.shape == (self.width, n_envs) else ""
        per_axis = f", or one array per axis with sizes {self.sizes}" if len(self.sizes) > 1 else ""
        raise ValueError(
            f"{culprit} must have width {self.width}{per_axis}, so shape {(n_envs, self.width)} in all, "
            f"but got {repr(received) if shape is None else f'shape {shape}'}.{hint}"
        )

    def _as_row(self, mask: Any) -> np.ndarray | None:
        array = _numeric(mask)
        if array is not None and array.shape == (self.width,):
            return array
        if _length(mask) == len(self.sizes):
            axes = [_numeric(axis) for axis in mask]
            if [getattr(axis, "shape", None) for axis in axes] == [(size,) for size in self.sizes]:
                return np.concatenate(axes)  # type: ignore[arg-type]
        return None


def _numeric(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return None
    return array if array.dtype.kind in "biuf" else None


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None


def has_mask_key(observation_space: spaces.Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces
