"""The module that is exported: one step of an actor, with flat state and everything around the network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_stateful.cores.states import state_from_rows, state_to_rows
from sb3_stateful.envs.normalization import Normalizer, statistics_of
from sb3_stateful.export.tracing import trace
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.networks.actor import Actor

OUTPUT_NAMES = ("action", "next_state")
_RESERVED_NAMES = ("episode_start", "state", *OUTPUT_NAMES)


class Step(nn.Module):
    """``(*obs, episode_start, state[, action_mask]) -> (action, next_state)``

    The actor is not a submodule, so only the weights that acting reads end up in the file.
    """

    def __init__(self, actor: Actor, vec_normalize: VecNormalize | None) -> None:
        super().__init__()
        self.actor = actor
        space = actor.observation_space
        self.parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"obs": space}
        self.statistics = _statistics(vec_normalize, self.parts)
        self.state_shapes = [part.shape[1:] for part in actor.core.initial_state(1)]
        self.state_size = sum(shape.numel() for shape in self.state_shapes)
        self.takes_mask = actor.uses_masks and not has_mask_key(space)
        self.input_names = [self._input_name(key) for key in self.parts] + ["episode_start", "state"]
        self.input_names += [MASK_KEY] if self.takes_mask else []
        self.eval()

    def _input_name(self, key: str) -> str:
        name = str(key)
        while name in _RESERVED_NAMES or (name != key and name in self.parts):
            name = f"obs_{name}"
        return name

    def observation(self, parts: Sequence[Any]) -> Any:
        """The inputs for the observation, as the policy takes them."""
        is_dict = isinstance(self.actor.observation_space, spaces.Dict)
        return dict(zip(self.parts, parts, strict=True)) if is_dict else parts[0]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        named = dict(zip(self.input_names, inputs, strict=True))
        obs = self.observation([self._normalized(key, part) for key, part in zip(self.parts, inputs, strict=False)])
        masks = MaskLayout(self.actor.action_space).newest(named[MASK_KEY]).bool() if self.actor.uses_masks else None
        action, state = self.actor(
            obs, named["episode_start"], masks, state_from_rows(named["state"], self.state_shapes)
        )
        return action, state_to_rows(state, named["state"])

    def _normalized(self, key: str, obs: Tensor) -> Tensor:
        if key not in self.statistics:
            return obs
        dtype = torch.promote_types(obs.dtype, torch.float32)
        mean, std, limit = (torch.tensor(part, dtype=dtype) for part in self.statistics[key])
        return ((obs.to(dtype) - mean) / std).maximum(-limit).minimum(limit).float()

    def traced(self, example: Sequence[np.ndarray]) -> torch.export.ExportedProgram:
        """Trace this module for any batch size. ``example`` must have at least two rows."""
        try:
            return trace(self, tuple(torch.tensor(part) for part in example))
        except Exception as error:
            raise ValueError(
                f"torch.export could not trace this actor, whose core is {type(self.actor.core).__name__}. A core or "
                "a features extractor must be made of torch operations that do not depend on a tensor's values "
                "(`if x > 0`, `.item()`, `.numpy()`). The error above says where."
            ) from error


def _statistics(vec_normalize: VecNormalize | None, parts: dict[str, spaces.Space]) -> dict[str, Normalizer]:
    """The statistics of each part of the observation that ``vec_normalize`` normalises."""
    if vec_normalize is None or (by_key := statistics_of(vec_normalize)) is None:
        return {}
    running = {"obs" if key is None else key: normalizer for key, normalizer in by_key.items()}
    theirs = vec_normalize.observation_space
    shapes = {key: part.shape for key, part in (theirs if isinstance(theirs, spaces.Dict) else {"obs": theirs}).items()}
    if any(shapes.get(key) != part.shape for key, part in parts.items() if key in running or key not in shapes):
        raise ValueError(
            f"vec_normalize has statistics for observations of shapes {shapes}, but the actor reads "
            f"{ {key: part.shape for key, part in parts.items()} }. Give the VecNormalize that the model was trained "
            "with. If a wrapper such as VecFrameStack came after it, pass vec_normalize=False and apply both yourself."
        )
    return {key: running[key] for key in parts if key in running}
