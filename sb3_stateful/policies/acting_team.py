"""Acting as a team, whatever its networks are."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_stateful._values import flag
from sb3_stateful.compat.versions import stamp_format_version
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.states import state_from_arrays, state_to_arrays
from sb3_stateful.envs.games import SoloGame, rebuild
from sb3_stateful.envs.normalization import Normalizer
from sb3_stateful.envs.spaces import check_observation_space
from sb3_stateful.envs.team import Agent, TeamObservation, given_mask
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.networks.actor import Actor
from sb3_stateful.networks.features import preprocess
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.predict import DroppedStateWatch, refuse_reset_pair, start_flags


class ActingTeam(Picklable, BasePolicy):
    """A subclass builds the networks, and writes ``agent_states``, ``choose`` and ``agent_actor``.

    :param game: The agents and how the env presents them, from ``games.describe``.
    :param arguments: The subclass's other arguments, which ``save`` keeps.
    """

    has_memory: bool
    squashes = True
    """Whether a Box action is the tanh of an actor's output, or else that output clipped."""
    masked: Tensor
    """``[N]``: 1 for each agent that has had an action ruled out by a mask in training."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        game: dict[str, Any],
        share_parameters: bool | Sequence[Collection[Agent]],
        **arguments: Any,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.game = rebuild(game)
        self.team, self.is_solo = self.game.team, isinstance(self.game, SoloGame)
        self.leaders = self.team.leaders(share_parameters)
        self._arguments = {"game": game, "share_parameters": share_parameters, **arguments}
        self.masked = nn.Buffer(torch.zeros(self.team.n_agents))
        self._unmasked_columns, self._dropped_state = np.ones(self.team.mask_width, bool), DroppedStateWatch()
        stamp_format_version(self)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return spaces | {"lr_schedule": self._dummy_schedule} | self._arguments

    @property
    def device(self) -> torch.device:
        return self.masked.device

    def agent_states(self, n_envs: int) -> list[State]:
        """The initial state of each agent's actor."""
        raise NotImplementedError

    def choose(
        self, observed: TeamObservation, state: State, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, State]:
        """The joint actions, and the next :meth:`actor_state`. ``starts`` is bool ``[1, B]``."""
        raise NotImplementedError

    def agent_actor(self, agent: Agent, normalizer: Normalizer | None) -> Core:
        """See :meth:`MADDPG.agent_actor`. ``normalizer`` is that agent's own."""
        raise NotImplementedError

    def copy_of_actor(self, agent: Agent, normalizer: Normalizer | None) -> Core:
        """:meth:`agent_actor`, with the whole team's ``normalizer``."""
        own = None if normalizer is None else normalizer.of(self.team.member(agent).features)
        return self.agent_actor(agent, own).to(self.device).eval()

    def actor_state(self, n_envs: int) -> State:
        """Each agent's state in turn, in the order of ``team.agents``."""
        return tuple(part for state in self.agent_states(n_envs) for part in state)

    def note_masks(self, masks: np.ndarray) -> None:
        """Keep :attr:`masked` up to date with a step's masks, ``[B, mask_width]``."""
        if not masks[:, self._unmasked_columns].all():
            for index, member in enumerate(self.team.members):
                if not masks[:, member.masks].all():
                    self.masked[index], self._unmasked_columns[member.masks] = 1, False

    def warn_of_missing_masks(self, agents_without: Iterable[Agent], remedy: str) -> None:
        for agent in agents_without:
            if self.masked[self.team.index(agent)]:
                warnings.warn(
                    f"Agent {agent!r} was trained with action masks, but got none, so it may choose an illegal "
                    f"action. {remedy}",
                    stacklevel=4,
                )

    def decide(
        self, observed: TeamObservation, state: tuple[np.ndarray, ...] | None, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """:meth:`choose` on a user's state."""
        n_envs = len(observed.features)
        starts, last_state = start_flags(episode_start, n_envs), state_from_arrays(state, self.actor_state(n_envs))
        actions, new_state = self.choose(observed, last_state, starts, flag("deterministic", deterministic))
        self._dropped_state.observe(state is None and self.has_memory and not starts.all())
        return actions, state_to_arrays(new_state)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """See :meth:`MADDPG.predict`."""
        refuse_reset_pair(observation)
        observed, is_batch = self.game.parse(observation, action_masks)
        if self.is_solo and action_masks is None and not has_mask_key(self.observation_space):
            self.warn_of_missing_masks(self.team.agents, "Pass action_masks, or use sb3_stateful.evaluate_policy.")
        joint_actions, state = self.decide(observed, state, episode_start, deterministic)
        actions = self.game.env_actions(joint_actions)
        return actions if is_batch else actions[0], state

    def predict_agents(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any],
        state: tuple[np.ndarray, ...] | None,
        deterministic: bool,
        agents: Iterable[Agent] | None,
        normalizer: Normalizer | None,
    ) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
        """See :meth:`MADDPG.predict_agents`."""
        if not isinstance(observations, Mapping):
            raise ValueError(
                f"predict_agents takes a dict of observations by agent, but got a {type(observations).__name__}. "
                "Unpack what reset() returns: observations, infos = env.reset()."
            )
        acting = self.team.who_acts(observations, infos, agents, is_first_step=state is None)
        observed = self.team.unpack(self.team.pack(observations, infos, acting)[None]).normalized(normalizer)
        unmasked = (agent for agent in acting if given_mask(observations[agent], infos.get(agent)) is None)
        self.warn_of_missing_masks(unmasked, "Pass the infos.")
        joint_actions, state = self.decide(observed, state, None, deterministic)
        return self.team.actions_of(joint_actions[0], acting), state

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        raise NotImplementedError("A team may have state and masks. Call predict.")

    def as_actor(self, agent: Agent | None = None, normalizer: Normalizer | None = None) -> Actor:
        """One agent's actor. With the team's ``normalizer``, it takes raw observations."""
        if agent is None and self.team.n_agents > 1:
            raise ValueError(
                f"Each agent of a team has its own actor. Choose one with agent=, from {self.team.agents}."
            )
        return _Actor(self, self.team.agents[0] if agent is None else agent, normalizer)


