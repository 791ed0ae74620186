"""PPO's loss (Schulman et al., arXiv 1707.06347), as a pure function of one minibatch."""

from typing import NamedTuple

import torch
from torch import Tensor

from sb3_stateful.data.chunks import Minibatch
from sb3_stateful.kernels.backend import backend_for

TERMS = ("loss", "policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction", "replay_error")
"""SB3's names, and the mean distance between new and old log-probabilities: before any step, only rounding."""


class LossSettings(NamedTuple):
    clip_range: float
    clip_range_vf: float
    """Infinite for no clipping."""
    ent_coef: float
    vf_coef: float


def ppo_loss(
    log_prob: Tensor, entropy: Tensor | None, values: Tensor, batch: Minibatch, settings: LossSettings | Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the :data:`TERMS` without gradients. The arguments are ``[T * B]``.

    :param entropy: ``None`` where the distribution has no formula for it, and then it is estimated.
    :param settings: They may be a tensor.
    """
    entropy = -log_prob if entropy is None else entropy
    targets = (batch.old_log_prob, batch.old_values, batch.returns, batch.advantages, batch.weights)
    if backend_for(values) != "cpu":
        if isinstance(settings, Tensor):  # Read as numbers, they would be constants of a CUDA graph.
            settings = LossSettings(*settings.to(values, non_blocking=True))
        return reference_loss(log_prob, entropy, values, targets, settings)
    from sb3_stateful.kernels.cpu.ppo_loss import FusedLoss  # Importing the package must load no compiler.

    return FusedLoss.apply(log_prob, entropy, values, targets, settings)


def reference_loss(
    log_prob: Tensor, entropy: Tensor, values: Tensor, targets: tuple[Tensor, ...], settings: LossSettings
) -> tuple[Tensor, Tensor]:
    old_log_prob, old_values, returns, advantages, weights = targets
    clip_range, clip_range_vf, ent_coef, vf_coef = settings
    log_ratio = (log_prob - old_log_prob) * weights.sign()  # The sign keeps a filler row from overflowing.
    ratio = log_ratio.exp()
    policy_loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages)
    value_loss = (old_values + (values - old_values).clamp(-clip_range_vf, clip_range_vf) - returns).square()
    loss = policy_loss + vf_coef * value_loss - ent_coef * entropy

    with torch.no_grad():
        is_clipped = (ratio - 1).abs() > clip_range
        rows = torch.stack(
            [loss, policy_loss, value_loss, -entropy, ratio - 1 - log_ratio, is_clipped, log_ratio.abs()]
        )
    return loss.dot(weights), rows @ weights
