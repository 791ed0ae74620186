"""A memoryless core."""

from torch import Tensor, nn

from sb3_stateful.cores.base import FusedCore, State, Unrolled, layer_sizes


class MLPCore(FusedCore):
    """Linear layers and activations, with no state: the baseline that shows what memory adds.

    :param input_size: The number of features in each input.
    :param hidden_size: The width of each layer.
    :param n_layers: The number of layers.
    :param activation_fn: The activation after each layer.
    """

    def __init__(
        self, input_size: int, hidden_size: int = 256, n_layers: int = 1, activation_fn: type[nn.Module] = nn.Tanh
    ) -> None:
        super().__init__(input_size)
        self.net = nn.Sequential()
        sizes = layer_sizes(self.input_size, hidden_size, n_layers)
        for size in sizes:
            self.net.extend([nn.Linear(*size), activation_fn()])
        self.output_size = sizes[-1][1]
        self.state_shapes = []

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self.net(x), ()

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return Unrolled(self.net(x), (), {})
