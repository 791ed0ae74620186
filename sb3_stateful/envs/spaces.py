"""The spaces that an agent may have, and nested observations as flat Dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_stateful.masking.parts import leaves_of


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space]:
    """A Dict's spaces by key, or any other space under the key ``None``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def is_plain(space: spaces.Space) -> bool:
    is_flat = isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1
    return is_flat or isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary)


def n_choices(space: Any) -> Any:
    """Those of a Discrete space, or of each axis of a MultiDiscrete one."""
    return space.n if isinstance(space, spaces.Discrete) else space.nvec


def _is_fixed_mission(space: Any) -> bool:
    """Whether it is a MiniGrid mission that has one wording. BabyAI's subclass claims that of missions which vary."""
    return type(space).__name__ == "MissionSpace" and all(len(words) == 1 for words in space.ordered_placeholders or ())


def is_nested(space: spaces.Space) -> bool:
    """Whether :func:`unnested` changes it."""
    return any(
        isinstance(part, spaces.Tuple | spaces.Dict) or (key is not None and _is_fixed_mission(part))
        for key, part in parts_of(space).items()
    )


def unnested(space: spaces.Space) -> spaces.Space:
    """A Tuple or a nested Dict as a Dict whose keys are paths, such as ``"observation/0"``.

    A mission that never changes tells the agent nothing, and is left out.
    """

    def leaves(part: spaces.Space, path: tuple[Any, ...]) -> Iterator[tuple[str, spaces.Space]]:
        if isinstance(part, spaces.Tuple | spaces.Dict):
            for key, child in part.items() if isinstance(part, spaces.Dict) else enumerate(part):
                yield from leaves(child, (*path, key))
        elif not _is_fixed_mission(part):
            yield "/".join(map(str, path)), part

    return spaces.Dict(list(leaves(space, ()))) if is_nested(space) else space


def by_path(observation: Any, space: Any) -> dict[Any, Any]:
    """The parts of ``observation``, which may be nested, under those keys of an :func:`unnested` space that it has."""
    found = {}
    for key in space:
        part = observation
        for name in [key] if isinstance(part, Mapping) and key in part else str(key).split("/"):
            if isinstance(part, tuple | list):
                part = {str(index): child for index, child in enumerate(part)}
            part = part.get(name) if isinstance(part, Mapping) else None
        if part is not None:
            found[key] = part
    return found


def without(space: spaces.Space, keys: Any) -> spaces.Space:
    """``space`` without those of ``keys`` that it has."""
    kept = [(key, part) for key, part in parts_of(space).items() if key not in keys]
    return space if len(kept) == len(parts_of(space)) else spaces.Dict(kept)


def storage(space: spaces.Space, *size: int) -> Any:
    """Zeros for ``size`` observations, in the space's own dtype, so that no bit is lost and no byte is wasted."""
    if isinstance(space, spaces.Dict):
        return {key: storage(part, *size) for key, part in space.items()}
    return np.zeros((*size, *(space.shape or ())), space.dtype)


def able_to_hold(stored: Any, observations: Any) -> Any:
    """``stored``, or floats in its place where ``VecNormalize`` has made floats of a Box of integers."""
    if isinstance(stored, dict):
        return {key: able_to_hold(part, observations[key]) for key, part in stored.items()}
    is_rounded = observations.dtype.kind == "f" and stored.dtype.kind != "f"
    return np.zeros(stored.shape, np.float32) if is_rounded else stored


def n_bytes(space: spaces.Space) -> int:
    return sum(storage(part).nbytes for part in parts_of(space).values())


def check_observation_space(space: spaces.Space) -> None:
    for key, part in parts_of(space).items():
        if is_plain(part):
            continue
        remedy = "wrap the env in gymnasium.wrappers.FlattenObservation"
        if isinstance(part, spaces.Sequence):
            remedy = "pad it with sb3_stateful.PadSequences(env, max_length), and name it in the policy's entities"
        elif isinstance(part, spaces.Graph):
            remedy = (
                "give its nodes as a Sequence, with gymnasium.wrappers.TransformObservation, and pad that with "
                "sb3_stateful.PadSequences. No network here reads edges, so put what they say into the nodes' features"
            )
        elif key is not None and not isinstance(part, spaces.Tuple | spaces.Dict | spaces.MultiDiscrete):
            remedy = (
                f"drop the key {key!r} with gymnasium.wrappers.FilterObservation. For a MiniGrid mission that varies, "
                "minigrid.wrappers.DictObservationSpaceWrapper turns its words into numbers, and ImgObsWrapper drops it"
            )
        raise ValueError(
            f"The observation space {part} is not supported. Use Box, Discrete, one-dimensional MultiDiscrete, "
            f"MultiBinary, or a Dict or Tuple of them, or {remedy}."
        )


def check_action_space(space: spaces.Space, owner: str = "The env") -> None:
    for name, leaf in (leaves_of(space) or {"": space}).items():
        subject = f"action space {leaf}" + f" as its part {name!r}" * bool(name)
        if not isinstance(leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(
                f"{owner} has the {subject}, which is not supported. Use Box, Discrete, MultiDiscrete, MultiBinary, or "
                "a Dict or Tuple of them; gymnasium.wrappers.TransformAction can convert another."
            )
        if name and isinstance(leaf, spaces.Box) and not np.issubdtype(leaf.dtype, np.floating):
            raise ValueError(f"{owner} has the {subject}, but a Gaussian gives no integers. Use a MultiDiscrete.")
