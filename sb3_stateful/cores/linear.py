"""Cores whose recurrence is linear in the state, so that it needs no matrix product per step."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful.cores.base import State
from sb3_stateful.cores.stack import StackedCore


class MinGRUCore(StackedCore):
    """The minimal GRU (Feng et al., arXiv 2410.01201), whose gate sees the input alone.

    ``h = (1 - z) h + z W_h x``, where ``z = sigmoid(W_z x)``. The state is ``(h,)``,
    ``[B, n_layers, hidden_size]``. One layer cannot let the past decide what to store; two can.

    :param input_size: The number of features in each input.
    :param hidden_size: The width of each layer.
    :param n_layers: The number of layers.
    """

    def __init__(self, input_size: int, hidden_size: int = 256, n_layers: int = 1) -> None:
        super().__init__(input_size, hidden_size, n_layers, _MinGRULayer, 1)

    def _scan_layer(self, layer: "_MinGRULayer", x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        write = layer.gate(x).sigmoid()
        outputs = kernels.affine(write * layer.candidate(x), starts, state[0], 1 - write, None)
        return outputs, (outputs[-1],)


class _MinGRULayer(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gate = kernels.Linear(input_size, hidden_size)
        self.candidate = kernels.Linear(input_size, hidden_size)
        with torch.no_grad():
            # These biases give memories of 1 to 50 steps, where a zero bias would give every unit 2.
            write = self.gate.bias.copy_(torch.linspace(2, -4, hidden_size)).sigmoid()
            # Averaging shrinks a variance by z / (2 - z). Undo that, or the long memories are too faint to learn from.
            self.candidate.weight.normal_().mul_(((2 - write) / write / input_size).sqrt().unsqueeze(1))
            self.candidate.bias.zero_()

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h = torch.lerp(state[0], self.candidate(x), self.gate(x).sigmoid())
        return h, (h,)


class LRUCore(StackedCore):
    """The linear recurrent unit (Orvieto et al., arXiv 2303.06349): a bank of damped complex oscillators.

    ``h = lambda h + gamma B x`` and ``y = Re(C h) + D x``, with a GELU between layers.
    ``lambda = exp(-exp(nu_log) + i exp(theta_log))`` lies inside the unit circle whatever is learned.
    The state is the real and the imaginary part of ``h``, each ``[B, n_layers, hidden_size]``.

    :param input_size: The number of features in each input.
    :param hidden_size: The number of oscillators and of outputs in each layer.
    :param n_layers: The number of layers.
    :param r_min: The smallest initial ``|lambda|``.
    :param r_max: The largest initial ``|lambda|``. A memory lasts about ``1 / (1 - |lambda|)`` steps.
    :param max_phase: The largest initial angle of ``lambda``, in radians per step.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 256,
        n_layers: int = 1,
        r_min: float = 0.9,
        r_max: float = 0.99,
        max_phase: float = math.pi,
    ) -> None:
        if not (0 <= r_min <= r_max < 1 and max_phase > 0):
            raise ValueError(
                f"LRUCore needs 0 <= r_min <= r_max < 1 and max_phase > 0, but got {r_min=}, {r_max=} and {max_phase=}."
            )
        make_layer = partial(_LRULayer, r_min=r_min, r_max=r_max, max_phase=max_phase)
        super().__init__(input_size, hidden_size, n_layers, make_layer, 2, nn.GELU())

    def _scan_layer(self, layer: "_LRULayer", x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        real, imag = layer.eigenvalues()
        decay, turn = torch.cat([real, real, -imag, imag]).chunk(2)
        h = kernels.affine(layer.drive(x), starts, torch.cat(state, -1), decay, turn)
        return layer.read(h, x), h[-1].chunk(2, -1)


class _LRULayer(nn.Module):
    """``B`` stacks its real rows on its imaginary ones. ``C`` holds ``[Re C, -Im C]``."""

    def __init__(self, input_size: int, hidden_size: int, r_min: float, r_max: float, max_phase: float) -> None:
        super().__init__()
        radius = torch.empty(hidden_size).uniform_(r_min**2, r_max**2).sqrt().clamp(min=1e-4)
        self.nu_log = nn.Parameter(torch.log(-radius.log()))
        self.theta_log = nn.Parameter(torch.log(max_phase * (1 - torch.rand(hidden_size))))
        self.gamma_log = nn.Parameter(torch.log1p(-(radius**2)) / 2)
        self.B = nn.Parameter(torch.randn(2, hidden_size, input_size) / math.sqrt(2 * input_size))
        self.C = kernels.Linear(2 * hidden_size, hidden_size, bias=False)
        self.D = kernels.Linear(input_size, hidden_size, bias=False)
        nn.init.normal_(self.C.weight, std=hidden_size**-0.5)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        real, imag = state
        lambda_real, lambda_imag = self.eigenvalues()
        h = torch.cat([lambda_real * real - lambda_imag * imag, lambda_real * imag + lambda_imag * real], -1)
        h = h + self.drive(x)
        return self.read(h, x), h.chunk(2, -1)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        radius = torch.exp(-self.nu_log.exp())
        angle = self.theta_log.exp()
        return radius * angle.cos(), radius * angle.sin()

    def drive(self, x: Tensor) -> Tensor:
        return kernels.linear(x, (self.B * self.gamma_log.exp().unsqueeze(-1)).flatten(0, 1), None)

    def read(self, h: Tensor, x: Tensor) -> Tensor:
        return self.C(h) + self.D(x)
