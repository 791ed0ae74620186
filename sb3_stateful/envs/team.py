"""Who plays a game, and where each agent's numbers lie in the joint observation and the joint action."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_stateful.envs.actions import Actions, DiscreteActions, actions_for
from sb3_stateful.envs.normalization import Normalizer
from sb3_stateful.masking.layout import MASK_KEY

Agent = Any
"""A name from the env's ``possible_agents``."""

_SHARED_KEY = "common"  # PettingZoo lets an env put what belongs to no agent under this key.


@dataclasses.dataclass(frozen=True)
class Block:
    """Neighbouring agents with the same spaces, and their columns, which divide evenly among them."""

    observation_space: spaces.Space
    actions: Actions
    agents: slice
    features: slice
    masks: slice
    encoded: slice
    decoded: slice

    def __len__(self) -> int:
        return width(self.agents)


class TeamObservation(NamedTuple):
    """A joint observation, taken apart."""

    features: np.ndarray
    """``[..., n_features]``: each agent's flattened observation, then the env's state."""
    acting: np.ndarray
    """bool ``[..., n_agents]``"""
    masks: np.ndarray
    """bool ``[..., mask_width]``"""

    def normalized(self, normalizer: Normalizer | None) -> "TeamObservation":
        return self if normalizer is None else self._replace(features=normalizer(self.features))


class Team:
    """The layout of a game. A joint observation is one float32 row, with the parts of a :class:`TeamObservation`.

    A flag in that row is set if it is above 0. Normalising subtracts a mean in [0, 1) from it and divides by a
    positive number, which keeps that true. So flags and masks survive ``VecNormalize``.

    :param agent_spaces: Each agent's observation space and action space.
    :param state_space: The space of the env's ``state()``, if critics are to read it.
    :param takes_turns: Whether an agent may wait between its moves.
    """

    def __init__(
        self,
        agent_spaces: Mapping[Agent, tuple[spaces.Space, spaces.Space]],
        state_space: spaces.Space | None = None,
        takes_turns: bool = False,
    ) -> None:
        self.takes_turns = takes_turns
        pairs = list(agent_spaces.values())
        self.agents = sorted(agent_spaces, key=lambda agent: pairs.index(agent_spaces[agent]))
        self.spaces, self.state_space = {agent: agent_spaces[agent] for agent in self.agents}, state_space
        self.blocks: list[Block] = []
        self.members: list[Block] = []
        """A block of one for each agent."""
        ends = np.zeros(5, int)
        for (observation_space, action_space), group in itertools.groupby(self.agents, self.spaces.get):  # type: ignore[misc]
            agents = list(group)
            actions = actions_for(agents[0], action_space)
            n_features = _flat_size(f"Agent {agents[0]!r} has the observation space", observation_space)
            sizes = np.array([1, n_features, actions.mask_width, actions.width, len(actions.low)])
            edges = [(ends + sizes * index).tolist() for index in range(len(agents) + 1)]
            self.blocks.append(Block(observation_space, actions, *map(slice, edges[0], edges[-1])))
            self.members += (
                Block(observation_space, actions, *map(slice, *pair)) for pair in itertools.pairwise(edges)
            )
            ends = np.array(edges[-1])
        self.n_agents, self.n_observed, self.mask_width, self.action_width, _ = ends.tolist()
        n_state = 0 if state_space is None else _flat_size("The env has the state space", state_space)
        self.n_features = self.n_observed + n_state
        self.row_width = self.n_features + self.n_agents + self.mask_width
        self.continuous = np.concatenate([[not m.actions.mask_width] * m.actions.width for m in self.members])
        """bool ``[action_width]``: set in the columns of the encoded actions that belong to a Box."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Team) and (self.agents, self.__reduce__()) == (other.agents, other.__reduce__())

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, (self.spaces, self.state_space, self.takes_turns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An env in a file of format 1 holds all of a team's attributes, some under other names."""
        vars(self).update(vars(Team(state["spaces"], state["state_space"])))

    def __repr__(self) -> str:
        return f"Team({self.spaces}, state_space={self.state_space}{', takes_turns=True' * self.takes_turns})"

    def columns_of(self, is_chosen: Callable[[Any, spaces.Space], bool]) -> np.ndarray:
        """bool ``[n_features]``: set for each part of an observation or the state whose key and space are chosen."""
        parts = [member.observation_space for member in self.members]
        parts += [] if self.state_space is None else [self.state_space]
        return np.concatenate([_columns_of(is_chosen, None, part) for part in parts])

    def is_pixel(self) -> np.ndarray:
        return self.columns_of(_is_image)

    def seen_by_critics(self) -> tuple[slice, list[spaces.Space]]:
        """The columns that describe the whole game, and their spaces: the state's, or else every observation's."""
        if self.state_space is not None:
            return slice(self.n_observed, self.n_features), [self.state_space]
        return slice(0, self.n_observed), [member.observation_space for member in self.members]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest joint action."""
        kinds = [member.actions for member in self.members]
        return np.concatenate([kind.low for kind in kinds]), np.concatenate([kind.high for kind in kinds])

    def pack(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any],
        acting: Collection[Agent],
        state: Any = None,
    ) -> np.ndarray:
        """Check PettingZoo's dicts, and make one joint observation of them. What is absent is zeros."""
        row = np.zeros(self.row_width, np.float32)
        flags, masks = row[self.n_features :], row[self.n_features + self.n_agents :]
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
        for agent in (name for name in observations if name != _SHARED_KEY or name in self.spaces):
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

    def unpack(self, rows: np.ndarray) -> TeamObservation:
        flags = rows[..., self.n_features :] > 0
        return TeamObservation(rows[..., : self.n_features], flags[..., : self.n_agents], flags[..., self.n_agents :])

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """Turn encoded actions, ``[B, action_width]``, into joint actions."""
        by_block = (
            block.actions.decode(encoded[:, block.encoded].reshape(len(encoded), len(block), -1))
            for block in self.blocks
        )
        return np.concatenate([part.reshape(len(encoded), -1) for part in by_block], 1)

    def member(self, agent: Agent) -> Block:
        return self.members[self.index(agent)]

    def actions_of(self, joint_action: np.ndarray, agents: Collection[Agent]) -> dict[Agent, Any]:
        """The actions of ``agents``, each a member of that agent's own space."""
        return {
            agent: member.actions.for_env(joint_action[member.decoded])
            for agent, member in zip(self.agents, self.members, strict=True)
            if agent in agents
        }

    def index(self, agent: Agent) -> int:
        if agent not in self.spaces:
            raise ValueError(f"There is no agent {agent!r} in this game. Its possible_agents are {self.agents}.")
        return self.agents.index(agent)

    def leaders(self, share_parameters: bool | Sequence[Collection[Agent]]) -> list[int]:
        """For each agent, the index of the first agent that has the same networks."""
        if share_parameters is True:
            roles = [(str(agent).rstrip("0123456789"), self.spaces[agent]) for agent in self.agents]
            return [roles.index(role) for role in roles]
        leaders, grouped = list(range(self.n_agents)), set()
        for group in share_parameters or ():
            indices = sorted(map(self.index, group))
            for index in indices:
                agent, first = self.agents[index], self.agents[indices[0]]
                if index in grouped:
                    raise ValueError(f"Agent {agent!r} is listed twice in share_parameters. Put it in one group.")
                if self.spaces[agent] != self.spaces[first]:
                    raise ValueError(
                        f"Agent {agent!r} cannot share parameters with {first!r}: its spaces are "
                        f"{self.spaces[agent]}, not {self.spaces[first]}. Put it in another group."
                    )
                grouped.add(index)
                leaders[index] = indices[0]
        return leaders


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


