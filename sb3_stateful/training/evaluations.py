"""What ``EvalCallback`` keeps in its folders, so that neither a stop nor a new run destroys it."""

import itertools
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from sb3_stateful._files import atomic_write
from sb3_stateful.training.archive import entries_of

SCORE = "_evaluation_score"
"""The entry of a best model's file that holds its score, so that the two cannot be out of step."""

Log = dict[str, list[Any]]
"""SB3's ``evaluations.npz``: ``timesteps``, ``results``, ``ep_lengths`` and perhaps ``successes``."""


def write_log(path: Path, log: Log) -> None:
    arrays: Any = {name: rows for name, rows in log.items() if rows}
    with atomic_write(path, "") as file:
        np.savez(file, **arrays)


def take_over(best_path: Path | None, log_path: Path | None, num_timesteps: int, n_episodes: int) -> tuple[float, Log]:
    """The best score and the log that a run goes on from. Files that it cannot go on from are kept under new names."""
    best_path, log_path = (path if path and path.exists() else None for path in (best_path, log_path))
    if not num_timesteps:
        _set_aside([best_path, log_path], "a new run begins")
        return -np.inf, {}
    log: Log = {}
    if log_path is not None:
        with np.load(log_path) as arrays:
            log = {name: rows.tolist() for name, rows in arrays.items()}
    scores = list(map(np.mean, log.get("results", ())))
    if best_path is not None and (score := entries_of(best_path).get(SCORE)) is not None:
        scores = [score]
    elif not scores:
        _set_aside([best_path], "its score is not known")
    # Evaluations after the checkpoint were of steps that are taken again, and rows of other lengths fit no array.
    n_kept = sum(steps <= num_timesteps for steps in log.get("timesteps", ()))
    n_kept = n_kept if log and len(log["results"][0]) == n_episodes else 0
    if log_path is not None and n_kept < len(log["timesteps"]):
        shutil.copy(log_path, *_free_names([log_path]))
    return float(max(scores, default=-np.inf)), {name: rows[:n_kept] for name, rows in log.items()}


def _set_aside(paths: list[Path | None], reason: str) -> None:
    found = [path for path in paths if path is not None]
    for path, kept in zip(found, _free_names(found), strict=True):
        path.rename(kept)
        warnings.warn(f"{path} is from an earlier run, and {reason}. It is kept as {kept.name}.", stacklevel=2)


def _free_names(paths: list[Path]) -> list[Path]:
    """With one number for all."""
    by_number = ([path.with_stem(f"{path.stem}.{number}") for path in paths] for number in itertools.count(1))
    return next(names for names in by_number if not any(name.exists() for name in names))
