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
    return noise if n_envs == 1 else VectorizedActionNoise(noise, n_envs)
