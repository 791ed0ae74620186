"""The centralised critics: one for each agent, and each reads the whole game and everyone's actions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_stateful.cores import Core
from sb3_stateful.cores.chain import Chain
from sb3_stateful.data.windows import Steps
from sb3_stateful.envs.team import Team, width
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.stacked import Cores, StackedMLP, numbered
from sb3_stateful.networks.team_features import Part, PartsExtractor, needs_extractor


class CriticView(NamedTuple):
    """What critics read of some steps, apart from the actions that they are to value."""

    game: Tensor
    """``[N or 1, L, B, view_size]``: the state or all observations, and who is in the game."""
    present: Tensor
    """``[N or 1, L, B, action_width]``: 1 in the columns of agents that are in the game."""
    history: tuple[Tensor, Tensor, int]
    """The arguments of :meth:`Cores.replay`, for critics with memory or with an extractor."""


class CriticInputs(nn.Module):
    """Arranges the critics' input: the state or all observations, who is in the game, and the joint action.

    An absent agent's columns are zeros, and so are a fixed agent's actions, which are just part of the game.
    A shared critic is told whose turn it is to be valued, by a one-hot. If it
    reads observations, it also finds that agent in its group's first place, so what it learns holds for them all.

    :param leaders: For each agent, the index of the first agent that has the same networks.
    :param has_flags: Whether the view says who is in the game. SB3's critics have no such input.
    """

    feature_owners: Tensor | None
    action_owners: Tensor
    own_actions: Tensor
    identities: Tensor | None
    view_order: Tensor | None
    action_order: Tensor | None

    def __init__(self, team: Team, leaders: Sequence[int], has_memory: bool, has_flags: bool) -> None:
        super().__init__()
        self._has_flags = has_flags
        n, has_state, shared = team.n_agents, team.state_space is not None, len(set(leaders)) < len(leaders)
        self.columns = team.seen_by_critics()[0]
        self.view_size, self.has_memory = width(self.columns) + n * has_flags + n * shared, has_memory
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
            agent_order = _agent_order(leaders)
            flags = agent_order + len(features)
            tensors["view_order"] = torch.cat([_column_order(features, agent_order), flags], 1).view(n, 1, 1, -1)
            tensors["action_order"] = _column_order(actions, agent_order).view(n, 1, 1, -1)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def view(self, steps: Steps) -> CriticView:
        view = steps.features[None, ..., self.columns]
        if self._has_flags:
            view = view if self.feature_owners is None else view * (steps.present @ self.feature_owners)
            view = torch.cat([view.expand(len(steps.present), -1, -1, -1), steps.present], -1)
        view = _reordered(view, self.view_order)
        if self.identities is not None:
            shape = (len(self.identities), *view.shape[1:3], -1)
            view = torch.cat([view.expand(shape), self.identities.expand(shape)], -1)
        present, history = steps.present @ self.action_owners, view
        if self.has_memory:
            taken = _reordered(steps.actions * present, self.action_order)
            previous = torch.cat([torch.zeros_like(taken[:, :1]), taken[:, :-1]], 1).expand(len(view), -1, -1, -1)
            history = torch.cat([view, previous], -1)
        return CriticView(view[:, steps.burn_in :], present[:, steps.burn_in :], (history, steps.starts, steps.burn_in))

    def read_actions_of(self, agents: Tensor) -> None:
        """:param agents: ``[N]``, 1 for each agent whose actions the critics are to read."""
        self.action_owners.copy_(self.own_actions.flatten(1) * agents.unsqueeze(1))

    def actions(self, view: CriticView, everyone: Tensor, own: Tensor | None = None) -> Tensor:
        """Each critic's joint action, ``[N or 1, L, B, action_width]``.

        :param everyone: ``[L, B, action_width]``
        :param own: The same shape. If it is given, each critic takes its own agent's columns from here instead.
        """
        actions = everyone if own is None else torch.lerp(everyone, own, self.own_actions)
        return _reordered(actions * view.present, self.action_order)


class Critics(nn.Module):
    """One Q-function for each agent. With memory, a core reads each step's view and the actions before it.

    :param parts: What the view starts with. If one needs an extractor, the head reads its features instead of the view.
    """

    def __init__(self, inputs: CriticInputs, leaders: Sequence[int], spec: NetworkSpec, parts: list[Part]) -> None:
        super().__init__()
        owners, n_actions = numbered(leaders), inputs.action_owners.shape[1]
        size = inputs.view_size + inputs.has_memory * n_actions
        self._extracts = any(needs_extractor(*part) for part in parts)

        def make_core() -> Core:
            if not self._extracts:
                return spec.core(size)
            extractor = PartsExtractor(spaces.Box(0, 1, (size,)), {None: parts})
            core = spec.core(extractor.features_dim) if inputs.has_memory else None
            output_size = extractor.features_dim + (0 if core is None else core.output_size)
            return Chain(size, extractor, core, None, output_size, skips=True)

        self.cores = Cores(owners, make_core) if inputs.has_memory or self._extracts else None
        sizes = [inputs.view_size, n_actions][self._extracts :] + (
            [] if self.cores is None else [self.cores.output_size]
        )
        self.head = StackedMLP(
            owners, sizes, [*spec.layers("qf", "vf", default=[64, 64]), 1], spec.options["activation_fn"]
        )

    def recall(self, view: CriticView) -> tuple[Tensor, ...]:
        """What the critics extract and remember at each step. It does not depend on the actions being valued."""
        return () if self.cores is None else self.cores.replay(*view.history)[:1]

    def forward(self, view: CriticView, actions: Tensor, recalled: tuple[Tensor, ...] | None = None) -> Tensor:
        """Each agent's value, ``[N, L, B]``, of ``actions`` from :meth:`CriticInputs.actions`."""
        inputs = (view.game, actions)[self._extracts :]
        return self.head(*inputs, *(self.recall(view) if recalled is None else recalled)).squeeze(-1)


def _membership(owners: Tensor, n_agents: int) -> Tensor:
    """``[n_agents, columns]``: 1 where the column is the agent's."""
    return (owners == torch.arange(n_agents).unsqueeze(1)).float()


def _agent_order(leaders: Sequence[int]) -> Tensor:
    """``[N, N]``: the order in which each agent's critic lists the agents."""
    agent_order = torch.arange(len(leaders)).repeat(len(leaders), 1)
    for agent, leader in enumerate(leaders):
        group = [other for other, its_leader in enumerate(leaders) if its_leader == leader]
        agent_order[agent, group] = torch.tensor([agent, *(other for other in group if other != agent)])
    return agent_order


def _column_order(owners: Tensor, agent_order: Tensor) -> Tensor:
    """``[N, columns]``: the columns, sorted by the place of their owners in ``agent_order``."""
    return agent_order.argsort(1)[:, owners].argsort(dim=1, stable=True)


def _reordered(x: Tensor, order: Tensor | None) -> Tensor:
    if order is None:
        return x
    shape = (len(order), *x.shape[1:])
    return x.expand(shape).gather(-1, order.expand(shape))
