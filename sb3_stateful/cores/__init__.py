"""Networks that are pure functions of their input and state."""

from sb3_stateful.cores.attention import AttentionCore
from sb3_stateful.cores.base import Core, State, Unrolled
from sb3_stateful.cores.check import check_core
from sb3_stateful.cores.decoders import Decoder
from sb3_stateful.cores.encoders import Encoder
from sb3_stateful.cores.gated import GRUCore, LSTMCore
from sb3_stateful.cores.linear import LRUCore, MinGRUCore
from sb3_stateful.cores.matrix import MatrixCore
from sb3_stateful.cores.mlp import MLPCore
from sb3_stateful.cores.snntorch_core import SnnTorchCore
from sb3_stateful.cores.spiking import SpikingCore

__all__ = [
    "AttentionCore",
    "Core",
    "Decoder",
    "Encoder",
    "GRUCore",
    "LRUCore",
    "LSTMCore",
    "MLPCore",
    "MatrixCore",
    "MinGRUCore",
    "SnnTorchCore",
    "SpikingCore",
    "State",
    "Unrolled",
    "check_core",
]
