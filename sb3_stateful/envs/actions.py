"""The one way from a network's actions to the env's.

A network's action is a flat row with a number for each axis: a choice counted from 0, or a continuous value, which
lies in [-1, 1] if it is *squashed*.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces

from sb3_stateful.masking.layout import MaskLayout


class ActionMap:
    """Its conversions take batches, as arrays or as tensors.

    :param squashed: Whether a Box's range stands for [-1, 1].
    """

    def __init__(self, space: Any, squashed: bool = False) -> None:
        self.space = space
        self._shape = (-1, *space.shape)
        self.size = math.prod(space.shape)
        self.layout = None if isinstance(space, spaces.Box) else MaskLayout(space)
        self.mask_width = 0 if self.layout is None else self.layout.width
        self.width = self.mask_width or self.size
        """That of an action as critics read it: one-hot on each discrete axis."""
        if self.layout is None:
            dtype = np.promote_types(space.dtype, np.float32)
            low = space.low.ravel().astype(dtype)
            high = space.high.ravel().astype(dtype)
            offset = low / 2 + high / 2 if squashed else np.zeros_like(low)
            scale = high / 2 - low / 2 if squashed else np.ones_like(low)
        else:
            low = offset = np.zeros(self.size, space.dtype) + np.ravel(getattr(space, "start", 0)).astype(space.dtype)
            high = (low + self.layout.sizes - 1).astype(space.dtype)
            scale = np.ones_like(low)
        self._take_constants(low, high, offset, scale, self.layout.sizes if self.layout else [0] * self.size)

    def _take_constants(self, low: Any, high: Any, offset: Any, scale: Any, sizes: list[int]) -> None:
        """:param sizes: Each axis's number of choices, which is 0 for a continuous one."""
        self.low = low
        self.high = high
        self._sizes = sizes
        # For each encoded column: its axis, and the choice that it stands for, or else -1.
        axes = np.repeat(np.arange(len(sizes)), np.maximum(sizes, 1))
        choices = np.concatenate([np.arange(size) if size else [-1] for size in sizes], dtype=np.float32)
        self.encoding = axes, choices
        self._arrays = low, high, offset, scale, axes, choices
        self._is_identity = not offset.any() and (scale == 1).all()
        self._tensors: dict[torch.device, Any] = {}

    @classmethod
    def joined(cls, maps: Sequence["ActionMap"]) -> Self:
        """For several agents' actions side by side, where a choice is a float like any other."""
        low, high, offset, scale = (np.concatenate([m._arrays[i] for m in maps], dtype=np.float32) for i in range(4))
        joint = cls(spaces.Box(low, high))
        joint._take_constants(low, high, offset, scale, [size for each in maps for size in each._sizes])
        return joint

    def _constants(self, like: Any) -> Any:
        if isinstance(like, np.ndarray):
            return self._arrays
        if (tensors := self._tensors.get(like.device)) is None:
            with torch.inference_mode(False):
                tensors = [torch.tensor(each, device=like.device) for each in self._arrays]
            if not torch.compiler.is_compiling():  # A tracer's tensors must not outlive it.
                self._tensors[like.device] = tensors
        return tensors

    def to_env(self, actions: Any, clip: bool = True) -> Any:
        """From ``[B, size]`` to a new batch of members of the space."""
        is_array = isinstance(actions, np.ndarray)
        low, high, offset, scale, *_ = self._constants(actions)
        actions = actions.astype(low.dtype) if is_array else actions.to(low.dtype, copy=True)
        if not self._is_identity:
            actions = actions.reshape(-1, self.size) * scale + offset
        if clip and self.layout is None:
            arithmetic: Any = np if is_array else torch
            actions = arithmetic.minimum(arithmetic.maximum(actions.reshape(-1, self.size), low), high)
        return actions.reshape(self._shape)

    def from_env(self, actions: Any) -> Any:
        """Undo :meth:`to_env`, but for its clipping."""
        _, _, offset, scale, *_ = self._constants(actions)
        return (actions.reshape(-1, self.size) - offset) / (scale + (scale == 0))

    def nearest_member(self, values: np.ndarray) -> Any:
        """One action of the space, from ``[size]`` numbers in the env's units."""
        if isinstance(self.space, spaces.Discrete):  # An array would not do, since mpe2 writes into it.
            return round(min(max(values.item(), self.low.item()), self.high.item()))
        values = np.minimum(np.maximum(values if self.layout is None else np.rint(values), self.low), self.high)
        return values.reshape(self.space.shape).astype(self.space.dtype)

    def encoded(self, actions: Any) -> Any:
        """From floats of shape ``[..., size]`` to ``[..., width]``, as critics read them."""
        *_, axes, choices = self._constants(actions)
        spread = actions[..., axes]
        return (spread == choices) * (choices >= 0) + spread * (choices < 0)

    def random(self, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        """``[n_envs, size]``: uniform among the legal choices, or in [-1, 1]."""
        if self.layout is None:
            return np.random.uniform(-1, 1, (n_envs, self.size))
        scores = np.random.random((n_envs, self.width)) + (0 if masks is None else masks)
        return np.stack([axis.argmax(1) for axis in self.layout.axes(scores)], 1)


def check_squashable(space: spaces.Space, owner: str = "The env") -> None:
    if not isinstance(space, spaces.Box):
        return
    if not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"{owner} has the action space {space}, which is not supported. Use a Box of floats.")
    if not (np.abs([space.low, space.high]) < 1e30).all():  # The largest float often stands for infinity.
        raise ValueError(
            f"{owner} has the unbounded action space {space}, but an actor's output is squashed into a range. Give "
            "the Box finite bounds."
        )
