"""The networks of an on-policy team: one of PPO's policies for each group of agents that share parameters."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_stateful._options import warn_of_no_effect
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.chain import Chain, preceded
from sb3_stateful.cores.states import TeamState, env_on_axis_0, state_to_arrays, where
from sb3_stateful.envs.actions import Actions, DiscreteActions
from sb3_stateful.envs.normalization import Normalizer, NormalizingLayer
from sb3_stateful.envs.team import Agent, Team, TeamObservation, flat_space, width
from sb3_stateful.networks.inference import act
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.team_features import PartsExtractor, channels_first, game_parts, needs_extractor
from sb3_stateful.policies.acting_team import ActingTeam
from sb3_stateful.policies.recurrent import RecurrentPolicy

_EXTRACTOR = ("features_extractor_class", "features_extractor_kwargs")


class Group:
    """Agents that share a policy. Its batch has a *column* for each env and, within that, for each of them.

    The policy's observation is ``"own"``, and for a centralised critic ``"game"``, which says who it is if need be.
    """

    def __init__(self, team: Team, agents: list[int], is_centralized: bool) -> None:
        self.agents, self.members = agents, [team.members[agent] for agent in agents]
        self._own, self._masks, self.decoded = (
            np.array([np.r_[getattr(member, part)] for member in self.members], int)
            for part in ("features", "masks", "decoded")
        )
        self.space = spaces.Dict([("own", flat_space(self.members[0].observation_space))])
        self._game, self._identities = team.seen_by_critics()[0], np.eye(len(agents), dtype=np.float32)
        self._identities = self._identities[:, : len(agents) * (len(agents) > 1)]
        if is_centralized and (team.n_agents > 1 or team.state_space is not None):
            self.space["game"] = spaces.Box(-np.inf, np.inf, (width(self._game) + self._identities.shape[1],))

    def columns(self, by_agent: np.ndarray) -> np.ndarray:
        """From ``[n_envs, N]`` to ``[n_columns]``."""
        return by_agent[:, self.agents].ravel()

    def own(self, features: np.ndarray) -> dict[str, np.ndarray]:
        return {"own": features[:, self._own].reshape(-1, self._own.shape[1])}

    def observations(self, features: np.ndarray) -> dict[str, np.ndarray]:
        if "game" not in self.space.spaces:
            return self.own(features)
        game = features[:, self._game].repeat(len(self.agents), 0), np.tile(self._identities, (len(features), 1))
        return self.own(features) | {"game": np.concatenate(game, 1)}

    def masks(self, masks: np.ndarray) -> np.ndarray | None:
        return masks[:, self._masks].reshape(-1, self._masks.shape[1]) if self._masks.size else None

    def write(self, joint_actions: np.ndarray, env_actions: np.ndarray) -> None:
        joint_actions[:, self.decoded] = env_actions.reshape(len(joint_actions), *self.decoded.shape)


class PPOTeamPolicy(ActingTeam):
    """:class:`MAPPO` builds this, with a ``policy_class`` for each :class:`Group`.

    :param options: That class's ``policy_kwargs``.
    """

    networks: Any
    """One policy for each of :attr:`groups`."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        game: dict[str, Any],
        policy_class: type[RecurrentPolicy],
        options: dict[str, Any],
        share_parameters: bool | Sequence[Collection[Agent]],
        centralized_critic: bool,
    ) -> None:
        arguments = {"policy_class": policy_class, "options": options, "centralized_critic": centralized_critic}
        super().__init__(observation_space, action_space, game, share_parameters, **arguments)
        members = ([i for i, each in enumerate(self.leaders) if each == leader] for leader in sorted(set(self.leaders)))
        self.groups = [Group(self.team, agents, centralized_critic) for agents in members]
        self.networks = nn.ModuleList(
            policy_class(group.space, _choices(group.members[0].actions), lr_schedule, **self._options_for(group))
            for group in self.groups
        )
        self.has_memory, self.squashes = any(self.agent_states(1)), any(each.squash_output for each in self.networks)

    def _options_for(self, group: Group) -> dict[str, Any]:
        """The user's options, with their features extractor moved inside one that takes flat observations."""
        options, space = dict(self._arguments["options"]), group.members[0].observation_space
        if unfit := sorted({"critic_only_keys", "normalize_images"} & options.keys()):
            raise ValueError(f"MAPPO does not take {unfit}. What only critics may see belongs in the game's state().")
        spec = NetworkSpec("MAPPO", options, options, self._arguments["policy_class"]._spiking)
        if spec.options.get("normalize_observations") and self.team.is_pixel().any():
            raise ValueError("normalize_observations is not for games with images, which are scaled already.")
        if isinstance(group.members[0].actions, DiscreteActions):
            options = {name: value for name, value in options.items() if name not in ("use_sde", "squash_output")}
        chosen = {name: options.pop(name) for name in _EXTRACTOR if name in options}
        if for_pixels := spec.actor_extractor(shaped := channels_first(space)):
            options["core_kwargs"] = {"input_shape": shaped.shape} | options["core_kwargs"]
        parts = {"own": [(space, chosen | for_pixels)], "game": game_parts(self.team, chosen)}
        if any(needs_extractor(*part) for key in group.space for part in parts[key]):
            options |= dict(zip(_EXTRACTOR, (PartsExtractor, {"parts": parts}), strict=True))
        elif chosen.get("features_extractor_kwargs"):
            warn_of_no_effect("features_extractor_kwargs", "every agent's observation is only flattened")
        return options | {"critic_only_keys": [key for key in group.space if key != "own"]}

    def optimize_new_parameters(self) -> None:
        for network in self.networks:
            network.optimize_new_parameters()

    def reset_noise(self, n_envs: int = 1) -> None:
        for group, network in zip(self.groups, self.networks, strict=True):
            if network.use_sde:
                network.reset_noise(n_envs * len(group.agents))

    def initial_state(self, n_envs: int) -> TeamState:
        """That of training, in which the critics have their memory too."""
        pairs = zip(self.groups, self.networks, strict=True)
        states = tuple(network.initial_state(n_envs * len(group.agents)) for group, network in pairs)
        return TeamState(states, torch.zeros(n_envs, self.team.n_agents))

    def _network_of(self, agent: int) -> RecurrentPolicy:
        return self.networks[sorted(set(self.leaders)).index(self.leaders[agent])]

    def agent_states(self, n_envs: int) -> list[State]:
        cores = (self._network_of(agent).actor_core for agent in range(self.team.n_agents))
        return [start_state(core, n_envs, self.device) for core in cores]

    def choose(
        self, observed: TeamObservation, state: State, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, State]:
        self.set_training_mode(False)
        n_envs, parts, initial = starts.shape[1], iter(state), self.agent_states(starts.shape[1])
        # An agent that waits while its episode starts must forget the last one all the same.
        states = [where(starts[0], fresh, tuple(next(parts) for _ in fresh)) for fresh in initial]
        joint_actions = np.zeros((n_envs, self.team.members[-1].decoded.stop), np.float32)
        for group, network in zip(self.groups, self.networks, strict=True):
            if not observed.acting[:, group.agents].any():
                continue
            last = tuple(
                torch.stack(each, 1).flatten(0, 1) for each in zip(*(states[i] for i in group.agents), strict=True)
            )
            goes_on = np.zeros((1, n_envs * len(group.agents)), bool)
            own, masks = group.own(observed.features), group.masks(observed.masks)
            actions, *arrays = act(network, own, list(state_to_arrays(last)), goes_on, masks, deterministic)
            group.write(joint_actions, network.env_actions(actions))
            new = where(group.columns(observed.acting), env_on_axis_0(list(map(torch.from_numpy, arrays)), last), last)
            for position, agent in enumerate(group.agents):
                states[agent] = tuple(part[position :: len(group.agents)] for part in new)
        return joint_actions, tuple(part for each in states for part in each)

    def set_training_mode(self, mode: bool) -> None:
        if any(network.training != mode for network in self.networks):
            self.train(mode)

    def agent_actor(self, agent: Agent, normalizer: Normalizer | None) -> Core:
        network = copy.deepcopy(self._network_of(self.team.index(agent)))
        core, size = network.actor_core, width(self.team.member(agent).features)
        head = nn.Sequential(*network.mlp_extractor.policy_net, network.action_net)
        n_outputs = self.team.member(agent).actions.width
        extractor = network.pi_features_extractor
        return preceded(
            Chain(core.input_size, None, core, head, n_outputs, network.skip_connection),
            size,
            normalizer and NormalizingLayer(normalizer),
            None if network.normalizer is None else network.normalizer.parts[0],
            extractor.nets[0] if isinstance(extractor, PartsExtractor) else None,
        )


def _choices(actions: Actions) -> spaces.Space:
    """The flat space whose members are an agent's part of the joint action."""
    if not isinstance(actions, DiscreteActions):
        return spaces.Box(actions.low, actions.high)
    if isinstance(actions.space, spaces.Discrete):
        return actions.space
    return spaces.MultiDiscrete(actions.layout.sizes, start=np.rint(actions.low + 0.5))
