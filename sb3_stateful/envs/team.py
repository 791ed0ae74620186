"""Who plays a game, and where each agent's numbers lie in the joint observation and the joint action."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_stateful.envs.actions import ActionMap, action_map, check_squashable
from sb3_stateful.envs.rows import columns_of, write_flat
from sb3_stateful.envs.spaces import check_action_space
from sb3_stateful.masking.layout import MASK_KEY
from sb3_stateful.masking.parts import names_in, require_part

Agent = Any
"""A name from the env's ``possible_agents``."""

SHARED_KEY = "common"  # PettingZoo lets an env put what belongs to no agent under this key.


@dataclasses.dataclass(frozen=True)
class Member:
    """One agent's spaces, and its columns in the team's features, masks, critics' actions and joint action."""

    observation_space: spaces.Space
    actions: ActionMap
    features: slice
    masks: slice
    encoded: slice
    axes: slice


class Team:
    """The layout of a game. A joint observation is one row: the *features*, a flag for each agent that acts, and masks.

    The features are each agent's flattened observation, and then the env's state. A flag or a mask's entry is set if it
    is above 0. ``VecNormalize`` subtracts a mean in [0, 1) and divides by a positive number, which keeps that true.

    :param agent_spaces: Each agent's observation space and action space.
    :param state_space: The space of the env's ``state()``, if critics are to read it.
    :param takes_turns: Whether an agent may wait between its moves.
    :param depends_on: The parts of actions whose masks may be tables, each with the part that the rows stand for.
    """

    def __init__(
        self,
        agent_spaces: Mapping[Agent, tuple[spaces.Space, spaces.Space]],
        state_space: spaces.Space | None = None,
        takes_turns: bool = False,
        depends_on: Mapping[str, str] | None = None,
    ) -> None:
        pairs = list(agent_spaces.values())
        self.agents = sorted(agent_spaces, key=lambda agent: pairs.index(agent_spaces[agent]))
        self.spaces = {agent: agent_spaces[agent] for agent in self.agents}
        self.state_space = state_space
        self.takes_turns = takes_turns
        self.depends_on = dict(depends_on or {})
        self.n_agents = len(self.agents)
        self.members: list[Member] = []
        ends = np.zeros(4, int)
        for agent, (observation_space, action_space) in self.spaces.items():
            check_action_space(action_space, f"Agent {agent!r}")
            actions = action_map(action_space, depends_on=self.for_agent("depends_on", self.depends_on, agent))
            n_features = _flat_size(f"Agent {agent!r} has the observation space", observation_space)
            starts = ends
            ends = starts + np.array([n_features, actions.mask_width, actions.width, actions.size])
            self.members.append(Member(observation_space, actions, *map(slice, starts.tolist(), ends.tolist())))
        self.n_observed, self.mask_width, self.action_width, self.n_axes = ends.tolist()
        n_state = 0 if state_space is None else _flat_size("The env has the state space", state_space)
        self.n_features = self.n_observed + n_state
        self.row_width = self.n_features + self.n_agents + self.mask_width
        self.continuous = np.concatenate([member.actions.continuous for member in self.members])
        """bool ``[n_axes]``: set for the axes of the joint action that belong to a Box."""

    @functools.cached_property
    def dtype(self) -> type:
        """That of a joint observation. It has all the bits of any part."""
        return np.float64 if self.columns_of(lambda _, part: part.dtype == np.float64).any() else np.float32

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Team) and (self.agents, self.__reduce__()) == (other.agents, other.__reduce__())

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, (self.spaces, self.state_space, self.takes_turns, self.depends_on)

    def __repr__(self) -> str:
        options = ", takes_turns=True" * self.takes_turns + f", depends_on={self.depends_on}" * bool(self.depends_on)
        return f"Team({self.spaces}, state_space={self.state_space}{options})"

    def difference_from(self, other: "Team") -> str:
        """The first, for two that have the same agents and are not equal."""
        ours, theirs = (
            {f"the spaces of {agent!r}": pair for agent, pair in each.spaces.items()}
            | {name: getattr(each, name) for name in ("state_space", "takes_turns", "depends_on")}
            for each in (self, other)
        )
        name = next(name for name in ours if ours[name] != theirs[name])
        return f"for {name}, it has {theirs[name]} in place of {ours[name]}"

    def for_agent(self, option: str, by_part: Mapping[str, str], agent: Agent) -> dict[str, str]:
        """The entries of an option that are about that agent's action. Each must be about someone's."""
        names = {each: names_in(space) for each, (_, space) in self.spaces.items()} if by_part else {}
        known = sorted(set().union(*names.values()))
        return {name: value for name, value in by_part.items() if require_part(option, name, known) in names[agent]}

    def columns_of(self, is_chosen: Callable[[Any, spaces.Space], bool]) -> np.ndarray:
        """bool ``[n_features]``: set for each part of an observation or the state whose key and space are chosen."""
        parts = [member.observation_space for member in self.members]
        parts += [] if self.state_space is None else [self.state_space]
        return np.concatenate([columns_of(is_chosen, part) for part in parts])

    def is_pixel(self) -> np.ndarray:
        return self.columns_of(lambda _, part: is_image_space(part))

    def seen_by_critics(self) -> tuple[slice, list[spaces.Space]]:
        """The columns that describe the whole game, and their spaces: the state's, or else every observation's."""
        if self.state_space is not None:
            return slice(self.n_observed, self.n_features), [self.state_space]
        return slice(0, self.n_observed), [member.observation_space for member in self.members]

    def action_space(self) -> spaces.Box:
        """That of the joint action. A choice has half a step on each side, so a uniform number is a fair choice."""
        for agent, (_, space) in self.spaces.items():
            check_squashable(space, f"Agent {agent!r}")
        joint = ActionMap.joined([member.actions for member in self.members])
        margin = np.where(self.continuous, 0, 0.5).astype(np.float32)
        return spaces.Box(joint.low - margin, joint.high + margin)

    def pack(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any],
        acting: Collection[Agent],
        state: Any = None,
    ) -> np.ndarray:
        """Check PettingZoo's dicts, and make one joint observation of them. What is absent is zeros."""
        row = np.zeros(self.row_width, self.dtype)
        flags = row[self.n_features :]
        masks = row[self.n_features + self.n_agents :]
        masks[:] = 1
        for index, (agent, member) in enumerate(zip(self.agents, self.members, strict=True)):
            flags[index] = acts = agent in acting
            if agent in observations:
                observation = observations[agent]
                write_flat(
                    row[member.features], member.observation_space, observation, f"Agent {agent!r}'s observation"
                )
                mask = mask_of(agent, member.actions, observation, infos.get(agent), may_be_empty=not acts)
                if mask is not None and (acts or _allows_an_action(member.actions, mask)):
                    masks[member.masks] = mask
            elif acts:
                raise ValueError(f"Agent {agent!r} is in env.agents, but has no observation. Give it one.")
        if state is not None and self.state_space is not None:
            write_flat(row[self.n_observed : self.n_features], self.state_space, state, "The env's state()")
        if not np.isfinite(row).all():
            column = int(np.argmin(np.isfinite(row)))
            owners = (agent for agent, m in zip(self.agents, self.members, strict=True) if column < m.features.stop)
            subject = next((f"Agent {agent!r}'s observation" for agent in owners), "The env's state()")
            raise not_finite(subject, row[column])
        return row

    def who_acts(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any],
        agents: Iterable[Agent] | None,
        is_first_step: bool,
    ) -> list[Agent]:
        """``agents``, or else the observed agents that have a legal action. At a first step, all must have one."""
        if agents is not None:
            return [self.agents[self.index(agent)] for agent in agents]
        if self.takes_turns and len(observations.keys() & self.spaces.keys()) > 1:
            raise ValueError("This game is turn-based. Give only the observation of the agent whose turn it is.")
        acting = []
        for agent in (name for name in observations if name != SHARED_KEY or name in self.spaces):
            actions = self.member(agent).actions
            mask = mask_of(agent, actions, observations[agent], infos.get(agent), may_be_empty=True)
            if mask is None or _allows_an_action(actions, mask):
                acting.append(agent)
            elif is_first_step:
                raise ValueError(
                    f"Agent {agent!r} has no legal action: its mask is all False. Allow at least one action, or if it "
                    "has ended, say who acts with agents=env.agents."
                )
        return acting

    def member(self, agent: Agent) -> Member:
        return self.members[self.index(agent)]

    def actions_of(self, joint_action: np.ndarray, agents: Collection[Agent]) -> dict[Agent, Any]:
        """The actions of ``agents``, each a member of that agent's own space."""
        return {
            agent: member.actions.nearest_member(joint_action[member.axes])
            for agent, member in zip(self.agents, self.members, strict=True)
            if agent in agents
        }

    def index(self, agent: Agent) -> int:
        if agent not in self.spaces:
            raise ValueError(f"There is no agent {agent!r} in this game. Its possible_agents are {self.agents}.")
        return self.agents.index(agent)

    def named(self, name: Any) -> list[Agent]:
        """That agent, or else all whose names differ from it only by a final number."""
        peers = [] if name in self.spaces else [agent for agent in self.agents if name in names_of(agent)]
        return peers or [self.agents[self.index(name)]]

    def by_agent(self, by_name: Mapping[Any, Any]) -> dict[Agent, Any]:
        """An agent's own entry wins over one that stands for several."""
        widest_first = sorted(by_name, key=self.spaces.__contains__)
        return {agent: by_name[name] for name in widest_first for agent in self.named(name)}

    def groups(
        self, share_parameters: bool | Sequence[Collection[Agent]], networks: Sequence[Any] | None = None
    ) -> list[list[int]]:
        """The indices of the agents that have the same networks, in order.

        :param networks: A description of each agent's, if they may differ.
        """
        networks = networks or [None] * self.n_agents
        leaders = self._leaders(networks) if share_parameters is True else list(range(self.n_agents))
        grouped = set()
        for group in () if isinstance(share_parameters, bool) else share_parameters:
            indices = sorted(map(self.index, group))
            for index in indices:
                agent = self.agents[index]
                first = self.agents[indices[0]]
                if index in grouped:
                    raise ValueError(f"Agent {agent!r} is listed twice in share_parameters. Put it in one group.")
                if self.spaces[agent] != self.spaces[first]:
                    raise ValueError(
                        f"Agent {agent!r} cannot share parameters with {first!r}: its spaces are "
                        f"{self.spaces[agent]}, not {self.spaces[first]}. Put it in another group."
                    )
                if networks[index] != networks[indices[0]]:
                    raise ValueError(
                        f"Agent {agent!r} cannot share parameters with {first!r}, since it has another policy or other "
                        "policy_kwargs. Put it in another group."
                    )
                grouped.add(index)
                leaders[index] = indices[0]
        return [[agent for agent, its in enumerate(leaders) if its == leader] for leader in sorted(set(leaders))]

    def _leaders(self, networks: Sequence[Any]) -> list[int]:
        """For each agent, the first that is like it: in its name too, unless that would leave every agent alone."""
        kinds: list[Any] = list(zip(self.spaces.values(), networks, strict=True))
        for keys in (list(zip(map(role_of, self.agents), kinds, strict=True)), kinds):
            leaders = [keys.index(key) for key in keys]
            if len(set(leaders)) < max(self.n_agents, 2):
                return leaders
        raise ValueError(
            f"share_parameters=True finds no two agents with the same spaces and policy among {self.spaces}. Leave it "
            "out."
        )


