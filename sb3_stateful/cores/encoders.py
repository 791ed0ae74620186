"""Turning numbers into spikes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sb3_stateful._values import positive_int


class Encoder(nn.Module):
    """Turns one step's features into input for each of its ticks.

    A subclass sets ``output_size`` and writes ``forward``, from ``[T, B, input_size]`` to
    ``[T, ticks, B, output_size]``. It must give the same result every time, or PPO cannot replay it.

    :param input_size: The number of features.
    :param ticks: The number of ticks in each env step.
    """

    output_size: int
    emits_spikes = False
    """Whether the output is all 0 or 1, and so has a firing rate to report."""

    def __init__(self, input_size: int, ticks: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.ticks = ticks


class DirectEncoder(Encoder):
    """Feeds the features themselves to the first layer, as a constant current."""

    def __init__(self, input_size: int, ticks: int) -> None:
        super().__init__(input_size, ticks)
        self.output_size = input_size

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1).expand(-1, self.ticks, -1, -1)


class EventEncoder(Encoder):
    """For an observation of ``[ticks, ...]`` bins of events. Each tick gets its own bin, as it is."""

    def __init__(self, input_size: int, ticks: int) -> None:
        super().__init__(input_size, ticks)
        self.output_size = input_size // ticks

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.ticks, -1)).transpose(1, 2)


class RangedEncoder(Encoder):
    """An encoder that covers ``input_range``, and treats a value beyond it as the nearer end."""

    emits_spikes = True

    def __init__(self, input_size: int, ticks: int, input_range: Any) -> None:
        super().__init__(input_size, ticks)
        try:
            low, high = (torch.as_tensor(end).float().expand(input_size).clone() for end in input_range)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"input_range must be 'space' or (low, high), each one number or {input_size} of them, "
                f"but got {input_range!r}."
            ) from error
        if not ((high - low).isfinite() & (low < high)).all():
            raise ValueError(
                f"input_range must be finite, with low < high, but got low={low.tolist()} and "
                f"high={high.tolist()}. Give other bounds, or use VecNormalize and the default range."
            )
        self.low, self.high = nn.Buffer(low), nn.Buffer(high)

    def _fire(self, intensity: Tensor, charge: Tensor | float) -> Tensor:
        """Spikes of accumulators that start at ``charge`` and gain ``intensity``, ``[T, B, N]``, each tick.

        One fires when it passes 0.999 and then loses that much. The gradient is straight through.
        """
        intensity = intensity.unsqueeze(1)
        with torch.no_grad():
            elapsed = torch.arange(1, self.ticks + 1, dtype=torch.float32, device=intensity.device).view(-1, 1, 1)
            fired = ((intensity * (elapsed / 0.999)) + charge).floor_()
            spikes = torch.cat([fired[:, :1], fired.diff(dim=1)], 1).clamp_(max=1)
        return spikes + (intensity - intensity.detach()) if intensity.requires_grad else spikes


class PopulationEncoder(RangedEncoder):
    """Gives each feature a population of neurons with trained Gaussian receptive fields.

    :param population_size: The number of fields per feature, which start evenly spread.
    :param input_range: ``(low, high)``: what the fields cover.
    :param initial_charge: Where each accumulator starts in an env step. PopSAN's 0 rounds spike counts
        down; 0.5 rounds them to the nearest, so that even a single tick carries the input.
    :param field_width: Each field's standard deviation at first, as a share of the range. ``None`` gives
        ten fields PopSAN's width, and lets any other number overlap as much. Wider fields fire more neurons.
    """

    def __init__(
        self,
        input_size: int,
        ticks: int,
        population_size: int = 10,
        input_range: Any = (-3.0, 3.0),
        initial_charge: float = 0.5,
        field_width: float | None = None,
    ) -> None:
        super().__init__(input_size, ticks, input_range)
        size = positive_int("population_size", population_size)
        if size < 2 or not 0 <= initial_charge < 1:
            raise ValueError(
                f"population_size must be at least 2 and initial_charge in [0, 1), but got {size} and {initial_charge}."
            )
        if field_width is not None and not 0 < field_width < math.inf:
            raise ValueError(f"field_width must be above 0, but got {field_width!r}.")
        std = 0.15**0.5 * 9 / (size - 1) if field_width is None else 6 * field_width
        self.output_size = input_size * size
        self.initial_charge = initial_charge
        # The fields are held on a scale where the range is [-3, 3], so one learning rate suits any range.
        self.mean = nn.Parameter(torch.linspace(-3, 3, size).repeat(input_size, 1))
        self.log_std = nn.Parameter(torch.full((input_size, size), math.log(std)))

    def forward(self, x: Tensor) -> Tensor:
        x = ((x - self.low) * (6 / (self.high - self.low)) - 3).clamp(-3, 3)
        distance = (x.unsqueeze(-1) - self.mean) / self.log_std.exp()
        # The floor keeps subnormal numbers, which are slow, out of the products that follow.
        return self._fire(torch.exp((-0.5 * distance.square()).clamp(min=-30)).flatten(2), self.initial_charge)


class RateEncoder(RangedEncoder):
    """Gives each feature neurons whose firing rate rises from 0 to 1 across ``input_range``.

    They differ in a random phase. It is drawn once and saved with the weights, so replay is exact.

    :param population_size: The number of neurons per feature.
    :param input_range: ``(low, high)``: the values that give rates of 0 and 1.
    """

    def __init__(self, input_size: int, ticks: int, population_size: int = 10, input_range: Any = (-3.0, 3.0)) -> None:
        super().__init__(input_size, ticks, input_range)
        self.population_size = size = positive_int("population_size", population_size)
        self.output_size = input_size * size
        self.phase = nn.Buffer(((torch.arange(size) + torch.rand(input_size, size)) / size).flatten())

    def forward(self, x: Tensor) -> Tensor:
        rate = ((x - self.low) / (self.high - self.low)).clamp(0, 1)
        return self._fire(rate.repeat_interleave(self.population_size, -1), self.phase)


ENCODERS: dict[str, type[Encoder]] = {
    "population": PopulationEncoder,
    "direct": DirectEncoder,
    "rate": RateEncoder,
    "events": EventEncoder,
}
