"""What an adapter adds to a step's infos, so that they read as those of SB3's own envs."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

ONLY_RESET = "only_reset"
"""The key that marks the info of a step in which the env ignored its action and only started a new episode."""


def only_reset(dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> np.ndarray:
    """bool ``[n_envs]``, set where nothing is to be learned from this step."""
    return np.array([done and ONLY_RESET in info for done, info in zip(dones.tolist(), infos, strict=True)], bool)


class EpisodeInfos:
    """Keeps each env's return and length, as ``Monitor`` does."""

    def __init__(self, n_envs: int) -> None:
        self._returns = np.zeros(n_envs)
        self._lengths = np.zeros(n_envs, int)
        self._began = time.time()

    def restart(self, envs: Any = slice(None)) -> None:
        self._returns[envs] = self._lengths[envs] = 0

    def add(self, rewards: Any, terminated: Any, truncated: Any, infos: Sequence[dict[str, Any]]) -> np.ndarray:
        """Count a step, and describe in ``infos`` each episode that it ends. Return the dones."""
        self._returns += rewards
        self._lengths += 1
        dones = np.logical_or(terminated, truncated)
        for env in np.flatnonzero(dones).tolist():
            infos[env]["TimeLimit.truncated"] = not terminated[env]
            # The env's own statistics come first, since they may be from before its rewards were scaled.
            episode = {"r": float(self._returns[env]), "l": int(self._lengths[env]), "t": time.time() - self._began}
            infos[env]["episode"] = episode | infos[env].get("episode", {})
        self.restart(dones)
        return dones
