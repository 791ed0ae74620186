"""Choosing the head for what an algorithm asks of an action space."""

from typing import Any

from gymnasium import spaces

from sb3_stateful.masking.parts import is_composite, leaves_of
from sb3_stateful.networks import heads
from sb3_stateful.networks.options import PolicyOptions
from sb3_stateful.networks.structured_head import StructuredHead

# By what an algorithm asks for: the head for Box actions, and that for discrete ones.
_HEADS: dict[str, Any] = {
    "stochastic": (heads.GaussianHead, heads.CategoricalHead),
    "differentiable": (heads.TanhHead, heads.GumbelHead),
    "squashed_gaussian": (heads.SquashedGaussianHead, None),
    "action_values": (None, heads.ActionValueHead),
}


def make_head(kind: str, space: spaces.Space, options: PolicyOptions) -> heads.Head:
    for_box, for_choices = _HEADS[kind]
    are_boxes = [isinstance(leaf, spaces.Box) for leaf in leaves_of(space).values()]
    if kind == "stochastic" and (
        options.depends_on or options.points_at or (is_composite(space) and not all(are_boxes))
    ):
        return StructuredHead(space, options)
    if all(are_boxes):
        return (heads.SDEHead if options.use_sde else for_box)(space, options)
    if any(are_boxes):
        raise ValueError(f"The action {space} has both choices and Boxes, which only StatefulPPO and MAPPO take.")
    return for_choices(space, options)
