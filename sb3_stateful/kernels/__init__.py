"""Scans over time with resets inside them, and the choice of back end.

Each scan is one layer's recurrence. :mod:`.reference` defines what it computes.
"""

from sb3_stateful.kernels.backend import Linear, affine, gru, linear, lstm, matrix, spiking
from sb3_stateful.kernels.neuron import Neuron, NeuronState, NeuronWeights

__all__ = ["Linear", "Neuron", "NeuronState", "NeuronWeights", "affine", "gru", "linear", "lstm", "matrix", "spiking"]
