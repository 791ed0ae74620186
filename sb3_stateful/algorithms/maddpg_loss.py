"""The equations of MADDPG (Lowe et al., arXiv 1706.02275) and MATD3 (Ackermann et al., arXiv 1910.01465).

Each loss has one entry per agent, and entry ``i`` depends on no trained weights but agent ``i``'s. So one backward
pass through their sum gives every agent exactly its own gradient.
"""

import functools

import torch
from torch import Tensor

from sb3_stateful.cores.spikes import firing_rate
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.team_actors import joined
from sb3_stateful.networks.team_critics import CriticView
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.firing_penalty import NOT_SPIKING


@torch.no_grad()
def td_targets(policy: TeamPolicy, batch: Batch, smoothing: tuple[float, float] | None) -> Tensor:
    """``[N, L, B]``: the n-step return, and then the lowest target critic's value of the target actors' actions.

    :param smoothing: The standard deviation and the limit of the noise on those actions.
    """
    by_block = []
    for actors in policy.actor_target:
        outputs, masks, _ = actors.replay(batch.ahead)
        kind = actors.block.actions
        by_block.append(kind.smoothed(outputs, masks, *smoothing) if smoothing else kind.encode(outputs, masks, False))
    view = policy.critic_inputs.view(batch.ahead)
    actions = policy.critic_inputs.actions(view, joined(by_block))
    values = functools.reduce(torch.minimum, (critics(view, actions) for critics in policy.critic_target))
    if batch.bootstrap_rows is not None:
        values = values.gather(1, batch.bootstrap_rows.expand(len(values), -1, -1))
    return torch.addcmul(batch.returns, batch.discounts, values)


def critic_losses(policy: TeamPolicy, batch: Batch, view: CriticView, targets: Tensor) -> Tensor:
    """``[N]``: the mean squared error, summed over twins. ``view`` is that of ``batch.now``."""
    actions = policy.critic_inputs.actions(view, batch.now.actions[batch.now.burn_in :])
    errors = functools.reduce(torch.add, ((critics(view, actions) - targets).square() for critics in policy.critic))
    return (errors * batch.weights).sum((1, 2))


def actor_losses(
    policy: TeamPolicy, batch: Batch, view: CriticView, logit_penalty: float, firing_weights: Tensor | None = None
) -> Tensor:
    """``[N]``: minus the first critic's value when this agent chooses afresh and the others act as they did.

    Backpropagate it into the actors alone.

    :param firing_weights: ``[N]``, the weight of each agent's firing rate.
    """
    chosen, sizes, spikes = [], [], []
    for actors in policy.actor:
        outputs, masks, own_spikes = actors.replay(batch.now)
        spikes += own_spikes
        chosen.append(actors.block.actions.encode(outputs, masks, sample=True))
        sizes.append(actors.block.actions.size(outputs, masks))
    actions = policy.critic_inputs.actions(view, batch.now.actions[batch.now.burn_in :], own=joined(chosen))
    critics = policy.critic[0]
    with torch.no_grad():
        recalled = critics.recall(view)
    losses = ((logit_penalty * torch.cat(sizes) - critics(view, actions, recalled)) * batch.weights).sum((1, 2))
    if firing_weights is None:
        return losses
    return losses + firing_weights.to(losses, non_blocking=True) * firing_rates(spikes, batch)


def firing_rates(spikes: list[dict[str, Tensor]], batch: Batch) -> Tensor:
    """``[N]``: each agent's spikes per neuron and tick, over the rows in which it acted."""
    if not all(spikes):
        raise ValueError(NOT_SPIKING)
    return torch.stack([firing_rate(own.values(), rows) for own, rows in zip(spikes, batch.weights, strict=True)])
