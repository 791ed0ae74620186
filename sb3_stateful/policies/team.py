"""The policy of a game: one of the user's class for each group of agents that share parameters."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._finite import check_finite
from sb3_stateful._values import flag, is_none
from sb3_stateful.compat.upgrade import built_policy
from sb3_stateful.compat.versions import stamp_format_version
from sb3_stateful.cores import State
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.states import TeamState, env_on_axis_0, state_from_arrays, state_to_arrays, where
from sb3_stateful.envs.actions import ActionMap
from sb3_stateful.envs.games import Game, Observed
from sb3_stateful.envs.groups import ID_WIDTH, Group
from sb3_stateful.envs.rows import columns_of
from sb3_stateful.envs.team import Agent, Team, given_mask
from sb3_stateful.networks.critic_inputs import CriticInputs
from sb3_stateful.networks.inference import act
from sb3_stateful.networks.modes import Modes
from sb3_stateful.networks.options import PolicyOptions, Role, Seat
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.predict import DroppedStateWatch, refuse_reset_pair, start_flags
from sb3_stateful.networks.row_features import with_id
from sb3_stateful.networks.sequences import SequenceOutput
from sb3_stateful.plans.planner import Planner
from sb3_stateful.policies import sequences
from sb3_stateful.policies.recurrent import RecurrentPolicy


def _structure_for(agent: Agent, team: Team, options: dict[str, Any]) -> dict[str, Any]:
    """The options that name parts of actions, each with only the entries that are about this agent's."""
    given = PolicyOptions.structure_in(options)
    if team.depends_on and given.depends_on not in ({}, team.depends_on):
        raise ValueError(
            f"The policy has depends_on={given.depends_on}, but the MultiAgentEnv has {team.depends_on}. Give it only "
            "to the second."
        )
    named = {"depends_on": given.depends_on or team.depends_on, "points_at": given.points_at}
    return {option: team.for_agent(option, by_part, agent) for option, by_part in named.items() if by_part}


class _Recipe(NamedTuple):
    policy_class: Any
    options: dict[str, Any]
    defaults: Mapping[str, Any]

    @property
    def has_ids(self) -> bool:
        given = self.options.get("agent_ids")
        return flag("agent_ids", self.defaults.get("agent_ids", False) if is_none(given) else given)


def _recipes(team: Team, *parts: Any) -> list[_Recipe]:
    """Each agent's, from those of a :class:`_Recipe`, or from dicts of them by agent."""
    if not isinstance(parts[0], dict):
        return [_Recipe(*parts)] * team.n_agents
    return [_Recipe(*(part[str(agent)] for part in parts)) for agent in team.agents]


