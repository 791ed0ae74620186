"""How spikes get into a core's ``stats``, where firing rates, their penalty and the report find them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

SPIKES = "spikes/"
"""The prefix of those keys of ``stats`` that hold spikes."""


def spike_stats(layers: Iterable[Tensor]) -> dict[str, Tensor]:
    """Name the spikes of each layer, ``[T, B, N]``, for ``stats``."""
    return {f"{SPIKES}layer_{index}": spikes for index, spikes in enumerate(layers)}


def spikes_in(stats: dict[str, Tensor]) -> dict[str, Tensor]:
    """The spikes among a core's stats, by layer name."""
    return {key.removeprefix(SPIKES): value for key, value in stats.items() if key.startswith(SPIKES)}


@contextlib.contextmanager
def recording(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Yield the first output of each call of each of ``layers``, in the order that they first run."""
    calls: dict[nn.Module, list[Tensor]] = {}

    def record(module: nn.Module, _: Any, result: Any) -> None:
        calls.setdefault(module, []).append(result if isinstance(result, Tensor) else result[0])

    with contextlib.ExitStack() as hooks:
        for layer in dict.fromkeys(layers if isinstance(layers, Iterable) else [layers]):
            if not isinstance(layer, nn.Module):
                raise TypeError(f"spiking_layers must return a list of modules, but it holds {layer!r}.")
            hooks.enter_context(layer.register_forward_hook(record))
        yield calls


def by_layer(calls: Iterable[Tensor], n_calls: Iterable[int]) -> Iterator[Tensor]:
    """From ``[T, B, ...]`` for each call in a step to ``[T, B, N]`` for each layer. Two calls make it twice as wide."""
    remaining = iter(calls)
    for count in n_calls:
        spikes = torch.stack([next(remaining) for _ in range(count)], 2).flatten(2)
        yield torch.where(spikes < 0, -spikes, spikes)  # A negative spike counts too. abs would give 0 no gradient.


def firing_rate(layers: Iterable[Tensor], weights: Tensor) -> Tensor:
    """Spikes per neuron and tick, over layers that are each ``[T, B, ...]``. The rows' ``weights`` sum to 1."""
    layers = list(layers)
    counts = torch.stack([layer.flatten(2).sum(2).flatten() for layer in layers]).sum(0)
    return counts.dot(weights.flatten()) / sum(layer[0, 0].numel() for layer in layers)
