"""SB3's action distributions, made pure and quick.

SB3's own keep their last parameters, and so the last graph, on the policy, which then cannot be copied.
Here ``proba_distribution`` returns a new object. Arguments are not validated, since that waits for a GPU.
"""

from typing import Any, Self, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.preprocessing import get_action_dim
from torch import Tensor, nn
from torch.distributions import Normal

from sb3_stateful.masking.categorical import MaskedCategorical
from sb3_stateful.masking.layout import MaskLayout

D = TypeVar("D", bound=sb3.Distribution)


def _twin(distribution: D) -> D:
    """``copy.copy``, in a fifth of the time."""
    twin = object.__new__(type(distribution))
    vars(twin).update(vars(distribution))
    return twin


def check_action_space(space: spaces.Space) -> None:
    is_flat = isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and len(space.shape) == 1
    if not (is_flat or isinstance(space, spaces.Box | spaces.Discrete)):
        raise ValueError(
            f"The action space {space} is not supported. Use Box, Discrete, or one-dimensional MultiDiscrete "
            "or MultiBinary; gymnasium.wrappers.TransformAction can flatten another."
        )


def make_distribution(space: spaces.Space, sde_kwargs: dict[str, Any] | None) -> sb3.Distribution:
    if not isinstance(space, spaces.Box):
        return DiscreteDistribution(space)
    n = get_action_dim(space)
    return GaussianDistribution(n) if sde_kwargs is None else SDEDistribution(n, **sde_kwargs)


def n_parameters(distribution: Any) -> int:
    """How many logits or means the actor must give."""
    return distribution.n_logits if isinstance(distribution, DiscreteDistribution) else distribution.action_dim


def with_parameters(policy: Any, parameters: Tensor, latent: Tensor, masks: Tensor | None) -> sb3.Distribution:
    """The policy's distribution for these logits or means. Only gSDE reads ``latent``."""
    distribution = policy.action_dist
    if isinstance(distribution, DiscreteDistribution):
        return distribution.proba_distribution(parameters, masks)
    if isinstance(distribution, SDEDistribution):
        return distribution.proba_distribution(parameters, policy.log_std, latent)
    return distribution.proba_distribution(parameters, policy.log_std)


class GaussianDistribution(sb3.DiagGaussianDistribution):
    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Self:
        new = _twin(self)
        new.distribution = Normal(mean_actions, log_std.exp(), validate_args=False)
        return new


class SDEDistribution(sb3.StateDependentNoiseDistribution):
    @torch.no_grad()
    def sample_weights(self, log_std: Tensor, batch_size: int = 1) -> None:
        std = self.get_std(log_std)
        noise = std * torch.randn(1 + batch_size, *std.shape, device=std.device)
        self.exploration_mat, self.exploration_matrices = noise[0], noise[1:]

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor) -> Self:
        new = _twin(self)
        new._latent_sde = latent_sde.detach()
        variance = new._latent_sde.square() @ self.get_std(log_std).square()
        new.distribution = Normal(mean_actions, (variance + self.epsilon).sqrt(), validate_args=False)
        return new


class DiscreteDistribution(sb3.Distribution):
    """Masked choices for Discrete, MultiDiscrete and MultiBinary actions, each axis counted from 0."""

    distribution: MaskedCategorical

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.layout = MaskLayout(space)
        self._is_binary, self._has_axes = isinstance(space, spaces.MultiBinary), space.shape != ()
        self.n_logits = len(self.layout.sizes) if self._is_binary else self.layout.width

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.n_logits)

    def proba_distribution(self, action_logits: Tensor, masks: Tensor | None = None) -> Self:
        """:param masks: bool ``[N, width]``, with a legal choice on every axis."""
        if self._is_binary:  # one logit per bit, as in SB3: the odds of on against off
            action_logits = torch.stack([torch.zeros_like(action_logits), action_logits], -1).flatten(1)
        if self._has_axes:
            action_logits = self._by_axis(action_logits, -np.inf)
            masks = None if masks is None else self._by_axis(masks, False)
        new = _twin(self)
        new.distribution = MaskedCategorical(action_logits, masks, validate_args=False)
        return new

    def _by_axis(self, flat: Tensor, filler: float) -> Tensor:
        """``[N, width]`` to ``[N, n_axes, largest size]``, so that one distribution serves all axes."""
        sizes = self.layout.sizes
        if min(sizes) == max(sizes):
            return flat.unflatten(1, (len(sizes), sizes[0]))
        axes = flat.split(sizes, 1)
        return torch.stack([nn.functional.pad(a, (0, max(sizes) - a.shape[1]), value=filler) for a in axes], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        log_probs = self.distribution.logits
        chosen = log_probs.gather(-1, actions.long().reshape(*log_probs.shape[:-1], 1))
        return chosen.sum((1, 2)) if self._has_axes else chosen.squeeze(1)

    def entropy(self) -> Tensor:
        entropy = self.distribution.entropy()
        return entropy.sum(1) if self._has_axes else entropy

    def sample(self) -> Tensor:
        # The first of several exponential clocks to ring; an illegal action's never does. This is what
        # torch.multinomial does, without its checks, which wait for a GPU.
        probs = self.distribution.logits.detach().exp()
        return torch.empty_like(probs).uniform_(1e-20, 1).log_().div_(probs).argmax(-1)

    def mode(self) -> Tensor:
        return self.distribution.logits.argmax(-1)

    def actions_from_params(self, action_logits: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(action_logits).get_actions(deterministic)

    def log_prob_from_params(self, action_logits: Tensor) -> tuple[Tensor, Tensor]:
        distribution = self.proba_distribution(action_logits)
        actions = distribution.sample()
        return actions, distribution.log_prob(actions)
