"""Firing rates for the logger, with a warning for a layer that carries no signal."""

import warnings

from stable_baselines3.common.logger import Logger
from torch import Tensor

from sb3_stateful.cores.spiking import SPIKES

_SILENT, _SATURATED = 0.001, 0.99


def spikes_in(stats: dict[str, Tensor]) -> dict[str, Tensor]:
    """The spikes among a core's stats, by layer name."""
    return {key.removeprefix(SPIKES): value for key, value in stats.items() if key.startswith(SPIKES)}


def log_firing_rates(logger: Logger, rates: dict[str, float], warned: set[str]) -> None:
    """Record spikes per neuron and tick as ``firing_rate/<layer>``.

    :param warned: The layers that have had their one warning. It is added to.
    """
    for layer, rate in rates.items():
        logger.record(f"firing_rate/{layer}", rate)
        if layer not in warned and not _SILENT <= rate <= _SATURATED:
            warned.add(layer)
            fault, remedy = ("silent", "lower") if rate < _SILENT else ("saturated", "raise")
            warnings.warn(
                f"The spiking layer {layer!r} is {fault}: its firing rate is {rate:.4f}, so it passes on almost "
                f"nothing. Normalise the input, {remedy} the threshold, or lower the learning rate or any "
                "firing-rate penalty.",
                stacklevel=2,
            )
