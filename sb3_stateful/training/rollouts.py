"""Where an on-policy step is stored: in one agent's dense buffer, or among each agent's own moves."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch.utils._pytree import tree_leaves

from sb3_stateful._memory import require_memory
from sb3_stateful.cores.states import PolicyState, TeamState
from sb3_stateful.data.moves import MoveBuffer, Moves, Views
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.games import Observed
from sb3_stateful.networks.inference import look_ahead
from sb3_stateful.training.acting import TeamActing, Turn, is_new_in
from sb3_stateful.training.collector import Collector, Record, Step
from sb3_stateful.training.outcomes import Outcomes


class SoloRollout:
    """:param bonus: What to add to a step's rewards, if anything."""

    def __init__(
        self,
        policy: Any,
        buffer: ChunkBuffer,
        collector: Collector,
        gamma: float,
        bonus: Callable[[Step], np.ndarray] | None = None,
    ) -> None:
        self.bonus = bonus
        self._policy = policy
        self._buffer = buffer
        self._collector = collector
        self._gamma = gamma

    def store(self, turn: Turn, step: Step) -> None:
        record = turn.record
        buffer = self._buffer
        decision = turn.decisions
        rewards = step.rewards
        following = self._collector.current()  # A callback may have reset the envs.
        if True in following.starts.tolist():
            rewards = self._bootstrapped(step, following)
            buffer.played[buffer.pos] = step.played
        if self.bonus is not None:
            rewards = rewards + self.bonus(step)
        chosen = decision.values, decision.log_probs, turn.masks
        buffer.add(record.observations, turn.actions, rewards, record.starts, *chosen, record.state)

    def _bootstrapped(self, step: Step, following: Record) -> np.ndarray:
        """The rewards. Where an episode stops without terminating, the value of what would have followed is added."""
        envs, final_observations = step.truncated(following)
        if not envs:
            return step.rewards
        values = values_of(self._policy, final_observations, step.after.state.map(lambda part: part[envs]))
        rewards = step.rewards.astype(np.float32)
        rewards[envs] += self._gamma * values.numpy(force=True)
        return rewards

    def finish(self, record: Record) -> torch.Tensor:
        """Compute the advantages, given where the envs stand. Return the values of that place."""
        values = values_of(self._policy, record.observations, record.state).unsqueeze(1)
        self._buffer.compute_returns_and_advantage(values, record.starts)
        return values


def values_of(policy: Any, observations: Any, state: PolicyState) -> torch.Tensor:
    """The values of observations that go on from ``state``."""
    no_starts = np.zeros((1, len(tree_leaves(observations)[0])), bool)
    return look_ahead(policy, "bootstrap", observations, state, no_starts)[0]


