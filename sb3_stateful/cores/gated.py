"""LSTM and GRU cores, with torch's equations and initialisation."""

from functools import partial

from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful.cores.base import State
from sb3_stateful.cores.stack import StackedCore
from sb3_stateful.kernels.reference import GateWeights


def _weights(cell: nn.RNNCellBase) -> GateWeights:
    return GateWeights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)


class LSTMCore(StackedCore):
    """Long short-term memory. The state is ``(h, c)``, each ``[B, n_layers, hidden_size]``.

    :param input_size: The number of features in each input.
    :param hidden_size: The width of each layer.
    :param n_layers: The number of layers.
    :param bias: Whether the gates have biases.
    :param dropout: Dropout between layers, as in ``nn.LSTM``. It breaks PPO's replay.
    """

    def __init__(
        self, input_size: int, hidden_size: int = 256, n_layers: int = 1, bias: bool = True, dropout: float = 0
    ) -> None:
        between = nn.Dropout(dropout) if dropout else None
        super().__init__(input_size, hidden_size, n_layers, partial(nn.LSTMCell, bias=bias), 2, between)

    def _step_layer(self, layer: nn.LSTMCell, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = layer(x, state)
        return h, (h, c)

    def _scan_layer(self, layer: nn.LSTMCell, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        outputs, c = kernels.lstm(x, starts, state[0], state[1], _weights(layer))
        return outputs, (outputs[-1], c)


class GRUCore(StackedCore):
    """Gated recurrent units. The state is ``(h,)``, ``[B, n_layers, hidden_size]``.

    :param input_size: The number of features in each input.
    :param hidden_size: The width of each layer.
    :param n_layers: The number of layers.
    :param bias: Whether the gates have biases.
    """

    def __init__(self, input_size: int, hidden_size: int = 256, n_layers: int = 1, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size, n_layers, partial(nn.GRUCell, bias=bias), 1)

    def _step_layer(self, layer: nn.GRUCell, x: Tensor, state: State) -> tuple[Tensor, State]:
        h = layer(x, state[0])
        return h, (h,)

    def _scan_layer(self, layer: nn.GRUCell, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        outputs = kernels.gru(x, starts, state[0], _weights(layer))
        return outputs, (outputs[-1],)
