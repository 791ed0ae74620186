"""Reading masks in the forms in which envs and users give them, as the flat rows of a :class:`MaskLayout`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful._transfer import as_array
from sb3_stateful.masking.parts import children_of, has_named_axes, is_composite, path_to, require_part, sizes_of

if TYPE_CHECKING:
    from sb3_stateful.masking.layout import MaskLayout

Piece = tuple[str, np.ndarray]
"""The name of a part of the action, and one env's mask for it."""


def as_rows(layout: "MaskLayout", masks: Any, n_envs: int, owner: str, may_be_rows: bool) -> np.ndarray:
    """``[n_envs, width]`` numbers, from a mask for each env, a structure of batched arrays, or one env's bare mask."""
    array = _numeric(masks)
    if array is not None and array.shape == (n_envs, layout.width) and layout.is_plain:
        return array
    if may_be_rows and array is not None:
        rows = np.atleast_2d(array)
        if rows.shape in [(n_envs, width) for width in (layout.n_choices, layout.width, layout.joint.stop)]:
            return _widened(rows, max(rows.shape[1], layout.width))
    readings = _readings(layout, masks, n_envs)
    for by_env in readings[:-1]:
        with contextlib.suppress(ValueError):
            return _stacked(layout, by_env, owner)
    if not readings:
        hint = " It looks transposed." if array is not None and array.shape == (layout.width, n_envs) else ""
        received = repr(masks) if array is None else f"shape {array.shape}"
        raise ValueError(
            f"The action masks must be one for each of the {n_envs} envs, and each must have {layout.describe('')}"
            + f", so shape {(n_envs, layout.width)} in all" * layout.is_plain
            + f", but got {received}.{hint}"
        )
    return _stacked(layout, readings[-1], owner)


def _readings(layout: "MaskLayout", masks: Any, n_envs: int) -> list[Any]:
    """What each env's mask may be. If none fits, the last is the one to complain of."""
    is_structure = isinstance(masks, Mapping) or (isinstance(masks, tuple) and isinstance(layout.space, spaces.Tuple))
    is_by_env = not is_structure and _length(masks) == n_envs and not np.isscalar(masks[0])
    readings = []
    if is_structure and all(getattr(leaf, "shape", ())[:1] == (n_envs,) for leaf in tree_leaves(masks)):
        readings.append([tree_map(lambda leaf, env=env: leaf[env], masks) for env in range(n_envs)])
    if n_envs == 1:
        readings.append([masks])
    return readings + ([masks] if is_by_env else [])


def _stacked(layout: "MaskLayout", by_env: Any, owner: str) -> np.ndarray:
    rows = []
    for env, mask in enumerate(by_env):
        try:
            rows.append(_as_row(layout, mask))
        except ValueError as error:
            raise ValueError(f"The action mask of {owner.format(env)} {error}") from None
    width = max(map(len, rows))
    return np.array([_widened(row, width) for row in rows])


def _widened(rows: np.ndarray, width: int) -> np.ndarray:
    """With tables that allow everything."""
    n_missing = width - rows.shape[-1]
    return np.concatenate([rows, np.ones((*rows.shape[:-1], n_missing), rows.dtype)], -1) if n_missing else rows


def _as_row(layout: "MaskLayout", mask: Any) -> np.ndarray:
    if mask is None:
        raise ValueError(f"must have {layout.describe('')}, but got None.")
    flat = _numeric(mask)
    if flat is not None and flat.shape == (layout.width,) and layout.is_plain:
        return flat
    pieces = [("", flat)] if flat is not None and flat.ndim == 1 else list(_pieces(layout, layout.space, mask, ""))
    placed = [(layout.columns(name, array.shape), array) for name, array in pieces]
    width = max([layout.width, *(columns.stop for columns, _ in placed)])
    row = np.ones(width, np.result_type(bool, *(array for _, array in placed)))
    for columns, array in placed:
        row[columns] = array.ravel()
    return row


def _pieces(layout: "MaskLayout", space: spaces.Space, mask: Any, name: str) -> Iterator[Piece]:
    """``None`` stands for a part that is not masked."""
    if mask is None:
        return
    if is_composite(space):
        children = {str(key): child for key, child in children_of(space)}
        for key, own in _by_key(space, mask, name).items():
            if str(key) not in children:
                require_part("has a key that", path_to(name, key), [path_to(name, each) for each in children])
            yield from _pieces(layout, children[str(key)], own, path_to(name, key))
    elif (axes := _by_axis(sizes_of(space), mask)) is None or _is_listed_table(layout, name, mask):
        if (array := _numeric(mask)) is None:
            raise ValueError(f"must have an array of 0s and 1s{f' for {name!r}' * bool(name)}, but got {mask!r}.")
        yield name, array
    elif has_named_axes(space):
        yield from ((path_to(name, axis), array) for axis, array in enumerate(axes) if array is not None)
    else:
        pairs = zip(axes, sizes_of(space), strict=True)
        yield name, np.concatenate([np.ones(size, bool) if array is None else array for array, size in pairs])


def _by_key(space: Any, mask: Any, name: str) -> Mapping[Any, Any]:
    if isinstance(mask, Mapping):
        return mask
    if isinstance(space, spaces.Tuple) and _length(mask) == len(space):
        return dict(enumerate(mask))
    wanted = f"a tuple of {len(space)}" if isinstance(space, spaces.Tuple) else f"a dict with any of {list(space)}"
    raise ValueError(f"must be {wanted}{f' for {name!r}' * bool(name)}, as the action is, but got {mask!r}.")


def _by_axis(sizes: list[int], mask: Any) -> list[np.ndarray | None] | None:
    """The arrays of a list that has one for each axis, if it is that. A table's last axis is the axis's own."""
    is_list = isinstance(mask, list | tuple) or getattr(mask, "dtype", None) == np.dtype(object)
    if not is_list or _length(mask) != len(sizes):
        return None
    axes = list(map(_numeric, mask))
    given = [(array, size) for each, array, size in zip(mask, axes, sizes, strict=True) if each is not None]
    shapes = [(array.shape, size) for array, size in given if array is not None]
    is_one_array = _numeric(mask) is not None and any(shape[-1:] != (size,) for shape, size in shapes)
    return None if is_one_array or len(shapes) < len(given) else axes


def _is_listed_table(layout: "MaskLayout", name: str, mask: Any) -> bool:
    """Two lists of two could be a row for each axis. Where the second axis depends on the first, they are its table."""
    has_table = layout.depends_on.get(path_to(name, 1)) == path_to(name, 0)
    return has_table and getattr(_numeric(mask), "shape", None) == (2, 2) and not isinstance(mask[0], np.ndarray)


def _numeric(value: Any) -> np.ndarray | None:
    try:
        array = as_array(value)
    except ValueError:  # Its rows differ in length.
        return None
    return array if array.dtype.kind in "biuf" else None


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None
