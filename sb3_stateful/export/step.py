"""The module that is exported: one step of an actor, with flat state and everything around the network."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sb3_stateful.cores.states import state_from_rows, state_to_rows
from sb3_stateful.envs.spaces import parts_of, unnested
from sb3_stateful.masking.layout import has_mask_key, is_mask_key
from sb3_stateful.masking.parts import leaves_of, parts_in, path_to
from sb3_stateful.networks.actor import Actor, row_units
from sb3_stateful.networks.row_features import flattened

_RESERVED_NAMES = ("episode_start", "state", "next_state")


class Step(nn.Module):
    """``(*obs, episode_start, state[, action_mask]) -> (action, next_state)``

    An action or a mask that has parts is a tensor for each.

    The actor is not a submodule, so only the weights that acting reads end up in the file.
    """

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor
        policy = actor.policy
        self.parts = parts_of(unnested(getattr(policy, "actor_space", policy.observation_space)))
        self.state_shapes = [part.shape[1:] for part in actor.core.initial_state(1)]
        masking = getattr(policy, "masking", -1)
        has_masks = masking > 0 or (masking == 0 and has_mask_key(policy.observation_space))
        self.layout = policy.head.actions.layout if has_masks else None
        """That of the masks, if the actor uses any."""
        self.mask_shapes: dict[str, tuple[int, ...]] = {}
        """By the name of each input that holds a mask and is not part of the observation."""
        if self.layout is not None and not any(map(is_mask_key, self.parts)):
            self.mask_shapes = self.layout.shapes_by_key(joint=bool(masking > 1))
        self.output_names = [*(path_to("action", name) for name in leaves_of(policy.action_space)), "next_state"]
        self.input_names = [*map(self._input_name, self.parts), "episode_start", "state", *self.mask_shapes]
        self.eval()

    def _input_name(self, key: Any) -> str:
        name = "obs" if key is None else str(key)
        while name in (*_RESERVED_NAMES, *self.output_names) or (name != key and name in self.parts):
            name = f"obs_{name}"
        return name

    def read(self, inputs: Sequence[Tensor]) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        """The observations as the policy takes them, the flat state, the starts as ``[1, B]``, and the masks."""
        named = dict(zip(self.input_names, inputs, strict=True))
        parts = dict(zip(self.parts, inputs, strict=False))
        obs: Any = parts.get(None, parts)
        if self.actor.columns is not None:
            space = self.actor.policy.observation_space
            obs = flattened(obs, leaves := unnested(space))
            obs = obs * obs.new_tensor(row_units(leaves) // row_units(space))
        masks = self.layout and self.layout.narrowed(self.layout.observed(named) != 0)
        return self.actor.scaled(obs), named["state"], named["episode_start"][None], masks

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        obs, rows, starts, masks = self.read(inputs)
        action, state = self.actor.act(obs, state_from_rows(rows, self.state_shapes), starts, masks)
        return *parts_in(self.actor.policy.action_space, action), state_to_rows(state, rows)
