"""What each centralised Q critic reads of a game."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sb3_stateful.data.windows import Steps
from sb3_stateful.envs.team import Team, width


class CriticInputs(nn.Module):
    """Arranges the state or all observations, who is in the game, and the joint action.

    An absent agent's columns are zeros, and so are a fixed agent's actions, which are just part of the game. A shared
    critic is told whose turn it is to be valued, by a one-hot. If it reads observations, it also finds that agent in
    its group's first place, so what it learns holds for them all.

    Results have a leading axis for the agent whose critic reads them, which is 1 long where they all read the same.
    """

    def __init__(self, team: Team, groups: Sequence[Sequence[int]]) -> None:
        super().__init__()
        n_agents = team.n_agents
        is_shared = len(groups) < n_agents
        self._columns = team.seen_by_critics()[0]
        self._reads_state = team.state_space is not None
        self._is_reordered = is_shared and not self._reads_state
        self.n_context = n_agents * (1 + is_shared)
        order = np.tile(np.arange(n_agents), (n_agents, 1))
        for group in groups:
            for agent in group:
                order[agent, group] = [agent, *(other for other in group if other != agent)]
        for name in ("features", "encoded"):
            owners = np.repeat(np.arange(n_agents), [width(getattr(member, name)) for member in team.members])
            self._keep(f"owns_{name}", np.equal.outer(np.arange(n_agents), owners).astype(np.float32))
            self._keep(f"order_of_{name}", order.argsort(1)[:, owners].argsort(1, kind="stable"))
        self._keep("order_of_agents", order)
        self._keep("learns", np.ones((n_agents, 1), np.float32))
        self._keep("identities", np.eye(n_agents, dtype=np.float32)[:, None, None, : n_agents * is_shared])

    def _keep(self, name: str, array: np.ndarray) -> None:
        self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def observations(self, steps: Steps) -> Tensor:
        view = steps.observations[None, ..., self._columns]
        if self._reads_state:
            return view
        return self._in_order(view * (steps.present @ self.get_buffer("owns_features")), "features")

    def context(self, steps: Steps) -> Tensor:
        flags = self._in_order(steps.present, "agents")
        if not (identities := self.get_buffer("identities")).numel():
            return flags
        shape = (len(identities), *flags.shape[1:])
        return torch.cat([flags.expand(shape), identities.expand(shape)], -1)

    def actions(self, actions: Tensor, present: Tensor) -> Tensor:
        """:param actions: ``[N or 1, T, B, action_width]``"""
        is_read = present @ (self.get_buffer("owns_encoded") * self.get_buffer("learns"))
        return self._in_order(actions * is_read, "encoded")

    def _in_order(self, x: Tensor, name: str) -> Tensor:
        if not self._is_reordered:
            return x
        order = self.get_buffer(f"order_of_{name}")
        shape = (len(order), *x.shape[1:])
        return x.expand(shape).gather(-1, order[:, None, None].expand(shape))
