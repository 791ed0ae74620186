"""The update of TD3 (Fujimoto et al., arXiv 1802.09477), MADDPG (1706.02275) and MATD3 (1910.01465)."""

from typing import Any

import torch
from torch import Tensor

from sb3_stateful._options import Options
from sb3_stateful._values import Count, Limit, Weight
from sb3_stateful.algorithms.q_losses import actor_terms, bootstrapped, mean, squared_errors
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.q_critic import lowest_value
from sb3_stateful.training.descent import Descent, Losses
from sb3_stateful.training.replayed import Learners


class SmoothingOptions(Options):
    policy_delay: Count = 2
    target_policy_noise: Weight = 0.2
    target_noise_clip: Limit = 0.5


def ddpg_update(model: Any, batch: Batch, descent: Descent) -> None:
    """Step the critics, and then the actors and all targets if it is their turn."""
    config = model.config
    is_td3 = isinstance(config, SmoothingOptions)
    smoothing = (config.target_policy_noise, config.target_noise_clip) if is_td3 else None
    descent.step("critic_optimizer", critic_losses, batch, smoothing=smoothing)
    if not is_td3 or model._n_updates % config.policy_delay == 0:
        settings = {"logit_penalty": config.logit_penalty, "extra_loss": model._own_extra_loss()}
        descent.step("optimizer", actor_losses, batch, model._firing_weights(), **settings)
        model._move_targets()


def critic_losses(learners: Learners, batch: Batch, smoothing: tuple[float, float] | None) -> Losses:
    """The target is the lowest target critic's value of the target actors' actions.

    :param smoothing: The standard deviation and the limit of the noise on those actions.
    """
    ahead = batch.ahead
    with torch.no_grad():
        distributions = [group.replay(group.policy.target.policy, ahead).distribution for group in learners.groups]
        chosen = [each.smoothed(*smoothing) if smoothing else each.relaxed(sample=False) for each in distributions]
        by_group = (
            learners.groups,
            learners.views(ahead),
            learners.critic_actions(ahead, learners.joined(chosen, ahead)),
        )
        targets = [
            bootstrapped(group, batch, lowest_value(group.recall(group.policy.target.policy, ahead, view), actions))
            for group, view, actions in zip(*by_group, strict=True)
        ]
    return [{"critic_loss": loss} for loss in squared_errors(learners, batch, targets)]


def actor_losses(
    learners: Learners, batch: Batch, firing_weights: Tensor | None, logit_penalty: float, extra_loss: Any
) -> Losses:
    """Minus the first critic's value when this agent chooses afresh and the others act as they did."""
    now = batch.now
    outputs = [group.replay(group.policy, now) for group in learners.groups]
    chosen = learners.joined([output.distribution.relaxed() for output in outputs], now)
    by_group = learners.critic_actions(now, now.encoded[now.burn_in :], chosen)
    losses = []
    for group, view, actions, output in zip(learners.groups, learners.views(now), by_group, outputs, strict=True):
        with torch.no_grad():
            recalled = group.recall(group.policy, now, view, n_critics=1)
        costs = -lowest_value(recalled, actions)
        if logit_penalty:
            logits = output.actor.parameters
            logits = logits if (masks := group.masks(now)) is None else torch.where(masks.flatten(0, 1), logits, 0)
            costs = costs + logit_penalty * logits.square().mean(-1).view_as(costs)
        terms = {"actor_loss": mean(group, batch, costs)}
        losses.append(actor_terms(learners, group, batch, output, terms, firing_weights, extra_loss))
    return losses
