"""Many agents' networks side by side. The agent axis comes before all others, as batched products need it."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state


class StackedMLP(nn.Module):
    """MLPs of one shape whose weights are stacked, so that a layer is one product for all of them.

    :param owners: For each agent, the index of the network that it uses.
    :param input_sizes: The input comes in parts, so that none is copied and only some need a gradient.
    :param sizes: The width of each layer, and last that of the output.
    :param output_gain: Scales the last layer's initial weights.
    """

    owners: Tensor | None

    def __init__(
        self,
        owners: Sequence[int],
        input_sizes: Sequence[int],
        sizes: Sequence[int],
        activation: type[nn.Module],
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        count = max(owners) + 1
        self.register_buffer("owners", torch.tensor(owners) if count < len(owners) else None, persistent=False)
        self.activation = activation()
        if list(self.activation.parameters()):
            raise ValueError(f"{activation.__name__} has weights, which all agents would share. Use another.")
        weights, biases = [], []
        for index, (n_in, n_out) in enumerate(itertools.pairwise([sum(input_sizes), *sizes])):
            bound = (output_gain if index == len(sizes) - 1 else 1) / math.sqrt(n_in)  # as in nn.Linear
            weights.append(torch.empty(count, n_in, n_out).uniform_(-bound, bound))
            biases.append(torch.empty(count, 1, n_out).uniform_(-bound, bound))
        self.n_inputs = len(input_sizes)
        self.weights = nn.ParameterList(
            [*(part.clone() for part in weights[0].split(list(input_sizes), 1)), *weights[1:]]
        )
        self.biases = nn.ParameterList(biases)

    def forward(self, *inputs: Tensor) -> Tensor:
        """From parts of shape ``[N or 1, T, B, F]`` to ``[N, T, B, output_size]``."""
        weights, biases = (
            [p if self.owners is None else p.index_select(0, self.owners) for p in layers.parameters()]
            for layers in (self.weights, self.biases)
        )
        x = biases[0]
        for part, weight in zip(inputs, weights[: self.n_inputs], strict=True):
            x = torch.baddbmm(x, part.flatten(1, 2).expand(len(weight), -1, -1), weight)
        for weight, bias in zip(weights[self.n_inputs :], biases[1:], strict=True):
            x = torch.baddbmm(bias, self.activation(x), weight)
        return x.unflatten(1, inputs[0].shape[1:3])

    def unstacked(self, network: int) -> nn.Sequential:
        """A copy of one network, which takes its input in one piece."""
        first, *rest = torch.cat(list(self.weights)[: self.n_inputs], 1), *list(self.weights)[self.n_inputs :]
        layers: list[nn.Module] = []
        for weight, bias in zip([first, *rest], self.biases, strict=True):
            linear = nn.Linear(*weight.shape[1:], device="meta")
            linear.weight = nn.Parameter(weight[network].detach().T.clone(memory_format=torch.contiguous_format))
            linear.bias = nn.Parameter(bias[network, 0].detach().clone())
            layers += [linear, type(self.activation)()]
        return nn.Sequential(*layers[:-1])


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

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return tuple(part for core in self.by_agent for part in start_state(core, batch_size, device))

    def replay(self, x: Tensor, starts: Tensor, burn_in: int) -> Tensor:
        """From ``[N or 1, T, B, F]`` to ``[N, T - burn_in, B, output_size]``. No gradient enters the burn-in."""
        outputs = []
        for core, inputs, own_starts in zip(self.by_agent, x.expand(len(starts), -1, -1, -1), starts, strict=True):
            state = start_state(core, x.shape[2], x.device)
            if burn_in:
                with torch.no_grad():
                    state = core.unroll(inputs[:burn_in], state, own_starts[:burn_in]).state
            outputs.append(core.unroll(inputs[burn_in:], state, own_starts[burn_in:]).output)
        return torch.stack(outputs)

    def step(self, x: Tensor, state: State, starts: Tensor, acting: Tensor) -> tuple[Tensor, State]:
        """One step on ``x``, ``[N, 1, B, F]``. An agent waits in its initial state for as long as it does not act.

        :param starts: bool ``[1, B]``, on the CPU.
        :param acting: bool ``[N, B]``, on the CPU.
        """
        outputs, new_state = [], []
        for index, core in enumerate(self.by_agent):
            output, parts, _ = core.unroll(x[index], state[index * self.n_parts : (index + 1) * self.n_parts], starts)
            if not acting[index].all():
                acts = acting[index].to(x.device)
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


def clip_gradients(cores: Cores | None, head: StackedMLP | None, max_norm: float) -> Tensor:
    """Clip each network's gradient by its own norm, over its core and its head. Return the norms."""
    stacked = [] if head is None else [p.grad for p in head.parameters() if p.grad is not None]
    apart = [[p.grad for p in core.parameters() if p.grad is not None] for core in (cores.networks if cores else ())]
    norms = [torch.linalg.vector_norm(gradient, dim=(1, 2)) for gradient in stacked]
    if any(apart):
        norms.append(torch.stack([nn.utils.get_total_norm(gradients, foreach=True) for gradients in apart]))
    norm = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    if stacked:
        torch._foreach_mul_(stacked, [scale.view(-1, 1, 1)] * len(stacked))
    for gradients, own_scale in zip(filter(None, apart), scale, strict=False):
        torch._foreach_mul_(gradients, own_scale)
    return norm
