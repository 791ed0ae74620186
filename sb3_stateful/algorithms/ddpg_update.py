"""The update of TD3 (Fujimoto et al., arXiv 1802.09477), MADDPG (1706.02275) and MATD3 (1910.01465)."""

from typing import Any

import torch
from torch import Tensor

from sb3_stateful.algorithms.q_losses import bootstrapped, lowest_value, mean, penalized, squared_errors
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.team_actors import joined
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.descent import Descent, Losses

Smoothing = tuple[float, float] | None
"""The standard deviation and the limit of the noise on target actions."""


def ddpg_update(model: Any, batch: Batch, descent: Descent, smoothing: Smoothing, logit_penalty: float) -> None:
    """Step the critics, and then the actors and all targets if it is their turn."""
    descent.step("critic", critic_losses, batch, smoothing=smoothing)
    if model._n_updates % model.policy_delay == 0:
        firing_weights = model._firing_weights(model.policy.team.n_agents)
        descent.step("actor", actor_losses, batch, firing_weights, logit_penalty=logit_penalty)
        model.policy.targets.move(model.tau)


def critic_losses(policy: TeamPolicy, batch: Batch, smoothing: Smoothing) -> Losses:
    """The target is the lowest target critic's value of the target actors' actions."""
    with torch.no_grad():
        by_block = []
        for actors in policy.actor_target:
            (outputs, masks, _), kind = actors.replay(batch.ahead), actors.actions
            by_block.append(
                kind.smoothed(outputs, masks, *smoothing) if smoothing else kind.encode(outputs, masks, False)
            )
        targets = bootstrapped(batch, lowest_value(policy, policy.critic_target, batch.ahead, joined(by_block)))
    losses = squared_errors(policy, batch, targets)
    return losses, {"critic_loss": losses}


def actor_losses(policy: TeamPolicy, batch: Batch, firing_weights: Tensor | None, logit_penalty: float) -> Losses:
    """Minus the first critic's value when this agent chooses afresh and the others act as they did."""
    chosen, sizes, spikes = [], [], []
    for actors in policy.actor:
        outputs, masks, own_spikes = actors.replay(batch.now)
        spikes += own_spikes
        chosen.append(actors.actions.encode(outputs, masks, sample=True))
        sizes.append(actors.actions.size(outputs, masks))
    values = lowest_value(policy, policy.critic[:1], batch.now, batch.now.actions[batch.now.burn_in :], joined(chosen))
    losses = penalized(mean(logit_penalty * torch.cat(sizes) - values, batch), spikes, batch, firing_weights)
    return losses, {"actor_loss": losses}
