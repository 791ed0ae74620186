"""Stopping NaN and infinity where they enter."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor
from torch.optim import Optimizer


def check_finite(what: str, batch: Any, envs: Any = None) -> None:
    """Raise a ``ValueError`` that names the first env whose row of ``batch`` is not finite.

    :param batch: An array with one row per env, or a dict of them.
    :param envs: The env of each row, if the rows are not envs 0, 1, 2 and so on.
    """
    if isinstance(batch, dict):
        for key, part in batch.items():
            check_finite(f"{what}[{key!r}]", part, envs)
    elif batch.dtype.kind == "f" and not np.isfinite(batch).all():
        index = tuple(np.argwhere(~np.isfinite(batch))[0])
        raise ValueError(
            f"env {index[0] if envs is None else envs[index[0]]} gave NaN or infinity: its {what} holds "
            f"{batch[index]}. Make the env give finite values; nothing was learned from this one."
        )


def step_unless(skip: Tensor, optimizer: Optimizer) -> None:
    """Step, unless the float scalar ``skip`` is 1. A fused optimiser decides on the device, so nothing waits."""
    if all(group.get("fused") for group in optimizer.param_groups):
        vars(optimizer)["found_inf"] = skip  # GradScaler's protocol
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["found_inf"]
    elif not skip:
        optimizer.step()


def running_statistics(normalize: VecNormalize | None) -> list[RunningMeanStd]:
    if normalize is None:
        return []
    of_obs = vars(normalize).get("obs_rms", {})
    return [normalize.ret_rms, *(of_obs.values() if isinstance(of_obs, dict) else [of_obs])]


@contextlib.contextmanager
def statistics_kept_finite(normalize: VecNormalize | None) -> Iterator[None]:
    """One NaN would ruin VecNormalize's statistics for good. If that happens here, put them back."""
    before = [(statistics, copy.copy(statistics)) for statistics in running_statistics(normalize)]
    try:
        yield
    except ValueError:
        for statistics, saved in before:
            if not np.isfinite(statistics.var).all():
                vars(statistics).update(vars(saved))
        raise
