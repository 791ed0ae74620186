"""Many agents' networks side by side. The agent axis comes before all others, as batched products need it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.spikes import spikes_in


class StackedMLP(nn.Module):
    """MLPs of one shape, so that a layer is one batched product for all of them.

    Each network is one row of a single parameter, so clipping, the optimiser and the target update are one
    operation each, however many agents and layers there are.

    :param owners: For each agent, the index of the network that it uses.
    :param input_sizes: The input comes in parts, so that none is copied and only some need a gradient.
    :param sizes: The width of each layer, and last that of the output.
    :param gains: What the initial weights of ``nn.Linear`` are scaled by: in the hidden layers, and in the last.
    """

    owners: Tensor | None

    def __init__(
        self,
        owners: Sequence[int],
        input_sizes: Sequence[int],
        sizes: Sequence[int],
        activation: type[nn.Module],
        gains: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        super().__init__()
        count = max(owners) + 1
        self.register_buffer("owners", torch.tensor(owners) if count < len(owners) else None, persistent=False)
        self.activation = activation()
        if list(self.activation.parameters()):
            raise ValueError(f"{activation.__name__} has weights, which all agents would share. Use another.")
        self._layer_inputs = [list(input_sizes), *([size] for size in sizes[:-1])]
        self._shapes: list[tuple[int, int]] = []  # Each layer has its bias, then a matrix for each input.
        layers = []
        for index, (inputs, size) in enumerate(zip(self._layer_inputs, sizes, strict=True)):
            self._shapes += [(n_in, size) for n_in in (1, *inputs)]
            bound = gains[index == len(sizes) - 1] / math.sqrt(sum(inputs))
            layers.append(torch.empty(count, (1 + sum(inputs)) * size).uniform_(-bound, bound))
        self._lengths = [math.prod(shape) for shape in self._shapes]
        self.weights = nn.Parameter(torch.cat(layers, 1))

    def layers(self, weights: Tensor) -> list[list[Tensor]]:
        """Views of some rows of ``weights``: for each layer, its bias and then its ``[rows, in, out]`` matrices."""
        pieces = zip(weights.split_with_sizes(self._lengths, 1), self._shapes, strict=True)
        views = (piece.view(-1, *shape) for piece, shape in pieces)
        return [list(itertools.islice(views, 1 + len(inputs))) for inputs in self._layer_inputs]

    def forward(self, *inputs: Tensor) -> Tensor:
        """From parts of shape ``[N or 1, T, B, F]`` to ``[N, T, B, output_size]``."""
        weights = self.weights if self.owners is None else self.weights.index_select(0, self.owners)
        (bias, *matrices), *rest = self.layers(weights)
        parts = [part.flatten(1, 2).expand(weights.shape[0], -1, -1) for part in inputs]
        x = torch.baddbmm(bias, parts[0], matrices[0])
        for part, matrix in zip(parts[1:], matrices[1:], strict=True):
            x.baddbmm_(part, matrix)
        for bias, matrix in rest:
            x = torch.baddbmm(bias, self.activation(x), matrix)
        return x.view(-1, *inputs[0].shape[1:3], x.shape[2])

    def unstacked(self, network: int) -> nn.Sequential:
        """A copy of one network, which takes its input in one piece."""
        modules: list[nn.Module] = []
        for bias, *matrices in self.layers(self.weights.detach()[network, None]):
            matrix = torch.cat(matrices, 1)[0]
            linear = nn.Linear(matrix.shape[0], matrix.shape[1], device="meta")  # On meta it draws no random numbers.
            linear.weight, linear.bias = nn.Parameter(matrix.T.contiguous()), nn.Parameter(bias.flatten().clone())
            modules += [linear, type(self.activation)()]
        return nn.Sequential(*modules[:-1])


class Cores(nn.Module):
    """One core for each network. The state holds each agent's parts in turn.

    :param owners: For each agent, the index of the network that it uses.
    """

    def __init__(self, owners: Sequence[int], make_core: Callable[[], Core]) -> None:
        super().__init__()
        networks = [make_core() for _ in range(max(owners) + 1)]
        self.networks = nn.ModuleList(networks)
        self.by_agent = [networks[owner] for owner in owners]
        self.output_size, self.n_parts = networks[0].output_size, len(networks[0].initial_state(1))

    def replay(self, x: Tensor, starts: Tensor, burn_in: int) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """From ``[N or 1, T, B, F]`` to ``[N, T - burn_in, B, output_size]``, and each agent's spikes by layer.

        No gradient enters the burn-in.
        """
        unrolled = []
        for core, inputs, own_starts in zip(self.by_agent, x.expand(len(starts), -1, -1, -1), starts, strict=True):
            state = start_state(core, x.shape[2], x.device)
            if burn_in:
                with torch.no_grad():
                    state = core.unroll(inputs[:burn_in], state, own_starts[:burn_in]).state
            unrolled.append(core.unroll(inputs[burn_in:], state, own_starts[burn_in:]))
        return torch.stack([each.output for each in unrolled]), [spikes_in(each.stats) for each in unrolled]

    def step(self, x: Tensor, state: State, starts: Tensor, acting: Tensor | None) -> tuple[Tensor, State]:
        """One step on ``x``, ``[N, 1, B, F]``. An agent waits in its initial state for as long as it does not act.

        :param starts: bool ``[1, B]``
        :param acting: bool ``[N, B]``, or ``None`` if all do.
        """
        outputs: list[Tensor] = []
        new_state: list[Tensor] = []
        for index, core in enumerate(self.by_agent):
            output, parts, _ = core.unroll(x[index], state[index * self.n_parts : (index + 1) * self.n_parts], starts)
            if acting is not None:
                acts = acting[index]
                parts = tuple(
                    torch.where(acts.view(-1, *[1] * (part.ndim - 1)), part, fresh)
                    for part, fresh in zip(parts, start_state(core, len(acts), x.device), strict=True)
                )
            outputs.append(output)
            new_state += parts
        return torch.stack(outputs), tuple(new_state)


def numbered(leaders: Sequence[int]) -> list[int]:
    """Number the distinct leaders from 0: for each agent, the index of its network."""
    distinct = sorted(set(leaders))
    return [distinct.index(leader) for leader in leaders]


def clip_each(stacks: Iterable[Any], max_norm: float) -> Tensor | float:
    """Clip each network's gradient by its own norm, over its core and its head. Return the sum of the norms.

    :param stacks: Modules that each have ``cores`` and a ``head``.
    """
    return functools.reduce(operator.add, (_clip(stack.cores, stack.head, max_norm) for stack in stacks))


def _clip(cores: Cores | None, head: StackedMLP | None, max_norm: float) -> Tensor | float:
    rows = None if head is None else head.weights.grad
    apart = [[p.grad for p in core.parameters() if p.grad is not None] for core in (cores.networks if cores else ())]
    norms = [] if rows is None else [torch.linalg.vector_norm(rows, dim=1)]
    if any(apart):
        zero = next(filter(None, apart))[0].new_zeros(())
        norms.append(torch.stack([nn.utils.get_total_norm(gradients) if gradients else zero for gradients in apart]))
    if not norms:
        return 0.0
    norm = functools.reduce(torch.hypot, norms)
    scale = (max_norm / (norm + 1e-6)).clamp_(max=1)
    if rows is not None:
        rows.mul_(scale.unsqueeze(1))
    for network, gradients in enumerate(apart):
        if gradients:
            torch._foreach_mul_(gradients, scale[network])
    return norm.sum()
