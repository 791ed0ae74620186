"""The one thing that diagnostics and export ask of a model: its actor."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.derived import refresh_derived_weights
from sb3_stateful.cores.quantized import round_for_good

Model = BaseAlgorithm | BasePolicy


class Actor(ABC):
    """One agent's deterministic actor, as a pure function. Each of our policies gives one from ``as_actor``."""

    core: Core
    observation_space: spaces.Space
    """Only the keys that the actor reads."""
    action_space: spaces.Space
    uses_masks = False

    @abstractmethod
    def features(self, obs: Any) -> Tensor:
        """What :attr:`core` is fed, ``[B, F]``, for a batch of observations as tensors."""

    @abstractmethod
    def __call__(self, obs: Any, starts: Tensor, masks: Tensor | None, state: State) -> tuple[Tensor, State]:
        """One step, to the actions that the env takes and the next state. ``starts`` is bool ``[B]``."""

    @abstractmethod
    def predict(self, obs: Any, starts: np.ndarray, masks: np.ndarray | None, state: Any) -> tuple[np.ndarray, Any]:
        """The same step by the route that users take, with arrays. An export is checked against it."""

    def _env_actions(self, actions: Tensor, is_squashed: bool) -> Tensor:
        return env_action_map(self.action_space, is_squashed, actions.device)(actions)


def env_action_map(space: spaces.Space, is_squashed: bool, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that turns choices counted from 0, or continuous values, into members of ``space``."""
    shape = (-1, *(space.shape or ()))
    if not isinstance(space, spaces.Box):
        first = torch.tensor(np.asarray(getattr(space, "start", 0), space.dtype), device=device)
        return lambda actions: (actions.reshape(shape) + first.long()).to(first.dtype)
    dtype = np.promote_types(space.dtype, np.float32)
    low, high = (torch.tensor(end.astype(dtype), device=device) for end in (space.low, space.high))

    def within_bounds(actions: Tensor) -> Tensor:
        actions = actions.reshape(shape).to(low.dtype)
        return (low + (actions + 1) * ((high - low) / 2) if is_squashed else actions).maximum(low).minimum(high)

    return within_bounds


def policy_of(model: Model) -> Any:
    return getattr(model, "policy", model)


def frozen_copy(model: Model) -> Any:
    """A copy of the policy on the CPU, without gradients, and with pruned or quantised weights as they are applied."""
    policy = copy.deepcopy(policy_of(model)).cpu().eval().requires_grad_(False)
    for module in policy.modules():
        refresh_derived_weights(module)
    round_for_good(policy)
    return policy


def actor_of(model: Model, agent: Any = None) -> Actor:
    """The actor of a model or a policy. ``agent`` chooses one of a team's."""
    policy = policy_of(model)
    if not hasattr(policy, "as_actor"):
        raise ValueError(
            f"This needs a model with one of sb3-stateful's policies, but got {type(policy).__name__}. For a saved "
            "model, or one with sb3-contrib's LSTM policy, give what StatefulPPO.load(path) returns."
        )
    if hasattr(policy, "team"):
        return policy.as_actor(agent)
    if agent is not None:
        raise ValueError(
            f"agent={agent!r} is only for MAPPO, MADDPG and MATD3, but got a {type(policy).__name__}. Leave it out."
        )
    return policy.as_actor()


def spiking_actor_of(model: Model, user: str) -> Actor:
    """The actor of a single agent that spikes. ``user`` is what needs it, for the error."""
    policy = policy_of(model)
    if hasattr(policy, "actor_core"):
        return policy.as_actor()
    if hasattr(policy, "team"):
        raise ValueError(f"{user} is for SB3's own algorithms. This one logs its firing rates itself.")
    raise not_spiking(model, user)


def not_spiking(model: Model, user: str) -> ValueError:
    return ValueError(
        f"{user} needs a spiking actor, and this {type(policy_of(model)).__name__} has none. Give it a model with "
        "SpikingPolicy, PopSANPolicy, PopSANTD3Policy, PopSANSACPolicy or SpikingDQNPolicy, or a core with "
        "spiking_layers."
    )


def actor_core_of(model: Model, agent: Any) -> Core:
    raise NotImplementedError
