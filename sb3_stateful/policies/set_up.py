"""Initial weights and optimisers, for every policy that builds its own."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn


def init_orthogonally(policy: ActorCriticPolicy, action_net: nn.Module | None) -> None:
    """With SB3's gains. Cores are left out, since each has an initialisation of its own."""
    hidden = [policy.pi_features_extractor, policy.vf_features_extractor, policy.mlp_extractor]
    gains = dict.fromkeys(hidden, 2**0.5) | {action_net: 0.01, policy.value_net: 1.0}
    for module, gain in gains.items():
        if module is not None:
            module.apply(partial(policy.init_weights, gain=gain))


def make_optimizer(
    optimizer_class: Callable[..., torch.optim.Optimizer],
    parameters: Iterable[nn.Parameter],
    learning_rate: float,
    options: dict[str, Any],
) -> torch.optim.Optimizer:
    """Adam is fused unless ``options`` rule that out: one call then replaces a dozen per parameter."""
    is_adam = optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
    fused = {"fused": True} if is_adam and not {"foreach", "differentiable"} & options.keys() else {}
    return optimizer_class(parameters, **({"lr": learning_rate} | fused | options))
