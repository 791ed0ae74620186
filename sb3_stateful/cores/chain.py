"""A core between two memoryless modules, and the lack of a core."""

import torch
from torch import Tensor, nn

from sb3_stateful.cores.base import Core, State, Unrolled


class NoCore(Core):
    """Passes its input on."""

    def __init__(self, input_size: int) -> None:
        super().__init__(input_size)
        self.output_size = self.input_size

    def initial_state(self, batch_size: int) -> State:
        return ()

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return x, ()

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return Unrolled(x, (), {})


class Chain(Core):
    """``before``, then ``core``, then ``after``. The first and the last may be missing.

    :param skips: Whether ``after`` gets the core's input too, in front of its output.
    """

    def __init__(
        self,
        input_size: int,
        before: nn.Module | None,
        core: Core,
        after: nn.Module | None,
        output_size: int,
        skips: bool = False,
    ) -> None:
        super().__init__(input_size)
        self._skips = skips
        self.before = nn.Identity() if before is None else before
        self.core = core
        self.after = nn.Identity() if after is None else after
        self.output_size = output_size

    def initial_state(self, batch_size: int) -> State:
        return self.core.initial_state(batch_size)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x = self.before(x)
        output, state = self.core.step(x, state)
        return self._after(x, output), state

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        x = self.before(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        output, state, stats = self.core.unroll(x, state, starts)
        return Unrolled(self._after(x, output), state, stats)

    def _after(self, x: Tensor, output: Tensor) -> Tensor:
        return self.after(torch.cat([x, output], -1) if self._skips else output)
