"""Playing a NIR file in the simulator that it was written for, one tick at a time."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import nir
import numpy as np
import torch


def _snntorch(graph: nir.NIRGraph) -> Any:
    from snntorch.import_nir import import_from_nir

    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line at each import.
        return import_from_nir(graph)


def _norse(graph: nir.NIRGraph) -> Any:
    from norse.torch import from_nir

    return from_nir(graph)


def _sinabs(graph: nir.NIRGraph) -> Any:
    from sinabs import from_nir

    return from_nir(graph, num_timesteps=1)


IMPORTERS: dict[str, Callable[[nir.NIRGraph], Any]] = {"snntorch": _snntorch, "norse": _norse, "sinabs": _sinabs}


class Episode:
    """A network at rest. snntorch and Sinabs keep voltages in their modules, so each episode imports it anew."""

    def __init__(self, graph: nir.NIRGraph, target: str) -> None:
        self._network = IMPORTERS[target](graph)
        self._ticks = int(graph.metadata["ticks"])
        self._shape = tuple(graph.input_type["input"])
        self._state = None

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> np.ndarray:
        """The action values, for an observation that lasts through the step or that holds each tick's events."""
        ticks = torch.tensor(observation).float().view(-1, *self._shape).expand(self._ticks, *self._shape)
        for x in ticks:  # NIR's Flatten counts no batch axis, so an image gets none.
            values, self._state = self._network(x[None] if x.ndim == 1 else x, self._state)
        return values.flatten().numpy()