def role_of(agent: Agent) -> str:
    """Its name without a final number."""
    return str(agent).rstrip("0123456789")


def names_of(agent: Agent) -> list[str]:
    """From the widest to its own."""
    return [role_of(agent).rstrip("_-"), role_of(agent), str(agent)]


def width(columns: slice) -> int:
    return columns.stop - columns.start


def not_finite(subject: str, value: Any) -> ValueError:
    return ValueError(
        f"{subject} holds {value}. Make the env give finite values, not NaN or infinity; nothing was learned from "
        "this one."
    )


def given_mask(observation: Any, info: Any) -> Any:
    """An agent's mask as the env gives it, in its info or else its observation, or ``None``."""
    holder = info if isinstance(info, dict) and MASK_KEY in info else observation
    return holder.get(MASK_KEY) if isinstance(holder, dict) else None


def mask_of(agent: Agent, actions: ActionMap, observation: Any, info: Any, may_be_empty: bool) -> np.ndarray | None:
    if (mask := given_mask(observation, info)) is None or actions.layout is None:
        return None
    if isinstance(observation, dict) and mask is observation.get(MASK_KEY) and isinstance(mask, np.ndarray):
        mask = actions.layout.newest(mask[None])[0] if actions.layout.is_whole(MASK_KEY, mask.shape) else mask
    owner = f"Agent {agent!r}".replace("{", "{{").replace("}", "}}")
    return actions.layout.validate([mask], 1, owner, may_be_empty, joint=False)[0]


def _allows_an_action(actions: ActionMap, mask: np.ndarray) -> bool:
    return actions.layout is None or actions.layout.allows_an_action(mask)


def _flat_size(subject: str, space: spaces.Space) -> int:
    if not space.is_np_flattenable:
        raise ValueError(f"{subject} {space}, which has no fixed size. Pad it into a Box, and name that in entities.")
    return int(spaces.flatdim(space))
