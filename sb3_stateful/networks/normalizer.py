"""Running statistics of the observations and of the returns, as layers of the policy.

They are float64, in which a mean still moves after billions of samples, and a small change of a large value shows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Total = Callable[[Tensor], Tensor]
"""Sums a tensor over all ranks."""

_LEAST_DEVIATION = 1e-15


class ObservationNormalizer(nn.Module):
    """Gives mean 0 and deviation 1 to parts of preprocessed observations. Only :meth:`update` changes it.

    :param tracked: For each key, which is ``None`` outside a Dict, a bool array that is set for the entries to scale.
    :param spares_flags: Whether an entry stays as it is for as long as it has only been 0 or 1.
    :param sets: The keys that are sets, each with the key of its flags. The rows that exist share their statistics.
    :param places: The same, for the sets within a flat row.
    """

    def __init__(
        self,
        tracked: Mapping[Any, np.ndarray],
        spares_flags: bool = False,
        sets: Mapping[str, str | None] | None = None,
        places: Sequence["SetInRow"] = (),
    ) -> None:
        super().__init__()
        scale = FlagSparingScale if spares_flags else RunningScale
        self.keys = list(tracked)
        self.parts: Any = nn.ModuleList(map(scale, tracked.values()))
        self._flags = {key: flags for key, flags in (sets or {}).items() if key in tracked and flags is not None}
        self.read_keys = list(dict.fromkeys([*self.keys, *self._flags.values()]))
        self._places = list(places)
        self.sets: Any = nn.ModuleList(scale(np.ones(place.shape[1], bool)) for place in places) if places else ()

    def forward(self, obs: Any) -> Any:
        """``obs`` may lack some keys, or if it is flat, the last columns."""
        if isinstance(obs, dict):
            pairs = zip(self.keys, self.parts, strict=True)
            return obs | {key: _padded(part(obs[key]), self._flags_in(obs, key)) for key, part in pairs if key in obs}
        scaled = self.parts[0](obs)
        for place, part in zip(self._places, self.sets, strict=True):
            if place.columns.stop <= obs.shape[1] and (place.flags is None or place.flags.stop <= obs.shape[1]):
                rows, flags = place.read(obs)
                own = _padded(part(rows), flags).flatten(1)
                scaled = torch.cat([scaled[:, : place.columns.start], own, scaled[:, place.columns.stop :]], 1)
        return scaled

    def update(self, obs: Any, total: Total = lambda sums: sums) -> None:
        for key, part in zip(self.keys, self.parts, strict=True):
            part.update(obs if key is None else _existing(obs[key], self._flags_in(obs, key)), total)
        for place, part in zip(self._places, self.sets, strict=True):
            part.update(_existing(*place.read(obs)), total)

    def _flags_in(self, obs: dict[Any, Tensor], key: Any) -> Tensor | None:
        return obs[self._flags[key]] if key in self._flags else None


class SetInRow(NamedTuple):
    columns: slice
    flags: slice | None
    shape: tuple[int, int]

    def read(self, flat: Tensor) -> tuple[Tensor, Tensor | None]:
        return flat[:, self.columns].unflatten(1, self.shape), None if self.flags is None else flat[:, self.flags]


def _padded(rows: Tensor, flags: Tensor | None) -> Tensor:
    """With zeros for the rows that do not exist."""
    return rows if flags is None else torch.where(flags.float()[:, :, None] > 0, rows, 0)


def _existing(rows: Tensor, flags: Tensor | None) -> Tensor:
    return rows if flags is None else rows[flags > 0]


class RunningScale(nn.Module):
    def __init__(self, tracked: np.ndarray) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(tracked.shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.zeros(tracked.shape, dtype=torch.float64))
        self.scale = nn.Buffer(torch.ones(tracked.shape))
        self.tracked = nn.Buffer(torch.tensor(tracked), persistent=False)

    @property
    def center(self) -> Tensor:
        """What is subtracted before the scale applies."""
        return self.mean

    def forward(self, x: Tensor) -> Tensor:
        """A flat ``x`` may lack the last columns."""
        columns = slice(x.shape[-1]) if self.mean.ndim == 1 else ...
        mean = self.center[columns]
        offsets = (x - mean).float() if x.element_size() == 8 else x.float() - mean.float()
        return offsets * self.scale[columns]

    def update(self, rows: Tensor, total: Total) -> None:
        offsets = (rows.double().reshape(-1, *self.mean.shape) - self.mean) * self.tracked
        count = self.count + total(offsets.new_full((), len(rows)))
        shift = total(offsets.sum(0)) / count.clamp(min=1)  # A set may have had no row yet.
        squares = self.count * (self.variance + shift.square()) + total((offsets - shift).square().sum(0))
        self.count.copy_(count)
        self.mean.add_(shift)
        self.variance.copy_(squares / count.clamp(min=1))
        # A change of the last bit is only rounding. Nothing is clipped, so scaling that up would give huge inputs.
        size = self.mean.abs()
        rounding = size * torch.finfo(rows.dtype if rows.is_floating_point() else torch.float64).eps
        deviation = self.variance.sqrt()
        scale = torch.where(deviation > rounding + _LEAST_DEVIATION, deviation, size.clamp(min=1)).reciprocal()
        self.scale.copy_(torch.where(self.tracked, scale, self.scale))


class FlagSparingScale(RunningScale):
    """A flag that is rarely set would be scaled to many times the size of the other inputs, and drown them."""

    def __init__(self, tracked: np.ndarray) -> None:
        super().__init__(tracked)
        self.is_scaled = nn.Buffer(torch.zeros(tracked.shape))
        self.shift = nn.Buffer(torch.zeros(tracked.shape, dtype=torch.float64))

    @property
    def center(self) -> Tensor:
        return self.shift

    def update(self, rows: Tensor, total: Total) -> None:
        super().update(rows, total)
        rows = rows.reshape(-1, *self.mean.shape)
        n_others = total(((rows != 0) & (rows != 1)).sum(0, dtype=torch.float64))
        self.is_scaled.masked_fill_(n_others > 0, 1)
        self.shift.copy_(self.mean * self.is_scaled)
        self.scale.masked_fill_(self.is_scaled == 0, 1)


class ValueScale(nn.Module):
    """Multiplies a critic's output by the root mean square of all returns so far.

    That is 0 until a return has been seen, so no unit of reward is ever assumed. The mean is not taken out: where
    rewards are costs, an untrained value near 0 is an optimistic one, which draws the agent to what it has not tried.
    """

    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.size = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.size.float()

    def update(self, returns: np.ndarray, total: Total) -> None:
        squares = torch.as_tensor(returns, device=self.size.device).double().square()
        count = self.count + total(squares.new_tensor(len(squares)))
        self.size.copy_(((self.count * self.size.square() + total(squares.sum())) / count.clamp(min=1)).sqrt())
        self.count.copy_(count)
