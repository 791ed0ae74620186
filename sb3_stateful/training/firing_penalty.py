"""The weight of the firing rate in the loss, steered so that the rate comes down to a target."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

_DESCENT = 0.2, 0.7  # Between these shares of a run, the allowed rate falls from the actor's own to the target.
_LEAST, _MOST = math.log(1e-3), math.log(1e2)
_LOWEST_RATE = 1e-4
_STEPS_TO_RESPOND = 80  # An error of 1 that lasts for this many optimiser steps multiplies the weight by e.
_DAMPING = 3.0  # Without a term for the present error, the weight would overshoot while the network catches up.

NOT_SPIKING = (
    "A firing_rate_coef or a target_firing_rate needs a spiking actor. Use SpikingPolicy, or a core with "
    "spiking_layers, or leave the option out."
)


class FiringPenalty:
    """A proportional-integral controller of the weight's logarithm, so that the scale of the loss does not matter.

    Its arrays have an entry for each actor. Its attributes are plain data, which a saved model holds.
    """

    def __init__(self) -> None:
        self.weight: Any = 0.0
        self.allowed: Any = 1.0
        self._log_weight: Any = _LEAST
        self._free_rate: Any = None
        self._most_remaining = 0.0
        """A run that goes on from earlier steps starts with less than all of its progress remaining."""
        self._descended = 0.0
        """It never falls, so a later ``learn`` goes on at the target."""

    def steer(
        self, rates: np.ndarray, target: float | Callable[[float], float], progress_remaining: float, n_steps: int
    ) -> None:
        """Take in the ``rates`` after ``n_steps`` more optimiser steps. An actor that was not seen has a rate of 0."""
        if callable(target):
            self.allowed = np.full_like(rates, _checked(target(progress_remaining)))
        else:
            self._most_remaining = max(self._most_remaining, progress_remaining)
            gone = 1 - progress_remaining / self._most_remaining if self._most_remaining else 1
            self._descended = max(self._descended, float(np.interp(gone, _DESCENT, (0, 1))))
            if not self._descended or self._free_rate is None:
                self._free_rate = np.where(rates > 0, rates, target if self._free_rate is None else self._free_rate)
            self.allowed = np.maximum(self._free_rate, target) ** (1 - self._descended) * target**self._descended
        error = np.log(rates / self.allowed, out=np.zeros_like(rates), where=rates > 0).clip(-1, 1)
        before = self._log_weight
        gain = min(n_steps / _STEPS_TO_RESPOND, 0.5)
        self._log_weight = np.clip(before + gain * error, _LEAST, _MOST)
        self.weight = np.exp(np.minimum(self._log_weight + _DAMPING * error, _MOST))
        if np.any((self._log_weight == _MOST) & (before < _MOST)):
            warnings.warn(
                "The firing rate stays above target_firing_rate although the penalty has reached its limit, where it "
                "drowns the reward. Raise the target. An encoder's spikes count too, and training may not cut them.",
                stacklevel=2,
            )


def _checked(rate: float) -> float:
    """A linear schedule ends at 0, or just below it if the last rollout overshoots."""
    if not rate <= 1:
        raise ValueError(f"target_firing_rate's schedule must give a rate of at most 1, but gave {rate!r}.")
    return max(rate, _LOWEST_RATE)
