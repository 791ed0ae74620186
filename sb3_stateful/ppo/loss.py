"""PPO's loss (Schulman et al., arXiv 1707.06347), as a pure function of one minibatch."""

from typing import NamedTuple

import torch
from torch import Tensor

from sb3_stateful.ppo.chunks import Minibatch


class LossSettings(NamedTuple):
    clip_range: float
    clip_range_vf: float | None
    ent_coef: float
    vf_coef: float


class Losses(NamedTuple):
    """Means over the counted rows, named as SB3 logs them."""

    loss: Tensor
    policy_gradient_loss: Tensor
    value_loss: Tensor
    entropy_loss: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor
    replay_error: Tensor
    """The mean distance between new and old log-probabilities. Before any step, it should be rounding."""


def ppo_loss(
    log_prob: Tensor, entropy: Tensor | None, values: Tensor, batch: Minibatch, settings: LossSettings
) -> Losses:
    """Every tensor is ``[T * B]``. ``entropy`` is ``None`` where the distribution has no formula for it."""
    weights, advantages = batch.weights, batch.advantages
    log_ratio = (log_prob - batch.old_log_prob) * weights.sign()  # so that a filler row cannot overflow
    ratio = log_ratio.exp()
    with torch.no_grad():
        change = ratio - 1
        is_clipped = change.abs() > settings.clip_range
        diagnostics = torch.stack([change - log_ratio, is_clipped, log_ratio.abs()]) @ weights
        # min(r A, clip(r) A) is the clipped term, a constant, where r has moved too far in A's direction.
        is_capped = is_clipped & (change * advantages > 0)
        cap = 1 + change.clamp(-settings.clip_range, settings.clip_range)
    policy_loss = torch.where(is_capped, cap, ratio).dot(-advantages * weights)

    if settings.clip_range_vf is not None:
        values = batch.old_values + (values - batch.old_values).clamp(-settings.clip_range_vf, settings.clip_range_vf)
    value_loss = (values - batch.returns).square().dot(weights)
    entropy_loss = log_prob.dot(weights) if entropy is None else entropy.dot(-weights)

    loss = policy_loss.add(value_loss, alpha=settings.vf_coef)
    if settings.ent_coef:
        loss = loss.add(entropy_loss, alpha=settings.ent_coef)
    return Losses(loss, policy_loss, value_loss, entropy_loss, *diagnostics)


def mean_firing_rate(spikes: list[Tensor], weights: Tensor) -> Tensor:
    """Spikes per neuron and tick, over layers that are each ``[T, B, ...]``."""
    counts = torch.stack([layer.flatten(2).sum(2).flatten() for layer in spikes]).sum(0)
    return counts.dot(weights) / sum(layer[0, 0].numel() for layer in spikes)
