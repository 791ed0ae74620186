"""A reward for seeing what is new in an episode, which leads an agent to rewards that chance would rarely meet."""

import zlib
from typing import Any

import numpy as np

from sb3_stateful.training.collector import Step

_MOST_KEPT = 2**14  # An episode need not end, so past this many observations an env's memory starts afresh.


class Novelty:
    """Its attributes are plain data, which a saved model holds."""

    def __init__(self, n_envs: int) -> None:
        self.seen: list[set[int]] = [set() for _ in range(n_envs)]
        """A checksum of each observation so far in each env's episode."""
        self.largest_reward = 0.0

    def bonus(self, step: Step, coef: float) -> np.ndarray:
        """``[n_envs]``: ``coef`` where the step led to something new, in units of the largest reward so far."""
        self.largest_reward = max(self.largest_reward, float(np.abs(step.rewards).max()))
        are_new = np.zeros(len(self.seen), np.float32)
        for env, seen in enumerate(self.seen):
            if step.before.starts[env] or len(seen) >= _MOST_KEPT:
                seen.clear()
                seen.add(_checksum(step.before.unnormalized, env))
            checksum = _checksum(step.after.unnormalized, env)
            are_new[env] = checksum not in seen and not step.dones[env]
            seen.add(checksum)
        return are_new * (coef * (self.largest_reward or 1.0))


def _checksum(observations: Any, env: int) -> int:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    return zlib.crc32(b"".join(part[env].tobytes() for part in parts))
