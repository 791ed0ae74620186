"""MADDPG and MATD3 as the papers write them: a loop over agents, each with its own modules and optimisers.

The tests compare gradients with it, and ``speed.teams`` compares time. Only the last three functions, which
copy a model's weights and data, touch the package.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sb3_stateful import MADDPG
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.network import JoinedLinear, Network


@dataclass
class Transitions:
    """One entry for each agent, each ``[B, ...]``. A continuous agent's masks are ``None``."""

    observations: list[Tensor]
    actions: list[Tensor]
    rewards: list[Tensor]
    next_observations: list[Tensor]
    terminated: list[Tensor]
    masks: list[Tensor | None]
    next_masks: list[Tensor | None]


class Agent:
    """:param axes: The number of choices on each axis of a discrete action, or ``None`` for a continuous one."""

    def __init__(self, actor: nn.Module, critics: list[nn.Module], axes: list[int] | None, learning_rate: float):
        self.actor = actor
        self.critics = nn.ModuleList(critics)
        self.axes = axes
        self.target_actor = copy.deepcopy(actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), learning_rate)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), learning_rate)

    def action(self, outputs: Tensor, mask: Tensor | None, gumbel: Tensor | float) -> Tensor:
        if self.axes is None:
            return outputs.tanh()
        parts = []
        for scores in (outputs + gumbel).masked_fill(~mask, -torch.inf).split(self.axes, 1):
            soft = scores.softmax(1)
            parts.append(nn.functional.one_hot(soft.argmax(1), soft.shape[1]) + soft - soft.detach())
        return torch.cat(parts, 1)


class Noise:
    """The random numbers of an update, so that a test can give its own."""

    def smoothing(self, agent: int, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def gumbel(self, agent: int, like: Tensor, for_target: bool) -> Tensor:
        return -torch.empty_like(like).exponential_().log()


def update(
    agents: list[Agent],
    batch: Transitions,
    noise: Noise,
    td3: bool,
    gamma: float,
    tau: float,
    max_grad_norm: float,
    logit_penalty: float,
    move_actors: bool = True,
) -> None:
    """One update of every agent. The clipped gradients are left in ``.grad``."""
    with torch.no_grad():
        next_actions = []
        for i, agent in enumerate(agents):
            outputs = agent.target_actor(batch.next_observations[i])
            gumbel = noise.gumbel(i, outputs, True) if td3 and agent.axes else 0.0
            action = agent.action(outputs, batch.next_masks[i], gumbel)
            if td3 and not agent.axes:
                action = (action + (0.2 * noise.smoothing(i, action)).clamp(-0.5, 0.5)).clamp(-1, 1)
            next_actions.append(action)
    # Nobody is absent here, so the flags that tell the package's critics who is in the game are all 1.
    flags = torch.ones(len(batch.rewards[0]), len(agents))
    x, next_x = (torch.cat([*observations, flags], 1) for observations in (batch.observations, batch.next_observations))
    taken = torch.cat([x, *batch.actions], 1)
    following = torch.cat([next_x, *next_actions], 1)

    for i, agent in enumerate(agents):
        with torch.no_grad():
            next_value = torch.cat([critic(following) for critic in agent.target_critics], 1).amin(1)
            target = batch.rewards[i] + gamma * (1 - batch.terminated[i]) * next_value
        agent.critic_optimizer.zero_grad()
        sum(nn.functional.mse_loss(critic(taken)[:, 0], target) for critic in agent.critics).backward()
        nn.utils.clip_grad_norm_(agent.critics.parameters(), max_grad_norm)
        agent.critic_optimizer.step()
        if not move_actors:
            continue

        outputs = agent.actor(batch.observations[i])
        actions = list(batch.actions)
        actions[i] = agent.action(outputs, batch.masks[i], noise.gumbel(i, outputs, False) if agent.axes else 0.0)
        penalty = (outputs * batch.masks[i] if agent.axes else outputs).square().mean()
        loss = logit_penalty * penalty - agent.critics[0](torch.cat([x, *actions], 1)).mean()
        agent.actor_optimizer.zero_grad()
        loss.backward(inputs=list(agent.actor.parameters()))
        nn.utils.clip_grad_norm_(agent.actor.parameters(), max_grad_norm)
        agent.actor_optimizer.step()

        with torch.no_grad():
            for network, target_network in ((agent.actor, agent.target_actor), (agent.critics, agent.target_critics)):
                for weight, target_weight in zip(network.parameters(), target_network.parameters(), strict=True):
                    target_weight.lerp_(weight, tau)


def plain(network: Network, read: Callable[[Tensor], Tensor] = torch.detach) -> nn.Sequential:
    """A feed-forward network of the package in torch's own layers, whose weights are ``read`` of its own."""
    hidden, output = network.layers
    layers = []
    for layer in (*hidden, output):
        parts = layer.parts if isinstance(layer, JoinedLinear) else [layer]
        if isinstance(parts[0], nn.Linear):
            weight = torch.cat([read(part.weight) for part in parts], 1)
            layer = nn.Linear(*weight.T.shape, device=weight.device)
            layer.load_state_dict({"weight": weight, "bias": read(parts[0].bias)})
        layers.append(layer)
    return nn.Sequential(*layers)


def agents_like(model: MADDPG) -> list[Agent]:
    """Agents with copies of the weights of a feed-forward model. They share none."""
    agents = []
    for name, member in zip(model.agents, model.policy.team.members, strict=True):
        policy = model.policy.of(name)
        axes = member.actions.layout.sizes if member.actions.layout else None
        agent = Agent(plain(policy.actor_network), list(map(plain, policy.critic_networks)), axes, model.lr_schedule(1))
        agent.target_actor = plain(policy.target.policy.actor_network)
        agent.target_critics = nn.ModuleList(map(plain, policy.target.policy.critic_networks))
        agents.append(agent)
    return agents


def transitions(model: MADDPG, batch: Batch) -> Transitions:
    """A batch of one-step transitions, taken apart by agent."""

    def split(joint: Tensor, part: str) -> list:
        columns = (joint[0, :, getattr(member, part)].contiguous() for member in model.policy.team.members)
        return [own if own.numel() else None for own in columns]

    return Transitions(
        observations=split(batch.now.observations, "features"),
        actions=split(batch.now.encoded, "encoded"),
        rewards=list(batch.returns[:, 0]),
        next_observations=split(batch.ahead.observations, "features"),
        terminated=list((batch.discounts[:, 0] == 0).float()),
        masks=split(batch.now.masks, "masks"),
        next_masks=split(batch.ahead.masks, "masks"),
    )
