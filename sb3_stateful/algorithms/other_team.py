"""A team that shares its actors, in the same game with another number of agents."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_stateful.algorithms.resizing import by_row
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.envs.team import Agent, Team, role_of
from sb3_stateful.policies.team import TeamPolicy


def sources_in(old: TeamPolicy, team: Team) -> dict[Agent, Agent]:
    """For each agent of ``team``, one of the old team whose actor can play it."""
    return {agent: _source(old, team, agent) for agent in team.agents}


def groups_for(old: TeamPolicy, sources: dict[Agent, Agent]) -> list[list[Agent]]:
    groups = ([agent for agent, source in sources.items() if old.of(source) is policy] for policy in old.groups)
    return list(filter(None, groups))


def fitted_weights(old: TeamPolicy, new: TeamPolicy, by_agent: dict[Agent, Agent]) -> dict[str, Tensor]:
    """A ``state_dict`` for ``new``. A critic's weights that depend on the size of the team start afresh."""
    weights = new.state_dict()
    sources = [by_agent[agent] for agent in new.team.agents]
    for index, (group, policy) in enumerate(zip(new.layout, new.groups, strict=True)):
        theirs = old.of(sources[group.agents[0]])
        if len(old.id_of(sources[group.agents[0]])) != group.ids.shape[1]:
            remedy = "Train with policy_kwargs={'agent_ids': False}"
            raise _unfit(old.team, new.team, f"only an actor that is shared in both gets agent_ids. {remedy}")
        own = policy.state_dict()
        fitting = {name: x for name, x in theirs.state_dict().items() if name in own and own[name].shape == x.shape}
        if policy.normalizer is not None:
            pair = theirs.observation_space, policy.observation_space
            fitting |= _statistics(theirs, policy, [_same_columns(*pair)])
        weights |= {f"groups.{index}.{name}": weight for name, weight in fitting.items()}
    if new.normalizer is not None:
        pairs = zip(map(old.team.member, sources), new.team.members, strict=True)
        weights |= _statistics(old, new, [(np.r_[a.features], np.r_[b.features]) for a, b in pairs])
    return weights | {"masked": old.masked[[old.team.index(agent) for agent in sources]]}


def _source(old: TeamPolicy, team: Team, agent: Agent) -> Agent:
    peers = [each for each in old.team.agents if role_of(each) == role_of(agent)]
    if len({old.of(each) for each in peers}) != 1 or old.team.takes_turns != team.takes_turns:
        raise _unfit(old.team, team, f"no group that shares its actor has a place for {agent!r}")
    source = agent if agent in peers else peers[0]
    options = old.of(source).spec.options
    if by_row(*old.team.spaces[source], options) != by_row(*team.spaces[agent], options):
        reason = f"{agent!r} has other spaces, {team.spaces[agent]}. Observe the others as a set, with entities"
        raise _unfit(old.team, team, reason)
    return source


def _unfit(old: Team, new: Team, reason: str) -> ValueError:
    return ValueError(f"The model plays {old.agents}, and the env is another game, of {new.agents}: {reason}.")


def _same_columns(old: spaces.Space, new: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Those of an agent's flat observation, before and after, but for the keys whose size has changed."""

    def by_key(space: spaces.Space) -> list[np.ndarray]:
        ends = np.cumsum([spaces.flatdim(part) for part in parts_of(space).values()])
        return np.split(np.arange(ends[-1]), ends[:-1])

    pairs = [np.stack(pair) for pair in zip(by_key(old), by_key(new), strict=True) if len(pair[0]) == len(pair[1])]
    before, after = np.concatenate([np.zeros((2, 0), int), *pairs], 1)
    return before, after


def _statistics(old: Any, new: Any, columns: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, Tensor]:
    """Those of a flat row, moved to their new columns. Their count is 0, so that the other columns are learned."""
    before, after = map(np.concatenate, zip(*columns, strict=True))
    theirs = old.normalizer.parts[0].state_dict()
    ours = {name: torch.clone(each) for name, each in new.normalizer.parts[0].state_dict().items()}
    for name in ours.keys() - {"count"}:
        ours[name][after] = theirs[name][before]
    return {f"normalizer.parts.0.{name}": each for name, each in ours.items()}
