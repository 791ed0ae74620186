"""A GRU beside a matrix memory that is addressed by content and by time."""

import math

import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful._values import flag, positive_int
from sb3_stateful.cores.base import FusedCore, State, Unrolled
from sb3_stateful.cores.gated import GRUCore

_LIFETIMES = 200, 2000  # The shortest and the longest initial memory of a key's entry, in steps
_QUERY_GAIN = 0.1  # The matrix starts quiet, so that it costs a task that does not need it little.
_CHANGE_GAIN = 5  # A normalised position moves by about a tenth in one step of a control task.
_RADIUS = 1 - 1e-6  # A hand that rounding left longer than 1 would grow without bound.
_GOLDEN = (math.sqrt(5) - 1) / 2


class MatrixCore(FusedCore):
    """A GRU, which counts and holds cues, beside a matrix, which recalls what was seen at a given time.

    Each step writes ``M = decay M + outer(v, k)`` and reads ``M q``, as linear attention does (Katharopoulos et al.,
    arXiv 2006.16236). ``v``, ``k`` and ``q`` are linear in the input and the GRU's output. The key also holds the hands
    of a clock that starts with the episode. The query holds a learned turn or mirror image of each hand, which picks
    the step that lies a fixed lag back, or as far before some moment as the present is after it.

    The output is the GRU's, then what was read, and then any changes. The state is the GRU's, the clock, the matrix
    as a flat row, and with ``changes`` the last input.

    :param input_size: The number of features in each input.
    :param hidden_size: The width of the GRU.
    :param n_layers: The number of its layers.
    :param key_size: The length of a key, which is even. About so many steps can be told apart.
    :param value_size: The length of a value.
    :param changes: Whether the output also holds each input's change since the last step, as a hidden velocity needs.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 64,
        n_layers: int = 1,
        key_size: int = 64,
        value_size: int = 16,
        changes: bool = False,
    ) -> None:
        super().__init__(input_size)
        key_size = positive_int("key_size", key_size)
        value_size = positive_int("value_size", value_size)
        if key_size % 2:
            raise ValueError(f"key_size must be even, since a hand of the clock has two entries, but got {key_size}.")
        self.changes = flag("changes", changes)
        self.gru = GRUCore(self.input_size, hidden_size, n_layers)
        n_seen = self.input_size + self.gru.output_size
        self.value = kernels.Linear(n_seen, value_size)
        self.key = kernels.Linear(n_seen, key_size)
        self.query = kernels.Linear(n_seen, key_size)
        with torch.no_grad():
            self.query.weight.mul_(_QUERY_GAIN)
            self.query.bias.mul_(_QUERY_GAIN)
        self.query_of_hands = nn.Parameter(torch.zeros(2, key_size))
        self.log_lifetime = nn.Parameter(torch.empty(key_size).uniform_(*map(math.log, _LIFETIMES)))
        self.clock = nn.Buffer(_clock(key_size // 2), persistent=False)
        self.output_size = self.gru.output_size + value_size + self.changes * self.input_size
        self.state_shapes = [*self.gru.state_shapes, (key_size,), (value_size * key_size,)]
        self.state_shapes += [(self.input_size + 1,)] * self.changes

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, moved, memory, *last = state
        _, drive, decay, turn = self.clock
        output, (h,) = self.gru.step(x, (h,))
        moved = decay * moved + turn * _swapped(moved) + drive
        value, key, query = self._projected(x, output, moved)
        memory = self._decay() * memory.unflatten(1, (-1, key.shape[1])) + value[:, :, None] * key[:, None]
        read = _limited((memory * query[:, None]).sum(2))
        changes = [_change(x, before) for before in last]
        return torch.cat([output, read, *changes], 1), (h, moved, memory.flatten(1), *(_marked(x) for _ in last))

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        h, moved, memory, *last = state
        _, drive, decay, turn = self.clock
        outputs, (h,), _ = self.gru.unroll(x, (h,), starts)
        moved = kernels.affine(drive.expand(*starts.shape, -1), starts, moved, decay, turn)
        values, keys, queries = self._projected(x, outputs, moved)
        reads, memory = kernels.matrix(values, starts, memory, keys, queries, self._decay())
        parts = [outputs, _limited(reads)]
        if self.changes:
            marked = _marked(x)
            resets = starts.to(x.device, non_blocking=True).unsqueeze(2)
            parts.append(_change(x, torch.cat([last[0][None], marked[:-1]]).masked_fill(resets, 0)))
            last = [marked[-1]]
        return Unrolled(torch.cat(parts, 2), (h, moved[-1], memory, *last), {})

    def _projected(self, x: Tensor, output: Tensor, moved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The value, the key and the query. ``moved`` is how far the hands are from where they start."""
        seen = torch.cat([x, output], -1)
        hands = self.clock[0] + moved
        straight, crossed = self.query_of_hands
        return self.value(seen), self.key(seen) + hands, self.query(seen) + straight * hands + crossed * _swapped(hands)

    def _decay(self) -> Tensor:
        return torch.exp(-torch.exp(-self.log_lifetime))


def _clock(n_hands: int) -> Tensor:
    """The hands at the start, and the drive, decay and turn of the affine scan that gives their way from there.

    Each row has the real parts, and then the imaginary ones. The speeds are spread unevenly up to half a turn a step,
    so that the clock never repeats itself.
    """
    index = torch.arange(n_hands, dtype=torch.float64)
    angle = math.pi * (index + ((index + 1).square() * _GOLDEN).frac()) / n_hands
    real, imag = _RADIUS * angle.cos(), _RADIUS * angle.sin()
    rows = (torch.ones_like(real), torch.zeros_like(real)), (real - 1, imag), (real, real), (-imag, imag)
    return torch.stack([torch.cat(halves) for halves in rows]).float()


def _swapped(hands: Tensor) -> Tensor:
    real, imag = hands.chunk(2, -1)
    return torch.cat([imag, real], -1)


def _limited(read: Tensor) -> Tensor:
    """A sum over a long episode is large. This keeps its direction, and leaves a small one as it is."""
    return read * (1 + read.square().mean(-1, keepdim=True)).rsqrt()


def _marked(x: Tensor) -> Tensor:
    """With a last column of ones, which tells an input from the zeros of a reset."""
    return torch.cat([x, torch.ones_like(x[..., :1])], -1)


def _change(x: Tensor, marked: Tensor) -> Tensor:
    return (_CHANGE_GAIN * (x - marked[..., :-1]) * marked[..., -1:]).tanh()
