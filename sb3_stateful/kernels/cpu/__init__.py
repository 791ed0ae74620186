"""The scans as numba loops over float32 arrays, each with a hand-written backward pass."""

from sb3_stateful.kernels.cpu.affine import affine
from sb3_stateful.kernels.cpu.gru import gru
from sb3_stateful.kernels.cpu.linear import linear
from sb3_stateful.kernels.cpu.lstm import lstm
from sb3_stateful.kernels.cpu.matrix import matrix
from sb3_stateful.kernels.cpu.spiking import spiking

__all__ = ["affine", "gru", "linear", "lstm", "matrix", "spiking"]
