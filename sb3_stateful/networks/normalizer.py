"""Running statistics of the observations and of the returns, as layers of the policy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.layout import MASK_KEY

_LEAST_VARIANCE = 1e-16


def is_normalized(key: Any, space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and key != MASK_KEY and not is_image_space(space)


class ObservationNormalizer(nn.Module):
    """Gives mean 0 and deviation 1 to each Box that is neither a mask nor an image. Only :meth:`update` changes it."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        boxes: dict[Any, Any] = {key: part for key, part in parts_of(space).items() if is_normalized(key, part)}
        self.keys, self.parts = list(boxes), nn.ModuleList(RunningScale(box.shape) for box in boxes.values())

    @property
    def is_used(self) -> bool:
        return any(part.count for part in self.parts)

    def forward(self, obs: Any) -> Any:
        """``obs`` may lack some keys."""
        if not isinstance(obs, dict):
            return self.parts[0](obs) if self.keys else obs
        return obs | {key: part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True) if key in obs}

    def update(self, observations: Any, counted: np.ndarray, total: Callable[[Tensor], Tensor]) -> None:
        """Take in the rows of ``observations``, arrays of shape ``[T, B, ...]``, where ``counted`` is set.

        :param total: Sums a tensor over all ranks.
        """
        for key, part in zip(self.keys, self.parts, strict=True):
            part.update((observations if key is None else observations[key])[counted], total)  # type: ignore[operator]


class RunningScale(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count, self.mean = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(shape))
        self.variance, self.scale = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() - self.mean) * self.scale

    def of(self, columns: slice) -> "RunningScale":
        """A copy, for some columns of a flat input."""
        part = RunningScale(self.mean[columns].shape)
        part.load_state_dict({name: each[columns] if each.ndim else each for name, each in self.named_buffers()})
        return part

    def update(self, rows: np.ndarray | Tensor, total: Callable[[Tensor], Tensor] = lambda sums: sums) -> None:
        offsets = torch.as_tensor(rows, device=self.mean.device).double() - self.mean
        count = self.count + total(offsets.new_full((), len(rows)))
        shift = total(offsets.sum(0)) / count.clamp(min=1)
        squares = self.count * (self.variance + shift.square()) + total((offsets - shift).square().sum(0))
        variance = squares / count.clamp(min=1)
        self.count.copy_(count)
        self.mean.add_(shift)
        self.variance.copy_(variance)
        # A feature that has never varied keeps its scale. Nothing is clipped, so its first change would be huge.
        self.scale.copy_(torch.where(variance > _LEAST_VARIANCE, variance.rsqrt(), 1))


class ValueScale(nn.Module):
    """Multiplies a critic's output by the root mean square of all returns so far.

    That is 0 until a return has been seen, so no unit of reward is ever assumed. The mean is not taken out: where
    rewards are costs, an untrained value near 0 is an optimistic one, which draws the agent to what it has not tried.
    """

    def __init__(self) -> None:
        super().__init__()
        self.count, self.size = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.size

    def update(self, returns: np.ndarray, total: Callable[[Tensor], Tensor]) -> None:
        squares = torch.as_tensor(returns, device=self.size.device).double().square()
        count = self.count + total(squares.new_tensor(len(squares)))
        self.size.copy_(((self.count * self.size.double().square() + total(squares.sum())) / count.clamp(min=1)).sqrt())
        self.count.copy_(count)
