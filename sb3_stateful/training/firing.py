"""Firing rates for a loss and for the logger, with a warning for a layer that carries no signal."""

import warnings
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor

from sb3_stateful._values import positive_int
from sb3_stateful.cores.spikes import firing_rate, spikes_in
from sb3_stateful.networks.actor import not_spiking, policy_of
from sb3_stateful.training.firing_penalty import NOT_SPIKING

_SILENT = 0.001
_SATURATED = 0.99


def firing_term(policy: Any, weight: Tensor, spikes: dict[str, Tensor], row_weights: Tensor) -> Tensor:
    """An actor's firing rate, as a term of its loss."""
    if not spikes:
        if policy.role.seat is None or not policy.role.seat.has_spiking_peer:
            raise ValueError(NOT_SPIKING)
        return row_weights.new_zeros(())
    return weight.to(row_weights, non_blocking=True) * firing_rate(spikes.values(), row_weights)


class FiringRates:
    """Warns once of each layer whose spikes per neuron and tick show that it is silent or saturated."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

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
        self._policy = policy_of(self.model)
        if hasattr(self._policy, "team"):
            raise ValueError("FiringRateCallback is for SB3's own algorithms. This one logs its firing rates itself.")
        if not hasattr(self._policy, "actor_core"):
            raise not_spiking(self.model, "FiringRateCallback")
        self._state = self._policy.actor_core.initial_state(self.model.n_envs)
        self._steps: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def _on_step(self) -> bool:
        features = self._policy.actor_features(self._policy.obs_to_tensor(self.locals["new_obs"])[0])
        starts = torch.tensor(self.locals["dones"])  # After a done, new_obs is an episode's first.
        self._steps.append((features, starts))
        if len(self._steps) * self.model.n_envs >= self.window:
            self._measure()
        return True

    def _measure(self) -> None:
        features, starts = map(torch.stack, zip(*self._steps, strict=True))
        self._steps.clear()
        _, self._state, stats = self._policy.actor_core.unroll(features, self._state, starts)
        if not (spikes := spikes_in(stats)):
            raise not_spiking(self.model, "FiringRateCallback")
        for name, layer in spikes.items():
            self.logger.record(f"firing_rate/{name}", rate := float(layer.mean()))
            self._rates.check(name, rate)
