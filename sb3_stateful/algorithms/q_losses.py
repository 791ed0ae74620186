"""What the losses of off-policy algorithms are made of.

Each loss has one entry per agent, and entry ``i`` depends on no trained weights but agent ``i``'s. So one backward
pass through their sum gives every agent exactly its own gradient. Values are ``[N, L, B]``.
"""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from sb3_stateful.cores.spikes import firing_rate
from sb3_stateful.data.windows import Batch, Steps
from sb3_stateful.networks.team_critics import Critics
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.firing_penalty import NOT_SPIKING


def mean(values: Tensor, batch: Batch) -> Tensor:
    """``[N]``, over the rows in which each agent acted."""
    return (values * batch.weights).sum((1, 2))


def bootstrapped(batch: Batch, values_ahead: Tensor) -> Tensor:
    """The n-step return, and then the value of the row of ``batch.ahead`` that it reaches."""
    if batch.bootstrap_rows is not None:
        values_ahead = values_ahead.gather(1, batch.bootstrap_rows.expand(len(values_ahead), -1, -1))
    return batch.returns + batch.discounts * values_ahead


def lowest_value(
    policy: TeamPolicy, twins: Iterable[Critics], steps: Steps, everyone: Tensor, own: Tensor | None = None
) -> Tensor:
    """The least that ``twins`` make of the actions of :meth:`CriticInputs.actions`. No gradient enters their memory."""
    view = policy.critic_inputs.view(steps)
    actions = policy.critic_inputs.actions(view, everyone, own)
    return functools.reduce(torch.minimum, (each(view, actions, torch.no_grad()(each.recall)(view)) for each in twins))


def squared_errors(policy: TeamPolicy, batch: Batch, targets: Tensor) -> Tensor:
    """``[N]``: the critics' mean squared error, summed over twins."""
    view = policy.critic_inputs.view(batch.now)
    actions = policy.critic_inputs.actions(view, batch.now.actions[batch.now.burn_in :])
    errors = ((critics(view, actions) - targets).square() for critics in policy.critic)
    return mean(functools.reduce(torch.add, errors), batch)


def penalized(losses: Tensor, spikes: list[dict[str, Tensor]], batch: Batch, firing_weights: Tensor | None) -> Tensor:
    """``losses`` with each agent's firing rate added, if that has a weight."""
    if firing_weights is None:
        return losses
    return losses + firing_weights.to(losses, non_blocking=True) * firing_rates(spikes, batch)


def firing_rates(spikes: list[dict[str, Tensor]], batch: Batch) -> Tensor:
    """``[N]``: each agent's spikes per neuron and tick, over the rows in which it acted."""
    if not all(spikes):
        raise ValueError(NOT_SPIKING)
    return torch.stack([firing_rate(own.values(), rows) for own, rows in zip(spikes, batch.weights, strict=True)])