def mask_of(agent: Agent, actions: Actions, observation: Any, info: Any, may_be_empty: bool) -> np.ndarray | None:
    if (mask := given_mask(observation, info)) is None or not isinstance(actions, DiscreteActions):
        return None
    if isinstance(observation, dict) and mask is observation.get(MASK_KEY) and isinstance(mask, np.ndarray):
        mask = actions.layout.newest(mask[None])[0]
    owner = f"Agent {agent!r}".replace("{", "{{").replace("}", "}}")
    return actions.layout.validate([mask], 1, owner, may_be_empty)[0]


def _allows_an_action(actions: Actions, mask: np.ndarray) -> bool:
    return not isinstance(actions, DiscreteActions) or all(axis.any() for axis in actions.axes(mask))


def _flat_size(subject: str, space: spaces.Space) -> int:
    if not space.is_np_flattenable:
        raise ValueError(f"{subject} {space}, which has no fixed size. Pad it into a Box.")
    return int(spaces.flatdim(space))


def flat_space(space: spaces.Space) -> spaces.Box:
    """The space of what :func:`write_flat` writes."""
    flat: Any = spaces.flatten_space(space)
    high = np.where(_columns_of(_is_image, None, space), 1, flat.high)
    with np.errstate(over="ignore"):  # A bound beyond float32 stands for infinity.
        return spaces.Box(flat.low.astype(np.float32), high.astype(np.float32))


def _is_image(key: Any, space: spaces.Space) -> bool:
    return is_image_space(space)


def _columns_of(is_chosen: Callable[[Any, spaces.Space], bool], key: Any, space: spaces.Space) -> np.ndarray:
    if isinstance(space, spaces.Dict):
        return np.concatenate([_columns_of(is_chosen, *item) for item in space.spaces.items()])
    return np.full(spaces.flatdim(space), is_chosen(key, space))


def write_flat(columns: np.ndarray, space: spaces.Space, value: Any, subject: str) -> None:
    """Flatten ``value`` into ``columns``, which is ``[size]`` for one value and ``[N, size]`` for a batch of them."""
    try:
        columns[:] = _flatten(space, value, columns.shape[:-1]).reshape(columns.shape)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise ValueError(f"{subject} does not fit its space, {space}: {error!r}. Make the two agree.") from error


def _flatten(space: spaces.Space, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    """Gymnasium's flattening, with images scaled to [0, 1] as SB3 scales them."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        flat = np.asarray(value).reshape(*batch_shape, -1)
        return flat / np.float32(255) if is_image_space(space) else flat
    if isinstance(space, spaces.Dict):
        return np.concatenate([_flatten(part, value[key], batch_shape) for key, part in space.spaces.items()], -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.asarray(spaces.flatten(space, value))
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
    choices = np.asarray(value).astype(int).reshape(*batch_shape, len(sizes)) - np.ravel(space.start)
    if ((choices < 0) | (choices >= sizes)).any():
        raise ValueError(f"{value} is out of range")
    one_hot = np.zeros((*batch_shape, sizes.sum()), np.float32)
    np.put_along_axis(one_hot, choices + sizes.cumsum() - sizes, 1, -1)
    return one_hot
