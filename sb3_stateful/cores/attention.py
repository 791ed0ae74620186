"""Causal attention over a sliding window."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from sb3_stateful._values import Count, flag, positive_int, rule
from sb3_stateful.cores.base import FusedCore, State, Unrolled, layer_sizes
from sb3_stateful.cores.plain import is_plain

_BIAS_GAIN = 10.0  # Adam moves every weight at one pace, and a bias must reach several nats to single out a lag.
_CLOCK_GAIN = 0.2  # A slow clock hides no part of the window at first.
_LEAST_BLOCK = 256  # Longer sequences go in blocks, since the scores of one take the square of its length.


class AttentionCore(FusedCore):
    """Transformer layers in which each step attends to the latest steps of its own episode.

    Positions are relative: each head learns a bias for each lag. A layer normalises before its attention and its MLP,
    and adds their results to its input. The state covers the last ``window - 1`` steps: a flag for each that belongs to
    the episode, then what each layer was given, ``[B, window - 1, F]``. The first layer is given the raw inputs.

    :param input_size: The number of features in each input.
    :param hidden_size: The width of each layer, which must be a multiple of ``n_heads``.
    :param n_layers: The number of layers. Each reaches ``window - 1`` steps further back.
    :param n_heads: The number of heads in each layer.
    :param window: The number of steps that a layer sees, the present one included.
    :param clock: Whether each head also learns a clock, for lags that depend on what was seen. Each input moves it
        forward or back, and the head prefers the steps at which it read the same as now.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 64,
        n_layers: int = 1,
        n_heads: int = 4,
        window: int = 64,
        clock: bool = False,
    ) -> None:
        super().__init__(input_size)
        sizes = layer_sizes(self.input_size, hidden_size, n_layers)
        self.output_size = sizes[-1][1]
        self.window = rule(Annotated[Count, Field(ge=2)])("window", window)
        if self.output_size % (n_heads := positive_int("n_heads", n_heads)):
            raise ValueError(f"hidden_size must be a multiple of n_heads, but got {hidden_size} and {n_heads}.")
        options = n_heads, self.window, flag("clock", clock)
        self.layers = nn.ModuleList(_Layer(*size, *options, is_first=not index) for index, size in enumerate(sizes))
        self.state_shapes = [(self.window - 1,), *((self.window - 1, n_in) for n_in, _ in sizes)]

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        flags, *memories = state
        flags = torch.cat([flags, torch.ones_like(flags[:, :1])], 1)
        inputs = []
        lags = torch.arange(self.window - 1, -1, -1, device=x.device)[None]
        for layer, memory in zip(self.layers, memories, strict=True):
            inputs.append(torch.cat([memory, x[:, None]], 1))
            x = layer(inputs[-1], lags, flags[:, None] > 0.5)[:, 0]
        return x, tuple(part[:, 1:] for part in (flags, *inputs))

    def _can_scan(self) -> bool:
        return all(is_plain(layer, _Layer) for layer in self.layers)

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        outputs = []
        size = max(self.window, _LEAST_BLOCK)
        for block, block_starts in zip(x.split(size), starts.to(x.device, non_blocking=True).split(size), strict=True):
            output, state = self._block(block.transpose(0, 1), state, block_starts.T)
            outputs.append(output.transpose(0, 1))
        return Unrolled(torch.cat(outputs), state, {})

    def _block(self, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        """All steps at once, batch first. A key is visible only if no episode has started since."""
        flags, *memories = state
        n_steps = starts.shape[1]
        n_past = self.window - 1
        flags = torch.cat([flags, flags.new_ones(starts.shape)], 1)
        inputs = []
        episodes = torch.cat([starts.new_zeros(starts.shape[0], n_past), starts], 1).cumsum(1)
        positions = torch.arange(n_past + n_steps, device=x.device)
        lags = positions[n_past:, None] - positions
        is_visible = (episodes[:, n_past:, None] == episodes[:, None]) & (flags[:, None] > 0.5)
        is_visible = is_visible & (lags >= 0) & (lags <= n_past)
        for layer, memory in zip(self.layers, memories, strict=True):
            inputs.append(torch.cat([memory, x], 1))
            x = layer(inputs[-1], lags.clamp(0, n_past), is_visible)
        is_over = episodes[:, n_steps:] != episodes[:, -1:]
        kept = (each[:, n_steps:].masked_fill(is_over[..., None], 0) for each in inputs)
        return x, (flags[:, n_steps:].masked_fill(is_over, 0), *kept)


class _Layer(nn.Module):
    def __init__(self, input_size: int, width: int, n_heads: int, window: int, has_clock: bool, is_first: bool) -> None:
        super().__init__()
        self.embedding = nn.Linear(input_size, width) if is_first else nn.Identity()
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)  # The softmax would cancel a key's bias.
        self.lag_bias = nn.Parameter(torch.zeros(n_heads, window))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.clock = _Clock(input_size, n_heads) if has_clock else None

    def forward(self, x: Tensor, lags: Tensor, is_visible: Tensor) -> Tensor:
        """The outputs of the last ``Q`` of ``x``, ``[B, K, F]``. ``lags`` is ``[Q, K]``, and the mask ``[B, Q, K]``."""
        n_heads = self.lag_bias.shape[0]
        n_queries = lags.shape[0]
        bias = (_BIAS_GAIN * self.lag_bias).index_select(1, lags.flatten()).unflatten(1, lags.shape)
        if self.clock is not None:
            bias = bias - self.clock(x, is_visible)
        x = self.embedding(x)
        normed = self.norm(x)
        parts = self.query(normed[:, -n_queries:]), *self.key_value(normed).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (n_heads, -1)).transpose(1, 2) for part in parts)
        read = scaled_dot_product_attention(query, key, value, torch.where(is_visible[:, None], bias, -math.inf))
        x = x[:, -n_queries:] + self.merge(read.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Clock(nn.Module):
    def __init__(self, input_size: int, n_heads: int) -> None:
        super().__init__()
        bound = _CLOCK_GAIN / math.sqrt(input_size)
        self.weight = nn.Parameter(torch.empty(n_heads, input_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(n_heads))

    def forward(self, x: Tensor, is_visible: Tensor) -> Tensor:
        """How far each head's clock has moved between each key and each query, ``[B, H, Q, K]``."""
        ticks = linear(x, self.weight, self.bias).transpose(1, 2)[:, :, None]
        # Each query sums only what it may see. In one sum for all, rounding would let an earlier episode show through.
        readings = torch.where(is_visible[:, None], ticks, 0).cumsum(-1)
        return (readings[..., -1:] - readings).abs()
