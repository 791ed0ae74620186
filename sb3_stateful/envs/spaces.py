"""The spaces that a single agent may have."""

from typing import Any

from gymnasium import spaces

_FLATTENABLE = spaces.Tuple | spaces.Dict | spaces.MultiDiscrete


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space]:
    """A Dict's spaces by key, or any other space under the key ``None``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def check_observation_space(space: spaces.Space) -> None:
    for key, part in parts_of(space).items():
        is_flat = isinstance(part, spaces.MultiDiscrete) and len(part.shape) == 1
        if is_flat or isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiBinary):
            continue
        remedy = "wrap the env in gymnasium.wrappers.FlattenObservation"
        if key is not None and not isinstance(part, _FLATTENABLE):
            remedy = (
                f"drop the key {key!r} with gymnasium.wrappers.FilterObservation. For MiniGrid, use "
                "minigrid.wrappers.ImgObsWrapper or FlatObsWrapper"
            )
        raise ValueError(
            f"The observation space {part} is not supported. Use Box, Discrete, one-dimensional MultiDiscrete, "
            f"MultiBinary or a Dict of them, or {remedy}."
        )


def check_action_space(space: spaces.Space) -> None:
    is_flat = isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and len(space.shape) == 1
    if not (is_flat or isinstance(space, spaces.Box | spaces.Discrete)):
        raise ValueError(
            f"The action space {space} is not supported. Use Box, Discrete, or one-dimensional MultiDiscrete "
            "or MultiBinary; gymnasium.wrappers.TransformAction can flatten another."
        )
