"""The networks of a whole team, and acting with them."""

import copy
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._saving import stamp_format_version
from sb3_stateful.cores import Core, State
from sb3_stateful.maddpg.actors import BlockActors, joined
from sb3_stateful.maddpg.architecture import Architecture
from sb3_stateful.maddpg.batch import Batch
from sb3_stateful.maddpg.critics import CriticInputs, Critics
from sb3_stateful.maddpg.games import SoloGame, rebuild
from sb3_stateful.maddpg.normalize import Normalizer
from sb3_stateful.maddpg.team import Agent, Seen
from sb3_stateful.masking.layout import has_mask_key
from sb3_stateful.policies.predict import (
    DroppedStateWatch,
    refuse_reset_pair,
    start_flags,
    state_from_arrays,
    state_to_arrays,
)


class TeamPolicy(BasePolicy):
    """Every agent's actor and critics, and their targets. :class:`MADDPG` builds it, whichever policy it is given.

    :param game: The agents and how the env presents them, from ``games.describe``.
    :param name: ``"MlpPolicy"``, ``"RecurrentPolicy"`` or ``"SpikingPolicy"``.
    :param options: That policy's ``policy_kwargs``.
    """

    actor: Any
    """One :class:`BlockActors` for each of the team's blocks."""
    critic: Any
    """One :class:`Critics` for each twin."""
    masked: Tensor
    """bool ``[N]``: set for each agent that has had an action ruled out by a mask in training."""
    shares: Tensor
    """``[N]``: each agent's weight in the loss, so that a shared network follows the mean of its agents' gradients."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        game: dict[str, Any],
        name: str,
        options: dict[str, Any],
        share_parameters: bool | Sequence[Collection[Agent]],
        n_critics: int,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.game = rebuild(game)
        self.team = self.game.team
        self._arguments: dict[str, Any] = {"game": game, "name": name, "options": options}
        self._arguments |= {"share_parameters": share_parameters, "n_critics": n_critics}
        architecture, leaders = Architecture(name, options), self.team.leaders(share_parameters)
        self.actor = nn.ModuleList(BlockActors(b, leaders[b.agents], architecture) for b in self.team.blocks)
        self.has_memory = any(actors.n_state_parts for actors in self.actor)
        critic_has_memory = self.has_memory and options.get("enable_critic_lstm", True)
        self.critic_inputs = CriticInputs(self.team, leaders, critic_has_memory)
        self.critic = nn.ModuleList(Critics(self.critic_inputs, leaders, architecture) for _ in range(n_critics))
        self.actor_target, self.critic_target = (
            copy.deepcopy(networks).requires_grad_(False) for networks in (self.actor, self.critic)
        )
        self.actor_optimizer = architecture.optimizer(self.actor, lr_schedule(1))
        self.critic_optimizer = architecture.optimizer(self.critic, lr_schedule(1))
        self.shares = nn.Buffer(torch.tensor([1 / leaders.count(leader) for leader in leaders]), persistent=False)
        self.masked = nn.Buffer(torch.zeros(self.team.n_agents, dtype=torch.bool))
        self._unmasked_columns = np.ones(self.team.mask_width, bool)
        stamp_format_version(self)
        self._dropped_state = DroppedStateWatch()
        self.eval()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return spaces | {"lr_schedule": self._dummy_schedule} | self._arguments

    @property
    def device(self) -> torch.device:
        return self.shares.device

    def set_training_mode(self, mode: bool) -> None:
        """Targets stay in evaluation mode. Only cores can hold layers that care, so only they are visited."""
        if mode != self.training:
            self.training = mode
            for networks in (*self.actor, *self.critic):
                if networks.cores is not None:
                    networks.cores.train(mode)

    def note_masks(self, masks: np.ndarray) -> None:
        """Keep :attr:`masked` up to date with a step's masks, ``[B, mask_width]``."""
        if not masks[:, self._unmasked_columns].all():
            for index, member in enumerate(self.team.members):
                if not masks[:, member.masks].all():
                    self.masked[index], self._unmasked_columns[member.masks] = True, False

    def warn_of_missing_masks(self, agents_without: Iterable[Agent], remedy: str) -> None:
        for agent in agents_without:
            if self.masked[self.team.index(agent)]:
                warnings.warn(
                    f"Agent {agent!r} was trained with action masks, but got none, so it may choose an illegal "
                    f"action. {remedy}",
                    stacklevel=3,
                )

    def initial_state(self, n_envs: int) -> State:
        """Each agent's state in turn, in the order of ``team.agents``."""
        with_cores = (actors.cores for actors in self.actor if actors.cores is not None)
        return tuple(part for cores in with_cores for part in cores.initial_state(n_envs, self.device))

    @torch.no_grad()
    def act(
        self, seen: Seen, state: State, starts: Tensor, deterministic: bool, at_random: bool = False
    ) -> tuple[np.ndarray, State]:
        """The encoded actions, ``[B, action_width]``, and the new state.

        :param starts: bool ``[1, B]``, set where an episode starts.
        :param at_random: Whether to choose uniformly among legal actions. The state still moves on.
        """
        self.set_training_mode(False)
        features, masks = (torch.tensor(part[None], device=self.device) for part in (seen.features, seen.masks))
        acting, chosen, new_state = torch.from_numpy(seen.acting.T), [], []
        for actors in self.actor:
            own_state, state = state[: actors.n_state_parts], state[actors.n_state_parts :]
            outputs, own_state = actors.step(features, own_state, starts, acting)
            kind, legal = actors.block.actions, actors.own(masks, actors.block.masks)
            chosen.append(kind.random(legal) if at_random else kind.encode(outputs, legal, not deterministic))
            new_state += own_state
        return joined(chosen)[0].numpy(force=True), tuple(new_state)

    def decide(
        self, seen: Seen, state: tuple[np.ndarray, ...] | None, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """:meth:`act` on a user's state, giving joint actions."""
        n_envs = len(seen.features)
        starts, last_state = start_flags(episode_start, n_envs), state_from_arrays(state, self.initial_state(n_envs))
        encoded, new_state = self.act(seen, last_state, starts, deterministic)
        self._dropped_state.observe(state is None and self.has_memory and not starts.all())
        return self.team.commands(encoded), state_to_arrays(new_state)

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
        seen, is_batch = self.game.parse(observation, action_masks)
        if isinstance(self.game, SoloGame) and action_masks is None and not has_mask_key(self.observation_space):
            self.warn_of_missing_masks(self.team.agents, "Pass action_masks, or use sb3_stateful.evaluate_policy.")
        commands, state = self.decide(seen, state, episode_start, deterministic)
        actions = self.game.env_actions(commands)
        return actions if is_batch else actions[0], state

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        raise NotImplementedError("A team may have state and masks. Call predict.")

    def agent_actor(self, agent: Agent, normalizer: Normalizer | None) -> Core:
        """See :meth:`MADDPG.agent_actor`. ``normalizer`` is the whole team's."""
        index = self.team.index(agent)
        actors = next(actors for actors in self.actor if index < actors.block.agents.stop)
        own = None if normalizer is None else normalizer.of(self.team.members[index].features)
        return actors.copy_of(index - actors.block.agents.start, own).to(self.device).eval()

    @torch.no_grad()
    def firing_rates(self, batch: Batch) -> dict[tuple[Agent, str], float]:
        """Spikes per neuron and tick, by agent and layer, over the rows in which that agent acted."""
        rates = {}
        by_agent = (spikes for actors in self.actor for spikes in actors.spikes(batch.now))
        for agent, spikes, weights in zip(self.team.agents, by_agent, batch.weights, strict=True):
            for name, layer in spikes.items():
                if weights.any():
                    rates[agent, name] = float((layer[batch.now.burn_in :].flatten(2).mean(2) * weights).sum())
        return rates
