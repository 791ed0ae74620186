"""The chain that every actor and every critic is: normaliser, extractor, core, layers, outputs."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.networks.features import Extraction, Observation, preprocess
from sb3_stateful.networks.one_pass import features_once


class Memory(NamedTuple):
    """What a network has made of a sequence by the end of its core."""

    parts: list[Tensor]
    """What the layers read side by side, each ``[T, B, ...]``. The last is the core's output."""
    state: State
    stats: dict[str, Tensor]

    def rows(self, *more: Tensor) -> Tensor:
        """``[T * B, F]``"""
        parts = [*self.parts, *more]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 2)).flatten(0, 1)


class Network(NamedTuple):
    """Its modules belong to a policy, which gives them SB3's names.

    :param layers: The hidden layers, and last the one that gives the outputs.
    :param skips: Whether the layers read the core's input too.
    """

    extraction: Extraction
    normalizer: nn.Module | None
    extractor: nn.Module
    core: Core | None
    layers: Sequence[nn.Module]
    skips: bool

    def features(self, obs: Observation) -> Tensor:
        """From ``[N, ...]`` to ``[N, F]``."""
        how = self.extraction

        def compute() -> Tensor:
            return self.extract(preprocess(how.laid_out(obs, self.extractor), how.space, how.normalize_images))

        return features_once(self.extractor, obs, compute)

    def extract(self, preprocessed: Observation) -> Tensor:
        scaled = preprocessed if self.normalizer is None else self.normalizer(preprocessed)
        return self.extraction.features(self.extractor, scaled)

    def remember(self, inputs: list[Tensor], state: State, starts: Tensor) -> Memory:
        """:param inputs: The features, and anything that the core reads beside them, each ``[T, B, ...]``."""
        if self.core is None:
            return Memory(inputs, (), {})
        output, state, stats = self.core.unroll(inputs[0] if len(inputs) == 1 else torch.cat(inputs, 2), state, starts)
        return Memory([*inputs, output] if self.skips else [output], state, stats)

    def finish(self, rows: Any) -> tuple[Tensor, Tensor]:
        """What the last hidden layer gives for ``rows``, and the outputs."""
        for layer in self.layers[:-1]:
            rows = layer(rows)
        return rows, self.layers[-1](rows)

    def modules(self) -> list[nn.Module]:
        return [part for part in (self.normalizer, self.extractor, self.core, *self.layers) if part is not None]


class ActorOutput(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    parameters: Tensor
    """What the head reads: logits, means or values."""
    latent: Tensor
    """What gSDE's noise multiplies."""
    memory: Tensor
    """What the layers after the core read, and so does a critic that shares the core."""
    state: State
    stats: dict[str, Tensor]
    features: Tensor
    """``[T, B, F]``: what the core itself gave."""
    sets: Any = None
    """By key, the :class:`Rows` that the head picks from, if it does."""


class PolicyOutput(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    distribution: Any
    values: Any
    """V, or ``None`` off policy, where a value needs an action."""
    state: PolicyState
    actor: ActorOutput


class JoinedLinear(nn.Module):
    """A ``Linear`` whose input comes in parts, so that none is copied and only some need a gradient."""

    def __init__(self, input_sizes: Sequence[int], size: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(n, size, bias=not index) for index, n in enumerate(input_sizes))
        for weight in self.parameters():
            nn.init.uniform_(weight, -1 / math.sqrt(sum(input_sizes)), 1 / math.sqrt(sum(input_sizes)))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, *others = (part(x) for part, x in zip(self.parts, inputs, strict=True))
        return sum(others, first)


def hidden_layers(sizes: Sequence[Any], activation: Callable[[], nn.Module]) -> nn.Sequential:
    """:param sizes: That of the input, and then the width of each layer."""
    return nn.Sequential(*(part for pair in itertools.pairwise(sizes) for part in (linear(*pair), activation())))


def linear(input_size: int | list[int], size: int) -> nn.Module:
    return JoinedLinear(input_size, size) if isinstance(input_size, list) else nn.Linear(input_size, size)


def init_orthogonally(gains: Iterable[tuple[nn.Module, float]]) -> None:
    """As SB3 does, each module once. A frozen layer is pretrained, and is left as it is."""
    for module, gain in dict(gains).items():
        for layer in module.modules():
            if all(weight.requires_grad for weight in layer.parameters(recurse=False)):
                BasePolicy.init_weights(layer, gain)


@torch.no_grad()
def scale_weights(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        for weight in layer.parameters(recurse=False) if isinstance(layer, nn.Linear) else ():
            weight.mul_(gain)
