"""Stopping NaN and infinity where they enter."""

import math
from typing import Any

import numpy as np


def is_finite(array: np.ndarray) -> bool:
    """This runs several times a step, and on a small array Python's arithmetic is quicker than NumPy's."""
    if array.size <= 16 and math.isfinite(sum(array.ravel().tolist())):
        return True
    return False not in np.isfinite(array).tobytes()


def check_finite(what: str, batch: Any, envs: Any = None) -> None:
    """Raise a ``ValueError`` that names the first env whose row of ``batch`` is not finite.

    :param batch: An array with one row per env, or a dict of them.
    :param envs: The env of each row, if the rows are not envs 0, 1, 2 and so on.
    """
    if isinstance(batch, dict):
        for key, part in batch.items():
            check_finite(f"{what}[{key!r}]", part, envs)
    elif batch.dtype.kind == "f" and not is_finite(batch):
        index = tuple(np.argwhere(~np.isfinite(batch))[0])
        raise ValueError(
            f"env {index[0] if envs is None else envs[index[0]]} gave NaN or infinity: its {what} holds "
            f"{batch[index]}. Make the env give finite values; nothing was learned from this one."
        )
