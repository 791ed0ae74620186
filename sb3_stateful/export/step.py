"""The module that is exported: one step of an actor, with flat state and everything around the network."""

import builtins
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_stateful.export.actors import Actor
from sb3_stateful.masking.layout import MASK_KEY, has_mask_key

OUTPUT_NAMES = ("action", "next_state")
_RESERVED_NAMES = ("episode_start", "state", *OUTPUT_NAMES)


class Step(nn.Module):
    """``(*obs, episode_start, state[, action_mask]) -> (action, next_state)``

    The actor is not a submodule, so only the weights that acting reads end up in the file.
    """

    def __init__(self, actor: Actor, vec_normalize: VecNormalize | None) -> None:
        super().__init__()
        self.actor, self.vec_normalize = actor, vec_normalize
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
        mask = named[MASK_KEY].flatten(1).bool() if self.actor.uses_masks else None
        flat = named["state"]
        parts = flat.split([shape.numel() for shape in self.state_shapes], 1) if self.state_shapes else ()
        state = tuple(part.reshape(-1, *shape) for part, shape in zip(parts, self.state_shapes, strict=True))
        action, state = self.actor.act(obs, state, named["episode_start"].unsqueeze(0), mask)
        return action, torch.cat([part.reshape(flat.shape[0], -1) for part in state], 1) if state else flat.clone()

    def _normalized(self, key: str, obs: Tensor) -> Tensor:
        if self.vec_normalize is None or key not in self.statistics:
            return obs
        running, limit = self.statistics[key], float(self.vec_normalize.clip_obs)
        dtype = torch.promote_types(obs.dtype, torch.float32)
        mean = torch.tensor(running.mean, dtype=dtype)
        std = torch.tensor(np.sqrt(running.var + self.vec_normalize.epsilon), dtype=dtype)
        return ((obs.to(dtype) - mean) / std).float().clamp(-limit, limit)

    def traced(self, example: Sequence[np.ndarray]) -> torch.export.ExportedProgram:
        """Trace this module for any batch size. ``example`` must have at least two rows."""
        batch = torch.export.Dim("batch")
        inputs = tuple(torch.tensor(part) for part in example)
        try:
            # len(x) must return a plain int, which would fix the batch size of any core that calls it.
            with mock.patch.object(builtins, "len", _symbolic_len):
                return torch.export.export(self, inputs, dynamic_shapes=(({0: batch},) * len(inputs),), strict=False)
        except Exception as error:
            raise ValueError(
                f"torch.export could not trace this actor, whose core is {type(self.actor.core).__name__}. A core or "
                "a features extractor must be made of torch operations that depend neither on a tensor's values "
                "(`if x > 0`, `.item()`, `.numpy()`) nor on one batch size. The error above says where."
            ) from error


def _symbolic_len(value: Any, len: Any = len) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _statistics(vec_normalize: VecNormalize | None, parts: dict[str, spaces.Space]) -> dict[str, RunningMeanStd]:
    """The statistics of each part of the observation that ``vec_normalize`` normalises."""
    if vec_normalize is None or not vec_normalize.norm_obs:
        return {}
    running = vec_normalize.obs_rms if isinstance(vec_normalize.obs_rms, dict) else {"obs": vec_normalize.obs_rms}
    theirs = vec_normalize.observation_space
    shapes = {key: part.shape for key, part in (theirs if isinstance(theirs, spaces.Dict) else {"obs": theirs}).items()}
    if any(shapes.get(key) != part.shape for key, part in parts.items() if key in running or key not in shapes):
        raise ValueError(
            f"vec_normalize has statistics for observations of shapes {shapes}, but the actor reads "
            f"{ {key: part.shape for key, part in parts.items()} }. Give the VecNormalize that the model was trained "
            "with. If a wrapper such as VecFrameStack came after it, pass vec_normalize=False and apply both yourself."
        )
    return {key: running[key] for key in parts if key in running}
