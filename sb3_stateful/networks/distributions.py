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

_MOST_PADDING = 4


def _twin(distribution: D) -> D:
    """``copy.copy``, in a fifth of the time."""
    twin = object.__new__(type(distribution))
    vars(twin).update(vars(distribution))
    return twin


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
        last: Any = vars(self).get("_noise")
        is_alike = last is not None and (last.shape, last.device, last.dtype) == (
            noise.shape,
            noise.device,
            noise.dtype,
        )
        if is_alike:  # A plan reads the noise where it is.
            last.copy_(noise)
        else:
            self._noise, self.exploration_mat, self.exploration_matrices = noise, noise[0], noise[1:]

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor) -> Self:
        new = _twin(self)
        new._latent_sde = latent_sde.detach()
        variance = new._latent_sde.square() @ self.get_std(log_std).square()
        new.distribution = Normal(mean_actions, (variance + self.epsilon).sqrt(), validate_args=False)
        return new


class DiscreteDistribution(sb3.Distribution):
    """Masked choices for Discrete, MultiDiscrete and MultiBinary actions, each axis counted from 0.

    Neighbouring axes form a group, which is padded to its largest axis so that one distribution serves them all.
    """

    distribution: Any
    groups: list[MaskedCategorical]
    """Each is ``[N, n_axes, largest size]``, or ``[N, n]`` for a Discrete space."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.layout = MaskLayout(space)
        self._is_binary, self._has_axes = isinstance(space, spaces.MultiBinary), space.shape != ()
        self.n_logits = len(self.layout.sizes) if self._is_binary else self.layout.width
        self._group_sizes = _grouped(self.layout.sizes)

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.n_logits)

    def proba_distribution(self, action_logits: Tensor, masks: Tensor | None = None) -> Self:
        """:param masks: bool ``[N, width]``, with a legal choice on every axis."""
        if self._is_binary:  # As in SB3, a bit has one logit: the odds of on against off.
            action_logits = torch.stack([torch.zeros_like(action_logits), action_logits], -1).flatten(1)
        new, logits = _twin(self), self._by_group(action_logits, -np.inf)
        legal = [None] * len(logits) if masks is None else self._by_group(masks, False)
        new.groups = [MaskedCategorical(*pair, validate_args=False) for pair in zip(logits, legal, strict=True)]
        new.distribution = new.groups[0] if len(logits) == 1 else new.groups
        return new

    def _by_group(self, flat: Tensor, filler: float) -> list[Tensor]:
        if not self._has_axes:
            return [flat]
        columns = flat.split([sum(sizes) for sizes in self._group_sizes], 1)
        return [_padded(part, sizes, filler) for part, sizes in zip(columns, self._group_sizes, strict=True)]

    @property
    def probs(self) -> Tensor:
        """``[N, width]``, laid out as a mask is."""
        if not self._has_axes:
            return self.groups[0].probs
        pairs = zip(self.groups, self._group_sizes, strict=True)
        return torch.cat([group.probs[:, axis, :size] for group, sizes in pairs for axis, size in enumerate(sizes)], 1)

    def _summed(self, by_group: list[Tensor]) -> Tensor:
        return torch.cat(by_group, 1).sum(1) if self._has_axes else by_group[0]

    def _joined(self, by_group: list[Tensor]) -> Tensor:
        return by_group[0] if len(by_group) == 1 else torch.cat(by_group, 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        choices = actions.long().reshape(-1, len(self.layout.sizes))
        if not self._has_axes:
            return self.groups[0].logits.gather(1, choices).squeeze(1)
        pairs = zip(self.groups, choices.split([len(sizes) for sizes in self._group_sizes], 1), strict=True)
        return self._summed([group.logits.gather(2, chosen.unsqueeze(2)).squeeze(2) for group, chosen in pairs])

    def entropy(self) -> Tensor:
        return self._summed([group.entropy() for group in self.groups])

    def sample(self) -> Tensor:
        # The action is the first of several exponential clocks to ring, and an illegal action's never does.
        # That is what torch.multinomial does, but its checks would wait for a GPU.
        probs = (group.logits.detach().exp() for group in self.groups)
        return self._joined([torch.empty_like(p).uniform_(1e-20, 1).log_().div_(p).argmax(-1) for p in probs])

    def mode(self) -> Tensor:
        return self._joined([group.logits.argmax(-1) for group in self.groups])

    def actions_from_params(self, action_logits: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(action_logits).get_actions(deterministic)

    def log_prob_from_params(self, action_logits: Tensor) -> tuple[Tensor, Tensor]:
        distribution = self.proba_distribution(action_logits)
        actions = distribution.sample()
        return actions, distribution.log_prob(actions)


def _grouped(sizes: list[int]) -> list[list[int]]:
    """Halve a run of axes until padding it costs no more than a few times its own size."""
    if len(sizes) * max(sizes) <= _MOST_PADDING * sum(sizes):
        return [sizes]
    return _grouped(sizes[: len(sizes) // 2]) + _grouped(sizes[len(sizes) // 2 :])


def _padded(flat: Tensor, sizes: list[int], filler: float) -> Tensor:
    """From ``[N, sum(sizes)]`` to ``[N, len(sizes), max(sizes)]``."""
    if min(sizes) == max(sizes):
        return flat.unflatten(1, (len(sizes), sizes[0]))
    axes = flat.split(sizes, 1)
    return torch.stack([nn.functional.pad(axis, (0, max(sizes) - axis.shape[1]), value=filler) for axis in axes], 1)