class TeamPolicy(Picklable):
    """
    :param game: From :meth:`Game.as_data`.
    :param policy_class: If it is a dict by each agent's name as a string, so are ``options`` and ``role.defaults``.
    :param options: The ``policy_kwargs`` of ``policy_class``.
    """

    groups: Any
    """A ``policy_class`` for each entry of :attr:`layout`."""
    masked: Tensor
    """``[n_agents]``: 1 for each agent that has had an action ruled out by a mask in training."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        game: dict[str, Any],
        policy_class: Any,
        options: dict[str, Any],
        role: Role,
        share_parameters: bool | Sequence[Collection[Agent]],
        centralized_critic: bool,
    ) -> None:
        super().__init__(observation_space, action_space)
        self._arguments = {"game": game, "policy_class": policy_class, "options": options, "role": role}
        self._arguments |= {"share_parameters": share_parameters, "centralized_critic": centralized_critic}
        self.game = Game.from_data(game)
        self.team = team = self.game.team
        recipes = _recipes(team, policy_class, options, role.defaults)
        self.layout = [Group(team, each, recipes[each[0]].has_ids) for each in team.groups(share_parameters, recipes)]
        self.critic_inputs = None
        if role.critic == "q":
            self.critic_inputs = CriticInputs(team, [group.agents for group in self.layout])
            role = role._replace(n_context=self.critic_inputs.n_context, has_normalizer=False)
        has_view = role.critic == "q" or (centralized_critic and (team.n_agents > 1 or team.state_space is not None))
        view = team.seen_by_critics()[1] if has_view else []
        has_spikes = any(recipe.policy_class._spiking for recipe in recipes)
        self.groups = nn.ModuleList()
        for group in self.layout:
            n_identities = len(group.agents) if role.critic == "v" and has_view and len(group.agents) > 1 else 0
            seat = Seat(view, team.state_space is not None, n_identities, group.ids.shape[1], has_spikes)
            agent = team.agents[group.agents[0]]
            cls, given, defaults = recipes[group.agents[0]]
            own = given | _structure_for(agent, team, given)
            policy = cls(*team.spaces[agent], lr_schedule, role=role._replace(seat=seat, defaults=defaults), **own)
            policy.spec.check_keys([member.observation_space for member in team.members])
            self.groups.append(policy)
        self.normalizer = self._shared_normalizer() if role.critic == "q" else None
        ids = [self.id_of(agent) or [0.0] * ID_WIDTH for agent in team.agents]
        self.ids = nn.Buffer(torch.tensor(ids), persistent=False)
        self.actions = ActionMap.joined([self.of(agent).head.actions for agent in team.agents])
        self.has_memory = any(self.actor_state(1, torch.device("cpu")))
        self.fixed: frozenset[Agent] = frozenset()
        """The agents that have a player, whose networks do not learn."""
        self.masked = nn.Buffer(torch.zeros(team.n_agents))
        self.planner = Planner()
        self._modes = Modes()
        self._is_unmasked = np.ones(team.mask_width, bool)
        self._dropped_state = DroppedStateWatch()
        stamp_format_version(self)

    def _shared_normalizer(self) -> Any:
        """Every Q critic reads all the features, so they are normalised once, each as its own agent's policy asks."""
        team = self.team
        specs = [policy.spec for policy in self.groups]
        tracked = team.columns_of(lambda *part: any(spec.normalizes(*part) for spec in specs))
        for agent, member in zip(team.agents, team.members, strict=True):
            tracked[member.features] = columns_of(self.of(agent).spec.normalizes, member.observation_space)
        spec = max(specs, key=lambda spec: bool(spec.options.normalize_observations))
        return spec.normalizer({None: tracked}) if tracked.any() else None

    _from_contents: Any = classmethod(built_policy)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return spaces | {"lr_schedule": self._dummy_schedule} | self._arguments

    @property
    def device(self) -> torch.device:
        return self.masked.device

    def of(self, agent: Agent) -> RecurrentPolicy:
        """The policy of that agent's group."""
        index = self.team.index(agent)
        return next(policy for policy, group in zip(self.groups, self.layout, strict=True) if index in group.agents)

    def id_of(self, agent: Agent) -> list[float]:
        """What its actor reads after its observation, which may be nothing."""
        index = self.team.index(agent)
        return next(group.ids[group.agents.index(index)].tolist() for group in self.layout if index in group.agents)

    def prepare(self) -> None:
        for policy in self.groups:
            policy.prepare()
        for name, weight in self.named_parameters():
            if weight.requires_grad and not name.startswith("groups."):
                raise ValueError(
                    f"No optimiser trains policy.{name}, since each group of agents learns by itself. Put the layer on "
                    "each policy in model.policy.groups."
                )

    def fix(self, agents: frozenset[Agent]) -> None:
        self.fixed = agents
        if self.critic_inputs is not None:
            self.critic_inputs.get_buffer("learns").copy_(torch.tensor([[a not in agents] for a in self.team.agents]))

    def set_training_mode(self, mode: bool) -> None:
        self._modes.set(self, mode)

    def reset_noise(self, n_envs: int = 1) -> None:
        for policy, group in zip(self.groups, self.layout, strict=True):
            policy.reset_noise(n_envs * len(group.agents))

    def initial_state(self, n_envs: int) -> TeamState:
        """That of training, in which V critics have their memory too."""
        pairs = zip(self.groups, self.layout, strict=True)
        states = tuple(policy.initial_state(n_envs * len(group.agents)) for policy, group in pairs)
        return TeamState(states, torch.zeros(n_envs, self.team.n_agents))

    def actor_state(self, n_envs: int, device: torch.device | None = None) -> list[State]:
        """That of ``predict``: each agent's own."""
        return [start_state(self.of(agent).actor_core, n_envs, device or self.device) for agent in self.team.agents]

    def tracked(self, features: Tensor) -> Tensor:
        return features

    def normalized(self, features: np.ndarray) -> np.ndarray:
        """The team's features as its groups read them."""
        if self.normalizer is None:
            return features
        return self.normalizer(torch.from_numpy(features).to(self.device)).numpy(force=True)

    def note_masks(self, masks: np.ndarray) -> None:
        """Keep :attr:`masked` up to date with a step's masks, ``[B, mask_width]``."""
        if not masks[:, self._is_unmasked].all():
            for index, member in enumerate(self.team.members):
                if not masks[:, member.masks].all():
                    self.masked[index] = 1
                    self._is_unmasked[member.masks] = False

    def require_learner(self, agent: Agent) -> None:
        if agent in self.fixed:
            raise ValueError(
                f"Agent {agent!r} is in fixed_agents, so its network is not trained, and its player needs the game's "
                "own observations. Use predict_agents, evaluate_agents or this package's evaluate_policy."
            )

    def evaluate_sequence(
        self,
        observations: Any,
        actions: Any = None,
        state: Any = None,
        episode_starts: Any = None,
        action_masks: Any = None,
        *,
        agent: Agent,
    ) -> SequenceOutput:
        """:meth:`RecurrentPolicy.evaluate_sequence`, for one agent's own observations, actions and moves.

        The values are ``None`` if its critic reads the whole game.
        """
        policy = self.of(agent)
        policy.masking.copy_(self.masked[self.team.index(agent)])

        def as_input(obs: Any) -> Any:
            rows: Any = policy.as_input(obs)
            if self.normalizer is not None:
                columns = self.team.member(agent).features
                rows = self.normalizer(nn.functional.pad(rows, (columns.start, 0)))[:, columns]
            return with_id(rows, self.id_of(agent))

        return sequences.evaluate(policy, as_input, observations, actions, state, episode_starts, action_masks)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Act on one joint observation, or on one for each env."""
        refuse_reset_pair(observation, self.observation_space)
        if isinstance(observation, dict):
            raise ValueError("predict takes a MultiAgentEnv's observation. Give PettingZoo's dicts to predict_agents.")
        if action_masks is not None:
            raise ValueError("A MultiAgentEnv's observation already holds the masks. Leave out action_masks.")
        for agent in self.fixed:
            self.require_learner(agent)
        rows: Any = np.array(observation, self.team.dtype)
        if rows.ndim not in (1, 2) or rows.shape[-1] != self.team.row_width:
            raise ValueError(
                f"The observation must have shape ({self.team.row_width},) or (n_envs, {self.team.row_width}), but got "
                f"{rows.shape}. Wrap the game in a MultiAgentEnv with the options that training used."
            )
        check_finite("observation", np.atleast_2d(rows))
        actions, state = self.decide(self.game.observe(np.atleast_2d(rows)), state, episode_start, deterministic)
        return actions if rows.ndim == 2 else actions[0], state

    def observe_agents(
        self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any], acting: Iterable[Agent]
    ) -> Observed:
        """PettingZoo's dicts as a batch of one."""
        for agent in acting:
            lacks_mask = agent in observations and given_mask(observations[agent], infos.get(agent)) is None
            if lacks_mask and agent not in self.fixed and self.masked[self.team.index(agent)]:
                raise ValueError(
                    f"Agent {agent!r} was trained with action masks, but got none, so it could choose an illegal "
                    "action. Pass the infos, which hold its action_mask."
                )
        whole = {
            agent: self.of(agent).completed(observations[agent]) for agent in observations.keys() & self.team.agents
        }
        return self.game.observe(self.team.pack(whole, infos, list(acting))[None])

    def decide(
        self, observed: Observed, state: tuple[np.ndarray, ...] | None, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The env's joint actions, and the next state. The state holds each agent's parts in turn."""
        if self.training:
            self.set_training_mode(False)
        n_envs = len(observed.acting)
        starts = start_flags(episode_start, n_envs)
        deterministic = flag("deterministic", deterministic)
        initial = self.actor_state(n_envs)
        parts = iter(state_from_arrays(state, sum(initial, ())))
        # An agent that waits while its episode starts must forget the last one all the same.
        states = [where(starts[0], fresh, tuple(next(parts) for _ in fresh)) for fresh in initial]
        features = self.normalized(observed.observations)
        actions = np.zeros((n_envs, self.team.n_axes), np.float32)
        for policy, group in zip(self.groups, self.layout, strict=True):
            if not (movers := group.columns(observed.acting)).any():
                continue
            by_part = zip(*(states[agent] for agent in group.agents), strict=True)
            last = tuple(torch.stack(each, 1).flatten(0, 1) for each in by_part)
            inputs = list(state_to_arrays(last)), np.zeros((1, len(movers)), bool), group.masks(observed.masks)
            chosen, *arrays = act(policy, group.observations(features), *inputs, deterministic)
            group.write(actions, chosen)
            new = where(movers, env_on_axis_0(list(map(torch.from_numpy, arrays)), last), last)
            for position, agent in enumerate(group.agents):
                states[agent] = tuple(part[position :: len(group.agents)] for part in new)
        self._dropped_state.observe(state is None and self.has_memory and not starts.all())
        return self.actions.to_env(actions), state_to_arrays(sum(states, ()))

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        raise NotImplementedError("A team may have state and masks. Call predict.")
