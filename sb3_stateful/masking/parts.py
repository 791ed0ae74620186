"""The parts of an action space: their names, their places in a flat action, and which follows which."""

import difflib
import graphlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces


def is_composite(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def children_of(space: Any) -> list[tuple[Any, spaces.Space]]:
    """Those of a Dict or a Tuple, each after its key or its index."""
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def path_to(*steps: Any) -> str:
    """A part's name, such as ``"move/0"``. The whole action has the empty one."""
    return "/".join(str(step) for step in steps if step != "")


def leaves_of(space: spaces.Space, name: str = "") -> dict[str, Any]:
    """The spaces in ``space`` that hold no others, by name and in order."""
    if not is_composite(space):
        return {name: space}
    return {
        own: leaf for key, child in children_of(space) for own, leaf in leaves_of(child, path_to(name, key)).items()
    }


def nested(space: spaces.Space, leaves: Iterator[Any]) -> Any:
    """The next of ``leaves``, in the dicts and tuples that ``space`` has."""
    if not is_composite(space):
        return next(leaves)
    children = {key: nested(child, leaves) for key, child in children_of(space)}
    return children if isinstance(space, spaces.Dict) else tuple(children.values())


def parts_in(space: spaces.Space, action: Any) -> list[Any]:
    """Undo :func:`nested`."""
    if not is_composite(space):
        return [action]
    try:
        return [leaf for key, child in children_of(space) for leaf in parts_in(child, action[key])]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"An action must have the structure of {space}, but got {action!r}.") from None


def sizes_of(space: Any) -> list[int]:
    """The number of choices on each discrete axis. A bit has two."""
    if is_composite(space):
        return [size for leaf in leaves_of(space).values() for size in sizes_of(leaf)]
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else []


def has_dict_of_choices(space: spaces.Space) -> bool:
    """Whether some Dict in it has several entries that can be masked."""
    children = [child for _, child in children_of(space) if sizes_of(child)] if is_composite(space) else []
    return (isinstance(space, spaces.Dict) and len(children) > 1) or any(map(has_dict_of_choices, children))


def has_named_axes(space: Any) -> bool:
    return isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1


class Part(NamedTuple):
    """What is chosen at once: a space that holds no others, or one axis of a flat MultiDiscrete."""

    name: str
    sizes: list[int]
    """As from :func:`sizes_of`, so a Box has none."""
    axes: slice
    """Its columns in a flat action."""
    choices: slice
    """Its columns in a flat mask."""
    parent: str | None = None
    """The part that it depends on."""

    @property
    def width(self) -> int:
        """The number of its choices, or of a Box's axes."""
        return sum(self.sizes) or self.axes.stop - self.axes.start


def parts_of_action(space: spaces.Space, depends_on: Mapping[str, str]) -> dict[str, Part]:
    """By name, in the order of the space. A MultiDiscrete's own name in ``depends_on`` stands for each of its axes."""
    parts: dict[str, Part] = {}
    axes = choices = slice(0, 0)
    for name, leaf in leaves_of(space).items():
        split = {name: leaf}
        if has_named_axes(leaf):
            split = {path_to(name, axis): spaces.Discrete(size) for axis, size in enumerate(leaf.nvec)}
        for own, piece in split.items():
            sizes = sizes_of(piece)
            axes = slice(axes.stop, axes.stop + math.prod(piece.shape))
            choices = slice(choices.stop, choices.stop + sum(sizes))
            parts[own] = Part(own, sizes, axes, choices, depends_on.get(own, depends_on.get(name)))
    for child, parent in depends_on.items():
        require_part("depends_on", child, [*parts, *leaves_of(space)])
        if len(parts[require_part("depends_on", parent, parts)].sizes) != 1:
            raise ValueError(
                f"depends_on has {child!r} depend on {parent!r}, which is not one choice. A part can only depend on a "
                "Discrete, or on one axis of a MultiDiscrete."
            )
    return parts


def names_in(space: spaces.Space) -> set[str]:
    return {*parts_of_action(space, {}), *leaves_of(space)}


def require_part(owner: str, name: str, names: Collection[str]) -> str:
    if name not in names:
        known = [each for each in dict.fromkeys(names) if each]
        hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
        listed = f"Its parts are {known}." if known else "It has no parts."
        if not name:
            raise ValueError(f"{owner} must be a dict that says which part of the action is meant. {listed}")
        raise ValueError(f"{owner} names {name!r}, which is no such part of the action.{hint} {listed}")
    return name


def in_order_of_choice(parts: Mapping[str, Part]) -> list[Part]:
    """Each comes after the one that it depends on."""
    graph = {name: [] if part.parent is None else [part.parent] for name, part in parts.items()}
    try:
        return [parts[name] for name in graphlib.TopologicalSorter(graph).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(repr, reversed(error.args[1])))
        raise ValueError(f"depends_on has a cycle, {cycle}, so none of those could be chosen first.") from None


def ancestors_of(part: Part, parts: Mapping[str, Part]) -> list[Part]:
    return [] if part.parent is None else [parts[part.parent], *ancestors_of(parts[part.parent], parts)]
