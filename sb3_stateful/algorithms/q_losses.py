"""What the losses of off-policy algorithms are made of. A group's values are ``[L, n_columns]``."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful.algorithms.extra_loss import extra_term
from sb3_stateful.cores.spikes import spikes_in
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.network import PolicyOutput
from sb3_stateful.networks.q_critic import lowest_value, q_value
from sb3_stateful.networks.sequences import SequenceBatch
from sb3_stateful.training.firing import firing_term
from sb3_stateful.training.replayed import Learner, Learners


def mean(group: Learner, batch: Batch, values: Tensor) -> Tensor:
    """Over the rows in which the group's agents acted."""
    return (values * group.weights(batch)).sum((0, 1))


def bootstrapped(group: Learner, batch: Batch, values_ahead: Tensor) -> Tensor:
    """The n-step return, and then the value of the row of ``batch.ahead`` that it reaches."""
    if batch.bootstrap_rows is not None:
        values_ahead = values_ahead.gather(0, group.own(batch.bootstrap_rows[None]))
    return group.own(batch.returns) + group.own(batch.discounts) * values_ahead


def squared_errors(learners: Learners, batch: Batch, targets: list[Tensor]) -> list[Tensor]:
    """For each group, its critics' mean squared error, summed over twins."""
    now = batch.now
    taken = learners.critic_actions(now, now.encoded[now.burn_in :])
    losses = []
    for group, view, actions, target in zip(learners.groups, learners.views(now), taken, targets, strict=True):
        first, *others = ((q_value(*pair, actions) - target).square() for pair in group.recall(group.policy, now, view))
        losses.append(mean(group, batch, sum(others, first)))
    return losses


def actor_terms(
    learners: Learners,
    group: Learner,
    batch: Batch,
    output: PolicyOutput,
    terms: dict[str, Tensor],
    firing_weights: Tensor | None,
    extra_loss: Any,
) -> dict[str, Tensor]:
    """``terms``, whose one entry is the actor's loss, with its firing rate and the user's term if it has those."""
    ((name, loss),) = terms.items()
    if firing_weights is not None:
        spikes = spikes_in(output.actor.stats)
        loss = loss + firing_term(group.policy, firing_weights[group.index], spikes, group.weights(batch))
    if extra_loss is None:
        return {name: loss}
    if output.values is None:
        output = output._replace(values=_values_of_taken(learners, group, batch))
    extra = extra_term(extra_loss, _as_sequences(group, batch), output)
    return {name: loss + extra, "extra_loss": extra}


@torch.no_grad()
def _values_of_taken(learners: Learners, group: Learner, batch: Batch) -> Tensor:
    now = batch.now
    place = learners.groups.index(group)
    actions = learners.critic_actions(now, now.encoded[now.burn_in :])[place]
    return lowest_value(group.recall(group.policy, now, learners.views(now)[place]), actions)


def _as_sequences(group: Learner, batch: Batch) -> SequenceBatch:
    now = batch.now
    columns = group.columns(now.observations, "features"), group.columns(now.actions, "axes"), group.own(now.starts)
    learned = tree_map(lambda part: part[now.burn_in :], columns)
    return SequenceBatch(*learned, group.weights(batch), group.masks(now), group.own(batch.returns), None, group.policy)  # type: ignore[call-arg]
