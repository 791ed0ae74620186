"""Heads: what an actor's outputs mean. A head owns the distribution, the mask and the way to the env's action."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from torch import Tensor, nn
from torch.distributions import Normal

from sb3_stateful.envs.actions import action_map, check_squashable
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.networks.distributions import Choices, Deterministic, EpsilonGreedy, SquashedGaussian, grouped
from sb3_stateful.networks.in_turn import InTurn
from sb3_stateful.networks.options import PolicyOptions


class Head(nn.Module):
    gains = (1.0, 1.0)
    """What torch's initial weights are scaled by, without ``ortho_init``: in the hidden layers, and in the last."""
    reads_latent = False
    """Whether it needs the actor's last hidden layer."""
    points_at: Mapping[str, str] = {}
    """The key of a set, for each part that picks one of its rows. If there are any, ``forward`` gets ``sets`` too."""

    def __init__(self, space: spaces.Space, options: PolicyOptions, squashed: bool = False) -> None:
        super().__init__()
        if squashed:
            check_squashable(space)
        self.squashed = squashed
        self.actions = action_map(space, squashed, options.depends_on)
        self.n_outputs = self.actions.width

    def build(self, latent_size: int, observation_space: spaces.Space) -> None:
        """Make any layers of its own, now that the actor's are known."""

    def initial_log_std(self, latent_size: int) -> nn.Parameter | None:
        """The policy holds this weight, under SB3's name for it."""
        return None

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Any) -> Any:
        """The distribution for ``outputs``, ``[N, n_outputs]``. ``latent`` is the last hidden layer."""
        raise NotImplementedError


class CategoricalHead(Head):
    """As in SB3, a bit has one logit: the odds of on against off."""

    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options)
        self._group_sizes = grouped(MaskLayout(space).sizes)
        self.n_outputs = self.actions.size if isinstance(space, spaces.MultiBinary) else self.actions.width

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Any) -> Any:
        if self.n_outputs < self.actions.width:
            outputs = torch.stack([torch.zeros_like(outputs), outputs], -1).flatten(1)
        layout: Any = self.actions.layout
        if masks is not None and masks.shape[1] > layout.width:  # They hold a table of the legal combinations.
            return InTurn(layout.parts, lambda part, _: outputs[:, part.choices], layout, masks)
        return Choices(outputs, masks, self._group_sizes, self.actions.space.shape != ())


class GumbelHead(CategoricalHead):
    """Choices that a critic's gradient passes through. Each has a logit, also a bit's off and on."""

    # He's initialisation, so that choices depend on the observation from the start. If a message means nothing,
    # nobody learns to listen to it, and then nobody gains by giving it a meaning.
    gains = (math.sqrt(6), math.sqrt(6))

    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options)
        self.n_outputs = self.actions.width


class GaussianHead(Head):
    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options, options.squash_output)
        self._log_std_init = options.log_std_init

    def initial_log_std(self, latent_size: int) -> nn.Parameter:
        return nn.Parameter(torch.full((self.n_outputs,), self._log_std_init))

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Tensor) -> Any:
        distribution = sb3.DiagGaussianDistribution(self.n_outputs)
        distribution.distribution = Normal(outputs, log_std.exp(), validate_args=False)
        return distribution


class SDEHead(GaussianHead):
    """gSDE (Raffin et al., arXiv 2005.05719), by SB3's formulas."""

    reads_latent = True

    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options)
        settings = options.full_std, options.use_expln, options.squash_output
        self._formulas = sb3.StateDependentNoiseDistribution(self.n_outputs, *settings)
        self.noise: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        """One matrix for a batch of any size, and then one for each env."""

    def initial_log_std(self, latent_size: int) -> nn.Parameter:
        self._formulas.latent_sde_dim = latent_size
        shape = latent_size, self.n_outputs if self._formulas.full_std else 1
        log_std = nn.Parameter(torch.full(shape, self._log_std_init))
        self.reset_noise(log_std, 1)
        return log_std

    def reset_noise(self, log_std: Tensor, n_envs: int) -> None:
        with torch.inference_mode(False), torch.no_grad():  # The noise outlives the call.
            std = self._formulas.get_std(log_std)
            noise = std * torch.randn(1 + n_envs, *std.shape, device=std.device)
            if noise.shape == self.noise.shape:
                self.noise.copy_(noise)  # A plan reads the noise where it is.
            else:
                self.noise = noise

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Tensor) -> Any:
        distribution = copy.copy(self._formulas)
        distribution.exploration_mat = self.noise[0]
        distribution.exploration_matrices = self.noise[1:]
        distribution._latent_sde = latent.detach()
        variance = latent.detach().square() @ distribution.get_std(log_std).square()
        distribution.distribution = Normal(outputs, (variance + distribution.epsilon).sqrt(), validate_args=False)
        return distribution


class TanhHead(Head):
    gains = (1.0, 0.1)  # An actor starts near the middle of the range, where tanh has its gradient.

    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options, squashed=True)

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Any) -> Deterministic:
        return Deterministic(outputs)


class SquashedGaussianHead(Head):
    """The outputs are the means before tanh, and then the logarithms of the deviations, less ``log_std_init``."""

    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options, squashed=True)
        self.n_outputs *= 2
        self.log_ent_coef = nn.Parameter(torch.zeros(1))
        self._log_std_init = options.log_std_init

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Any) -> SquashedGaussian:
        means, log_std = outputs.chunk(2, 1)
        return SquashedGaussian(means, log_std + self._log_std_init if self._log_std_init else log_std)


class ActionValueHead(Head):
    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options)
        self.exploration_rate = nn.Buffer(torch.zeros(()))

    def forward(self, outputs: Tensor, masks: Tensor | None, latent: Tensor, log_std: Any) -> EpsilonGreedy:
        return EpsilonGreedy(outputs, masks, self.exploration_rate)