class TeamRollout:
    """A :class:`MoveBuffer` for each group. Arrays here are ``[n_envs, n_agents]``."""

    def __init__(self, acting: TeamActing, n_envs: int, n_steps: int) -> None:
        self._acting = acting
        self._policy = team = acting.policy
        self._n_envs = n_envs
        blank = team.game.observe(np.zeros((n_envs, team.team.row_width)))
        self._views = Views(acting.view(blank).shape[1], team.team.dtype)
        self.buffers: list[MoveBuffer] = []
        for index, (policy, state) in enumerate(zip(team.groups, team.initial_state(n_envs).groups, strict=True)):
            own_width = team.layout[index].observations(blank.observations).shape[1]
            spaces = Box(-np.inf, np.inf, (own_width,), team.team.dtype), policy.action_space
            identities = torch.from_numpy(acting.identities(index, n_envs))
            self.buffers.append(MoveBuffer(*spaces, state, self._views, identities, device=team.device))
        self._require_memory(n_steps)

    def _require_memory(self, n_steps: int) -> None:
        team = self._policy.team
        floats = team.n_observed + self._views.rows.shape[1] + 2 * team.n_axes + 8 * team.n_agents
        sizes = {"n_steps": n_steps, "n_envs": self._n_envs}
        require_memory("a rollout", n_steps * self._n_envs * (4 * floats + team.mask_width), sizes)

    def begin(self, n_steps: int, bptt_steps: int, gamma: float, gae_lambda: float, outcomes: Outcomes) -> None:
        self._require_memory(n_steps)
        self._gamma = gamma
        self._outcomes = outcomes
        self._carry_over(n_steps, bptt_steps)
        for buffer in self.buffers:
            buffer.gamma = gamma
            buffer.gae_lambda = gae_lambda

    def _carry_over(self, n_steps: int, bptt_steps: int) -> None:
        """Keep only the open moves, with room for ``n_steps`` more."""
        kept = np.unique(np.concatenate([buffer.open_views() for buffer in self.buffers]))
        self._views.begin(n_steps * self._n_envs, kept)
        for buffer in self.buffers:
            buffer.begin(n_steps, bptt_steps, kept)

    def open_moves(self) -> "TeamRollout":
        """A copy that holds only those."""
        shrunk = copy.copy(self)
        shrunk._views = copy.copy(self._views)
        shrunk.buffers = list(map(copy.copy, self.buffers))
        shrunk._carry_over(0, 1)
        return shrunk

    def as_data(self) -> dict[str, Any]:
        return {"views": self._views.rows, "buffers": [buffer.as_data() for buffer in self.buffers]}

    def restore(self, data: dict[str, Any]) -> None:
        self._views.rows = data["views"]
        for buffer, saved in zip(self.buffers, data["buffers"], strict=True):
            buffer.restore(saved)

    def store(self, turn: Turn, step: Step) -> None:
        """Add the moves, pay each agent's last one, and close it if that agent has ended."""
        game = self._policy.game
        before = game.observe(turn.record.observations)
        view_index = self._views.add(self._acting.view(before))
        for index, (learners, own, starts, masks, decision) in turn.decisions.items():
            views = view_index.repeat(len(own) // self._n_envs)
            state = turn.record.state.groups[index]
            moves = Moves(own, views, decision.actions, starts, decision.values, decision.log_probs, masks, state)
            self.buffers[index].add_moves(learners, moves)
        rewards = self._outcomes.rewards(step)
        if self._acting.snapshots is not None and step.dones.any():
            self._acting.snapshots.count(step.dones & step.played, self._outcomes.returns.episode)
        truncated = game.by_agent(step.infos, "truncations")
        terminated = game.by_agent(step.infos, "terminations")
        if step.dones.any():
            time_is_up = np.array([info.get("TimeLimit.truncated", False) for info in step.infos]) & step.dones
            truncated = truncated | (time_is_up[:, None] & ~terminated)
        if truncated.any():
            final = self._outcomes.after(step, before, None, None)
            rewards = rewards + self._gamma * truncated * self._values(final, step.after.state)
        self._by_group(MoveBuffer.pay, rewards)
        if (ended := (truncated | terminated | step.dones[:, None]) & step.played[:, None]).any():
            self._by_group(MoveBuffer.end, ended)

    def _by_group(self, method: Callable[..., None], *arrays: np.ndarray) -> None:
        for group, buffer in zip(self._policy.layout, self.buffers, strict=True):
            method(buffer, *map(group.columns, arrays))

    def _values(self, observed: Observed, state: TeamState) -> np.ndarray:
        """What ``observed`` is worth to each agent that has moved in its episode."""
        values = np.empty(observed.acting.shape, np.float32)
        for index, (group, policy) in enumerate(zip(self._policy.layout, self._policy.groups, strict=True)):
            rows = self._acting.rows(index, group.observations(observed.observations), observed)
            by_column = values_of(policy, rows, state.groups[index])
            values[:, group.agents] = by_column.numpy(force=True).reshape(len(values), -1)
        return values

    def finish(self, record: Record) -> np.ndarray:
        observed = self._policy.game.observe(record.observations)
        values = self._values(observed, record.state)
        self._by_group(MoveBuffer.finish, observed.acting, is_new_in(record), values)
        return values
