"""Exploration noise for continuous actions."""

from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, VectorizedActionNoise

from sb3_stateful._values import Weight, rule

_deviations = rule(list[Weight])


def noise_for(noise: Any, size: int, n_envs: int) -> ActionNoise | None:
    """Noise for ``size`` continuous actions in each env, from standard deviations or from SB3's noise for one env."""
    if noise is None or (not size and not isinstance(noise, ActionNoise)):
        return None
    if isinstance(noise, ActionNoise):
        noise = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
        shape = np.shape(noise())
    else:
        std = _deviations("action_noise", list(noise) if np.ndim(noise) else [noise] * size)
        noise = NormalActionNoise(np.zeros(size), np.array(std))
        shape = (len(std),)
    if shape != (size,):
        raise ValueError(
            f"action_noise must give one number for each of the team's {size} continuous actions, but gives shape "
            f"{shape}. Resize it, or give just a standard deviation."
        )
    if n_envs == 1:
        return noise
    return (_Gaussians if type(noise) is NormalActionNoise else VectorizedActionNoise)(noise, n_envs)


def has_state(noise: ActionNoise | None) -> bool:
    """Whether it may need a reset at the end of each episode."""
    return noise is not None and type(noise) not in (NormalActionNoise, _Gaussians)


class _Gaussians(VectorizedActionNoise):
    """The same numbers, without a loop over the envs."""

    def __call__(self) -> np.ndarray:
        noise: Any = self.base_noise
        size = self.n_envs, *np.broadcast_shapes(np.shape(noise._mu), np.shape(noise._sigma))
        return np.random.normal(noise._mu, noise._sigma, size).astype(noise._dtype)
