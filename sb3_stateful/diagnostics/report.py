"""What a spiking actor costs to run, as figures, a table and a picture."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_stateful._options import import_extra
from sb3_stateful._values import flag
from sb3_stateful.diagnostics.operations import Operations

# 32-bit floats in 45 nm CMOS: an add costs 0.9 pJ and a multiply 3.7 (Horowitz, ISSCC 2014).
_ACCUMULATE_PJ = 0.9
_MULTIPLY_ACCUMULATE_PJ = 4.6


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
    """The hypothetical MLP that the actor is compared with, from its input to its output."""
    mlp_operations: Operations
    """That MLP's, with every weight counted, after the same features extractor and convolutions."""
    raster: dict[str, np.ndarray] = field(repr=False)
    """Each layer's spikes in the first 200 steps of the first episode, bool ``[steps * ticks, N]``."""
    membranes: dict[str, np.ndarray] = field(repr=False)
    """The voltages after those ticks, for our layers and snntorch's."""
    elementwise_products: int
    """Those of the neurons' adaptation, and the leak of a membrane readout."""
    n_parameters: int
    """Those that acting uses."""
    state_bytes: int
    """What the actor carries from one action to the next, in float32."""
    weights_read: float
    """One for each operation, but a convolution reads each of its weights once in a tick."""
    mlp_is_convolutional: bool
    baseline_return: float | None = None
    """This and the next are measured on the ``baseline``, if one was given."""
    baseline_energy_pj: float | None = None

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
        return _energy_pj(self.accumulates, self.multiply_accumulates + self.neuron_updates + self.elementwise_products)

    @property
    def mlp_energy_pj(self) -> float:
        return _energy_pj(*self.mlp_operations)

    def __str__(self) -> str:
        width = max(map(len, [*self.operations, *self.n_neurons, "per action"])) + 2
        rows = self.operations | {"total": Operations(self.accumulates, self.multiply_accumulates)}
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
                f"{self.n_parameters:,} parameters, {self.state_bytes:,} bytes of state, and "
                f"{self.weights_read:,.0f} weights read per action.",
                self._comparison(),
                f"That assumes {_ACCUMULATE_PJ} pJ per accumulate, and {_MULTIPLY_ACCUMULATE_PJ} pJ per "
                f"multiply-accumulate and for each of {self.neuron_updates + self.elementwise_products:,} neuron "
                "updates (float32, 45 nm),",
                "on hardware that skips zeros. It leaves out memory traffic.",
            ]
        )

    def _comparison(self) -> str:
        theirs = self.mlp_energy_pj if self.baseline_energy_pj is None else self.baseline_energy_pj
        ratio = self.energy_pj / theirs if theirs else math.inf
        start = f"Estimated energy per action: {self.energy_pj / 1000:,.2f} nJ, which is {ratio:.2f} times the "
        if self.baseline_energy_pj is not None:
            return (
                f"{start}{theirs / 1000:,.2f} nJ of the baseline.\n"
                f"The mean return is {self.mean_return:.4g}, and the baseline's is {self.baseline_return:.4g}."
            )
        return (
            f"{start}{theirs / 1000:,.2f} nJ of {'the same convolutions and ' * self.mlp_is_convolutional}a dense "
            f"{'-'.join(map(str, self.mlp_sizes))} MLP.\nThat network is hypothetical: it was not trained, and a far "
            "smaller one may do. Give baseline=model to compare with a trained one."
        )

    def plot(self, path: str | os.PathLike[str] | None = None, membranes: bool = False) -> Any:
        """Draw the spike raster, one panel per layer, and return the matplotlib figure.

        :param path: Where to save it, if anywhere.
        :param membranes: Whether to show each layer's voltages beside its spikes.
        """
        if (n_columns := 1 + flag("membranes", membranes)) > 1 and not self.membranes:
            raise ValueError(
                "This actor's membranes are not known. They are read from our neurons and snntorch's, if each "
                "runs once in a tick."
            )
        size = (4 + 4 * n_columns, 0.6 + 1.6 * len(self.raster))
        figure = import_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
        rows = figure.subplots(len(self.raster), n_columns, sharex=True, squeeze=False)
        for (panel, *beside), (name, spikes) in zip(rows, self.raster.items(), strict=True):
            layout = {"aspect": "auto", "origin": "lower", "extent": (0, len(spikes) / self.ticks, 0, spikes.shape[1])}
            panel.imshow(spikes.T, cmap="Greys", vmin=0, vmax=1, **layout)
            panel.set_title(f"{name}: firing rate {self.firing_rates[name]:.3f}", loc="left", fontsize="medium")
            panel.set_ylabel("neuron")
            if beside and name in self.membranes:
                limit = np.quantile(np.abs(self.membranes[name]), 0.98)
                image = beside[0].imshow(self.membranes[name].T, cmap="RdBu_r", vmin=-limit, vmax=limit, **layout)
                figure.colorbar(image, label="voltage")
            elif beside:
                beside[0].set_axis_off()
        for panel in rows[-1]:
            panel.set_xlabel("env step")
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure


def _energy_pj(accumulates: float, multiply_accumulates: float) -> float:
    return _ACCUMULATE_PJ * accumulates + _MULTIPLY_ACCUMULATE_PJ * multiply_accumulates
