"""Firing rates for the logger, with a warning for a layer that carries no signal."""

import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from torch import Tensor

from sb3_stateful._values import positive_int
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.spikes import firing_rate, spikes_in
from sb3_stateful.networks.actor import not_spiking, spiking_actor_of
from sb3_stateful.training.firing_penalty import NOT_SPIKING

_SILENT, _SATURATED = 0.001, 0.99


def firing_term(weight: Tensor, spikes: dict[str, Tensor], row_weights: Tensor) -> Tensor:
    """An actor's firing rate, as a term of its loss."""
    if not spikes:
        raise ValueError(NOT_SPIKING)
    return weight.to(row_weights, non_blocking=True) * firing_rate(spikes.values(), row_weights)


class FiringRates:
    """Logs spikes per neuron and tick, and warns once of each layer that is silent or saturated."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def log(self, logger: Logger, rates: dict[str, float]) -> None:
        for layer, rate in rates.items():
            logger.record(f"firing_rate/{layer}", rate)
            self.check(layer, rate)

    def check(self, layer: str, rate: float) -> None:
        if layer not in self._warned and not _SILENT <= rate <= _SATURATED:
            self._warned.add(layer)
            fault, remedy = ("silent", "lower") if rate < _SILENT else ("saturated", "raise")
            warnings.warn(
                f"The spiking layer {layer!r} is {fault}: its firing rate is {rate:.4f}, so it passes on almost "
                f"nothing. Normalise the input, {remedy} the threshold, or lower the learning rate or any "
                "firing-rate penalty.",
                stacklevel=2,
            )


class FiringRateCallback(BaseCallback):
    """Logs a spiking actor's firing rates under a stock algorithm, and warns of a silent or saturated layer.

    This package's algorithms do this themselves. The callback runs the actor once more on each
    observation.

    :param window: The number of observations, over all envs, that each measurement averages.
    """

    def __init__(self, window: int = 256) -> None:
        super().__init__()
        self.window = positive_int("window", window)
        self._rates = FiringRates()

    def _on_training_start(self) -> None:
        self._actor = spiking_actor_of(self.model, type(self).__name__)
        self._state = start_state(self._actor.core, self.model.n_envs, self.model.device)
        self._observations: list[Any] = []
        self._starts: list[np.ndarray] = []

    def _on_step(self) -> bool:
        self._observations.append(self.model.policy.obs_to_tensor(self.locals["new_obs"])[0])
        self._starts.append(np.array(self.locals["dones"]))  # After a done, new_obs is an episode's first.
        if len(self._starts) * self.model.n_envs >= self.window:
            self._measure()
        return True

    @torch.no_grad()
    def _measure(self) -> None:
        features = torch.stack([self._actor.features(obs) for obs in self._observations])
        starts = torch.as_tensor(np.stack(self._starts))
        self._observations = []
        self._starts = []
        _, self._state, stats = self._actor.core.unroll(features, self._state, starts)
        if not (spikes := spikes_in(stats)):
            raise not_spiking(self.model, type(self).__name__)
        self._rates.log(self.logger, {name: float(layer.mean()) for name, layer in spikes.items()})
