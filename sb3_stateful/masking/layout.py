"""What a mask looks like for an action space, and the check of masks that come from outside."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from sb3_stateful.masking.categorical import describe_non_binary
from sb3_stateful.masking.parts import (
    Part,
    has_dict_of_choices,
    has_named_axes,
    in_order_of_choice,
    is_composite,
    leaves_of,
    parts_of_action,
    path_to,
    require_part,
    sizes_of,
)
from sb3_stateful.masking.reading import as_rows

MASK_KEY = "action_mask"


class MaskLayout:
    """A mask as one row. It starts as in sb3-contrib, with each axis's choices side by side. A bit has off and on.

    Then, for each part that depends on another, comes a table with a row for each of the other's choices. Last, and
    only if an env gives one for a bare MultiDiscrete, comes the *joint* table of all combinations.

    :param space: An action space with at least one discrete axis.
    """

    def __init__(self, space: Any, depends_on: Mapping[str, str] | None = None) -> None:
        self.space = space
        self.sizes = sizes_of(space)
        if not self.sizes:
            raise ValueError(
                f"Action masks need Discrete, MultiDiscrete or MultiBinary actions, but got {space}. "
                "Give no mask, or pass use_masking=False."
            )
        self.depends_on = dict(depends_on or {})
        self.offsets = np.cumsum([0, *self.sizes[:-1]])
        self.n_choices = self.width = sum(self.sizes)
        self.tables: dict[str, slice] = {}
        """The columns of each, by the name of its part, in the order of choice."""
        for part in in_order_of_choice(self.parts) if depends_on else ():
            if part.sizes and part.parent is not None:
                self.tables[part.name] = slice(self.width, self.width + math.prod(self.table_shape(part)))
                self.width = self.tables[part.name].stop
        self._has_dict = has_dict_of_choices(space)
        self.is_plain = not (self.tables or self._has_dict)
        """Whether a row is what a user would write. A Dict's is not, since Gymnasium may sort its keys."""
        may_be_joint = has_named_axes(space) and len(self.sizes) > 1
        self.joint = slice(self.width, self.width + may_be_joint * math.prod(self.sizes))

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        return parts_of_action(self.space, self.depends_on)

    def table_shape(self, part: Part) -> tuple[int, int]:
        assert part.parent is not None
        return self.parts[part.parent].width, part.width

    # From what an env gives

    def validate(
        self,
        masks: Any,
        n_envs: int,
        owner: str = "env {}",
        may_be_empty: bool = False,
        joint: bool | None = None,
        may_be_rows: bool = False,
    ) -> np.ndarray:
        """Return ``masks`` as new bool rows, :meth:`narrowed`, or raise an error that names the cause.

        :param masks: One mask per env. A single env's may come bare.
        :param owner: What to call an env in an error, with ``{}`` for its index.
        :param may_be_empty: Whether to accept a mask that allows no action.
        :param joint: Whether the rows have room for a joint table. By default they do if one was given.
        :param may_be_rows: Whether they may already be rows of this layout, although it is not plain.
        """
        rows = as_rows(self, masks, n_envs, owner, may_be_rows)
        legal = rows.astype(bool)
        if rows.dtype != bool and (odd := rows != legal).any():
            subject = f"The action mask of {owner.format(np.argwhere(odd)[0, 0])}"
            raise ValueError(
                f"{describe_non_binary(subject, rows[odd][0].item())} If VecNormalize has scaled it, leave "
                f"{MASK_KEY!r} out of norm_obs_keys."
            )
        if joint or legal.shape[1] > self.n_choices:
            legal = self.narrowed(self._with_room(legal, joint))
        has_choice = self._has_choice(legal)
        if not (may_be_empty or has_choice.all()):
            env, axis = np.argwhere(~has_choice)[0]
            raise ValueError(
                f"{owner.format(env)} has no legal action{self._why_none(axis)}. Allow at least one action, or end the "
                "episode."
            )
        return legal

    def _with_room(self, rows: np.ndarray, joint: bool | None) -> np.ndarray:
        if joint is False and rows.shape[1] > self.width:
            raise ValueError(
                "The action mask is a table of legal combinations, which has no room here: in a game, under "
                "MaskInObservation, or after a first mask that was none. For two axes, give depends_on={1: 0} to the "
                "policy, and also to a MultiAgentEnv or a MaskInObservation."
            )
        return np.pad(rows, [(0, 0), (0, self.joint.stop - rows.shape[1])], constant_values=True) if joint else rows

    def _why_none(self, axis: int) -> str:
        name = next(part.name for part in self.parts.values() if part.choices.stop > self.offsets[axis])
        where = f" for {name!r}" if is_composite(self.space) else f" on axis {axis}" * (len(self.sizes) > 1)
        later = [each for each in self.tables if self.parts[each].parent == name]
        return f"{where}: its mask is all False" + f", or no choice leaves {later} a legal value" * bool(later)

    def columns(self, name: str, shape: tuple[int, ...]) -> slice:
        """Where one env's mask of this shape, for the part or the space of this name, goes in a row."""
        parts = self._parts_under(name)
        sizes = tuple(size for part in parts for size in part.sizes)
        if not sizes:
            raise ValueError(f"has an entry for {name!r}, but a Box cannot be masked. Leave it out.")
        if len(parts) == 1 and name in self.tables and shape == self.table_shape(parts[0]):
            return self.tables[name]
        if len(parts) > 1 and shape == sizes and has_named_axes(leaves_of(self.space).get(name)):
            if len(parts) == 2 and parts[1].parent == parts[0].name:
                return self.tables[parts[1].name]
            if shape == (2, 2) and not self.depends_on:
                raise ValueError(
                    "is one 2 x 2 array, which could be a table of legal pairs or a row for each part. For a table, "
                    f"give the policy depends_on={{{_shown(parts[1].name)}: {_shown(parts[0].name)}}}. For "
                    "rows, give a list or tuple of two arrays."
                )
            if not name:
                return self.joint
        if not name and self._has_dict:
            raise ValueError(f"must have {self.describe(name)}, but is one array of shape {shape}.")
        if shape == (sum(sizes),) or (len(sizes) > 1 and len(shape) == 2 and sizes == shape[1:] * shape[0]):
            return slice(parts[0].choices.start, parts[-1].choices.stop)
        raise ValueError(f"must have {self.describe(name)}, but got shape {shape}.{self._hint(parts, shape)}")

    def _hint(self, parts: list[Part], shape: tuple[int, ...]) -> str:
        widths = tuple(part.width for part in parts)
        if len(parts) == 2 and shape == widths:
            return f" For a table, the policy needs depends_on={{{_shown(parts[1].name)}: {_shown(parts[0].name)}}}."
        table = self.table_shape(parts[0]) if len(parts) == 1 and parts[0].name in self.tables else widths
        if len(shape) > 1 and shape[::-1] == table:
            return " It looks transposed."
        if len(parts) == 1 < len(self.parts) and len(shape) == 2 and parts[0].parent is None:
            return " For a table, depends_on must name it, in the policy and in any MultiAgentEnv or MaskInObservation."
        return ""

    def _parts_under(self, name: str) -> list[Part]:
        found = [part for own, part in self.parts.items() if not name or f"{own}/".startswith(f"{name}/")]
        return found or [self.parts[require_part("has a key that", name, self.parts)]]

    def describe(self, name: str) -> str:
        """The shapes that :meth:`columns` takes."""
        parts = self._parts_under(name)
        sizes = [size for part in parts for size in part.sizes]
        shapes = f"width {sum(sizes)}" + f" for {name!r}" * bool(name)
        if name in self.tables:
            return f"{shapes}, or shape {self.table_shape(parts[0])} with a row for each {parts[0].parent!r}"
        if is_composite(self.space) and not name:
            return "the structure of the action" + f", or {shapes}" * self.is_plain
        return shapes + f", or one array per axis with sizes {sizes}" * (len(sizes) > 1)

    def observed(self, obs: Mapping[Any, Any]) -> Any:
        """The rows, unchecked, of the masks in a batch of observations, which are arrays or tensors."""
        if MASK_KEY in obs and self.is_whole(MASK_KEY, obs[MASK_KEY].shape[1:]):
            return self.newest(obs[MASK_KEY])
        pieces = {name_in(key): piece for key, piece in obs.items() if is_mask_key(key)}
        try:
            placed = [(self.columns(name, tuple(piece.shape[1:])), piece) for name, piece in pieces.items()]
        except ValueError as error:
            raise ValueError(f"The action mask in the observation {error}") from None
        first = placed[0][1]
        shape = first.shape[0], max(self.width, *(columns.stop for columns, _ in placed))
        rows = first.new_ones(shape).float() if isinstance(first, Tensor) else np.ones(shape, np.float32)
        for columns, piece in placed:
            rows[:, columns] = piece.reshape(shape[0], -1)
        return rows

    def is_whole(self, key: str, shape: tuple[int, ...]) -> bool:
        """Whether the mask under this key of an observation is a row, and neither one part's nor a table."""
        is_table = self.joint.stop > self.width and tuple(shape) == tuple(self.sizes)
        return key == MASK_KEY and not (is_table or self._has_dict)

    def newest(self, observed: Any) -> Any:
        """``[N, width]`` from a batch of the masks in observations, an array or a tensor, whose frames may be stacked.

        Gymnasium stacks frames on a new first axis, and SB3 joins them along the last. Either puts the newest last.
        """
        n_frames, rest = divmod(math.prod(observed.shape[1:]), self.n_choices)
        if n_frames > 1 and not rest:
            size = observed.shape[-1]
            observed = observed[:, -1] if size == self.n_choices else observed[..., size - size // n_frames :]
        return observed.reshape(observed.shape[0], -1)

    # On rows

    def narrowed(self, rows: Any) -> Any:
        """Rule out, in place, each choice that leaves a later part no legal value. ``rows`` may be a tensor."""
        n_rows, width = rows.shape
        for name, columns in reversed(self.tables.items()) if width > self.n_choices else ():
            part = self.parts[name]
            table = rows[:, columns].reshape(n_rows, *self.table_shape(part)) & rows[:, None, part.choices]
            first = 0
            for size in part.sizes:
                rows[:, self.parts[str(part.parent)].choices] &= table[:, :, first : first + size].any(2)
                first += size
        for axis, part in enumerate(self.parts.values()) if width > self.width else ():
            around = rows[:, self.joint].reshape(n_rows, math.prod(self.sizes[:axis]), part.width, -1)
            rows[:, part.choices] &= around.any(3).any(1)
        return rows

    def _has_choice(self, rows: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(rows[..., : self.n_choices], self.offsets, axis=-1)

    def allows_an_action(self, mask: np.ndarray) -> bool:
        return bool(self._has_choice(mask).all())

    def entries_of(self, choices: np.ndarray, joint: bool = False) -> list[int]:
        """The columns that must be set for an action to be legal. It has a choice, from 0, for each discrete axis."""
        own = self.offsets + choices
        entries = own.tolist()
        for name, columns in self.tables.items():
            part = self.parts[name]
            (earlier,) = choices[self._axes_of(self.parts[str(part.parent)])]
            entries += (columns.start + earlier * part.width + own[self._axes_of(part)] - part.choices.start).tolist()
        return entries + ([self.joint.start + int(np.ravel_multi_index(tuple(choices), self.sizes))] if joint else [])

    def redraw(self, choices: np.ndarray, row: np.ndarray) -> None:
        """Draw the ``choices`` of each later part again, in place, among those that its table and ``row`` allow."""
        for name, columns in self.tables.items():
            part = self.parts[name]
            (earlier,) = choices[self._axes_of(self.parts[str(part.parent)])]
            legal = row[columns].reshape(self.table_shape(part))[earlier] & row[part.choices]
            scores = np.split(np.random.random(part.width) + legal, np.cumsum(part.sizes[:-1]))
            choices[self._axes_of(part)] = [axis.argmax() for axis in scores]

    def _axes_of(self, part: Part) -> slice:
        """Among the discrete axes."""
        return slice(*self.offsets.searchsorted([part.choices.start, part.choices.stop]))

    def axes(self, rows: np.ndarray) -> list[np.ndarray]:
        """From ``[..., width]`` to the columns of each axis."""
        return np.split(rows[..., : self.n_choices], self.offsets[1:], -1)

    def shapes_by_key(self, joint: bool) -> dict[str, tuple[int, ...]]:
        """The arrays that can say all that a row does, under the keys that they would have in an observation."""
        if joint or not (self.tables or is_composite(self.space)):
            return {MASK_KEY: tuple(self.sizes) if joint else (self.width,)}
        return {
            path_to(MASK_KEY, name): self.table_shape(part) if name in self.tables else (part.width,)
            for name, part in self.parts.items()
            if part.sizes
        }

    def by_key(self, row: np.ndarray) -> dict[str, np.ndarray]:
        """A row without a joint table, as the arrays of :meth:`shapes_by_key`."""
        found = {}
        for key, shape in self.shapes_by_key(joint=False).items():
            name = name_in(key)
            own = row[self.parts[name].choices] if name else row
            found[key] = row[self.tables[name]].reshape(shape) & own if name in self.tables else own
        return found


def name_in(key: str) -> str:
    """That of the part whose mask is under this key of an observation."""
    return key.partition("/")[2]


def _shown(name: str) -> str:
    return name if name.isdigit() else repr(name)


def is_mask_key(key: Any) -> bool:
    """A mask that has parts has a key for each, such as ``"action_mask/job"``."""
    return isinstance(key, str) and key.partition("/")[0] == MASK_KEY


def has_mask_key(observation_space: spaces.Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and any(map(is_mask_key, observation_space.spaces))
