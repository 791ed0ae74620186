"""The deterministic actor of each family of policies, behind one interface."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.masking.layout import has_mask_key
from sb3_stateful.policies.popsan import PopSANPolicy, PopSANSACPolicy, PopSANTD3Policy, SpikingDQNPolicy
from sb3_stateful.policies.recurrent import MASKING_OFF, MASKING_ON, RecurrentPolicy


class Actor:
    """A copy of a policy on the CPU, so that exporting leaves the model as it was."""

    policy: Any
    core: Core
    observation_space: spaces.Space
    """Only the keys that the actor reads."""
    action_space: spaces.Space
    uses_masks = False

    def __init__(self, policy: nn.Module) -> None:
        self.policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)

    def act(self, obs: Any, state: State, starts: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        """What is traced: one step to the env's action. ``starts`` is bool ``[1, B]``."""
        raise NotImplementedError

    def predict(self, obs: Any, state: Any, starts: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """What the file is checked against: the same step by the route that users take."""
        raise NotImplementedError

    def _fitted(self, action: Tensor, is_squashed: bool) -> Tensor:
        """Give ``action`` the space's shape, and bring a continuous one inside its bounds."""
        space = self.action_space
        action = action.reshape(-1, *space.shape or ())
        if not isinstance(space, spaces.Box):
            return action
        low, high = (
            torch.tensor(end.astype(np.promote_types(end.dtype, np.float32))) for end in (space.low, space.high)
        )
        action = action.to(low.dtype)
        return (low + (action + 1) * ((high - low) / 2) if is_squashed else action).maximum(low).minimum(high)


class StatefulActor(Actor):
    """That of a :class:`RecurrentPolicy` or a :class:`SpikingPolicy`."""

    def __init__(self, policy: RecurrentPolicy) -> None:
        super().__init__(policy)
        self.core, self.action_space = self.policy.actor_core, policy.action_space
        self.observation_space = policy.actor_space
        masking = int(policy.masking)
        observes_masks = has_mask_key(policy.observation_space) and not isinstance(self.action_space, spaces.Box)
        self.uses_masks = masking == MASKING_ON or (observes_masks and masking != MASKING_OFF)

    def act(self, obs: Any, state: State, starts: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        output = self.policy.unroll_actor(self.policy.actor_features(obs), state, starts, mask)
        action, space = self._fitted(output.distribution.mode(), self.policy.squash_output), self.action_space
        if not isinstance(space, spaces.Box):
            first = torch.tensor(np.asarray(getattr(space, "start", 0), space.dtype))
            action = (action + first.long()).to(first.dtype)
        return action, output.state

    def predict(self, obs: Any, state: Any, starts: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        return self.policy.predict(obs, state, starts, True, mask)


class StatelessActor(Actor):
    """That of a spiking policy for one of SB3's own algorithms."""

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__(policy)
        self.core, self.action_space = self.policy.actor_core, policy.action_space
        self.observation_space = policy.observation_space

    def act(self, obs: Any, state: State, starts: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        if isinstance(self.policy, PopSANSACPolicy):  # SB3's distribution checks values, which cannot be traced
            action = self.policy.actor.get_action_dist_params(obs)[0].tanh()
        else:
            action = self.policy._predict(obs, deterministic=True)
        return self._fitted(action, self.policy.squash_output), ()

    def predict(self, obs: Any, state: Any, starts: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        return self.policy.predict(obs, deterministic=True)[0], ()


def actor_of(model: BaseAlgorithm | BasePolicy, agent: str | None) -> Actor:
    policy = model.policy if isinstance(model, BaseAlgorithm) else model
    if agent is not None:
        raise ValueError(f"agent={agent!r} is only for MADDPG and MATD3, but got {type(model).__name__}. Leave it out.")
    if isinstance(policy, RecurrentPolicy):
        return StatefulActor(policy)
    if isinstance(policy, PopSANPolicy | PopSANTD3Policy | PopSANSACPolicy | SpikingDQNPolicy):
        return StatelessActor(policy)
    raise ValueError(
        f"Only a model with one of sb3-stateful's policies can be exported, but got {type(policy).__name__}. "
        "For a saved model, or one with sb3-contrib's LSTM policy, export what StatefulPPO.load(path) returns."
    )
