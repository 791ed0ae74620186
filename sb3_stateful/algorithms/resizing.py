"""A model with ``entities``, on an env whose sets have another number of rows."""

from typing import Any

from gymnasium import spaces

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.layout import is_mask_key
from sb3_stateful.masking.parts import leaves_of, parts_of_action
from sb3_stateful.networks.options import PolicyOptions


def is_resized(model: Any, env: Any) -> bool:
    """Whether the spaces of ``env`` are not the model's, but would be if its sets had the same number of rows."""
    options = PolicyOptions.structure_in(model.policy_kwargs)
    ours, theirs = ((each.observation_space, each.action_space) for each in (model, env))
    sizes = [
        [getattr(parts_of(space).get(key), "shape", None) for key in options.entities] for space, _ in (ours, theirs)
    ]
    return sizes[0] != sizes[1] and by_row(*ours, options) == by_row(*theirs, options)


def refuse_resized(model: Any, env: Any) -> None:
    if model.game.is_solo and is_resized(model, env):
        raise ValueError(
            "This env's sets have another number of rows than the model's. Save the model, and open it for this env "
            f"with {type(model).__name__}.load(path, env)."
        )


def by_row(observation_space: spaces.Space, action_space: spaces.Space, options: PolicyOptions) -> Any:
    """All that the weights depend on. A Box's bounds may grow with the task, and so are left out."""
    entities = options.entities
    observed = {
        key: (part.shape or ())[1:] if key in entities else part.shape if isinstance(part, spaces.Box) else part
        for key, part in parts_of(observation_space).items()
        if key not in entities.values() and not is_mask_key(key)
    }
    sizes = {
        name: part.sizes for name, part in parts_of_action(action_space, {}).items() if name not in options.points_at
    }
    boxes = {name: leaf for name, leaf in leaves_of(action_space).items() if isinstance(leaf, spaces.Box)}
    return observed, sizes, boxes
