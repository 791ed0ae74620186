"""What a spiking actor costs to run, as figures, a table and a picture."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_stateful._options import import_extra
from sb3_stateful.diagnostics.operations import Operations

# 32-bit floats in 45 nm CMOS: an add costs 0.9 pJ and a multiply 3.7 (Horowitz, ISSCC 2014).
_ACCUMULATE_PJ, _MULTIPLY_ACCUMULATE_PJ = 0.9, 4.6


@dataclass(frozen=True)
class SpikeReport:
    """What :func:`spike_report` measured. ``print`` it for a table. Operations and energy are per action."""

    mean_return: float
    """Of the episodes that were measured, so that a cost stands beside what it buys."""
    n_actions: int
    ticks: int
    n_neurons: dict[str, int]
    """By layer, from the encoder to the decoder."""
    firing_rates: dict[str, float]
    """Spikes per neuron and tick, by layer."""
    dead_neurons: dict[str, int]
    """How many of each layer's neurons never fired."""
    operations: dict[str, Operations]
    """``(accumulates, multiply_accumulates)`` of each set of weights."""
    mlp_sizes: tuple[int, ...]
    """The MLP that the actor is compared with, from its input to its output."""
    mlp_operations: Operations
    """That MLP's, with every weight counted, after the same features extractor."""
    raster: dict[str, np.ndarray] = field(repr=False)
    """Each layer's spikes in the first 200 steps of the first episode, bool ``[steps * ticks, N]``."""

    @property
    def accumulates(self) -> float:
        return sum(layer.accumulates for layer in self.operations.values())

    @property
    def multiply_accumulates(self) -> float:
        return sum(layer.multiply_accumulates for layer in self.operations.values())

    @property
    def neuron_updates(self) -> int:
        """Every spiking neuron is updated at every tick, whether it fires or not."""
        return self.ticks * sum(self.n_neurons.values())

    @property
    def energy_pj(self) -> float:
        """An estimate of the arithmetic alone, in picojoules. A neuron update is priced as a multiply-accumulate."""
        return _energy(self.accumulates, self.multiply_accumulates + self.neuron_updates)

    @property
    def mlp_energy_pj(self) -> float:
        return _energy(*self.mlp_operations)

    def __str__(self) -> str:
        width = max(map(len, [*self.operations, *self.n_neurons, "per action"])) + 2
        rows = self.operations | {"total": Operations(self.accumulates, self.multiply_accumulates)}
        ratio = self.energy_pj / self.mlp_energy_pj
        return "\n".join(
            [
                f"{self.n_actions:,} actions, ticks={self.ticks}, mean return {self.mean_return:.4g}",
                "",
                f"{'layer':<{width}}{'neurons':>12}{'firing rate':>14}{'dead':>8}",
                *(
                    f"{name:<{width}}{size:>12,}{self.firing_rates[name]:>14.3f}{self.dead_neurons[name]:>8,}"
                    for name, size in self.n_neurons.items()
                ),
                "",
                f"{'per action':<{width}}{'accumulates':>12}{'multiply-accumulates':>22}",
                *(f"{name:<{width}}{adds:>12,.0f}{products:>22,.0f}" for name, (adds, products) in rows.items()),
                "",
                f"Estimated energy per action: {self.energy_pj / 1000:,.2f} nJ, which is {ratio:.2f} times the "
                f"{self.mlp_energy_pj / 1000:,.2f} nJ of a dense {'-'.join(map(str, self.mlp_sizes))} MLP.",
                f"It assumes {_ACCUMULATE_PJ} pJ per accumulate, and {_MULTIPLY_ACCUMULATE_PJ} pJ per "
                f"multiply-accumulate and for each of {self.neuron_updates:,} neuron updates (float32, 45 nm),",
                "on hardware that skips zeros. It leaves out memory traffic, and the MLP's return was not measured.",
            ]
        )

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the spike raster, one panel per layer, and return the matplotlib figure.

        :param path: Where to save it, if anywhere.
        """
        size = (8, 0.6 + 1.6 * len(self.raster))
        figure = import_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
        panels = figure.subplots(len(self.raster), sharex=True, squeeze=False)[:, 0]
        for panel, (name, spikes) in zip(panels, self.raster.items(), strict=True):
            extent = (0, len(spikes) / self.ticks, 0, spikes.shape[1])
            panel.imshow(spikes.T, cmap="Greys", vmin=0, vmax=1, aspect="auto", origin="lower", extent=extent)
            panel.set_title(f"{name}: firing rate {self.firing_rates[name]:.3f}", loc="left", fontsize="medium")
            panel.set_ylabel("neuron")
        panels[-1].set_xlabel("env step")
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure


def _energy(accumulates: float, multiply_accumulates: float) -> float:
    return _ACCUMULATE_PJ * accumulates + _MULTIPLY_ACCUMULATE_PJ * multiply_accumulates
