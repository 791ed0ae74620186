"""Sampling the actions of a step of training, for one agent or for the groups of a game."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_stateful.cores.states import TeamState, where
from sb3_stateful.data.moves import policy_rows
from sb3_stateful.envs.games import Observed
from sb3_stateful.networks.inference import Decision, decider
from sb3_stateful.training.collector import Record
from sb3_stateful.training.opponents import Opponents
from sb3_stateful.training.snapshots import Snapshots


class Turn(NamedTuple):
    """What was chosen for one step."""

    record: Record
    masks: Any
    actions: Any
    """The networks', with a row for each env."""
    state: Any
    decisions: Any
    """One agent's :class:`Decision`, or a :class:`GroupTurn` by the index of each group that moves."""


class GroupTurn(NamedTuple):
    """Each array has a row for each of the group's columns."""

    learners: np.ndarray
    """bool, set for those who moved by the policy that is being trained."""
    observations: np.ndarray
    starts: np.ndarray
    masks: np.ndarray | None
    decision: Decision


class Acting:
    """One agent's. It keeps each network's compiled step until :meth:`refresh`."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self._deciders: dict[Any, Callable[..., Decision]] = {}

    def refresh(self) -> None:
        """Call this whenever the shapes of the steps, or the way that the policy is compiled, may have changed."""
        self._deciders.clear()

    def _decide(self, policy: Any, *inputs: Any) -> Decision:
        observations, _, starts, masks = inputs
        key = policy, type(starts), masks is None, getattr(observations, "dtype", None)
        if (decide := self._deciders.get(key)) is None:
            decide = self._deciders[key] = decider(policy, *inputs)
        return decide(*inputs)

    def choose(self, record: Record, masks: Any) -> Turn:
        decision = self._decide(self.policy, record.observations, record.state, record.starts, masks)
        return Turn(record, masks, decision.actions, decision.state, decision)

    def env_actions(self, turn: Turn, env: Any) -> Any:
        return self.policy.actions.to_env(turn.actions)


class TeamActing(Acting):
    """A network runs on all its columns, whoever acts, so that shapes never change.

    :param policy: A :class:`TeamPolicy`.
    """

    def __init__(self, policy: Any, opponents: Opponents, snapshots: Snapshots | None) -> None:
        super().__init__(policy)
        self._opponents = opponents
        self.snapshots = snapshots
        self._learns = np.array([agent not in policy.fixed for agent in policy.team.agents])
        role = policy.groups[0].role
        self._viewed = policy.team.seen_by_critics()[0] if role.critic == "v" and role.seat.view else slice(0)
        self.identities = functools.cache(self._identities)

    def choose(self, record: Record, masks: Any) -> Turn:
        team = self.policy
        observed = team.game.observe(record.observations)
        team.note_masks(observed.masks)
        features = team.normalized(observed.observations)
        is_new = is_new_in(record)
        acting = observed.acting & self._learns
        rivals = []
        if self.snapshots is not None:
            self.snapshots.deal(record.starts, team.team)
            rivals = list(self.snapshots.in_play())
        actions = np.zeros((len(acting), team.team.n_axes), np.float32)
        states = list(record.state.groups)
        turns = {}
        for index, (group, policy) in enumerate(zip(team.layout, team.groups, strict=True)):
            if True not in (movers := group.columns(acting)).tolist():
                continue
            own = group.observations(features)
            starts = group.columns(is_new)
            own_masks = group.masks(observed.masks)
            inputs = self.rows(index, own, observed), states[index], starts, own_masks
            decision = self._decide(policy, *inputs)
            chosen = decision.actions
            parts = decision.state.parts
            learners = movers
            for networks, plays in rivals:
                if (is_rival := movers & group.columns(plays)).any():
                    rival = self._decide(networks[index], *inputs)
                    chosen[is_rival] = rival.actions[is_rival]
                    parts = where(is_rival, rival.state.parts, parts)
                    learners = learners & ~is_rival
            group.write(actions, chosen)
            turns[index] = GroupTurn(learners, own, starts, own_masks, decision)
            states[index] = decision.state.holding(where(movers, parts, states[index].parts))
        has_moved = torch.from_numpy((acting | ~is_new).astype(np.float32))
        return Turn(record, observed.masks, actions, TeamState(tuple(states), has_moved), turns)

    def view(self, observed: Observed) -> np.ndarray:
        """What centralised V critics read, which has no columns if there are none."""
        return observed.observations[:, self._viewed]

    def _identities(self, index: int, n_envs: int) -> np.ndarray:
        one_hots = np.eye(len(self.policy.layout[index].agents), dtype=np.float32)
        return np.tile(one_hots[:, : self.policy.groups[index].role.seat.n_more], (n_envs, 1))

    def rows(self, index: int, own: np.ndarray, observed: Observed) -> np.ndarray:
        """The input of a group's policy."""
        if not (view := self.view(observed)).size:
            return own
        return policy_rows(own, view.repeat(len(own) // len(view), 0), self.identities(index, len(view)))

    def env_actions(self, turn: Turn, env: Any) -> np.ndarray:
        """The fixed agents' moves are also written into the turn's actions."""
        actions = self.policy.actions.to_env(turn.actions)
        if self._opponents.players:
            acting = self.policy.game.observe(turn.record.observations).acting
            self._opponents.play(env, acting, turn.record.starts, actions, False)
            for member in map(self.policy.team.member, self._opponents.players):
                turn.actions[:, member.axes] = self.policy.actions.from_env(actions)[:, member.axes]
        return actions


def is_new_in(record: Record) -> np.ndarray:
    """bool ``[n_envs, n_agents]``, set for each agent that has not moved in its episode."""
    return record.starts[:, None] | (record.state.has_moved.numpy(force=True) == 0)