class _Actor(Actor):
    def __init__(self, policy: ActingTeam, agent: Agent, normalizer: Normalizer | None) -> None:
        self._policy, self._agent, self._normalizer = policy, agent, normalizer
        self.core = policy.copy_of_actor(agent, normalizer).requires_grad_(False)
        self.observation_space, self.action_space = policy.team.spaces[agent]
        check_observation_space(self.observation_space)
        index = policy.team.index(agent)
        gets_masks = bool(policy.masked[index]) or has_mask_key(self.observation_space)
        self.uses_masks = gets_masks and not isinstance(self.action_space, spaces.Box)
        n_parts = list(map(len, policy.agent_states(1)))
        self._own_parts = slice(sum(n_parts[:index]), sum(n_parts[: index + 1]))

    def features(self, obs: Any) -> Tensor:
        obs = preprocess(obs, self.observation_space, normalize_images=True)
        return torch.cat([part.flatten(1) for part in (obs.values() if isinstance(obs, dict) else [obs])], 1)

    def __call__(self, obs: Any, starts: Tensor, masks: Tensor | None, state: State) -> tuple[Tensor, State]:
        outputs, state, _ = self.core.unroll(self.features(obs).unsqueeze(0), state, starts.unsqueeze(0))
        if isinstance(self.action_space, spaces.Box):
            means, squashes = outputs[0, :, : math.prod(self.action_space.shape)], self._policy.squashes
            return self._env_actions(means.tanh() if squashes else means, squashes), state
        logits = outputs[0] if masks is None else torch.where(masks, outputs[0], -math.inf)
        choices = [axis.argmax(1) for axis in logits.split(MaskLayout(self.action_space).sizes, 1)]
        return self._env_actions(torch.stack(choices, 1), is_squashed=False), state

    def predict(self, obs: Any, starts: np.ndarray, masks: np.ndarray | None, state: Any) -> tuple[np.ndarray, Any]:
        """What ``predict_agents`` does, for a batch of envs in which only this agent acts."""
        team, agent, rows = self._policy.team, self._agent, []
        for env in range(len(starts)):
            own = {key: part[env] for key, part in obs.items()} if isinstance(obs, dict) else obs[env]
            rows.append(team.pack({agent: own}, {} if masks is None else {agent: {MASK_KEY: masks[env]}}, [agent]))
        observed = team.unpack(np.array(rows)).normalized(self._normalizer)
        team_state = list(state_to_arrays(self._policy.actor_state(len(starts))))
        if state is not None:
            team_state[self._own_parts] = state
        joint_actions, state = self._policy.decide(observed, tuple(team_state), starts, True)
        return np.array([team.actions_of(each, [agent])[agent] for each in joint_actions]), state[self._own_parts]
