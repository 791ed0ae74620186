"""A warning for input that a spike encoder cannot tell apart."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from sb3_stateful.cores import Encoder
from sb3_stateful.cores.encoders import RangedEncoder
from sb3_stateful.kernels.tape import read_only, run
from sb3_stateful.plans import graphs


class RangeWatch:
    """Warns once if the first inputs that an actor acts on mostly miss its encoder's range."""

    _FEWEST_ROWS, _MOST_ROWS = 64, 4096

    def __init__(self) -> None:
        self._rows = 0
        self._misses: Any = 0

    def observe(self, encoder: Encoder, features: Tensor) -> None:
        """:param features: ``[N, input_size]``"""
        if self._rows >= self._MOST_ROWS or not isinstance(encoder, RangedEncoder):
            return
        if type(features) is not Tensor or features.is_meta:  # A tensor that is being traced holds no values.
            return
        if graphs.is_capturing.get():  # A graph cannot read values, so under one only the first inputs are watched.
            return
        arrays = (read_only(each.numpy(force=True)) for each in (features, encoder.low, encoder.high))
        run(self._count, *arrays)

    def _count(self, features: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        if self._rows >= self._MOST_ROWS:
            return
        self._rows += len(features)
        self._misses += ((features < low) | (features > high)).sum(0)
        if self._rows >= self._FEWEST_ROWS and (self._misses > self._rows / 2).any():
            worst = int(np.argmax(self._misses))
            warnings.warn(
                f"Feature {worst} was outside the spike encoder's range [{low[worst]:g}, "
                f"{high[worst]:g}] in {self._misses[worst] / self._rows:.0%} of the observations, and all "
                "such values look alike to it. Use VecNormalize or normalize_observations, or set "
                "encoder_kwargs=dict(input_range=...) to (low, high) or to 'space'.",
                stacklevel=2,
            )
            self._rows = self._MOST_ROWS
