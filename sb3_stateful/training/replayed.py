"""How the groups that learn off policy read a batch from replay.

A group's tensors are ``[T, n_columns, ...]``, with all the windows of its first agent, then those of its second.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sb3_stateful.data.windows import Batch, Steps
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.team import Agent, Member
from sb3_stateful.networks.network import PolicyOutput
from sb3_stateful.networks.q_critic import CriticView, Recalled, recall_all, rows_of, shifted


class Learner(NamedTuple):
    """A group, without its fixed agents."""

    index: int  # type: ignore[assignment]
    policy: Any
    agents: list[int]
    names: list[Agent]
    members: list[Member]
    is_solo: bool
    team: Any
    """The model's policy."""

    def own(self, by_agent: Any) -> Tensor:
        """From ``[n_agents or 1, T, B, ...]``, or a sequence of such tensors."""
        return _side_by_side([by_agent[agent if len(by_agent) > 1 else 0] for agent in self.agents])

    def columns(self, joint: Any, part: str) -> Any:
        """From ``[T, B, everyone's columns]`` to those of each member's ``part``."""
        return joint if self.is_solo else _side_by_side([joint[..., getattr(each, part)] for each in self.members])

    def weights(self, batch: Batch) -> Tensor:
        """They sum to 1, so a shared network follows the mean of its agents' gradients."""
        return self.own(batch.weights) if len(self.agents) == 1 else self.own(batch.weights) / len(self.agents)

    def masks(self, steps: Steps) -> Tensor | None:
        """After the burn-in."""
        return self.columns(steps.masks[steps.burn_in :], "masks") if self.members[0].actions.layout else None

    def replay(self, policy: Any, steps: Steps) -> PolicyOutput:
        """What ``policy``, which is this group's or its target, makes of the steps after the burn-in."""
        observations = self.columns(steps.observations, "features")
        if not self.is_solo and policy.role.seat.id_width:
            ids = self.team.ids[:, None, None].expand(-1, *steps.observations.shape[:2], -1)
            observations = torch.cat([observations, self.own(ids)], 2)
        starts = self.own(steps.starts)
        state = policy.initial_state(starts.shape[1])
        if burn_in := steps.burn_in:
            with torch.no_grad():
                state = policy.state_after(rows_of(observations, slice(burn_in)), state, starts[:burn_in])
        masks = rows_of(self.masks(steps), slice(None))
        return policy.unroll(rows_of(observations, slice(burn_in, None)), state, starts[burn_in:], masks)

    def recall(self, policy: Any, steps: Steps, view: CriticView, n_critics: int | None = None) -> Recalled:
        """:func:`recall_all`, for this group's policy or its target."""
        actor_memory = torch.no_grad()(self.replay)(policy, steps).actor.memory if policy.shared_lstm else None
        return recall_all(policy, view, steps.burn_in, actor_memory, n_critics)


class Learners:
    """:param policy: The model's."""

    def __init__(self, policy: Any, game: Game) -> None:
        team = game.team
        self.policy = policy
        self.game = game
        self.key = frozenset() if game.is_solo else policy.fixed
        self.groups: list[Learner] = []
        for index, agents in enumerate([[0]] if game.is_solo else [group.agents for group in policy.layout]):
            if agents := [agent for agent in agents if team.agents[agent] not in self.key]:
                names, members = ([each[agent] for agent in agents] for each in (team.agents, team.members))
                self.groups.append(Learner(index, policy.groups[index], agents, names, members, game.is_solo, policy))

    def normalized(self, batch: Batch) -> Batch:
        """Move the normaliser's statistics by the drawn transitions. A team's is applied here too."""
        if (normalizer := self.policy.normalizer) is None:
            return batch
        now = batch.now
        normalizer.update(self.policy.tracked(rows_of(now.observations, slice(now.burn_in, now.burn_in + 1))))
        if self.game.is_solo:
            return batch

        def scaled(steps: Steps) -> Steps:
            rows = normalizer(steps.observations.flatten(0, 1))
            return steps._replace(observations=rows.view(steps.observations.shape))

        return batch._replace(now=scaled(now), ahead=scaled(batch.ahead))

    def views(self, steps: Steps) -> list[CriticView]:
        """What each group's critics read."""
        first = self.groups[0].policy
        remembers = any(group.policy.critics[0].core is not None for group in self.groups)
        previous = shifted(steps.encoded) if remembers else None
        if self.game.is_solo:
            context = steps.present[0] if first.role.n_context else None
            return [CriticView(steps.observations, context, previous, steps.starts[0])]
        inputs = self.policy.critic_inputs
        observations = inputs.observations(steps)
        context = inputs.context(steps)
        if previous is not None:
            previous = inputs.actions(previous[None], shifted(steps.present.transpose(0, 1)).transpose(0, 1))
        by_agent = observations, context, previous, steps.starts
        return [CriticView(*(None if x is None else group.own(x) for x in by_agent)) for group in self.groups]  # type: ignore[arg-type]

    def joined(self, by_group: Sequence[Tensor], steps: Steps) -> Tensor:
        """From each group's rows of encoded actions to ``[L, B, action_width]``. A fixed agent's are those it took."""
        taken = steps.encoded[steps.burn_in :]
        if self.game.is_solo:
            return by_group[0].view(taken.shape)
        parts = [taken[..., member.encoded] for member in self.game.team.members]
        for group, rows in zip(self.groups, by_group, strict=True):
            own = rows.view(len(taken), len(group.agents), taken.shape[1], -1)
            for agent, part in zip(
                group.agents, own.unbind(1) if len(group.agents) > 1 else [own.squeeze(1)], strict=True
            ):
                parts[agent] = part
        return torch.cat(parts, 2)

    def critic_actions(self, steps: Steps, everyone: Tensor, own: Tensor | None = None) -> list[Tensor]:
        """The joint action as each group's critics read it.

        :param everyone: ``[L, B, action_width]``
        :param own: The same shape. If it is given, each critic takes its own agent's columns from here instead.
        """
        if self.game.is_solo:
            return [everyone if own is None else own]
        inputs = self.policy.critic_inputs
        actions = everyone[None] if own is None else torch.lerp(everyone, own, inputs.owns_encoded[:, None, None])
        by_agent = inputs.actions(actions, steps.present[:, steps.burn_in :]).unbind()
        return [group.own(by_agent) for group in self.groups]


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
