"""The one way from a network's actions to the env's.

A network's action is a flat row with a number for each axis: a choice counted from 0, or a continuous value, which
lies in [-1, 1] if it is *squashed*.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces

from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.masking.parts import is_composite, leaves_of, nested, parts_in, sizes_of


class ActionMap:
    """Its conversions take batches, as arrays or as tensors.

    :param squashed: Whether a Box's range stands for [-1, 1].
    """

    def __init__(self, space: Any, squashed: bool = False, depends_on: Mapping[str, str] | None = None) -> None:
        self.space = space
        self._shape = (-1, *space.shape)
        self.size = math.prod(space.shape)
        self.layout = None if isinstance(space, spaces.Box) else MaskLayout(space, depends_on)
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
        self.mask_width = 0 if self.layout is None else self.layout.width
        self.width = sum(size or 1 for size in sizes)
        """That of an action as critics read it: one-hot on each discrete axis."""
        self.continuous = np.array(sizes) == 0
        """bool ``[size]``: set for the axes of a Box."""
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
        low, high, *_ = constants = _side_by_side(maps)
        joint = cls(spaces.Box(low, high))
        joint._take_constants(*constants)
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

    def flat(self, action: Any) -> np.ndarray:
        """From one action of the space to ``[size]`` numbers in the env's units."""
        return np.concatenate([np.ravel(leaf) for leaf in parts_in(self.space, action)])

    def encoded(self, actions: Any) -> Any:
        """From floats of shape ``[..., size]`` to ``[..., width]``, as critics read them."""
        *_, axes, choices = self._constants(actions)
        spread = actions[..., axes]
        return (spread == choices) * (choices >= 0) + spread * (choices < 0)

    def random(self, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        """``[n_envs, size]``: uniform among the legal choices, or in [-1, 1]."""
        if self.layout is None:
            return np.random.uniform(-1, 1, (n_envs, self.size))
        scores = np.random.random((n_envs, self.layout.n_choices))
        scores += 0 if masks is None else masks[..., : self.layout.n_choices]
        choices = np.stack([axis.argmax(1) for axis in self.layout.axes(scores)], 1)
        if masks is not None and self.layout.tables:
            for own, mask in zip(choices, np.atleast_2d(masks), strict=True):
                self.layout.redraw(own, mask)
        if not self.continuous.any():
            return choices
        actions = np.random.uniform(-1, 1, (n_envs, self.size))
        actions[:, ~self.continuous] = choices
        return actions


class CompositeMap(ActionMap):
    """For a Dict or a Tuple. A batch of tensors has its structure, and a batch of arrays an object for each env.

    SB3's VecEnvs give each env one entry of what they get, so only the second passes through them.
    """

    def __init__(self, space: Any, squashed: bool = False, depends_on: Mapping[str, str] | None = None) -> None:
        self.space = space
        self._leaves = [ActionMap(leaf, squashed) for leaf in leaves_of(space).values()]
        ends = itertools.pairwise(itertools.accumulate((leaf.size for leaf in self._leaves), initial=0))
        self._columns = list(itertools.starmap(slice, ends))
        self.size = self._columns[-1].stop
        self.layout = MaskLayout(space, depends_on) if sizes_of(space) else None
        self._take_constants(*_side_by_side(self._leaves))

    def to_env(self, actions: Any, clip: bool = True) -> Any:
        rows = actions.reshape(-1, self.size)
        leaves = [leaf.to_env(rows[:, own], clip) for leaf, own in zip(self._leaves, self._columns, strict=True)]
        if not isinstance(actions, np.ndarray):
            return nested(self.space, iter(leaves))
        return np.fromiter((nested(self.space, iter(own)) for own in zip(*leaves, strict=True)), object, len(rows))

    def from_env(self, actions: Any) -> Any:
        """From a structure of tensors."""
        pairs = zip(self._leaves, parts_in(self.space, actions), strict=True)
        return torch.cat([leaf.from_env(own).float() for leaf, own in pairs], 1)

    def nearest_member(self, values: np.ndarray) -> Any:
        pairs = zip(self._leaves, self._columns, strict=True)
        return nested(self.space, (leaf.nearest_member(values[own]) for leaf, own in pairs))


def action_map(space: Any, squashed: bool = False, depends_on: Mapping[str, str] | None = None) -> ActionMap:
    return (CompositeMap if is_composite(space) else ActionMap)(space, squashed, depends_on)


def _side_by_side(maps: Sequence[ActionMap]) -> tuple[Any, Any, Any, Any, list[int]]:
    low, high, offset, scale = (np.concatenate([m._arrays[i] for m in maps], dtype=np.float32) for i in range(4))
    return low, high, offset, scale, [size for each in maps for size in each._sizes]


def check_squashable(space: spaces.Space, owner: str = "The env") -> None:
    for leaf in leaves_of(space).values():
        if isinstance(leaf, spaces.Box):
            _check_squashable(leaf, owner)


def _check_squashable(space: spaces.Box, owner: str) -> None:
    if not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"{owner} has the action space {space}, which is not supported. Use a Box of floats.")
    if not (np.abs([space.low, space.high]) < 1e30).all():  # The largest float often stands for infinity.
        raise ValueError(
            f"{owner} has the unbounded action space {space}, but an actor's output is squashed into a range. Give "
            "the Box finite bounds, or use StatefulPPO without squash_output."
        )
