"""Firing rates for the logger, with a warning for a layer that carries no signal."""

import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from torch import Tensor

from sb3_stateful._options import positive_int
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.spiking import SPIKES

_SILENT, _SATURATED = 0.001, 0.99


def spikes_in(stats: dict[str, Tensor]) -> dict[str, Tensor]:
    """The spikes among a core's stats, by layer name."""
    return {key.removeprefix(SPIKES): value for key, value in stats.items() if key.startswith(SPIKES)}


def log_firing_rates(logger: Logger, rates: dict[str, float], warned: set[str]) -> None:
    """Record spikes per neuron and tick as ``firing_rate/<layer>``."""
    for layer, rate in rates.items():
        logger.record(f"firing_rate/{layer}", rate)
        warn_of_firing_rate(layer, rate, warned)


def warn_of_firing_rate(layer: str, rate: float, warned: set[str]) -> None:
    """:param warned: The layers that have had their one warning. It is added to."""
    if layer not in warned and not _SILENT <= rate <= _SATURATED:
        warned.add(layer)
        fault, remedy = ("silent", "lower") if rate < _SILENT else ("saturated", "raise")
        warnings.warn(
            f"The spiking layer {layer!r} is {fault}: its firing rate is {rate:.4f}, so it passes on almost "
            f"nothing. Normalise the input, {remedy} the threshold, or lower the learning rate or any "
            "firing-rate penalty.",
            stacklevel=2,
        )


class FiringRateCallback(BaseCallback):
    """Logs a spiking actor's firing rates under a stock algorithm, and warns of a silent or saturated layer.

    :class:`StatefulPPO` and :class:`MADDPG` do this themselves. The callback runs the actor once more on each
    observation.

    :param window: The number of observations, over all envs, that each measurement averages.
    """

    def __init__(self, window: int = 256) -> None:
        super().__init__()
        self.window = positive_int("window", window)
        self._warned: set[str] = set()

    def _on_training_start(self) -> None:
        self._policy: Any = self.model.policy
        if (core := getattr(self._policy, "actor_core", None)) is None:
            raise self._not_spiking()
        self._state = start_state(core, self.model.n_envs, self._policy.device)
        self._observations: list[Any] = []
        self._starts: list[np.ndarray] = []

    def _on_step(self) -> bool:
        self._observations.append(self._policy.obs_to_tensor(self.locals["new_obs"])[0])
        self._starts.append(np.array(self.locals["dones"]))  # after a done, new_obs is an episode's first
        if len(self._starts) * self.model.n_envs >= self.window:
            self._measure()
        return True

    @torch.no_grad()
    def _measure(self) -> None:
        features = torch.stack([self._policy.actor_features(obs) for obs in self._observations])
        starts = torch.as_tensor(np.stack(self._starts))
        self._observations, self._starts = [], []
        _, self._state, stats = self._policy.actor_core.unroll(features, self._state, starts)
        if not (spikes := spikes_in(stats)):
            raise self._not_spiking()
        log_firing_rates(self.logger, {name: float(layer.mean()) for name, layer in spikes.items()}, self._warned)

    def _not_spiking(self) -> ValueError:
        return ValueError(
            f"FiringRateCallback needs a spiking actor, and this {type(self._policy).__name__} has none. "
            "Use a spiking policy, such as PopSANPolicy, or remove the callback."
        )
