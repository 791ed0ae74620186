"""The deterministic actor of each family of policies, behind one interface."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from sb3_stateful.cores import Core, State
from sb3_stateful.maddpg.normalize import Normalizer
from sb3_stateful.maddpg.policy import TeamPolicy
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.policies.features import check_observation_space, preprocess
from sb3_stateful.policies.popsan import PopSANPolicy, PopSANSACPolicy, PopSANTD3Policy, SpikingDQNPolicy
from sb3_stateful.policies.recurrent import MASKING_OFF, MASKING_ON, RecurrentPolicy

Model = BaseAlgorithm | BasePolicy


class Actor:
    """A copy of a policy on the CPU, so that exporting leaves the model as it was."""

    core: Core
    observation_space: spaces.Space
    """Only the keys that the actor reads."""
    action_space: spaces.Space
    uses_masks = False

    def __init__(self, policy: BasePolicy) -> None:
        self.policy: Any = copy.deepcopy(policy).cpu().eval().requires_grad_(False)

    def act(self, obs: Any, state: State, starts: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        """What is traced: one step to the env's action. ``starts`` is bool ``[1, B]``."""
        raise NotImplementedError

    def predict(self, obs: Any, state: Any, starts: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """What the file is checked against: the same step by the route that users take."""
        raise NotImplementedError

    def own_state(self, state: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The parts of :meth:`predict`'s state that the file carries."""
        return state

    def _env_action(self, action: Tensor, is_squashed: bool) -> Tensor:
        """Turn choices counted from 0, or continuous values, into members of the action space."""
        space = self.action_space
        action = action.reshape(-1, *space.shape or ())
        if not isinstance(space, spaces.Box):
            first = torch.tensor(np.asarray(getattr(space, "start", 0), space.dtype))
            return (action + first.long()).to(first.dtype)
        dtype = np.promote_types(space.dtype, np.float32)
        low, high = torch.tensor(space.low.astype(dtype)), torch.tensor(space.high.astype(dtype))
        action = action.to(low.dtype)
        return (low + (action + 1) * ((high - low) / 2) if is_squashed else action).maximum(low).minimum(high)


class StatefulActor(Actor):
    """That of a :class:`RecurrentPolicy` or a :class:`SpikingPolicy`."""

    def __init__(self, policy: RecurrentPolicy) -> None:
        super().__init__(policy)
        self.core, self.action_space = self.policy.actor_core, policy.action_space
        self.observation_space, masking = policy.actor_space, int(policy.masking)
        observes_masks = has_mask_key(policy.observation_space) and not isinstance(self.action_space, spaces.Box)
        self.uses_masks = masking == MASKING_ON or (observes_masks and masking != MASKING_OFF)

    def act(self, obs: Any, state: State, starts: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        output = self.policy.unroll_actor(self.policy.actor_features(obs), state, starts, mask)
        return self._env_action(output.distribution.mode(), self.policy.squash_output), output.state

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
        return self._env_action(action, self.policy.squash_output), ()

    def predict(self, obs: Any, state: Any, starts: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        return self.policy.predict(obs, deterministic=True)[0], ()


class TeamMember(Actor):
    """That of one agent of :class:`MADDPG` or :class:`MATD3`.

    :param normalizer: The whole team's.
    """

    def __init__(self, policy: TeamPolicy, agent: Any, normalizer: Normalizer | None) -> None:
        super().__init__(policy)
        self.agent, self.normalizer, self.index = agent, normalizer, policy.team.index(agent)
        self.core = self.policy.agent_actor(agent, normalizer).requires_grad_(False)
        self.observation_space, self.action_space = policy.team.spaces[agent]
        check_observation_space(self.observation_space)
        gets_masks = bool(self.policy.masked[self.index]) or has_mask_key(self.observation_space)
        self.uses_masks = gets_masks and not isinstance(self.action_space, spaces.Box)

    def act(self, obs: Any, state: State, starts: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        obs = preprocess(obs, self.observation_space, normalize_images=True)
        x = torch.cat([part.flatten(1) for part in (obs.values() if isinstance(obs, dict) else [obs])], 1)
        outputs, state, _ = self.core.unroll(x.unsqueeze(0), state, starts)
        if isinstance(self.action_space, spaces.Box):
            return self._env_action(outputs[0].tanh(), is_squashed=True), state
        logits = outputs[0] if mask is None else torch.where(mask, outputs[0], -math.inf)
        choices = [axis.argmax(1) for axis in logits.split(MaskLayout(self.action_space).sizes, 1)]
        return self._env_action(torch.stack(choices, 1), is_squashed=False), state

    def predict(self, obs: Any, state: Any, starts: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """What ``predict_agents`` does, for a batch of worlds in which only this agent acts."""
        team, agent, rows = self.policy.team, self.agent, []
        for world in range(len(starts)):
            own = {key: part[world] for key, part in obs.items()} if isinstance(obs, dict) else obs[world]
            rows.append(team.pack({agent: own}, {} if mask is None else {agent: {MASK_KEY: mask[world]}}, [agent]))
        seen = team.unpack(np.array(rows))
        if self.normalizer is not None:
            seen = seen._replace(features=self.normalizer(seen.features))
        commands, state = self.policy.decide(seen, state, starts, True)
        return np.array([team.actions_of(command, [agent])[agent] for command in commands]), state

    def own_state(self, state: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        n_parts = [
            actors.n_state_parts // len(actors.block) for actors in self.policy.actor for _ in range(len(actors.block))
        ]
        return state[sum(n_parts[: self.index]) :][: n_parts[self.index]]


def policy_of(model: Model) -> Any:
    return model.policy if isinstance(model, BaseAlgorithm) else model


def actor_of(model: Model, agent: Any, normalizer: Normalizer | None = None) -> Actor:
    policy = policy_of(model)
    if isinstance(policy, TeamPolicy):
        agents = policy.team.agents
        if agent is None and len(agents) > 1:
            raise ValueError(f"Each agent of a team has its own actor. Choose one with agent=, from {agents}.")
        return TeamMember(policy, agents[0] if agent is None else agent, normalizer)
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
