"""Acting for every group of an on-policy team, and keeping each agent's moves."""

from typing import Any

import numpy as np
import torch

from sb3_stateful.cores.states import TeamState, where
from sb3_stateful.data.moves import MoveBuffer, Moves
from sb3_stateful.envs.team import TeamObservation
from sb3_stateful.networks.inference import decider, look_ahead
from sb3_stateful.training.collector import Record
from sb3_stateful.training.snapshots import Snapshots


class TeamRollout:
    """Arrays here are ``[n_envs, N]``. A network runs on all its columns, whoever acts, so that shapes never change.

    :param policy: A :class:`PPOTeamPolicy`.
    """

    def __init__(self, policy: Any, n_envs: int) -> None:
        self._policy, self.buffers = policy, []
        for group, network in zip(policy.groups, policy.networks, strict=True):
            state = network.initial_state(n_columns := n_envs * len(group.agents))
            options = {"device": policy.device, "n_envs": n_columns}
            self.buffers.append(MoveBuffer(group.space, network.action_space, state, **options))

    def _parts(self) -> Any:
        return zip(self._policy.groups, self._policy.networks, self.buffers, strict=True)

    def begin(self, n_steps: int, bptt_steps: int, gamma: float, gae_lambda: float) -> None:
        self.n_steps = n_steps
        for buffer in self.buffers:
            buffer.gamma, buffer.gae_lambda = gamma, gae_lambda
            buffer.begin(n_steps, bptt_steps)

    def act(
        self, observed: TeamObservation, record: Record, learns: np.ndarray, snapshots: Snapshots
    ) -> tuple[np.ndarray, TeamState]:
        """Sample and store the moves of those who act. Return the joint actions, and the next state.

        :param learns: bool ``[N]``, unset for the fixed agents.
        """
        is_new, acting, states = _is_new(record), observed.acting & learns, list(record.state.groups)
        joint_actions = np.zeros((len(acting), self._policy.team.members[-1].decoded.stop), np.float32)
        for index, (group, network, buffer) in enumerate(self._parts()):
            if not (movers := group.columns(acting)).any():
                continue
            obs, starts, masks = (
                group.observations(observed.features),
                group.columns(is_new),
                group.masks(observed.masks),
            )
            inputs = obs, states[index], starts, masks
            actions, values, log_probs, state = decider(network, *inputs)(*inputs)
            is_rival = movers & group.columns(snapshots.plays)
            buffer.add_moves(movers & ~is_rival, Moves(obs, actions, starts, values, log_probs, masks, states[index]))
            if is_rival.any():
                rival = decider(snapshots.rival[index], *inputs)(*inputs)
                actions[is_rival] = rival.actions[is_rival]
                state = state.holding(where(is_rival, rival.state.parts, state.parts))
            group.write(joint_actions, network.env_actions(actions))
            states[index] = state.holding(where(movers, state.parts, states[index].parts))
        return joint_actions, TeamState(tuple(states), torch.from_numpy((acting | ~is_new).astype(np.float32)))

    def values(self, observed: TeamObservation, state: TeamState) -> np.ndarray:
        """What ``observed`` is worth to each agent that has moved in its episode."""
        values = np.empty(observed.acting.shape, np.float32)
        for (group, network, buffer), own in zip(self._parts(), state.groups, strict=True):
            obs, starts = group.observations(observed.features), np.zeros((1, buffer.n_envs), bool)
            by_column = look_ahead(network, "bootstrap", obs, own, starts)[0]
            values[:, group.agents] = by_column.numpy(force=True).reshape(len(values), -1)
        return values

    def pay(self, rewards: np.ndarray) -> None:
        for group, _, buffer in self._parts():
            buffer.pay(group.columns(rewards))

    def end(self, agents: np.ndarray) -> None:
        if agents.any():
            for group, _, buffer in self._parts():
                buffer.end(group.columns(agents))

    def finish(self, observed: TeamObservation, record: Record) -> None:
        """Compute the advantages, given where the envs stand."""
        arrays = observed.acting, _is_new(record), self.values(observed, record.state)
        for group, _, buffer in self._parts():
            buffer.finish(*map(group.columns, arrays))


def _is_new(record: Record) -> np.ndarray:
    """Set for each agent that has not moved in its episode."""
    return record.starts[:, None] | (record.state.has_moved.numpy(force=True) == 0)
