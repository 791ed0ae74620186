"""The centralised critics: one for each agent, and each reads the whole game and everyone's actions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sb3_stateful.maddpg.architecture import Architecture
from sb3_stateful.maddpg.batch import Steps
from sb3_stateful.maddpg.networks import Cores, StackedMLP, numbered
from sb3_stateful.maddpg.team import Team, width


class Scene(NamedTuple):
    """What critics read of some steps, apart from the actions that they are to value."""

    view: Tensor
    """``[N or 1, L, B, view_size]``"""
    present: Tensor
    """``[N or 1, L, B, action_width]``: 1 in the columns of agents that are in the game."""
    history: tuple[Tensor, Tensor, int] | None
    """The arguments of :meth:`Cores.replay`, for critics with memory."""


class CriticInputs(nn.Module):
    """Arranges the critics' input: the state or all observations, who is in the game, and the joint action.

    An absent agent's columns are zeros. A shared critic is told whose turn it is to be valued, by a one-hot. If it
    reads observations, it also finds that agent in its group's first place, so what it learns holds for them all.

    :param leaders: For each agent, the index of the first agent that has the same networks.
    """

    feature_owners: Tensor | None
    action_owners: Tensor
    own_actions: Tensor
    identities: Tensor | None
    view_order: Tensor | None
    action_order: Tensor | None

    def __init__(self, team: Team, leaders: Sequence[int], has_memory: bool) -> None:
        super().__init__()
        n, has_state, shared = team.n_agents, team.state_space is not None, len(set(leaders)) < len(leaders)
        self.columns = slice(team.n_observed, team.n_features) if has_state else slice(0, team.n_observed)
        self.view_size, self.has_memory = width(self.columns) + n + n * shared, has_memory
        features, actions = (
            torch.repeat_interleave(torch.tensor([width(getattr(member, part)) for member in team.members]))
            for part in ("features", "encoded")
        )
        tensors = {
            "feature_owners": None if has_state else _membership(features, n),
            "action_owners": _membership(actions, n),
            "own_actions": _membership(actions, n).view(n, 1, 1, -1),
            "identities": torch.eye(n).view(n, 1, 1, n) if shared else None,
            "view_order": None,
            "action_order": None,
        }
        if shared and not has_state:
            seats = _seats(leaders)
            flags = seats + len(features)
            tensors["view_order"] = torch.cat([_column_order(features, seats), flags], 1).view(n, 1, 1, -1)
            tensors["action_order"] = _column_order(actions, seats).view(n, 1, 1, -1)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def scene(self, steps: Steps) -> Scene:
        view = steps.features[None, ..., self.columns]
        if self.feature_owners is not None:
            view = view * (steps.present @ self.feature_owners)
        view = _reordered(torch.cat([view.expand(len(steps.present), -1, -1, -1), steps.present], -1), self.view_order)
        if self.identities is not None:
            shape = (len(self.identities), *view.shape[1:3], -1)
            view = torch.cat([view.expand(shape), self.identities.expand(shape)], -1)
        present, history = steps.present @ self.action_owners, None
        if self.has_memory:
            taken = _reordered(steps.actions * present, self.action_order)
            previous = torch.cat([torch.zeros_like(taken[:, :1]), taken[:, :-1]], 1).expand(len(view), -1, -1, -1)
            history = (torch.cat([view, previous], -1), steps.starts, steps.burn_in)
        return Scene(view[:, steps.burn_in :], present[:, steps.burn_in :], history)

    def actions(self, scene: Scene, everyone: Tensor, own: Tensor | None = None) -> Tensor:
        """Each critic's joint action, ``[N or 1, L, B, action_width]``.

        :param everyone: ``[L, B, action_width]``
        :param own: The same shape. If it is given, each critic takes its own agent's columns from here instead.
        """
        actions = everyone if own is None else torch.lerp(everyone, own, self.own_actions)
        return _reordered(actions * scene.present, self.action_order)


class Critics(nn.Module):
    """One Q-function for each agent. With memory, a core reads each step's view and the actions before it."""

    def __init__(self, inputs: CriticInputs, leaders: Sequence[int], architecture: Architecture) -> None:
        super().__init__()
        owners, sizes = numbered(leaders), [inputs.view_size, inputs.action_owners.shape[1]]
        self.cores = Cores(owners, lambda: architecture.critic_core(sum(sizes))) if inputs.has_memory else None
        sizes += [] if self.cores is None else [self.cores.output_size]
        self.head = StackedMLP(owners, sizes, [*architecture.critic_layers, 1], architecture.activation)

    def recall(self, scene: Scene) -> tuple[Tensor, ...]:
        """What the critics remember at each step. It does not depend on the actions being valued."""
        return () if self.cores is None or scene.history is None else (self.cores.replay(*scene.history),)

    def forward(self, scene: Scene, actions: Tensor, recalled: tuple[Tensor, ...] | None = None) -> Tensor:
        """Each agent's value, ``[N, L, B]``, of ``actions`` from :meth:`CriticInputs.actions`."""
        return self.head(scene.view, actions, *(self.recall(scene) if recalled is None else recalled)).squeeze(-1)


def _membership(owners: Tensor, n_agents: int) -> Tensor:
    """``[n_agents, columns]``: 1 where the column is the agent's."""
    return (owners == torch.arange(n_agents).unsqueeze(1)).float()


def _seats(leaders: Sequence[int]) -> Tensor:
    """``[N, N]``: the order in which each agent's critic lists the agents."""
    seats = torch.arange(len(leaders)).repeat(len(leaders), 1)
    for agent, leader in enumerate(leaders):
        group = [other for other, its_leader in enumerate(leaders) if its_leader == leader]
        seats[agent, group] = torch.tensor([agent, *(other for other in group if other != agent)])
    return seats


def _column_order(owners: Tensor, seats: Tensor) -> Tensor:
    """``[N, columns]``: the columns, sorted by their owners' seats."""
    return seats.argsort(1)[:, owners].argsort(dim=1, stable=True)


def _reordered(x: Tensor, order: Tensor | None) -> Tensor:
    if order is None:
        return x
    shape = (len(order), *x.shape[1:])
    return x.expand(shape).gather(-1, order.expand(shape))
