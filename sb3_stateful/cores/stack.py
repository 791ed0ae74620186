"""Equally wide recurrent layers, one above the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sb3_stateful.cores.base import FusedCore, State, Unrolled, layer_sizes
from sb3_stateful.cores.plain import is_plain


class StackedCore(FusedCore):
    """Each part of the state is ``[B, n_layers, hidden_size]``. A subclass says what one layer does.

    :param make_layer: Builds a layer from its input and output sizes.
    :param n_parts: The number of tensors in the state.
    :param between: Applied to the output of every layer but the last.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        n_layers: int,
        make_layer: Callable[[int, int], nn.Module],
        n_parts: int,
        between: nn.Module | None = None,
    ) -> None:
        super().__init__(input_size)
        sizes = layer_sizes(self.input_size, hidden_size, n_layers)
        self.layers = nn.ModuleList(make_layer(*size) for size in sizes)
        self._layer_class = type(self.layers[0])
        self.between = between if len(sizes) > 1 else None
        self.output_size = sizes[-1][1]
        self.state_shapes = [(len(sizes), self.output_size)] * n_parts

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._through_layers(self._step_layer, x, state)

    def _can_scan(self) -> bool:
        return all(is_plain(layer, self._layer_class) for layer in self.layers)

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return Unrolled(*self._through_layers(self._scan_layer, x, state, starts), {})

    def _through_layers(
        self, run: Callable[..., tuple[Tensor, State]], x: Tensor, state: State, *args: Tensor
    ) -> tuple[Tensor, State]:
        new_states = []
        for index, layer in enumerate(self.layers):
            if index and self.between is not None:
                x = self.between(x)
            x, new_state = run(layer, x, tuple(part.select(1, index) for part in state), *args)
            new_states.append(new_state)
        return x, tuple(map(_stacked, zip(*new_states, strict=True)))

    def _step_layer(self, layer: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
        return layer(x, state)

    def _scan_layer(self, layer: Any, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        raise NotImplementedError


def _stacked(layers: tuple[Tensor, ...]) -> Tensor:
    return layers[0].unsqueeze(1) if len(layers) == 1 else torch.stack(layers, 1)
